//! Attributes, permissions and extended attributes.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{FileAttr, INodeNo, SetAttr, TimeOrNow};
use page_cache::{Offset, PagedFile};
use rustix::fs::{Access, FileType, Mode, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, XattrFlags};
use vault::{Attr, Entry, Fault, Result};

use super::Mount;
use super::call::{Call, log_damage};
use super::node::Node;
use super::opened::Opened;
use crate::daemon::shared::Sharing;

/// Programs size their buffers by it, and each call costs a round trip.
const PREFERRED_IO: u32 = 128 * 1024;
const KINDS: [(FileType, fuser::FileType); 7] = [
    (FileType::RegularFile, fuser::FileType::RegularFile),
    (FileType::Directory, fuser::FileType::Directory),
    (FileType::Symlink, fuser::FileType::Symlink),
    (FileType::Fifo, fuser::FileType::NamedPipe),
    (FileType::Socket, fuser::FileType::Socket),
    (FileType::CharacterDevice, fuser::FileType::CharDevice),
    (FileType::BlockDevice, fuser::FileType::BlockDevice),
];

pub fn fuse_kind(kind: FileType) -> fuser::FileType {
    KINDS.iter().find(|pair| pair.0 == kind).unwrap_or(&KINDS[0]).1
}

pub fn store_kind(kind: fuser::FileType) -> FileType {
    KINDS.iter().find(|pair| pair.1 == kind).unwrap_or(&KINDS[0]).0
}

pub fn store_mode(mode: fuser::Mode) -> Mode {
    Mode::from_raw_mode(mode.bits().into())
}

fn system_time(time: Timespec) -> SystemTime {
    let (epoch, seconds) = (SystemTime::UNIX_EPOCH, Duration::from_secs(time.tv_sec.unsigned_abs()));
    let whole = if time.tv_sec < 0 { epoch.checked_sub(seconds) } else { epoch.checked_add(seconds) };
    whole.and_then(|whole| whole.checked_add(Duration::from_nanos(time.tv_nsec as u64))).unwrap_or(epoch)
}

fn timespec(time: Option<TimeOrNow>) -> Timespec {
    let span = |span: Duration| Timespec::try_from(span).unwrap_or(Timespec { tv_sec: i64::MAX, tv_nsec: 0 });
    match time {
        None => Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
        Some(TimeOrNow::Now) => Timespec { tv_sec: 0, tv_nsec: UTIME_NOW },
        Some(TimeOrNow::SpecificTime(time)) => match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => span(after),
            Err(before) => -span(before.duration()),
        },
    }
}

fn fuse_attr(id: INodeNo, attr: &Attr, sharing: Option<&Sharing>) -> FileAttr {
    let (uid, gid) = sharing.map_or((attr.uid, attr.gid), |sharing| sharing.range_map.shown_owner(attr.uid, attr.gid));
    FileAttr {
        ino: id,
        size: attr.size.0,
        blocks: attr.blocks,
        atime: system_time(attr.atime),
        mtime: system_time(attr.mtime),
        ctime: system_time(attr.ctime),
        crtime: SystemTime::UNIX_EPOCH,
        kind: fuse_kind(attr.kind),
        perm: attr.mode.bits() as u16,
        nlink: attr.nlink,
        uid,
        gid,
        rdev: attr.rdev as u32,
        blksize: if attr.kind.is_file() { PREFERRED_IO } else { 4096 },
        flags: 0,
    }
}

impl Mount {
    /// The root as a caller without a key sees it.
    pub(super) fn bare_root(&self) -> Result<FileAttr> {
        let roots = self.vault.tree_roots().unwrap_or_default();
        let stat = rustix::fs::fstat(roots.first().map_or(self.vault.as_fd(), AsFd::as_fd))?;
        Ok(fuse_attr(INodeNo::ROOT, &Attr::from_stat(&stat), self.policy.sharing.as_ref()))
    }
}

impl Call<'_> {
    /// `seen` is a result of `stat` that the caller has already.
    pub fn attr(&self, node: &Arc<Node>, seen: Option<Attr>) -> Result<FileAttr> {
        let stat = || self.with_entry(node, |entry| entry.attr());
        let attr = if node.kind.is_file() && self.tree.is_recovering() {
            // The size must be the mended one before the kernel learns it: that is where appends go.
            let opened = Opened::new(node);
            let size = self.reading(&opened, |_, file| Ok(file.size()));
            stat().map(|attr| Attr { size: size.unwrap_or(attr.size), ..attr })?
        } else if let Some(open) = { node.state.lock().open.clone() } {
            // Under the file's lock, so that the length is not one between two backing calls.
            let content = open.content.read();
            let attr = stat()?;
            if content.loaded.as_ref().is_some_and(|(file, _)| file.size() != attr.size) {
                drop(content);
                open.content.write().loaded.take_if(|(file, _)| !file.is_unsettled());
            }
            attr
        } else {
            seen.map_or_else(stat, Ok)?
        };
        Ok(self.shown(node, &attr))
    }

    pub fn shown(&self, node: &Node, attr: &Attr) -> FileAttr {
        // The kernel may hold all of the contents, and tar takes a file without blocks for one hole.
        let blocks = attr.blocks.max(u64::from(self.mount.policy.write_back && attr.kind.is_file()));
        FileAttr { blocks, ..fuse_attr(node.id, attr, self.sharing()) }
    }

    fn is_root_user(&self) -> bool {
        self.acting_as.as_ref().map_or(self.mount.runs_as_root, |ids| ids.uid == 0)
    }

    /// Has the store check `access`, unless the kernel has done so.
    pub fn ensure_permitted(&self, node: &Arc<Node>, access: Access) -> Result<()> {
        if access.contains(Access::WRITE_OK) {
            self.ensure_writable()?;
        }
        if self.mount.kernel().checks_permissions || (self.is_root_user() && !access.contains(Access::EXEC_OK)) {
            return Ok(());
        }
        // The store's own `noexec` is not this mount's.
        if self.acting_as.is_none() && access.contains(Access::EXEC_OK) && node.kind.is_file() {
            let attr = self.with_entry(node, |entry| entry.attr())?;
            let runs = attr.mode.intersects(if self.is_root_user() { Mode::from(0o111) } else { Mode::XUSR });
            return if runs {
                self.ensure_permitted(node, access - Access::EXEC_OK)
            } else {
                Err(rustix::io::Errno::ACCESS.into())
            };
        }
        self.with_entry(node, |entry| entry.permits(access))
    }

    /// The root's mode, owner and ACL are the same for every key, since the kernel has one root for all.
    fn with_entry_and_twins(&self, work: impl Fn(Entry) -> Result<()>) -> Result<()> {
        self.with_entry(&self.node, &work)?;
        if self.node.is_root() {
            let roots = vault::as_daemon(|| self.mount.vault.tree_roots()).unwrap_or_default();
            roots.iter().for_each(|root| _ = vault::as_daemon(|| work(self.tree.entry(root.as_fd(), None))));
        }
        Ok(())
    }

    pub fn set_attr(&self, changes: SetAttr, drop_set_id: bool) -> Result<FileAttr> {
        self.ensure_writable()?;
        if let Some(size) = changes.size {
            if !self.handle.as_ref().is_some_and(|handle| handle.writes()) {
                self.ensure_permitted(&self.node, Access::WRITE_OK)?;
            }
            self.truncate(&Opened::new(&self.node), Offset(size), drop_set_id)?;
        }
        if changes.uid.is_some() || changes.gid.is_some() {
            let map = self.sharing().map(|sharing| &sharing.range_map);
            let uid = changes.uid.map(|uid| map.map_or(uid, |map| map.store_uid(uid)));
            let gid = changes.gid.map(|gid| map.map_or(gid, |map| map.store_gid(gid)));
            self.with_entry_and_twins(|entry| entry.set_owner(uid, gid))?;
        }
        if let Some(mode) = changes.mode.map(store_mode) {
            self.with_entry_and_twins(|entry| entry.set_mode(mode))?;
            self.follow_mode(mode);
        }
        if changes.atime.is_some() || changes.mtime.is_some() {
            let times = Timestamps { last_access: timespec(changes.atime), last_modification: timespec(changes.mtime) };
            let set = || self.with_entry(&self.node, |entry| entry.set_times(&times));
            // Whoever may truncate a file may give it the time of that.
            if changes.size.is_some() { _ = vault::as_daemon(set) } else { set()? }
        }
        self.attr(&self.node, None)
    }

    /// The kernel would go on walking through the entries that it has cached below a directory that is now closed.
    fn follow_mode(&self, mode: Mode) {
        if self.node.kind.is_dir() && !mode.contains(Mode::XUSR) && !self.mount.kernel().checks_permissions {
            self.mount.kernel().forget_all_names();
        }
    }

    pub fn truncate(&self, opened: &Opened, size: Offset, drop_set_id: bool) -> Result<()> {
        let resize = |fd: &_, file: &mut PagedFile| {
            let was = file.size();
            self.tree.set_size(fd, file, size).map(|()| was)
        };
        if size.0 == 0 {
            self.empty(opened)?;
        } else if self.changing(opened, resize)? == size {
            let now = Timestamps { last_access: timespec(None), last_modification: timespec(Some(TimeOrNow::Now)) };
            let _ = vault::as_daemon(|| self.with_entry(&opened.node, |entry| entry.set_times(&now)));
        }
        if drop_set_id { self.drop_set_id(&opened.node) } else { Ok(()) }
    }

    /// The store does this by itself for any writer but root.
    pub fn drop_set_id(&self, node: &Arc<Node>) -> Result<()> {
        if !self.is_root_user() {
            return Ok(());
        }
        self.with_entry(node, |entry| {
            let mode = entry.attr()?.mode;
            let kept = mode - if mode.contains(Mode::XGRP) { Mode::SUID | Mode::SGID } else { Mode::SUID };
            if kept == mode { Ok(()) } else { entry.set_mode(kept) }
        })
    }

    /// Logs damage that `result` reports.
    fn reporting<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|fault| {
            if !matches!(fault, Fault::Os(_)) {
                log_damage(self.node.id, fault);
            }
        })
    }

    pub fn read_link(&self) -> Result<Vec<u8>> {
        if let Some((ids, parent)) = self.acting_as.as_ref().zip(self.node.parent()) {
            let attr = |node| self.with_entry(node, |entry| entry.attr());
            if !crate::daemon::shared::may_read_link(self.thread, ids.uid, &attr(&self.node)?, &attr(&parent)?) {
                return Err(rustix::io::Errno::ACCESS.into());
            }
        }
        self.reporting(self.with_entry(&self.node, |entry| entry.target()))
    }

    pub fn extended_attribute(&self, name: &[u8]) -> Result<Vec<u8>> {
        let mut value = self.reporting(self.with_entry(&self.node, |entry| entry.attribute(name)))?;
        if let Some(sharing) = self.sharing().filter(|_| vault::is_acl(name)) {
            sharing.range_map.show_acl(&mut value);
        }
        Ok(value)
    }

    /// The names, each ended by a NUL.
    pub fn extended_attribute_names(&self) -> Result<Vec<u8>> {
        let all = self.with_entry(&self.node, |entry| entry.attributes())?;
        self.reporting(if all.damaged.is_empty() { Ok(()) } else { Err(Fault::DamagedAttribute) })?;
        Ok(all.intact.into_iter().flat_map(|(name, _)| name.into_iter().chain([0])).collect())
    }

    /// Without a value, removes the attribute.
    pub fn set_extended_attribute(&self, name: &[u8], mut value: Option<Vec<u8>>, flags: XattrFlags) -> Result<()> {
        self.ensure_writable()?;
        if let Some((sharing, acl)) = self.sharing().zip(value.as_mut()).filter(|_| vault::is_acl(name)) {
            sharing.range_map.store_acl(acl);
        }
        let change = |entry: Entry| {
            value.as_ref().map_or_else(|| entry.remove_attribute(name), |value| entry.set_attribute(name, value, flags))
        };
        if !vault::is_acl(name) {
            return self.with_entry(&self.node, change);
        }
        self.with_entry_and_twins(change)?;
        // An ACL sets the mode too.
        self.mount.kernel().forget_attributes(self.node.id);
        self.follow_mode(self.with_entry(&self.node, |entry| entry.attr())?.mode);
        Ok(())
    }
}

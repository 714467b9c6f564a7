//! Opening, reading and writing files.

use std::ffi::OsStr;
use std::io::IoSlice;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use fuser::{FallocateFlags, FileHandle, FopenFlags, OpenAccMode, OpenFlags};
use names::BackingName;
use page_cache::{Offset, PagedFile, Seek};
use parking_lot::Mutex;
use rustix::fs::{self, Mode};
use rustix::io::{Errno, retry_on_intr};
use vault::{Fault, Result};

use super::call::Call;
use super::descriptors::Access;
use super::entries::Registered;
use super::handles::{Handle, HandleKind};
use super::node::Node;
use super::opened::{Content, Opened};

/// A file up to this size goes into the kernel's cache when it is opened, which saves the request to read it.
const MAX_PREFILL: u64 = 128 * 1024;
/// The kernel's `FMODE_EXEC`.
const FOR_EXEC: i32 = 0x20;

pub type Open = (FileHandle, FopenFlags);

impl Call<'_> {
    pub fn open(&self, node: &Arc<Node>, flags: OpenFlags, drop_set_id: bool) -> Result<Open> {
        // Only from `create`, for a file that was there after all. Otherwise the kernel sends the size on its own.
        let truncates = flags.0 & libc::O_TRUNC != 0;
        let writes = truncates || flags.0 & libc::O_ACCMODE != libc::O_RDONLY;
        let mut wanted = match flags.acc_mode() {
            _ if flags.0 & FOR_EXEC != 0 => fs::Access::EXEC_OK,
            OpenAccMode::O_WRONLY => fs::Access::empty(),
            OpenAccMode::O_RDONLY | OpenAccMode::O_RDWR => fs::Access::READ_OK,
        };
        wanted.set(fs::Access::WRITE_OK, writes);
        self.ensure_permitted(node, wanted)?;
        let (opened, access) = (Opened::new(node), if writes { Access::Write } else { Access::Read });
        if self.mount.policy.outside_changes {
            self.reopen(node, access)?;
            opened.file.content.write().loaded.take_if(|(file, _)| !file.is_unsettled());
            self.mount.kernel().forget_attributes(node.id);
        }
        let fd = self.descriptor(node, access)?;
        if truncates {
            self.truncate(&opened, Offset(0), drop_set_id)?;
        }
        self.add_handle(opened, &fd, flags)
    }

    /// Without a name it is `O_TMPFILE`.
    pub fn create(
        &self,
        name: Option<&OsStr>,
        mode: Mode,
        flags: OpenFlags,
        drop_set_id: bool,
    ) -> Result<(Registered, Open)> {
        self.ensure_writable()?;
        let made = self.with_dir(&self.node, |dir| match name {
            Some(name) => {
                dir.create_file(&self.name_to_change(&self.node, name)?, mode).map(|(backing, fd)| (Some(backing), fd))
            }
            None => {
                self.mount.descriptors.ensure_room_for_nameless()?;
                dir.create_unnamed_file(mode).map(|fd| (None, fd))
            }
        });
        let (entry, open) = match (made, name) {
            // Someone else made it since the kernel looked.
            (Err(Fault::Os(Errno::EXIST)), Some(name)) if flags.0 & libc::O_EXCL == 0 => {
                let entry = self.lookup(name)?.ok_or(Errno::ACCESS)?;
                let open = if entry.node.kind.is_file() {
                    self.open(&entry.node, flags, drop_set_id)
                } else {
                    Err(Errno::STALE.into())
                };
                (entry, open)
            }
            (made, _) => self.open_new(made?, flags)?,
        };
        let open = open.inspect_err(|_| self.view.nodes.forget(entry.node.id, 1))?;
        Ok((entry, open))
    }

    fn open_new(
        &self,
        (backing, fd): (Option<BackingName>, OwnedFd),
        flags: OpenFlags,
    ) -> Result<(Registered, Result<Open>)> {
        let attr = self.tree.entry(fd.as_fd(), None).attr()?;
        let (node, generation) =
            self.view.nodes.register(backing.as_ref().map(|backing| (&self.node, backing)), &attr)?;
        let opened = Opened::new(&node);
        opened.file.content.write().loaded.get_or_insert_with(|| (PagedFile::empty(), Instant::now()));
        let fd = self.adopt(&node, fd, Access::Write);
        let attr = self.shown(&node, &attr);
        Ok((Registered { node, attr, generation }, self.add_handle(opened, &fd, flags)))
    }

    fn add_handle(&self, opened: Opened, fd: &OwnedFd, flags: OpenFlags) -> Result<Open> {
        let (policy, grant) = (&self.mount.policy, self.grant.ok_or(Errno::NOKEY)?.clone());
        let keeps_cache = !policy.outside_changes;
        // Held until the handle is counted, so that no other handle can start using the pages that `prefill` needs.
        let mut content = opened.file.content.write();
        if content.handles == 0 {
            *opened.file.bypassed.lock() = Default::default();
            let write_only = flags.acc_mode() == OpenAccMode::O_WRONLY;
            content.direct = write_only && !policy.write_back && self.mount.kernel().has_coherent_direct_io;
            if content.direct {
                opened.node.state.lock().is_cached = false;
            } else if keeps_cache && !write_only && !policy.write_back && flags.0 & libc::O_DIRECT == 0 {
                self.prefill(&opened, &mut content, fd)?;
            }
        } else if policy.sharing.is_some() && self.mount.handles.grant_on(opened.node.id, false).is_none() {
            // Only former key holders have it open. They could map or splice whatever came into the cache.
            content.direct = true;
        }
        content.handles += 1;
        content.mappable += u32::from(flags.acc_mode() == OpenAccMode::O_RDWR);
        let direct = content.direct;
        drop(content);
        let mut reply = FopenFlags::FOPEN_NOFLUSH;
        reply.set(FopenFlags::FOPEN_KEEP_CACHE, keeps_cache);
        reply.set(FopenFlags::FOPEN_DIRECT_IO, direct);
        let handle = Handle {
            node: opened.node.clone(),
            grant: Mutex::new(grant),
            kind: HandleKind::File { opened, direct, mode: flags.acc_mode() },
        };
        Ok((self.mount.handles.insert(handle), reply))
    }

    fn prefill(&self, opened: &Opened, content: &mut Content, fd: &OwnedFd) -> Result<()> {
        if opened.node.state.lock().is_cached {
            return Ok(());
        }
        let file = self.load(opened, content, fd)?;
        if (1..=MAX_PREFILL).contains(&file.size().0) {
            let fill = |pieces: &[IoSlice]| match pieces {
                [whole] => self.mount.kernel().fill_cache(opened.node.id, whole),
                _ => self.tree.with_buffer(|buffer| {
                    let (whole, mut len) = (buffer.take(file.size().0 as usize), 0);
                    for piece in pieces {
                        whole[len..len + piece.len()].copy_from_slice(piece);
                        len += piece.len();
                    }
                    self.mount.kernel().fill_cache(opened.node.id, whole)
                }),
            };
            // Damage is reported when the damaged part is read.
            let filled = self.tree.read(fd, file, (Offset(0), MAX_PREFILL as usize), fill);
            opened.node.state.lock().is_cached = filled == Ok(true);
        }
        Ok(())
    }

    fn file(&self) -> Result<(&Opened, bool)> {
        match self.handle.as_deref() {
            Some(Handle { kind: HandleKind::File { opened, direct, .. }, .. }) => Ok((opened, *direct)),
            _ => Err(Errno::BADF.into()),
        }
    }

    pub fn read(&self, offset: Offset, len: usize, mut deliver: impl FnMut(&[IoSlice])) -> Result<()> {
        let opened = self.file()?.0;
        self.reading(opened, |fd, file| {
            if self.is_for_cache {
                opened.file.bypassed.lock().note_read(offset.0..offset.0.saturating_add(len as u64));
            }
            self.tree.read(fd, file, (offset, len), &mut deliver)
        })
    }

    pub fn write(&self, offset: Offset, data: &[u8], flags: OpenFlags, drop_set_id: bool) -> Result<()> {
        self.ensure_writable()?;
        let (opened, direct) = self.file()?;
        if drop_set_id {
            self.drop_set_id(&opened.node)?;
        }
        // The kernel appends at the size that it remembers, which would overwrite what someone else has added.
        let policy = &self.mount.policy;
        let seeks_end = flags.0 & libc::O_APPEND != 0 && policy.outside_changes && !policy.write_back;
        self.changing(opened, |fd, file| {
            let start = if seeks_end { file.size().0 } else { offset.0 };
            let whole = start..start.saturating_add(data.len() as u64);
            let mut store = |part: Range<u64>| {
                let bytes = &data[(part.start - start) as usize..(part.end - start) as usize];
                self.tree.change(fd, file, |file, io, buffer| file.write(io, buffer, Offset(part.start), bytes))
            };
            let mut bypassed = opened.file.bypassed.lock();
            match (direct, self.is_for_cache) {
                (false, _) => store(whole),
                (true, false) => store(whole.clone()).map(|()| bypassed.note_write(whole)),
                (true, true) => bypassed.seen(&whole).try_for_each(store),
            }
        })?;
        // After a write through its cache the kernel sends an fsync of its own.
        if direct && flags.0 & libc::O_DSYNC != 0 { self.sync(flags.0 & libc::O_SYNC != libc::O_SYNC) } else { Ok(()) }
    }

    pub fn sync(&self, data_only: bool) -> Result<()> {
        let fd = self.descriptor(&self.node, Access::Read)?;
        Ok(retry_on_intr(|| if data_only { fs::fdatasync(&fd) } else { fs::fsync(&fd) })?)
    }

    pub fn allocate(&self, offset: Offset, len: u64, mode: FallocateFlags) -> Result<()> {
        self.ensure_writable()?;
        if !FallocateFlags::all().contains(mode) {
            return Err(Errno::OPNOTSUPP.into());
        }
        let range = offset..Offset(offset.0.checked_add(len).ok_or(Errno::FBIG)?);
        let (punches, keeps_size) =
            (mode.contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE), mode.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE));
        self.changing(self.file()?.0, |fd, file| {
            self.tree.change(fd, file, |file, io, buffer| {
                if punches || mode.contains(FallocateFlags::FALLOC_FL_ZERO_RANGE) {
                    file.punch(io, buffer, range.clone())?;
                }
                if punches { Ok(()) } else { file.allocate(io, buffer, range.clone(), keeps_size) }
            })
        })
    }

    pub fn seek(&self, from: Offset, to: Seek) -> Result<Offset> {
        let opened = self.file()?.0;
        let (found, as_if_all_data) = self.reading(opened, |fd, file| {
            let found = file.seek(self.tree.io(fd), from, to)?.ok_or(Errno::NXIO)?;
            Ok((found, if to == Seek::Data { from } else { file.size() }))
        })?;
        Ok(if found != as_if_all_data && self.may_be_mapped(opened) { as_if_all_data } else { found })
    }

    /// A mapping may have filled a hole, and the kernel neither writes that back before it asks nor tells of mappings.
    fn may_be_mapped(&self, opened: &Opened) -> bool {
        let is_own_mappable = self.handle.as_ref().is_some_and(|handle| handle.is_mappable());
        let mappable = opened.file.content.read().mappable;
        mappable > u32::from(is_own_mappable) || (is_own_mappable && self.thread.may_map_shared(opened.node.id.0))
    }
}

//! Listing directories.

use std::ffi::OsStr;
use std::sync::atomic::Ordering;

use fuser::{FopenFlags, ReplyDirectoryPlus};
use parking_lot::Mutex;
use rustix::io::Errno;
use vault::{Fault, Listed, Result};

use super::Gate;
use super::attributes::fuse_kind;
use super::call::Call;
use super::files::Open;
use super::handles::{Handle, HandleKind};
use super::node_table::stable_hash;

/// A larger directory is listed without attributes until someone asks for one: they cost ten times what a name does.
const MAX_EAGER: usize = 512;

/// The positions after `.` and `..`.
const DOTS: [(u64, &str); 2] = [(1, "."), (2, "..")];

/// A listing, by position. A position is a hash of the backing name, so it means the same in every listing:
/// the kernel may continue one handle's cached listing through another.
pub struct Snapshot(Vec<(u64, Listed)>);

impl Call<'_> {
    pub fn open_dir(&self) -> Result<Open> {
        self.ensure_permitted(&self.node, rustix::fs::Access::READ_OK)?;
        let grant = Mutex::new(self.grant.ok_or(Errno::NOKEY)?.clone());
        let handle = Handle { node: self.node.clone(), grant, kind: HandleKind::Directory(Mutex::new(None)) };
        // The root is every key's, and on a shared mount a listing depends on who asks.
        let cacheable =
            !self.node.is_root() && !self.mount.policy.outside_changes && self.mount.policy.sharing.is_none();
        // Mending may add a copy with rescued pages.
        let cacheable = cacheable && !self.tree.is_recovering();
        let flags =
            if cacheable { FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE } else { FopenFlags::empty() };
        Ok((self.mount.handles.insert(handle), flags))
    }

    fn snapshot(&self) -> Result<Snapshot> {
        let entries = self.with_dir(&self.node, |dir| dir.list())?.entries;
        let position = |listed: &Listed| (stable_hash(listed.backing.as_bytes()) >> 2) + DOTS.len() as u64 + 1;
        let mut entries: Vec<_> = entries.into_iter().map(|listed| (position(&listed), listed)).collect();
        entries.sort_unstable_by_key(|(position, _)| *position);
        Ok(Snapshot(entries))
    }

    /// Fills `reply` with the entries after `offset`.
    pub fn read_dir(&self, offset: u64, reply: &mut ReplyDirectoryPlus) -> Result<()> {
        let Some(Handle { kind: HandleKind::Directory(snapshot), .. }) = self.handle.as_deref() else {
            return Err(Errno::BADF.into());
        };
        let mut snapshot = snapshot.lock();
        let Snapshot(entries) = match snapshot.take().filter(|_| offset > 0) {
            Some(kept) => snapshot.insert(kept),
            None => snapshot.insert(self.snapshot()?),
        };
        let ids = [self.node.id, self.node.parent().map_or(self.node.id, |parent| parent.id)];
        for ((position, name), id) in DOTS.into_iter().zip(ids).filter(|((position, _), _)| *position > offset) {
            if reply.add_without_attr(id, position, fuser::FileType::Directory, OsStr::new(name)) {
                return Ok(());
            }
        }
        let cloaks = self.sharing().is_some_and(|sharing| !sharing.cloak.is_empty());
        let is_inspected = &self.node.directory.as_ref().ok_or(Errno::NOTDIR)?.is_inspected;
        is_inspected.fetch_and(offset > 0, Ordering::Relaxed);
        let are_wanted = entries.len() <= MAX_EAGER || is_inspected.load(Ordering::Relaxed);
        // Where entries are not cached, their attributes would only be asked for again.
        let with_attributes = are_wanted && self.mount.gate() != Gate::EveryEntry && !self.tree.is_recovering();
        for (position, listed) in &entries[entries.partition_point(|(position, _)| *position <= offset)..] {
            let name = listed.name.as_os_str();
            if cloaks {
                let attr = vault::as_daemon(|| self.with_dir(&self.node, |dir| dir.entry(&listed.backing).attr()));
                if !attr.is_ok_and(|attr| !self.is_cloaked(&attr)) {
                    continue;
                }
            }
            let announce = |(node, generation, attr)| self.announce(node, generation, Some(attr));
            let is_full = match with_attributes.then(|| self.register_listed(&self.node, listed).and_then(announce)) {
                Some(Ok(entry)) => {
                    let (attributes, entries) =
                        (self.mount.attribute_lifetime(entry.node.id), self.mount.entry_lifetime());
                    let is_full =
                        reply.add_with_ttls(*position, name, &attributes, &entries, &entry.attr, entry.generation);
                    if is_full {
                        self.view.nodes.forget(entry.node.id, 1);
                    }
                    is_full
                }
                Some(Err(Fault::Os(Errno::NOENT))) => false,
                _ => reply.add_without_attr(
                    self.view.nodes.id_of_listed(&self.node, listed),
                    *position,
                    fuse_kind(listed.kind),
                    name,
                ),
            };
            if is_full {
                break;
            }
        }
        Ok(())
    }
}

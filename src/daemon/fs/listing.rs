//! Listing directories.

use std::ffi::OsStr;
use std::sync::atomic::Ordering;

use fuser::{FopenFlags, ReplyDirectoryPlus};
use parking_lot::Mutex;
use rustix::io::Errno;
use vault::{Fault, Result};

use super::Gate;
use super::attributes::fuse_kind;
use super::call::Call;
use super::files::Open;
use super::handles::{Handle, HandleKind};
use super::snapshot::{DOTS, Snapshot};

/// A larger directory is listed without attributes until someone asks for one: they cost ten times what a name does.
const MAX_EAGER: usize = 512;

impl Call<'_> {
    pub fn open_dir(&self) -> Result<Open> {
        self.ensure_permitted(&self.node, rustix::fs::Access::READ_OK)?;
        let grant = Mutex::new(self.grant.ok_or(Errno::NOKEY)?.clone());
        self.node.directory.as_ref().ok_or(Errno::NOTDIR)?.listing.lock().handles += 1;
        let handle = Handle { node: self.node.clone(), grant, kind: HandleKind::Directory };
        // The root is every key's, and on a shared mount a listing depends on who asks.
        let cacheable =
            !self.node.is_root() && !self.mount.policy.outside_changes && self.mount.policy.sharing.is_none();
        // Mending may add a copy with rescued pages.
        let cacheable = cacheable && !self.tree.is_recovering();
        let flags =
            if cacheable { FopenFlags::FOPEN_CACHE_DIR | FopenFlags::FOPEN_KEEP_CACHE } else { FopenFlags::empty() };
        Ok((self.mount.handles.insert(handle), flags))
    }

    /// Fills `reply` with the entries after `offset`.
    pub fn read_dir(&self, offset: u64, reply: &mut ReplyDirectoryPlus) -> Result<()> {
        let directory = self.node.directory.as_ref().ok_or(Errno::NOTDIR)?;
        let mut listing = directory.listing.lock();
        let kept = listing.snapshot.take().filter(|_| offset > 0);
        let snapshot = listing.snapshot.insert(self.with_dir(&self.node, |dir| {
            let kept = kept.and_then(|mut kept| kept.catch_up(dir).is_ok().then_some(kept));
            kept.map_or_else(|| Snapshot::of(dir).map(Box::new), Ok)
        })?);
        let ids = [self.node.id, self.node.parent().map_or(self.node.id, |parent| parent.id)];
        for ((position, name), id) in DOTS.into_iter().zip(ids).filter(|((position, _), _)| *position > offset) {
            if reply.add_without_attr(id, position, fuser::FileType::Directory, OsStr::new(name)) {
                return Ok(());
            }
        }
        let cloaks = self.sharing().is_some_and(|sharing| !sharing.cloak.is_empty());
        let is_inspected = &directory.is_inspected;
        is_inspected.fetch_and(offset > 0, Ordering::Relaxed);
        let are_wanted = snapshot.first_len() <= MAX_EAGER || is_inspected.load(Ordering::Relaxed);
        // Where entries are not cached, their attributes would only be asked for again.
        let with_attributes = are_wanted && self.mount.gate() != Gate::EveryEntry && !self.tree.is_recovering();
        for (position, listed) in snapshot.after(offset) {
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
                        reply.add_with_ttls(position, name, &attributes, &entries, &entry.attr, entry.generation);
                    if is_full {
                        self.view.nodes.forget(entry.node.id, 1);
                    }
                    is_full
                }
                Some(Err(Fault::Os(Errno::NOENT))) => false,
                _ => reply.add_without_attr(
                    self.view.nodes.id_of_listed(&self.node, listed),
                    position,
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

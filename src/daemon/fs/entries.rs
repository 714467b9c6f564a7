//! Looking up, making, removing and renaming entries.

use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cipher::Suite;
use fuser::{FileAttr, Generation, INodeNo};
use names::{BackingName, PlainName};
use parking_lot::{MutexGuard, RwLock};
use rustix::fs::{FileType, Mode, RenameFlags};
use rustix::io::Errno;
use vault::{Attr, Dir, Found, Listed, Result};

use super::attributes::store_mode;
use super::call::Call;
use super::descriptors::Access;
use super::node::{Node, NodeState};

/// A deleted file that is larger, and not open, gives its room back before the call returns.
const MAX_PINNED_BLOCKS: u64 = 256;

/// An entry whose lookup has been counted, for a reply.
pub struct Registered {
    pub node: Arc<Node>,
    pub attr: FileAttr,
    pub generation: Generation,
}

fn entries_of(dir: &Node) -> Result<&RwLock<()>> {
    Ok(&dir.directory.as_ref().ok_or(Errno::NOTDIR)?.entries)
}

/// The mode to pass to the store. The umask is this thread's own, since only the store knows if a default ACL overrides it.
pub fn creation_mode(mode: fuser::Mode, umask: fuser::Mode) -> Mode {
    thread_local! {
        static HAS_OWN_UMASK: bool = nix::sched::unshare(nix::sched::CloneFlags::CLONE_FS).is_ok();
        static UMASK: Cell<Option<Mode>> = const { Cell::new(None) };
    }
    let (mode, umask) = (store_mode(mode), store_mode(umask));
    let (mode, umask) = if HAS_OWN_UMASK.with(|&own| own) { (mode, umask) } else { (mode - umask, Mode::empty()) };
    if UMASK.replace(Some(umask)) != Some(umask) {
        rustix::process::umask(umask);
    }
    mode
}

impl Call<'_> {
    fn plain_name(&self, parent: &Node, name: &OsStr) -> Result<PlainName> {
        // Never ENOENT: a sync client that watches the overlay would take the ciphertext for deleted.
        let is_reserved =
            [vault::DATA_DIR, vault::META_DIR].iter().any(|reserved| reserved.to_bytes() == name.as_bytes());
        if is_reserved && parent.is_root() && Suite::STORED.contains(&self.view.suite) {
            return Err(Errno::ACCESS.into());
        }
        Ok(PlainName::new(name.as_bytes())?)
    }

    /// A name that is about to be made or removed. The kernel lets nobody list `parent` until that is done.
    pub fn name_to_change(&self, parent: &Node, name: &OsStr) -> Result<PlainName> {
        let name = self.plain_name(parent, name)?;
        if let Some(directory) = &parent.directory {
            directory.listing.lock().snapshot.take_if(|snapshot| !snapshot.note_change(&name));
        }
        Ok(name)
    }

    pub fn is_cloaked(&self, attr: &Attr) -> bool {
        let rules = self.sharing().zip(self.acting_as.as_ref());
        rules.is_some_and(|(sharing, ids)| sharing.cloak.hides(ids, (attr.uid, attr.gid), attr.mode.bits()))
    }

    fn find_visible(&self, dir: Dir, name: &PlainName) -> Result<Option<Found>> {
        Ok(dir.find(name)?.filter(|found| !self.is_cloaked(&found.attr)))
    }

    pub fn announce(&self, node: Arc<Node>, generation: Generation, seen: Option<Attr>) -> Result<Registered> {
        let attr = self.attr(&node, seen).inspect_err(|_| self.view.nodes.forget(node.id, 1))?;
        Ok(Registered { node, attr, generation })
    }

    pub fn lookup(&self, name: &OsStr) -> Result<Option<Registered>> {
        let name = self.plain_name(&self.node, name)?;
        let registered = self.with_dir(&self.node, |dir| {
            let _entries = entries_of(&self.node)?.read();
            let Some(found) = self.find_visible(dir, &name)? else { return Ok(None) };
            self.node.directory.iter().for_each(|directory| directory.is_inspected.store(true, Ordering::Relaxed));
            if self.acting_as.is_some() && matches!(found.attr.kind, FileType::Fifo | FileType::Socket) {
                let (entry, both) =
                    (dir.entry(&found.backing), rustix::fs::Access::READ_OK | rustix::fs::Access::WRITE_OK);
                entry.permits(both).or_else(|_| entry.permits(crate::daemon::shared::access_wanted_by(self.thread)))?;
            }
            Ok(Some((self.view.nodes.register(Some((&self.node, &found.backing)), &found.attr)?, found.attr)))
        })?;
        registered.map(|((node, generation), attr)| self.announce(node, generation, Some(attr))).transpose()
    }

    /// Counts a lookup of an entry from an earlier listing of `parent`.
    pub fn register_listed(&self, parent: &Arc<Node>, listed: &Listed) -> Result<(Arc<Node>, Generation, Attr)> {
        self.with_dir(parent, |dir| {
            let _entries = entries_of(parent)?.read();
            let attr = dir.entry(&listed.backing).attr()?;
            let (node, generation) = self.view.nodes.register(Some((parent, &listed.backing)), &attr)?;
            Ok((node, generation, attr))
        })
    }

    /// Makes an entry with `make`, which returns its backing name.
    pub fn add(&self, name: &OsStr, make: impl FnOnce(Dir, &PlainName) -> Result<BackingName>) -> Result<Registered> {
        self.ensure_writable()?;
        let name = self.name_to_change(&self.node, name)?;
        let (node, generation, attr) = self.with_dir(&self.node, |dir| {
            let backing = make(dir, &name)?;
            let attr = dir.entry(&backing).attr()?;
            let (node, generation) = self.view.nodes.register(Some((&self.node, &backing)), &attr)?;
            if node.kind.is_dir() {
                node.set_index(self.tree.empty_index(&backing));
            }
            Ok((node, generation, attr))
        })?;
        self.announce(node, generation, Some(attr))
    }

    /// Gives `source` a new name in this call's directory.
    pub fn link(&self, source: INodeNo, name: &OsStr) -> Result<Registered> {
        self.ensure_writable()?;
        let (source, name) = (self.other_node(source)?, self.name_to_change(&self.node, name)?);
        let backing = self.with_dir(&self.node, |dir| self.with_entry(&source, |entry| dir.link(&name, entry)))?;
        self.view.renames.fetch_add(1, Ordering::SeqCst);
        let generation = self.view.nodes.register_link(&source, &self.node, &backing)?;
        source.state.lock().descriptor.iter().for_each(|descriptor| descriptor.enlist(&source));
        self.announce(source, generation, None)
    }

    pub fn remove(&self, name: &OsStr, is_dir: bool) -> Result<()> {
        self.ensure_writable()?;
        let name = self.name_to_change(&self.node, name)?;
        self.mount.descriptors.trim();
        self.with_dir(&self.node, |dir| {
            let _entries = entries_of(&self.node)?.write();
            let found = self.find_visible(dir, &name)?.ok_or(Errno::NOENT)?;
            if found.attr.kind.is_dir() != is_dir {
                return Err(if is_dir { Errno::NOTDIR } else { Errno::ISDIR }.into());
            }
            let Some(node) = self.view.nodes.peek(&self.node, &found.backing, &found.attr) else {
                return dir.remove(&name, &found);
            };
            let mut state = node.state.lock();
            self.pin_for_removal(dir, &found, (&node, &mut state), false)?;
            dir.remove(&name, &found)?;
            self.unlinked(&self.node, &found, &node, &mut state);
            Ok(())
        })
    }

    /// Keeps an entry reachable after its last known name has gone, until the kernel forgets it.
    ///
    /// The kernel may be about to open it, or hold it in ways that the daemon never hears of.
    fn pin_for_removal(
        &self,
        dir: Dir,
        found: &Found,
        (node, state): (&Arc<Node>, &mut NodeState),
        is_replaced: bool,
    ) -> Result<()> {
        // Remote stores keep a deleted file that is still open under a hidden name.
        let is_cheap = !self.mount.vault.medium().remote && (is_replaced || found.attr.blocks <= MAX_PINNED_BLOCKS);
        if state.descriptor.is_none() && !state.links.has_others() && (state.users > 0 || is_cheap) {
            let has_room = self.mount.descriptors.ensure_room_for_nameless().map_err(vault::Fault::from);
            match has_room.and_then(|()| dir.entry(&found.backing).pin()) {
                Ok(fd) => state.descriptor = Some(self.mount.descriptors.admit(node, fd, Access::Path)),
                Err(fault) if state.users > 0 => return Err(fault),
                Err(_) => {}
            }
        }
        Ok(())
    }

    fn unlinked(&self, parent: &Arc<Node>, found: &Found, node: &Node, state: &mut NodeState) {
        self.view.nodes.move_link(node, state, (parent, &found.backing), None);
        state.is_dead = state.descriptor.is_none() && (found.attr.nlink <= 1 || node.kind.is_dir());
    }

    pub fn rename(&self, name: &OsStr, new_parent: INodeNo, new_name: &OsStr, flags: RenameFlags) -> Result<()> {
        self.ensure_writable()?;
        if flags.contains(RenameFlags::WHITEOUT) && !self.mount.runs_as_root {
            return Err(Errno::PERM.into());
        }
        let (from, to) = (&self.node, &self.other_node(new_parent)?);
        let (name, new_name) = (self.name_to_change(from, name)?, self.name_to_change(to, new_name)?);
        self.view.renames.fetch_add(1, Ordering::SeqCst);
        self.mount.descriptors.trim();
        self.with_dir(from, |from_dir| {
            self.with_dir(to, |to_dir| {
                let _entries = both(from, to, |dir| entries_of(dir).map(RwLock::write));
                let source = self.find_visible(from_dir, &name)?.ok_or(Errno::NOENT)?;
                let victim = to_dir.find(&new_name)?;
                if victim.as_ref().is_some_and(|victim| self.is_cloaked(&victim.attr)) {
                    return Err(Errno::ACCESS.into());
                }
                let moved = self.view.nodes.peek(from, &source.backing, &source.attr).ok_or(Errno::STALE)?;
                let displaced =
                    victim.as_ref().and_then(|victim| self.view.nodes.peek(to, &victim.backing, &victim.attr));
                if displaced.as_ref().is_some_and(|displaced| Arc::ptr_eq(displaced, &moved)) {
                    return Ok(());
                }
                let (mut moved_state, displaced_state) =
                    both(&moved, displaced.as_ref().unwrap_or(&moved), |node| node.state.lock());
                let mut displaced: Option<(&Found, &Arc<Node>, MutexGuard<_>)> = victim
                    .as_ref()
                    .zip(displaced.as_ref())
                    .zip(displaced_state)
                    .map(|((found, node), state)| (found, node, state));
                let exchange = flags.contains(RenameFlags::EXCHANGE);
                if let Some((found, node, state)) = displaced.as_mut().filter(|_| !exchange) {
                    self.pin_for_removal(to_dir, found, (node, state), true)?;
                }
                let backing = from_dir.rename((&name, &source), to_dir, (&new_name, victim.as_ref()), flags)?;
                let (old, new) = ((from, &source.backing), (to, &backing));
                match &mut displaced {
                    Some((_, node, state)) if exchange => self.view.nodes.move_link(node, state, new, Some(old)),
                    Some((found, node, state)) => self.unlinked(to, found, node, state),
                    None => {}
                }
                self.view.nodes.move_link(&moved, &mut moved_state, old, Some(new));
                Ok(())
            })
        })
    }
}

/// Locks two nodes in the order of their ids, or one if they are the same.
fn both<'a, G>(one: &'a Arc<Node>, other: &'a Arc<Node>, lock: impl Fn(&'a Node) -> G) -> (G, Option<G>) {
    match one.id.0.cmp(&other.id.0) {
        std::cmp::Ordering::Equal => (lock(one), None),
        std::cmp::Ordering::Less => (lock(one), Some(lock(other))),
        std::cmp::Ordering::Greater => {
            let second = lock(other);
            (lock(one), Some(second))
        }
    }
}

//! The budget for backing descriptors. A node that loses its descriptor opens it again by name.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::node::Node;

/// Open files may use the whole budget, but there is little to gain from keeping more directories.
const MAX_DIRECTORIES: usize = 4096;
const MAX_CLOSING: usize = 64;
const GATHER_FOR: Duration = Duration::from_micros(500);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Path,
    Read,
    Write,
}

pub struct Descriptor {
    pub fd: Arc<OwnedFd>,
    pub access: Access,
    ticket: u64,
    owner: Arc<Descriptors>,
}

#[derive(Default)]
struct Ledger {
    issued: u64,
    /// Also counts those of deleted entries, which leave the maps when their turn comes but cannot be closed.
    open: usize,
    /// By ticket, so oldest first.
    paths: BTreeMap<u64, Weak<Node>>,
    files: BTreeMap<u64, Weak<Node>>,
}

impl Ledger {
    fn page(&mut self, access: Access) -> &mut BTreeMap<u64, Weak<Node>> {
        if access == Access::Path { &mut self.paths } else { &mut self.files }
    }
}

pub struct Descriptors {
    budget: usize,
    ledger: Mutex<Ledger>,
    closer: SyncSender<Arc<OwnedFd>>,
}

impl Descriptors {
    pub fn new(budget: usize) -> Self {
        let (closer, doomed) = sync_channel(MAX_CLOSING);
        std::thread::spawn(move || {
            while doomed.recv().is_ok() {
                // Waking for each one would cost the sender as much as closing it.
                std::thread::sleep(GATHER_FOR);
                doomed.try_iter().for_each(drop);
            }
        });
        Self { budget, ledger: Mutex::default(), closer }
    }

    pub fn admit(self: &Arc<Self>, node: &Arc<Node>, fd: OwnedFd, access: Access) -> Descriptor {
        let mut ledger = self.ledger.lock();
        ledger.issued += 1;
        ledger.open += 1;
        let ticket = ledger.issued;
        ledger.page(access).insert(ticket, Arc::downgrade(node));
        Descriptor { fd: Arc::new(fd), access, ticket, owner: self.clone() }
    }

    /// Refuses one more descriptor that could never be closed, once those fill the budget. The rest need some room.
    pub fn ensure_room_for_nameless(&self) -> Result<(), Errno> {
        let ledger = self.ledger.lock();
        if ledger.open - ledger.paths.len() - ledger.files.len() < self.budget { Ok(()) } else { Err(Errno::NFILE) }
    }

    /// Closes the oldest descriptors until the rest fit. The caller holds no node's state.
    pub fn trim(&self) {
        loop {
            let mut ledger = self.ledger.lock();
            let (paths, files) = (ledger.paths.len(), ledger.files.len());
            if paths + files == 0 || (paths <= MAX_DIRECTORIES && ledger.open <= self.budget) {
                return;
            }
            // Directories go first, down to a few: an open file's descriptor is what keeps it safe from outside changes.
            let takes_path = paths > self.budget / 8 || paths > MAX_DIRECTORIES || files == 0;
            let oldest = ledger.page(if takes_path { Access::Path } else { Access::Read }).pop_first();
            drop(ledger);
            if let Some(node) = oldest.and_then(|(_, node)| node.upgrade()) {
                node.close_if_linked();
            }
        }
    }
}

impl Descriptor {
    /// For a file that has been given a name, and can be closed again.
    pub fn enlist(&self, node: &Arc<Node>) {
        self.owner.ledger.lock().page(self.access).insert(self.ticket, Arc::downgrade(node));
    }

    /// For a deleted file. Its last `close` is where the store frees it, which takes longer than the rest of deleting.
    pub fn close_in_background(self) {
        let (fd, owner) = (self.fd.clone(), self.owner.clone());
        drop(self);
        let _ = owner.closer.try_send(fd);
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut ledger = self.owner.ledger.lock();
        ledger.open -= 1;
        ledger.page(self.access).remove(&self.ticket);
    }
}

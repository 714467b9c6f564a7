//! An inode that the kernel knows, and the ways to reach its backing entry.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use fuser::INodeNo;
use parking_lot::{Mutex, RwLock};
use rustix::fs::FileType;
use vault::{Attr, DirIndex, Tree};

use super::descriptors::Descriptor;
use super::links::Links;
use super::opened::OpenFile;
use super::snapshot::Listing;

pub struct Node {
    pub id: INodeNo,
    pub kind: FileType,
    pub backing_ino: u64,
    /// Held across a backing call that uses one of the links, so that a rename cannot come between.
    pub state: Mutex<NodeState>,
    pub directory: Option<Box<Directory>>,
}

#[derive(Default)]
pub struct NodeState {
    pub links: Links,
    /// Without a link this is the only way to the entry, and is never closed.
    pub descriptor: Option<Descriptor>,
    pub open: Option<Arc<OpenFile>>,
    /// How many calls and handles are using `open`.
    pub users: u32,
    /// The backing inode is gone, and its number may come back as another file's.
    pub is_dead: bool,
    /// The kernel has been given the contents, so it is not worth giving them again.
    pub is_cached: bool,
}

#[derive(Default)]
pub struct Directory {
    /// Held for reading from finding an entry to recording its link, and for writing to remove or rename one.
    /// The kernel does the same, except when it revalidates.
    pub entries: RwLock<()>,
    index: Mutex<Option<Arc<DirIndex>>>,
    pub listing: Mutex<Listing>,
    /// How many links name this directory as their parent.
    pub children: AtomicU32,
    /// An entry has been looked up since the latest listing began, so whoever lists wants attributes too.
    pub is_inspected: AtomicBool,
}

impl Node {
    pub fn new(id: INodeNo, attr: &Attr) -> Self {
        let directory = attr.kind.is_dir().then(Box::default);
        Self { id, kind: attr.kind, backing_ino: attr.ino, state: Mutex::default(), directory }
    }

    pub fn is_root(&self) -> bool {
        self.id == INodeNo::ROOT
    }

    pub fn has_children(&self) -> bool {
        self.directory.as_ref().is_some_and(|directory| directory.children.load(Ordering::SeqCst) > 0)
    }

    pub fn parent(&self) -> Option<Arc<Node>> {
        self.state.lock().links.current().map(|link| link.parent.clone())
    }

    /// This node and the directories above it.
    pub fn lineage(self: &Arc<Self>) -> impl Iterator<Item = Arc<Node>> {
        std::iter::successors(Some(self.clone()), |node| node.parent())
    }

    pub fn index(&self, tree: &Tree) -> Arc<DirIndex> {
        let make = || Arc::new(tree.index(self.state.lock().links.current().map(|link| &link.name)));
        match &self.directory {
            Some(directory) => directory.index.lock().get_or_insert_with(make).clone(),
            None => make(),
        }
    }

    pub fn set_index(&self, index: DirIndex) {
        if let Some(directory) = &self.directory {
            directory.index.lock().get_or_insert(Arc::new(index));
        }
    }

    pub fn close_if_linked(&self) {
        let mut state = self.state.lock();
        if !state.links.is_empty() {
            state.descriptor = None;
        }
    }

    pub fn forget_plaintext(&self) {
        if let Some(directory) = &self.directory {
            directory.listing.lock().snapshot = None;
            *directory.index.lock() = None;
        }
        let open = {
            let mut state = self.state.lock();
            state.is_cached = false;
            state.open.clone()
        };
        open.inspect(|open| open.forget_plaintext());
    }
}

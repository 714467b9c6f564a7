//! One key's part of a mount. Its nodes outlast a lock, so that open files and working directories carry on after.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result};
use cipher::{KeyId, Suite};
use fuser::INodeNo;
use parking_lot::{MappedRwLockReadGuard, Mutex, RwLock, RwLockReadGuard};
use vault::{Dir, Listed, Tree};

use super::Policy;
use super::node::Node;
use super::node_table::{MAX_VIEWS, NodeTable};

pub struct View {
    pub key_id: KeyId,
    pub suite: Suite,
    /// The ciphertext that root sees on a shared mount. No grant keeps it open, and it is never locked.
    pub(super) is_backup: bool,
    pub nodes: NodeTable,
    pub(super) root: Arc<Node>,
    /// Every call holds this for reading until it has replied. `None` while the key is locked.
    tree: RwLock<Option<Tree>>,
    /// The plain paths of the files that were mended after a crash.
    pub mended: Mutex<Vec<String>>,
    /// Counts renames and new links, which can carry a file past the scan after a crash.
    pub(super) renames: AtomicU64,
    /// Counts the requests in which the kernel stores what it has kept.
    pub write_backs: AtomicU64,
}

impl View {
    pub fn tree(&self) -> Option<MappedRwLockReadGuard<'_, Tree>> {
        RwLockReadGuard::try_map(self.tree.read(), Option::as_ref).ok()
    }

    pub fn is_unlocked(&self) -> bool {
        self.tree().is_some()
    }

    /// Whether the key was unlocked after a crash.
    pub fn was_interrupted(&self) -> bool {
        self.tree().is_some_and(|tree| tree.follows_a_crash())
    }

    /// False if the view has its key already.
    pub fn install(&self, tree: Tree) -> bool {
        !self.is_unlocked() && self.tree.write().replace(tree).is_none()
    }

    pub fn take_tree(&self) -> Option<Tree> {
        let tree = self.tree.write().take();
        self.root.forget_plaintext();
        self.mended.lock().clear();
        tree
    }

    /// Waits until every call that has begun has replied.
    pub fn await_calls(&self) {
        drop(self.tree.write());
    }

    /// The entries of the root that the kernel knows.
    pub fn top_entries(&self) -> Vec<Listed> {
        let Some(tree) = self.tree().filter(|_| self.root.has_children()) else { return Vec::new() };
        let index = self.root.index(&tree);
        let mut entries = Dir { tree: &tree, fd: tree.root_fd(), index: &index }.list().unwrap_or_default().entries;
        entries.retain(|listed| self.nodes.get(self.nodes.id_of_listed(&self.root, listed)).is_some());
        entries
    }
}

/// A view's position is the top of its node ids.
#[derive(Default)]
pub struct Views(RwLock<Vec<Arc<View>>>);

impl Views {
    pub fn of_node(&self, node: INodeNo) -> Option<Arc<View>> {
        self.0.read().get(NodeTable::view_of(node)).cloned()
    }

    /// The views whose key is in memory.
    pub fn unlocked(&self) -> Vec<Arc<View>> {
        let all = self.0.read().clone();
        all.into_iter().filter(|view| view.is_unlocked() && !view.is_backup).collect()
    }

    /// The view for `tree`'s key, made if this is its first unlock.
    pub fn for_tree(&self, tree: &Tree, policy: &Policy) -> Result<Arc<View>> {
        let (key_id, suite, root) = (tree.key().id(), tree.key().suite(), tree.root().attr()?);
        let mut views = self.0.write();
        if let Some(view) = views.iter().find(|view| view.key_id == key_id) {
            return Ok(view.clone());
        }
        let unused = || views.iter().position(|view| Arc::strong_count(view) == 1 && view.nodes.is_empty());
        let position = Some(views.len()).filter(|&next| next < MAX_VIEWS).or_else(unused);
        let position =
            position.with_context(|| format!("{MAX_VIEWS} keys are in use on this mount; unmount it first"))?;
        let view = Arc::new(View {
            key_id,
            suite,
            is_backup: suite == Suite::Identity && policy.sharing.is_some(),
            nodes: NodeTable::new(position, root.dev, policy.stable_inodes),
            root: Arc::new(Node::new(INodeNo::ROOT, &root)),
            tree: RwLock::new(None),
            mended: Mutex::default(),
            renames: AtomicU64::new(0),
            write_backs: AtomicU64::new(0),
        });
        let end = views.len().min(position + 1);
        views.splice(position..end, [view.clone()]);
        Ok(view)
    }
}

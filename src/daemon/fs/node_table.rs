//! Which node each id stands for.
//!
//! An id is also the inode number that programs see. It is the backing inode's number under the view's position,
//! so it is the same after a remount, and no two keys ever share one.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::HashMap;
use fuser::{Generation, INodeNo};
use names::BackingName;
use parking_lot::Mutex;
use rustix::io::Errno;
use vault::{Attr, Listed, Result};

use super::node::{Node, NodeState};

const VIEW_SHIFT: u32 = 56;
pub const MAX_VIEWS: usize = 128;
/// Marks an id that is a hash, for an entry whose backing number cannot serve.
const HASHED: u64 = 1 << (VIEW_SHIFT - 1);

struct Slot {
    node: Arc<Node>,
    /// How many times the kernel has been told of the id and has not forgotten it.
    lookups: u64,
    generation: u32,
}

#[derive(Default)]
struct Slots {
    by_id: HashMap<INodeNo, Slot>,
    /// Only where inode numbers are unstable: a name is then the identity.
    by_name: HashMap<(INodeNo, BackingName), INodeNo>,
    most: usize,
}

pub struct NodeTable {
    base: u64,
    device: u64,
    stable_inodes: bool,
    slots: Mutex<Slots>,
}

pub fn stable_hash(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

impl NodeTable {
    pub fn new(view: usize, device: u64, stable_inodes: bool) -> Self {
        Self { base: (view as u64) << VIEW_SHIFT, device, stable_inodes, slots: Mutex::default() }
    }

    pub fn view_of(id: INodeNo) -> usize {
        (id.0 >> VIEW_SHIFT) as usize
    }

    pub fn get(&self, id: INodeNo) -> Option<Arc<Node>> {
        self.slots.lock().by_id.get(&id).map(|slot| slot.node.clone())
    }

    pub fn ids(&self) -> Vec<INodeNo> {
        self.slots.lock().by_id.keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.slots.lock().by_id.is_empty()
    }

    fn hashed(&self, value: impl Hash) -> INodeNo {
        INodeNo(self.base | HASHED | (stable_hash(value) % HASHED))
    }

    fn id_in(&self, slots: &Slots, link: Option<(&Node, &BackingName)>, device: u64, ino: u64) -> INodeNo {
        if self.stable_inodes {
            let usable = device == self.device && (2..HASHED).contains(&ino);
            return if usable { INodeNo(self.base | ino) } else { self.hashed((device, ino)) };
        }
        let key = link.map(|(parent, name)| (parent.id, name.clone()));
        let known = key.as_ref().and_then(|key| slots.by_name.get(key).copied());
        let mut unused =
            (0u64..).map(|attempt| self.hashed((&key, attempt))).filter(|id| !slots.by_id.contains_key(id));
        known.or_else(|| unused.next()).expect("endless")
    }

    pub fn id_of_listed(&self, parent: &Node, listed: &Listed) -> INodeNo {
        self.id_in(&self.slots.lock(), Some((parent, &listed.backing)), self.device, listed.ino)
    }

    /// The node of an entry, if the kernel knows it.
    pub fn peek(&self, parent: &Node, name: &BackingName, attr: &Attr) -> Option<Arc<Node>> {
        let slots = self.slots.lock();
        slots.by_id.get(&self.id_in(&slots, Some((parent, name)), attr.dev, attr.ino)).map(|slot| slot.node.clone())
    }

    /// Whether `attr` can be that of the entry that `node` stands for.
    pub fn matches(&self, node: &Node, attr: &Attr) -> bool {
        node.kind == attr.kind && (node.backing_ino == attr.ino || !self.stable_inodes)
    }

    /// Counts one lookup of an entry, and records the name that it was reached by.
    pub fn register(&self, link: Option<(&Arc<Node>, &BackingName)>, attr: &Attr) -> Result<(Arc<Node>, Generation)> {
        let (mut node, mut generation) = {
            let mut slots = self.slots.lock();
            let id = self.id_in(&slots, link.map(|(parent, name)| (&**parent, name)), attr.dev, attr.ino);
            let slot = slots.by_id.entry(id).or_insert_with(|| Slot {
                node: Arc::new(Node::new(id, attr)),
                lookups: 0,
                generation: 0,
            });
            slot.lookups += 1;
            let found = (slot.node.clone(), slot.generation);
            if let Some((parent, name)) = link.filter(|_| !self.stable_inodes) {
                slots.by_name.insert((parent.id, name.clone()), id);
            }
            found
        };
        if !self.matches(&node, attr) || node.state.lock().is_dead {
            (node, generation) = self.succeed(&node, attr);
        }
        if let Some((parent, name)) = link {
            self.add_link(&node, parent, name).inspect_err(|_| self.forget(node.id, 1))?;
        }
        Ok((node, Generation(generation.into())))
    }

    /// The store has reused a number that the kernel still knows. A new generation tells it so.
    fn succeed(&self, old: &Arc<Node>, attr: &Attr) -> (Arc<Node>, u32) {
        let mut slots = self.slots.lock();
        let slot = slots.by_id.get_mut(&old.id).expect("the caller has counted a lookup");
        if Arc::ptr_eq(&slot.node, old) {
            (slot.node, slot.generation) = (Arc::new(Node::new(old.id, attr)), slot.generation.wrapping_add(1));
        }
        (slot.node.clone(), slot.generation)
    }

    fn add_link(&self, node: &Arc<Node>, parent: &Arc<Node>, name: &BackingName) -> Result<()> {
        let mut state = node.state.lock();
        if state.links.is_current(parent, name) {
            if !self.stable_inodes && node.kind.is_dir() {
                // Nothing tells whether the directory has been replaced since it was opened.
                state.descriptor = None;
            }
            return Ok(());
        }
        if node.has_children() {
            drop(state);
            // Moved from outside into what we took for its own subtree.
            if parent.lineage().any(|above| Arc::ptr_eq(&above, node)) {
                return Err(Errno::STALE.into());
            }
            state = node.state.lock();
        }
        if node.kind.is_dir() {
            state.links.pop();
        }
        state.links.insert(parent, name);
        Ok(())
    }

    /// Follows an unlink or a rename. `state` is `node`'s.
    pub fn move_link(
        &self,
        node: &Node,
        state: &mut NodeState,
        from: (&Arc<Node>, &BackingName),
        to: Option<(&Arc<Node>, &BackingName)>,
    ) {
        state.links.remove(from.0, from.1);
        to.into_iter().for_each(|(parent, name)| state.links.insert(parent, name));
        if !self.stable_inodes {
            let (by_name, old) = (&mut self.slots.lock().by_name, (from.0.id, from.1.clone()));
            if by_name.get(&old) == Some(&node.id) {
                by_name.remove(&old);
            }
            by_name.extend(to.map(|(parent, name)| ((parent.id, name.clone()), node.id)));
        }
    }

    /// Counts one more lookup of a node under a new name.
    pub fn register_link(&self, node: &Arc<Node>, parent: &Arc<Node>, name: &BackingName) -> Result<Generation> {
        self.move_link(node, &mut node.state.lock(), (parent, name), Some((parent, name)));
        let mut slots = self.slots.lock();
        let slot = slots.by_id.get_mut(&node.id).ok_or(Errno::STALE)?;
        slot.lookups += 1;
        Ok(Generation(slot.generation.into()))
    }

    /// A directory stays while a node below it does, because that node is reached through it.
    pub fn forget(&self, id: INodeNo, lookups: u64) {
        let mut pending = vec![(id, lookups)];
        while let Some((id, lookups)) = pending.pop() {
            let Some(node) = self.release(id, lookups) else { continue };
            let (mut links, descriptor) = {
                let state = &mut *node.state.lock();
                (std::mem::take(&mut state.links), state.descriptor.take_if(|_| state.users == 0))
            };
            if let Some(descriptor) = descriptor.filter(|_| links.is_empty()) {
                descriptor.close_in_background();
            }
            while let Some(link) = links.pop() {
                if !self.stable_inodes {
                    let (by_name, key) = (&mut self.slots.lock().by_name, (link.parent.id, link.name.clone()));
                    if by_name.get(&key) == Some(&id) {
                        by_name.remove(&key);
                    }
                }
                pending.push((link.parent.id, 0));
            }
        }
    }

    fn release(&self, id: INodeNo, lookups: u64) -> Option<Arc<Node>> {
        let mut slots = self.slots.lock();
        let slot = slots.by_id.get_mut(&id)?;
        slot.lookups = slot.lookups.saturating_sub(lookups);
        if slot.lookups > 0 || slot.node.has_children() {
            return None;
        }
        slots.most = slots.most.max(slots.by_id.len());
        let node = slots.by_id.remove(&id).map(|slot| slot.node);
        if slots.most > 4096 && slots.by_id.len() < slots.most / 4 {
            slots.most = slots.by_id.len();
            slots.by_id.shrink_to_fit();
            slots.by_name.shrink_to_fit();
            crate::sys::trim_heap();
        }
        node
    }

    pub fn forget_plaintext(&self) {
        self.ids().into_iter().filter_map(|id| self.get(id)).for_each(|node| node.forget_plaintext());
    }
}

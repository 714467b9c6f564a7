//! The names under which the kernel has seen a node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use names::BackingName;

use super::node::Node;

pub struct Link {
    pub parent: Arc<Node>,
    pub name: BackingName,
}

impl Link {
    fn new(parent: &Arc<Node>, name: &BackingName) -> Self {
        parent.directory.iter().for_each(|directory| _ = directory.children.fetch_add(1, Ordering::SeqCst));
        Self { parent: parent.clone(), name: name.clone() }
    }

    fn is(&self, parent: &Arc<Node>, name: &BackingName) -> bool {
        Arc::ptr_eq(&self.parent, parent) && self.name == *name
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.parent.directory.iter().for_each(|directory| _ = directory.children.fetch_sub(1, Ordering::SeqCst));
    }
}

/// Nearly every node has one name, but a file can have tens of thousands.
#[derive(Default)]
pub struct Links {
    /// `None` only if there are no others.
    current: Option<Link>,
    others: BTreeMap<(u64, BackingName), Link>,
}

impl Links {
    /// The name to reach the node by.
    pub fn current(&self) -> Option<&Link> {
        self.current.as_ref()
    }

    pub fn is_empty(&self) -> bool {
        self.current.is_none()
    }

    pub fn has_others(&self) -> bool {
        !self.others.is_empty()
    }

    pub fn is_current(&self, parent: &Arc<Node>, name: &BackingName) -> bool {
        self.current().is_some_and(|link| link.is(parent, name))
    }

    /// Adds a name, or makes a known one the current.
    pub fn insert(&mut self, parent: &Arc<Node>, name: &BackingName) {
        let link = Link::new(parent, name);
        self.remove(parent, name);
        let earlier = self.current.replace(link);
        self.others.extend(earlier.map(|link| ((link.parent.id.0, link.name.clone()), link)));
    }

    pub fn remove(&mut self, parent: &Arc<Node>, name: &BackingName) {
        if self.is_current(parent, name) {
            self.pop();
        } else if self.has_others() {
            self.others.remove(&(parent.id.0, name.clone()));
        }
    }

    /// Takes away the current name.
    pub fn pop(&mut self) -> Option<Link> {
        std::mem::replace(&mut self.current, self.others.pop_last().map(|(_, link)| link))
    }
}

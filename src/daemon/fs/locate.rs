//! From a node to its backing entry.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;
use vault::{Dir, Entry, Fault, Place, Result};

use super::call::Call;
use super::descriptors::Access;
use super::node::Node;

impl Call<'_> {
    /// Calls `work` with the node's entry, through its descriptor if it has one.
    pub fn with_entry<T>(&self, node: &Arc<Node>, work: impl FnOnce(Entry) -> Result<T>) -> Result<T> {
        self.locate(node, true, |entry, _| work(entry))
    }

    /// Calls `work` with the entry that one of the node's names leads to now. `ESTALE` if none does.
    pub fn with_link<T>(&self, node: &Arc<Node>, work: impl FnOnce(Entry, Option<Place>) -> Result<T>) -> Result<T> {
        let is_unlinked = node.state.lock().links.is_empty();
        self.locate(node, is_unlinked, work)
    }

    fn locate<T>(
        &self,
        node: &Arc<Node>,
        by_descriptor: bool,
        work: impl FnOnce(Entry, Option<Place>) -> Result<T>,
    ) -> Result<T> {
        if node.is_root() {
            return work(self.tree.root(), None);
        }
        let mut resolved: Option<(Arc<Node>, Option<Arc<OwnedFd>>)> = None;
        loop {
            let mut state = node.state.lock();
            if let Some(fd) =
                state.descriptor.as_ref().filter(|_| by_descriptor).map(|descriptor| descriptor.fd.clone())
            {
                drop(state);
                return work(self.tree.entry(fd.as_fd(), None), None);
            }
            let link = state.links.current().ok_or(Errno::STALE)?;
            // The parent is opened without this node's lock, so a rename may have moved the node meanwhile.
            let Some((_, dir)) = resolved.as_ref().filter(|(parent, _)| Arc::ptr_eq(parent, &link.parent)) else {
                let parent = link.parent.clone();
                let has_others = state.links.has_others();
                drop(state);
                match self.dir_fd(&parent) {
                    Err(Fault::Os(Errno::STALE)) if has_others => {
                        let links = &mut node.state.lock().links;
                        if links.current().is_some_and(|link| Arc::ptr_eq(&link.parent, &parent)) {
                            links.pop();
                        }
                    }
                    dir => resolved = Some((parent, dir?)),
                }
                continue;
            };
            let dir = self.borrow_dir(dir);
            let entry = self.tree.entry(dir, Some(&link.name));
            if !self.mount.policy.outside_changes || self.still_leads_to(node, entry)? {
                return work(entry, Some((dir, &link.name)));
            }
            state.links.pop();
        }
    }

    fn still_leads_to(&self, node: &Node, entry: Entry) -> Result<bool> {
        match vault::as_daemon(|| entry.attr()) {
            Err(Fault::Os(Errno::NOENT)) => Ok(false),
            attr => Ok(self.view.nodes.matches(node, &attr?)),
        }
    }

    fn borrow_dir<'a>(&'a self, fd: &'a Option<Arc<OwnedFd>>) -> BorrowedFd<'a> {
        fd.as_ref().map_or(self.tree.root_fd(), |fd| fd.as_fd())
    }

    /// `None` for the root, whose descriptor the tree has.
    fn dir_fd(&self, dir: &Arc<Node>) -> Result<Option<Arc<OwnedFd>>> {
        if dir.is_root() {
            return Ok(None);
        }
        if let Some(fd) = cached(dir, Access::Path) {
            return Ok(Some(fd));
        }
        // From the top down, so that a deep path does not become a deep recursion.
        let closed: Vec<_> =
            dir.lineage().take_while(|node| !node.is_root() && cached(node, Access::Path).is_none()).collect();
        for above in closed.iter().skip(1).rev() {
            self.descriptor(above, Access::Path)?;
        }
        self.descriptor(dir, Access::Path).map(Some)
    }

    pub fn with_dir<T>(&self, node: &Arc<Node>, work: impl FnOnce(Dir) -> Result<T>) -> Result<T> {
        if !node.kind.is_dir() {
            return Err(Errno::NOTDIR.into());
        }
        let (fd, index) = (self.dir_fd(node)?, node.index(self.tree));
        work(Dir { tree: self.tree, fd: self.borrow_dir(&fd), index: &index })
    }

    /// A descriptor of the node's entry that allows `access`.
    pub fn descriptor(&self, node: &Arc<Node>, access: Access) -> Result<Arc<OwnedFd>> {
        match cached(node, access) {
            Some(fd) => Ok(fd),
            None => Ok(self.adopt(node, self.with_entry(node, |entry| open(entry, access))?, access)),
        }
    }

    /// Opens the node by name even if it has a descriptor, to notice that someone else has replaced it.
    pub fn reopen(&self, node: &Arc<Node>, access: Access) -> Result<()> {
        let access = node.state.lock().descriptor.as_ref().map_or(access, |descriptor| descriptor.access.max(access));
        self.adopt(node, self.with_link(node, |entry, _| open(entry, access))?, access);
        Ok(())
    }

    pub fn adopt(&self, node: &Arc<Node>, fd: OwnedFd, access: Access) -> Arc<OwnedFd> {
        let descriptor = self.mount.descriptors.admit(node, fd, access);
        let fd = descriptor.fd.clone();
        let mut state = node.state.lock();
        if state.descriptor.as_ref().is_none_or(|present| present.access <= access) {
            state.descriptor = Some(descriptor);
        }
        drop(state);
        self.mount.descriptors.trim();
        fd
    }
}

fn cached(node: &Node, access: Access) -> Option<Arc<OwnedFd>> {
    node.state
        .lock()
        .descriptor
        .as_ref()
        .filter(|descriptor| descriptor.access >= access)
        .map(|descriptor| descriptor.fd.clone())
}

fn open(entry: Entry, access: Access) -> Result<OwnedFd> {
    if access == Access::Path { entry.pin() } else { entry.open_file(access == Access::Write) }
}

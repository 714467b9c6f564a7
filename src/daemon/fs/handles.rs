//! Open files and directories. Each is bound to the grant that opened it: the kernel's own reads and writes name no caller.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use fuser::{FileHandle, INodeNo, OpenAccMode};
use parking_lot::{Mutex, RwLock};

use super::View;
use super::node::Node;
use super::opened::Opened;
use crate::daemon::keys::Grant;

pub struct Handle {
    pub node: Arc<Node>,
    pub grant: Mutex<Arc<Grant>>,
    pub kind: HandleKind,
}

pub enum HandleKind {
    File { opened: Opened, direct: bool, mode: OpenAccMode },
    Directory,
}

impl Handle {
    pub fn writes(&self) -> bool {
        matches!(self.kind, HandleKind::File { mode: OpenAccMode::O_WRONLY | OpenAccMode::O_RDWR, .. })
    }

    pub fn is_mappable(&self) -> bool {
        matches!(self.kind, HandleKind::File { mode: OpenAccMode::O_RDWR, .. })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if let HandleKind::File { opened, .. } = &self.kind {
            let mut content = opened.file.content.write();
            content.handles -= 1;
            content.mappable -= u32::from(self.is_mappable());
        } else if let Some(directory) = &self.node.directory {
            let mut listing = directory.listing.lock();
            listing.handles -= 1;
            if listing.handles == 0 {
                listing.snapshot = None;
            }
        }
    }
}

#[derive(Default)]
pub struct Handles {
    issued: AtomicU64,
    open: RwLock<HashMap<FileHandle, Arc<Handle>>>,
}

impl Handles {
    pub fn insert(&self, handle: Handle) -> FileHandle {
        let id = FileHandle(self.issued.fetch_add(1, Ordering::Relaxed) + 1);
        self.open.write().insert(id, Arc::new(handle));
        id
    }

    pub fn get(&self, id: FileHandle) -> Option<Arc<Handle>> {
        self.open.read().get(&id).cloned()
    }

    pub fn remove(&self, id: FileHandle) -> Option<Arc<Handle>> {
        self.open.write().remove(&id)
    }

    /// A live grant under which `node` is open, for writing if `for_writing`.
    pub fn grant_on(&self, node: INodeNo, for_writing: bool) -> Option<Arc<Grant>> {
        let open = self.open.read();
        open.values()
            .filter(|handle| handle.node.id == node && (!for_writing || handle.writes()))
            .map(|handle| handle.grant.lock().clone())
            .find(|grant| grant.is_live() && !(for_writing && grant.is_read_only()))
    }

    fn of(&self, view: &Arc<View>) -> Vec<Arc<Handle>> {
        self.open.read().values().filter(|handle| Arc::ptr_eq(&handle.grant.lock().view, view)).cloned().collect()
    }

    /// The nodes that are open under a grant that has ended.
    pub fn orphans(&self, view: &Arc<View>) -> Vec<INodeNo> {
        self.of(view).iter().filter(|handle| !handle.grant.lock().is_live()).map(|handle| handle.node.id).collect()
    }

    /// The nodes that are open for writing.
    pub fn written(&self, view: &Arc<View>) -> Vec<INodeNo> {
        self.of(view).iter().filter(|handle| handle.writes()).map(|handle| handle.node.id).collect()
    }
}

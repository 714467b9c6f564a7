//! A file's contents while it is open. All of its handles share one state and one descriptor.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use page_cache::{Offset, PagedFile};
use parking_lot::{Mutex, RwLock, RwLockWriteGuard};
use vault::{Fault, Result};

use super::bypassed::Bypassed;
use super::call::Call;
use super::descriptors::Access;
use super::node::Node;

/// How long the size and the edge page are trusted where others can write the store.
const FRESH_FOR: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct OpenFile {
    /// Held for writing from reading a page to storing it again, and from a file's first backing call to its last.
    pub content: RwLock<Content>,
    pub bypassed: Mutex<Bypassed>,
}

#[derive(Default)]
pub struct Content {
    pub loaded: Option<(PagedFile, Instant)>,
    /// It has been read whole and mended, so what damage is left is real.
    pub surveyed: bool,
    pub handles: u32,
    /// How many of them allow a mapping that writes.
    pub mappable: u32,
    /// The handles bypass the kernel's page cache. All do or none does, so only a mapping's read can race a write.
    pub direct: bool,
    /// One log line per open file is enough.
    pub reported_damage: bool,
}

impl OpenFile {
    pub fn forget_plaintext(&self) {
        if let Some((file, _)) = &mut self.content.write().loaded {
            file.forget_plaintext();
        }
    }
}

/// Keeps a node open.
pub struct Opened {
    pub node: Arc<Node>,
    pub file: Arc<OpenFile>,
}

impl Opened {
    pub fn new(node: &Arc<Node>) -> Self {
        let mut state = node.state.lock();
        state.users += 1;
        Self { node: node.clone(), file: state.open.get_or_insert_default().clone() }
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        let mut state = self.node.state.lock();
        state.users -= 1;
        if state.users == 0 {
            state.open = None;
            if !state.links.is_empty() {
                state.descriptor = None;
            }
        }
    }
}

impl Call<'_> {
    fn fresh<'c>(&self, content: &'c Content) -> Option<&'c PagedFile> {
        let (file, since) = content.loaded.as_ref()?;
        (!self.mount.policy.outside_changes || file.is_unsettled() || since.elapsed() < FRESH_FOR).then_some(file)
    }

    pub fn load<'c>(&self, opened: &Opened, content: &'c mut Content, fd: &OwnedFd) -> Result<&'c mut PagedFile> {
        if self.fresh(content).is_none() {
            let file = self.tree.load(fd)?;
            let is_damaged = file.has_damaged_end();
            content.loaded = Some((file, Instant::now()));
            if is_damaged {
                self.mend(opened, content, fd)?;
            }
        }
        Ok(&mut content.loaded.as_mut().expect("just loaded").0)
    }

    /// Runs `work` on the file, once more if it meets something that a crash left and that can be mended.
    pub fn changing<T>(&self, opened: &Opened, work: impl Fn(&OwnedFd, &mut PagedFile) -> Result<T>) -> Result<T> {
        let fd = self.descriptor(&opened.node, Access::Write)?;
        self.exclusively(opened, opened.file.content.write(), &fd, work)
    }

    /// What is there need not be read, or even be readable.
    pub fn empty(&self, opened: &Opened) -> Result<()> {
        let fd = self.descriptor(&opened.node, Access::Write)?;
        let (mut content, mut file) = (opened.file.content.write(), PagedFile::empty());
        self.tree.set_size(&fd, &mut file, Offset(0))?;
        content.loaded = Some((file, Instant::now()));
        Ok(())
    }

    /// As [`Call::changing`], beside other readers.
    pub fn reading<T>(&self, opened: &Opened, mut work: impl FnMut(&OwnedFd, &PagedFile) -> Result<T>) -> Result<T> {
        let fd = self.descriptor(&opened.node, Access::Read)?;
        let shared = self.fresh(&opened.file.content.read()).map(|file| work(&fd, file));
        match shared {
            None | Some(Err(Fault::DamagedPage(_))) => {
                let mut content = opened.file.content.write();
                if self.mount.policy.outside_changes {
                    content.loaded.take_if(|(file, _)| !file.is_unsettled());
                }
                self.exclusively(opened, content, &fd, |fd, file| work(fd, file))
            }
            Some(result) => result,
        }
    }

    fn exclusively<T>(
        &self,
        opened: &Opened,
        mut content: RwLockWriteGuard<Content>,
        fd: &OwnedFd,
        mut work: impl FnMut(&OwnedFd, &mut PagedFile) -> Result<T>,
    ) -> Result<T> {
        let mut result = work(fd, self.load(opened, &mut content, fd)?);
        if matches!(result, Err(Fault::DamagedPage(_))) && self.mend(opened, &mut content, fd)? {
            result = work(fd, self.load(opened, &mut content, fd)?);
        }
        if let Err(fault @ Fault::DamagedPage(_)) = &result
            && !std::mem::replace(&mut content.reported_damage, true)
        {
            super::call::log_damage(opened.node.id, fault);
        }
        result
    }
}

//! Mending after a crash: at once for a file that is used, and in the background for the rest.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use names::{Escaped, PlainName};
use page_cache::Mend;
use rustix::io::Errno;
use vault::{Attr, Fault, Listed, Result};

use super::call::Call;
use super::descriptors::Access;
use super::node::Node;
use super::opened::{Content, Opened};
use super::{Mount, View};

const MAX_LISTED: usize = 1000;
/// A rename can carry a file past the scan. If that keeps happening, the marker stays for the next mount.
const MAX_SCANS: u32 = 5;

impl Call<'_> {
    /// Whether anything changed. Without a dead mount's marker nothing does: the disagreement is then damage.
    pub fn mend(&self, opened: &Opened, content: &mut Content, fd: &OwnedFd) -> Result<bool> {
        if !self.tree.is_recovering() || content.surveyed {
            return Ok(false);
        }
        // Not under the node's lock: reading a large file whole must not hold up its `stat` or rename.
        let link = opened.node.state.lock().links.current().map(|link| (link.parent.clone(), link.name.clone()));
        let mended = match &link {
            Some((parent, name)) => self.with_dir(parent, |dir| self.tree.mend(fd, Some((dir.fd, name)), Mend::Crash)),
            None => self.tree.mend(fd, None, Mend::Crash),
        }?;
        content.surveyed = true;
        let Some(file) = mended else { return Ok(false) };
        content.loaded = Some((file, Instant::now()));
        self.mount.kernel().forget_attributes(opened.node.id);
        let path = Escaped::path(&self.plain_path(&opened.node)).to_string();
        let mut listed = self.view.mended.lock();
        if listed.len() < MAX_LISTED && !listed.contains(&path) {
            log::warn!("inode {}: mended after a crash; `cryptfs status` names it", opened.node.id.0);
            listed.push(path);
        }
        Ok(true)
    }

    fn plain_path(&self, node: &Arc<Node>) -> PathBuf {
        let name_of = |node: Arc<Node>| -> Option<PlainName> {
            let (parent, backing) =
                node.state.lock().links.current().map(|link| (link.parent.clone(), link.name.clone()))?;
            self.with_dir(&parent, |dir| dir.plain_name(&backing)).ok()?
        };
        let names: Vec<_> = node.lineage().filter_map(name_of).collect();
        names.iter().rev().map(PlainName::as_os_str).collect()
    }

    /// Counts a lookup, even in a directory that its owner may not search. The node then keeps a descriptor.
    fn reach(&self, parent: &Arc<Node>, listed: &Listed) -> Result<(Arc<Node>, Attr)> {
        match self.register_listed(parent, listed) {
            Err(Fault::Os(Errno::ACCESS)) => self.with_dir(parent, |dir| {
                let _entries = parent.directory.as_ref().map(|directory| directory.entries.read());
                let fd = dir.pin_regardless(&listed.backing)?;
                let attr = self.tree.entry(fd.as_fd(), None).attr()?;
                let (node, _) = self.view.nodes.register(Some((parent, &listed.backing)), &attr)?;
                self.adopt(&node, fd, Access::Path);
                Ok((node, attr))
            }),
            registered => registered.map(|(node, _, attr)| (node, attr)),
        }
    }

    fn scan_file(&self, node: &Arc<Node>, attr: &Attr) -> Result<()> {
        let opened = Opened::new(node);
        let fd = self.descriptor(node, Access::Read)?;
        let mut content = opened.file.content.write();
        self.load(&opened, &mut content, &fd)?;
        if self.tree.may_have_crashed(attr) {
            self.mend(&opened, &mut content, &fd)?;
        }
        Ok(())
    }
}

impl Mount {
    pub fn start_recovery(self: &Arc<Self>, view: &Arc<View>) {
        if self.policy.read_only || !view.tree().is_some_and(|tree| tree.is_recovering()) {
            return;
        }
        log::warn!("the last mount did not end cleanly; checking every file");
        let (mount, view) = (self.clone(), view.clone());
        std::thread::spawn(move || {
            for attempt in 0..MAX_SCANS {
                let renames = view.renames.load(Ordering::SeqCst);
                let scanned = mount.scan(&view);
                if scanned.is_ok() && view.renames.load(Ordering::SeqCst) != renames {
                    std::thread::sleep(Duration::from_secs(4u64.pow(attempt)));
                    continue;
                }
                return match scanned.and_then(|()| mount.step(&view, |call| call.tree.finish_recovery())) {
                    Ok(()) => log::info!("every file has been checked"),
                    Err(fault) => log::warn!("the check stopped ({fault}), and starts again with the next unlock"),
                };
            }
        });
    }

    /// The key is borrowed for one step at a time, so that a lock need not wait for the scan.
    fn step<T>(&self, view: &Arc<View>, work: impl FnOnce(&Call) -> Result<T>) -> Result<T> {
        let tree = view.tree().ok_or(Errno::NOKEY)?;
        work(&Call::internal(self, view, &tree))
    }

    /// Goes through the same nodes as programs do, so that it never mends a file under a writer's hands.
    fn scan(&self, view: &Arc<View>) -> Result<()> {
        let (mut pending, mut outcome) = (vec![view.root.clone()], Ok(()));
        let mut note = |result: Result<()>| match result {
            Ok(()) | Err(Fault::Os(Errno::NOENT | Errno::STALE)) => {}
            Err(fault) => outcome = Err(fault),
        };
        while let Some(dir) = pending.pop() {
            let listing = self.step(view, |call| call.with_dir(&dir, |dir| dir.list()));
            let entries = listing.map(|listing| listing.entries).map_err(|fault| note(Err(fault))).unwrap_or_default();
            for listed in entries.iter().filter(|listed| listed.kind.is_dir() || listed.kind.is_file()) {
                note(self.step(view, |call| {
                    let (node, attr) = call.reach(&dir, listed)?;
                    if node.kind.is_dir() {
                        pending.push(node);
                        return Ok(());
                    }
                    let scanned = call.scan_file(&node, &attr);
                    view.nodes.forget(node.id, 1);
                    scanned
                }));
            }
            view.nodes.forget(dir.id, 1);
        }
        outcome
    }
}

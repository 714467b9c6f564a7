//! Listing a whole source before anything is done to it.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use names::{BackingName, PlainName};
use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{Access, Mode};
use rustix::process::geteuid;
use vault::{Attr, Dir, DirIndex, Found};

use crate::end::End;
use crate::tally::Tally;
use crate::{Cause, Problem};

/// A position in [`Scan::folders`].
pub(crate) type FolderId = usize;
pub(crate) const TOP: FolderId = 0;

pub(crate) struct Name {
    pub folder: FolderId,
    pub plain: PlainName,
    pub backing: BackingName,
}

pub(crate) struct Folder {
    /// `None` for the top.
    pub name: Option<Name>,
    pub attr: Attr,
    index: DirIndex,
}

/// Anything but a directory, with all its hard links.
pub(crate) struct Node {
    pub names: Vec<Name>,
    pub attr: Attr,
}

/// Nodes with hard links, by device, inode, size and time: some FUSE file systems give two files one inode number.
type Linked = HashMap<(u64, u64, u64, i64, i64), usize>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Manner {
    /// Nothing about the source changes, so what its modes forbid is reported.
    HandsOff,
    /// The owner is lent the permissions that reading takes.
    Insist,
}

pub(crate) struct Scan<'a> {
    pub end: End<'a>,
    pub manner: Manner,
    pub tally: &'a Tally<'a>,
    pub folders: Vec<Folder>,
    /// The folders below the top, by depth.
    pub levels: Vec<Range<FolderId>>,
    pub nodes: Vec<Node>,
    /// It is encrypted and half converted, so its entries can be reached only in the store.
    pub is_unmountable: bool,
    /// Folders whose modes are put back at the end, parents first.
    lent: Mutex<Vec<(FolderId, Mode)>>,
}

impl<'a> Scan<'a> {
    fn empty(end: End<'a>, manner: Manner, tally: &'a Tally) -> Result<Self, vault::Fault> {
        let top = Folder { name: None, attr: end.itself().attr()?, index: end.new_index() };
        Ok(Self {
            end,
            manner,
            tally,
            folders: vec![top],
            levels: vec![],
            nodes: vec![],
            is_unmountable: false,
            lent: Mutex::default(),
        })
    }

    /// One entry of the top, which is to be called `plain`.
    pub fn one(end: End<'a>, manner: Manner, tally: &'a Tally, plain: PlainName, found: Found) -> vault::Result<Self> {
        let mut scan = Self::empty(end, manner, tally)?;
        scan.nodes.push(Node { names: vec![Name { folder: TOP, plain, backing: found.backing }], attr: found.attr });
        Ok(scan)
    }

    /// The entries of the top, without what is in its directories.
    pub fn top(end: End<'a>, manner: Manner, tally: &'a Tally) -> vault::Result<Self> {
        let mut scan = Self::empty(end, manner, tally)?;
        scan.descend(TOP..1, &mut Linked::new(), |_| true);
        Ok(scan)
    }

    /// Everything below the top, but for the names there that `wanted` turns down.
    pub fn all(end: End<'a>, manner: Manner, tally: &'a Tally, wanted: impl Fn(&Name) -> bool) -> vault::Result<Self> {
        let mut scan = Self::empty(end, manner, tally)?;
        let (mut level, mut linked) = (TOP..1, Linked::new());
        while !level.is_empty() {
            level = scan.descend(level, &mut linked, |name| name.folder != TOP || wanted(name));
        }
        Ok(scan)
    }

    /// Lists the folders of one level, and returns the next.
    fn descend(
        &mut self,
        level: Range<FolderId>,
        linked: &mut Linked,
        wanted: impl Fn(&Name) -> bool,
    ) -> Range<FolderId> {
        let list = |id| self.list(id).map_err(|cause| self.fail_folder(id, cause)).unwrap_or_default();
        let listings: Vec<_> = level.clone().into_par_iter().map(list).collect();
        for (name, attr) in listings.into_iter().flatten().filter(|(name, _)| wanted(name)) {
            if attr.kind.is_dir() {
                let index = self.end.tree.index(Some(&name.backing));
                self.folders.push(Folder { name: Some(name), attr, index });
                continue;
            }
            let inode = (attr.dev, attr.ino, attr.size.0, attr.mtime.tv_sec, attr.mtime.tv_nsec as _);
            let next = self.nodes.len();
            match self.nodes.get_mut(if attr.nlink > 1 { *linked.entry(inode).or_insert(next) } else { next }) {
                Some(node) => node.names.push(name),
                None => self.nodes.push(Node { names: vec![name], attr }),
            }
        }
        self.levels.push(level.end..self.folders.len());
        level.end..self.folders.len()
    }

    fn list(&self, folder: FolderId) -> Result<Vec<(Name, Attr)>, Cause> {
        let mode = self.folders[folder].attr.mode;
        if self.manner == Manner::Insist && self.widen(folder, Mode::RUSR | Mode::XUSR) {
            self.lent.lock().push((folder, mode));
        }
        self.in_folder(folder, |dir| {
            if !mode.contains(Mode::RUSR | Mode::XUSR) {
                dir.itself().permits(Access::READ_OK | Access::EXEC_OK)?;
            }
            let listing = dir.list()?;
            for name in &listing.foreign {
                let stored = Some(self.stored_path(folder, name));
                self.tally.fail(Problem { path: self.folder_path(folder), cause: Cause::Foreign, stored });
            }
            let described = listing.entries.into_iter().filter_map(|listed| {
                let name = Name { folder, plain: listed.name, backing: listed.backing };
                let attr = dir.entry(&name.backing).attr().map_err(|fault| self.fail(&name, fault.into())).ok()?;
                Some((name, attr))
            });
            Ok(described.collect())
        })
    }

    /// Gives a folder's owner `bits`. False if that was needless or impossible.
    fn widen(&self, folder: FolderId, bits: Mode) -> bool {
        let mode = self.folders[folder].attr.mode;
        !mode.contains(bits) && !geteuid().is_root() && self.set_mode(folder, mode | bits).is_ok()
    }

    fn set_mode(&self, folder: FolderId, mode: Mode) -> Result<(), Cause> {
        match folder {
            TOP => Ok(self.end.itself().set_mode(mode)?),
            _ => self.in_folder(folder, |dir| Ok(dir.itself().set_mode(mode)?)),
        }
    }

    /// The folders that lead from the top to `folder`, with their names.
    pub fn route(&self, folder: FolderId) -> impl Iterator<Item = (FolderId, &Name)> {
        let step = |id: FolderId| self.folders[id].name.as_ref().map(|name| (id, name));
        std::iter::successors(step(folder), |(_, name)| step(name.folder)).collect::<Vec<_>>().into_iter().rev()
    }

    pub fn in_folder<T>(&self, folder: FolderId, work: impl FnOnce(Dir) -> Result<T, Cause>) -> Result<T, Cause> {
        let fd = self.end.open(self.route(folder).map(|(_, name)| &name.backing))?;
        work(Dir { tree: self.end.tree, fd: fd.as_fd(), index: &self.folders[folder].index })
    }

    pub fn folder_path(&self, folder: FolderId) -> PathBuf {
        self.route(folder).map(|(_, name)| name.plain.as_os_str()).collect()
    }

    pub fn path(&self, name: &Name) -> PathBuf {
        self.folder_path(name.folder).join(name.plain.as_os_str())
    }

    fn stored_path(&self, folder: FolderId, name: &BackingName) -> PathBuf {
        let steps = self.route(folder).map(|(_, name)| &name.backing).chain([name]);
        steps.map(|step| OsStr::from_bytes(step.as_bytes())).collect()
    }

    pub fn fail(&self, name: &Name, cause: Cause) {
        let stored = (cause.is_damage() || self.is_unmountable).then(|| self.stored_path(name.folder, &name.backing));
        self.tally.fail(Problem { path: self.path(name), cause, stored });
    }

    pub fn fail_node(&self, node: &Node, cause: Cause) {
        node.names.iter().for_each(|name| self.fail(name, cause.clone()));
    }

    pub fn fail_folder(&self, folder: FolderId, cause: Cause) {
        match &self.folders[folder].name {
            Some(name) => self.fail(name, cause),
            None => self.tally.fail(Problem::new("", cause)),
        }
    }

    pub fn note(&self, name: &Name, cause: Cause) {
        self.tally.note(Problem::new(self.path(name), cause));
    }

    pub fn bytes(&self) -> u64 {
        self.nodes.iter().fold(0, |total, node| total.saturating_add(node.bytes()))
    }

    /// Calls `work` for each folder below the top, after all the folders in it.
    pub fn deepest_first(&self, work: impl Fn(FolderId) -> Result<(), Cause> + Sync) {
        for level in self.levels.iter().rev() {
            level.clone().into_par_iter().for_each(|id| work(id).unwrap_or_else(|cause| self.fail_folder(id, cause)));
        }
    }

    pub fn remove(&self, name: &Name, attr: Attr) -> Result<(), Cause> {
        self.in_folder(name.folder, |dir| Ok(dir.remove(&name.plain, &Found { backing: name.backing.clone(), attr })?))
    }

    /// Lets the owner remove entries from every folder, for good.
    pub fn make_writable(&self) {
        self.lent.lock().clear();
        (0..self.folders.len()).for_each(|folder| _ = self.widen(folder, Mode::RWXU));
    }

    /// Removes the folders below the top, which must be empty.
    pub fn remove_folders(&self) {
        self.deepest_first(|id| {
            self.folders[id].name.iter().try_for_each(|name| self.remove(name, self.folders[id].attr))
        });
    }
}

impl Node {
    /// What it takes on the disk.
    pub fn room(&self) -> u64 {
        self.attr.blocks.saturating_mul(512)
    }

    pub fn bytes(&self) -> u64 {
        if self.attr.kind.is_file() { self.attr.size.0 } else { 0 }
    }
}

impl Drop for Scan<'_> {
    fn drop(&mut self) {
        let lent = std::mem::take(self.lent.get_mut());
        lent.into_iter().rev().for_each(|(folder, mode)| _ = self.set_mode(folder, mode));
    }
}

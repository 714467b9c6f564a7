//! One end of a transfer: a directory in a vault's tree, or a plain one.

use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Component, Path};

use cipher::{Key, Suite};
use names::{BackingName, PlainName};
use rustix::fs::{self, Mode, OFlags};
use vault::{Dir, DirIndex, Entry, Fault, Found, Tree, TreeOptions, Vault, sys};

use crate::{Cause, Error, Problem};

/// Leaves room for one more name within `PATH_MAX`.
const LONGEST_STRIDE: usize = 3800;

pub(crate) struct End<'a> {
    pub tree: &'a Tree,
    top: OwnedFd,
    /// The top's own name, unless it is the tree's root.
    name: Option<BackingName>,
    index: DirIndex,
}

/// A plain directory as a tree.
pub(crate) fn plain_tree(dir: &Vault) -> Result<Tree, Error> {
    let key = Key::identity().map_err(vault::Error::from)?;
    Ok(dir.tree(key, TreeOptions { writable: true, outside_changes: false })?)
}

pub(crate) fn is_plain(tree: &Tree) -> bool {
    tree.key().suite() == Suite::Identity
}

impl<'a> End<'a> {
    pub fn new(tree: &'a Tree, top: OwnedFd, name: Option<BackingName>) -> Self {
        Self { tree, top, index: tree.index(name.as_ref()), name }
    }

    pub fn root(tree: &'a Tree) -> Result<Self, Fault> {
        Ok(Self::new(tree, tree.root().pin()?, None))
    }

    pub fn is_vault_root(&self) -> bool {
        self.name.is_none() && !is_plain(self.tree)
    }

    pub fn dir(&self) -> Dir<'_> {
        Dir { tree: self.tree, fd: self.top.as_fd(), index: &self.index }
    }

    pub fn itself(&self) -> Entry<'_> {
        self.dir().itself()
    }

    pub fn new_index(&self) -> DirIndex {
        self.tree.index(self.name.as_ref())
    }

    pub fn enter(&self, found: Found) -> Result<Self, Cause> {
        if found.attr.kind.is_symlink() {
            return Err(Cause::Symlink(self.dir().entry(&found.backing).target()?));
        }
        Ok(Self::new(self.tree, sys::open_dir(&self.top, found.backing.as_c_str())?, Some(found.backing)))
    }

    /// The directory at the end of `steps`, through no symlink or mount. Opening it anew for each use, in place of
    /// holding every directory on the way, keeps the number of descriptors apart from the depth.
    pub fn open<'n>(&self, steps: impl Iterator<Item = &'n BackingName>) -> rustix::io::Result<OwnedFd> {
        let stride = |from: &Option<OwnedFd>, path: Vec<u8>| {
            sys::open_dir(from.as_ref().unwrap_or(&self.top), &CString::new(path).expect("names hold no NUL"))
        };
        let (mut reached, mut path) = (None, b".".to_vec());
        for step in steps {
            if path.len() > LONGEST_STRIDE {
                reached = Some(stride(&reached, std::mem::replace(&mut path, b".".to_vec()))?);
            }
            path.push(b'/');
            path.extend(step.as_bytes());
        }
        stride(&reached, path)
    }

    /// Follows `path` in a tree as far as its last name. With `create`, missing directories on the way are made.
    pub fn resolve(tree: &'a Tree, path: &Path, create: bool) -> Result<(Self, Option<PlainName>), Problem> {
        let (mut end, mut last) = (Self::root(tree).map_err(|fault| Problem::new(path, fault))?, None::<PlainName>);
        let mut walked = std::path::PathBuf::new();
        if path.components().any(|component| component == Component::ParentDir) {
            return Err(Problem::new(path, Cause::Climbs));
        }
        for component in path.components() {
            let Component::Normal(name) = component else { continue };
            let name = PlainName::new(name.as_encoded_bytes()).map_err(|bad| Problem::new(path, Fault::from(bad)))?;
            if let Some(step) = last.replace(name) {
                walked.push(step.as_os_str());
                end = end.step(&step, create).map_err(|cause| Problem::new(&walked, cause))?;
            }
        }
        Ok((end, last))
    }

    pub fn step(&self, name: &PlainName, create: bool) -> Result<Self, Cause> {
        match self.dir().find(name)? {
            Some(found) => self.enter(found),
            None if !create => Err(Cause::Missing),
            None if self.is_vault_root() && vault::is_reserved(name.as_bytes()) => Err(Cause::Reserved),
            None => {
                self.dir().make_dir(name, Mode::from(0o777))?;
                self.step(name, false)
            }
        }
    }
}

/// Whether the directory `inner` is `outer` or lies below it, whatever symlinks led to either.
pub(crate) fn is_within(inner: BorrowedFd, outer: BorrowedFd) -> rustix::io::Result<bool> {
    let identify = |fd: BorrowedFd| sys::stat(fd, c"").map(|stat| (stat.st_dev, stat.st_ino));
    let up = |fd: BorrowedFd| fs::openat(fd, c"..", OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    let (wanted, mut current, mut held) = (identify(outer)?, identify(inner)?, None::<OwnedFd>);
    while current != wanted {
        // No path leads down through a directory that cannot be searched.
        let Ok(parent) = up(held.as_ref().map_or(inner, AsFd::as_fd)) else { return Ok(false) };
        let above = identify(parent.as_fd())?;
        if above == current {
            return Ok(false);
        }
        (current, held) = (above, Some(parent));
    }
    Ok(true)
}

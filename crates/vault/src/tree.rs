//! One key's tree.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use cipher::{Key, Suite};
use names::{BackingName, Names};
use page_cache::Buffer;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::layout::tree_name;
use crate::marker::{self, Markers};
use crate::{DirIndex, Entry, Error, Result, Vault, sys};

#[derive(Debug, Clone, Copy, Default)]
pub struct TreeOptions {
    pub writable: bool,
    /// Something else may write the store while the tree is open.
    pub outside_changes: bool,
}

pub struct Tree {
    pub(crate) key: Key,
    pub(crate) vault: Vault,
    pub(crate) options: TreeOptions,
    pub(crate) markers: Markers,
    root: OwnedFd,
    follows_a_crash: bool,
    /// Idle buffers. They hold plaintext, so they go with the tree and not with a thread.
    buffers: Mutex<Vec<Buffer>>,
    /// How many names did not authenticate, by the inode of their directory.
    pub(crate) foreign: Mutex<HashMap<u64, usize>>,
    /// Counts the copies that mending has made. Each outdates what was learned about some directory.
    pub(crate) rescues: AtomicU64,
}

/// What is left of a tree whose key is wiped.
#[must_use = "the store is not synced until `finish`"]
pub struct Closing {
    vault: Vault,
    marker: Option<BackingName>,
    /// Renames, deletions and the suites without markers need the sync too.
    was_writable: bool,
}

impl Closing {
    /// Syncs the store and removes the tree's marker.
    pub fn finish(self) -> Result<()> {
        if self.was_writable { marker::sync_and_remove(&self.vault, self.marker.as_slice()) } else { Ok(()) }
    }
}

impl Vault {
    /// A writable tree needs [`Vault::lock`] held.
    pub fn tree(&self, key: Key, options: TreeOptions) -> Result<Tree, Error> {
        let root = match key.suite() {
            Suite::Cryptfs1998 | Suite::Identity => sys::open_dir(self, c".")?,
            _ => match sys::open_dir(self.data_dir()?, tree_name(key.id()).as_c_str()) {
                Err(Errno::NOENT) => return Err(Error::OtherKey(key.id())),
                root => root?,
            },
        };
        let markers = if key.suite().layout().is_sealed() { Markers::find(self, &key)? } else { Markers::none() };
        Ok(Tree {
            key,
            vault: self.reopen()?,
            options,
            follows_a_crash: markers.suspect_since().is_some(),
            markers,
            root,
            buffers: Mutex::default(),
            foreign: Mutex::default(),
            rescues: AtomicU64::new(0),
        })
    }
}

impl Tree {
    pub fn key(&self) -> &Key {
        &self.key
    }

    pub fn names(&self) -> Names<'_> {
        Names(&self.key)
    }

    pub fn options(&self) -> TreeOptions {
        self.options
    }

    pub fn root_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }

    pub fn root(&self) -> Entry<'_> {
        self.entry(self.root_fd(), None)
    }

    /// The entry `name` in the directory `fd`, or without a name, whatever `fd` refers to.
    pub fn entry<'a>(&'a self, fd: BorrowedFd<'a>, name: Option<&'a BackingName>) -> Entry<'a> {
        Entry { tree: self, fd, name: name.map_or(c"", BackingName::as_c_str) }
    }

    /// An index for the existing directory `name`, or for the root.
    pub fn index(&self, name: Option<&BackingName>) -> DirIndex {
        DirIndex::unlisted(self.names().derived_tag(name))
    }

    /// An index for a directory that has just been made.
    pub fn empty_index(&self, name: &BackingName) -> DirIndex {
        DirIndex::empty(self.names().derived_tag(Some(name)))
    }

    pub fn with_buffer<T>(&self, work: impl FnOnce(&mut Buffer) -> T) -> T {
        let mut buffer = self.buffers.lock().pop().unwrap_or_default();
        let result = work(&mut buffer);
        self.buffers.lock().push(buffer);
        result
    }

    /// How many names in the directories listed so far did not authenticate.
    pub fn foreign_names(&self) -> usize {
        self.foreign.lock().values().sum()
    }

    /// Whether a dead mount's marker was there when the tree was opened.
    pub fn follows_a_crash(&self) -> bool {
        self.follows_a_crash
    }

    /// Whether a crash may have left files that need mending.
    pub fn is_recovering(&self) -> bool {
        self.markers.suspect_since().is_some()
    }

    /// To be called when [`Tree::mend`] has seen every file.
    pub fn finish_recovery(&self) -> Result<()> {
        self.markers.clear_dead(&self.vault)
    }

    /// Wipes the key and every plaintext buffer. A tree that is merely dropped leaves its marker, as a crash does.
    pub fn close(self) -> Closing {
        Closing { vault: self.vault, marker: self.markers.into_own(), was_writable: self.options.writable }
    }
}

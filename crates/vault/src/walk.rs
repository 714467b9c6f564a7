//! Visiting every entry of a tree on all cores.

use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use names::BackingName;
use rayon::prelude::*;
use rustix::fs::Mode;
use rustix::io::Errno;

use crate::{Dir, DirIndex, Fault, Listed, Result, Tree, Widened};

/// Deeper directories are reported, not entered: each level holds a descriptor.
pub const MAX_DEPTH: usize = 4096;

pub enum Visit<'a> {
    Entry {
        dir: Dir<'a>,
        listed: &'a Listed,
    },
    /// A name in the directory at the path that does not authenticate.
    Foreign(&'a BackingName),
    /// The directory at the path could not be listed.
    Unlisted(Fault),
}

struct Level {
    /// Dropped when everything below has been visited.
    _widened: Option<Widened>,
    fd: OwnedFd,
    index: DirIndex,
    path: PathBuf,
    depth: usize,
}

impl Tree {
    /// Calls `visit` with the plain path of each entry, a directory before what is in it.
    pub fn walk(&self, visit: &(impl Fn(&Path, Visit) + Sync)) {
        rayon::scope(|scope| self.descend(scope, None, visit));
    }

    fn descend<'s>(
        &'s self,
        scope: &rayon::Scope<'s>,
        from: Option<(Arc<Level>, Listed)>,
        visit: &'s (impl Fn(&Path, Visit) + Sync),
    ) {
        let path =
            from.as_ref().map_or_else(PathBuf::new, |(parent, listed)| parent.path.join(listed.name.as_os_str()));
        let enter = || -> Result<_> {
            let (fd, name, depth) = match &from {
                Some((parent, _)) if parent.depth == MAX_DEPTH => return Err(Errno::LOOP.into()),
                Some((parent, listed)) => (parent.fd.as_fd(), Some(&listed.backing), parent.depth + 1),
                None => (self.root_fd(), None, 0),
            };
            let fd = self.entry(fd, name).pin()?;
            let _widened = Widened::new(fd.as_fd(), Mode::RUSR | Mode::XUSR);
            let level = Level { _widened, fd, index: self.index(name), path: path.clone(), depth };
            Ok((Dir { tree: self, fd: level.fd.as_fd(), index: &level.index }.list()?, Arc::new(level)))
        };
        let (listing, level) = match enter() {
            Ok(entered) => entered,
            Err(fault) => return visit(&path, Visit::Unlisted(fault)),
        };
        drop(from);
        let dir = Dir { tree: self, fd: level.fd.as_fd(), index: &level.index };
        listing.foreign.iter().for_each(|name| visit(&path, Visit::Foreign(name)));
        listing
            .entries
            .par_iter()
            .for_each(|listed| visit(&path.join(listed.name.as_os_str()), Visit::Entry { dir, listed }));
        for listed in listing.entries.into_iter().filter(|listed| listed.kind.is_dir()) {
            let parent = level.clone();
            scope.spawn(move |scope| self.descend(scope, Some((parent, listed)), visit));
        }
    }
}

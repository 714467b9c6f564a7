//! Reproducing a scanned tree at a destination: directories first, then files, then the directories' metadata.

use std::os::fd::AsFd;

use names::{BackingName, PlainName};
use rayon::prelude::*;
use rustix::fs::Mode;
use rustix::io::Errno;
use vault::{Attr, DATA_DIR, Dir, DirIndex, Found, Medium, sys};

use crate::end::{End, is_plain};
use crate::original::{DEFAULT_ACL, Habits, Metadata, Original};
use crate::scan::{FolderId, Name, Node, Scan, TOP};
use crate::{Cause, Progress, Stage};

/// A folder's counterpart at the destination.
struct Twin {
    /// `None` for the top.
    backing: Option<BackingName>,
    index: DirIndex,
    /// It was made just now, so no name in it is taken.
    fresh: bool,
    passes_on_acls: bool,
}

/// Where a node's names stand at the destination.
#[derive(Default)]
pub(crate) struct Landing {
    /// Entries that already hold what the node holds.
    pub present: Vec<(FolderId, Found)>,
    pub missing: Vec<(FolderId, PlainName)>,
}

pub(crate) struct Copier<'a> {
    pub scan: &'a Scan<'a>,
    pub to: End<'a>,
    pub remote: bool,
    /// A directory at the destination that must not be entered. With one, no other vault is entered either.
    off_limits: Option<Attr>,
    /// By folder. `None` where it could not be made.
    twins: Vec<Option<Twin>>,
}

impl<'a> Copier<'a> {
    /// Makes the directories, open to their owner alone until [`Copier::finish_folders`].
    pub fn new(scan: &'a Scan<'a>, to: End<'a>, off_limits: Option<Attr>) -> vault::Result<Self> {
        (scan.tally.progress)(Progress::Begun { stage: Stage::Copying, bytes: scan.bytes() });
        let passes_on_acls = to.itself().attribute(DEFAULT_ACL).is_ok();
        let top = Twin { backing: None, index: to.new_index(), fresh: false, passes_on_acls };
        let remote = Medium::of(to.dir().fd)?.remote;
        let mut copier = Self { scan, to, remote, off_limits, twins: vec![Some(top)] };
        for level in &scan.levels {
            let make = |id: FolderId| {
                let name = scan.folders[id].name.as_ref()?;
                copier.make_twin(id, name).map_err(|cause| scan.fail(name, cause)).ok()
            };
            let twins: Vec<_> = level.clone().into_par_iter().map(make).collect();
            copier.twins.extend(twins);
        }
        Ok(copier)
    }

    fn make_twin(&self, folder: FolderId, name: &Name) -> Result<Twin, Cause> {
        let (tree, parent) = (self.to.tree, self.twin(name.folder)?);
        let existing = self.find(name.folder, &name.plain)?;
        self.in_twin(name.folder, |dir| {
            let Some(Found { backing, attr }) = existing else {
                let backing = dir.make_dir(&name.plain, Mode::RWXU)?;
                let (index, passes_on_acls) = (tree.empty_index(&backing), parent.passes_on_acls);
                return Ok(Twin { backing: Some(backing), index, fresh: true, passes_on_acls });
            };
            if !attr.kind.is_dir() {
                return Err(Cause::Exists);
            }
            if self.off_limits.is_some_and(|other| (other.dev, other.ino) == (attr.dev, attr.ino)) {
                return Err(Cause::IsTheVault);
            }
            // A vault that is kept in the tree is ciphertext, and may join its own unfinished copy.
            if self.off_limits.is_some()
                && sys::open_dir(dir.fd, backing.as_c_str()).and_then(|twin| sys::open_dir(twin, DATA_DIR)).is_ok()
                && !self.is_a_vault(folder)?
            {
                return Err(Cause::IsAnotherVault);
            }
            let entry = dir.entry(&backing);
            if !attr.mode.contains(Mode::RWXU) {
                entry.set_mode(attr.mode | Mode::RWXU)?;
            }
            let (index, passes_on_acls) = (tree.index(Some(&backing)), entry.attribute(DEFAULT_ACL).is_ok());
            Ok(Twin { backing: Some(backing), index, fresh: false, passes_on_acls })
        })
    }

    fn is_a_vault(&self, folder: FolderId) -> Result<bool, Cause> {
        let data_dir = PlainName::new(DATA_DIR.to_bytes()).expect("a valid name");
        self.scan.in_folder(folder, |dir| Ok(dir.find(&data_dir)?.is_some()))
    }

    fn twin(&self, folder: FolderId) -> Result<&Twin, Cause> {
        self.twins[folder].as_ref().ok_or(Cause::NoDirectory)
    }

    pub fn in_twin<T>(&self, folder: FolderId, work: impl FnOnce(Dir) -> Result<T, Cause>) -> Result<T, Cause> {
        let index = &self.twin(folder)?.index;
        // A twin exists only below twins.
        let fd =
            self.to.open(self.scan.route(folder).filter_map(|(id, _)| self.twins[id].as_ref()?.backing.as_ref()))?;
        work(Dir { tree: self.to.tree, fd: fd.as_fd(), index })
    }

    fn find(&self, folder: FolderId, name: &PlainName) -> Result<Option<Found>, Cause> {
        if folder == TOP && self.to.is_vault_root() && vault::is_reserved(name.as_bytes()) {
            return Err(Cause::Reserved);
        }
        if self.twin(folder)?.fresh { Ok(None) } else { self.in_twin(folder, |dir| Ok(dir.find(name)?)) }
    }

    /// Fails if something else has one of the node's names.
    pub fn locate(&self, node: &Node, original: &Original) -> Result<Landing, Cause> {
        let mut landing = Landing::default();
        for name in &node.names {
            match self.locate_as(name.folder, name.plain.clone(), original, &mut landing) {
                // Of two stored entries with one name, the second is listed as a conflict only while the first is there.
                Err(Cause::Exists) if !is_plain(self.scan.end.tree) && !is_plain(self.to.tree) => {
                    let other = names::conflict_name(&name.plain, &name.backing, 0);
                    self.locate_as(name.folder, other, original, &mut landing)?
                }
                located => located?,
            }
        }
        Ok(landing)
    }

    fn locate_as(&self, at: FolderId, name: PlainName, original: &Original, into: &mut Landing) -> Result<(), Cause> {
        let Some(found) = self.find(at, &name)? else {
            into.missing.push((at, name));
            return Ok(());
        };
        let compared = into.present.iter().any(|(_, other)| other.attr == found.attr);
        if !compared && !self.in_twin(at, |dir| original.matches(dir, &found))? {
            return Err(Cause::Exists);
        }
        into.present.push((at, found));
        Ok(())
    }

    /// Makes each missing name a hard link to an entry that is present.
    pub fn link_missing(&self, landing: &mut Landing) -> Result<(), Cause> {
        for (folder, name) in &landing.missing {
            let (home, first) = &landing.present[0];
            let link = |from: Dir| self.in_twin(*folder, |dir| Ok(dir.link(name, from.entry(&first.backing))?));
            let linked = Found { backing: self.in_twin(*home, link)?, attr: first.attr };
            landing.present.push((*folder, linked));
        }
        Ok(())
    }

    pub fn copy_files(&self) {
        self.scan.nodes.par_iter().with_max_len(64).for_each(|node| {
            if !self.scan.tally.is_out_of_room() {
                // A destination that ignores letter case may have the name after all.
                let explain = |cause| if cause == Cause::Os(Errno::EXIST) { Cause::Exists } else { cause };
                self.copy_file(node).unwrap_or_else(|cause| self.scan.fail_node(node, explain(cause)));
            }
        });
    }

    fn copy_file(&self, node: &Node) -> Result<(), Cause> {
        let (tally, original) = (self.scan.tally, Original::open(self.scan, node)?);
        let mut landing = self.locate(node, &original)?;
        let already_there = landing.present.len() as u64;
        let applied;
        if already_there == 0 {
            let (folder, name) = landing.missing.remove(0);
            let habits =
                Habits { passes_on_acls: self.twin(folder)?.passes_on_acls, remote: self.remote, is_final: true };
            let made;
            (made, applied) = self.in_twin(folder, |dir| original.copy_into((dir, &name), habits, tally))?;
            landing.present.push((folder, made));
        } else {
            let (folder, found) = &landing.present[0];
            applied = self.in_twin(*folder, |dir| original.metadata.ensure_kept_by(dir.entry(&found.backing)));
            tally.advance(node.bytes());
        }
        self.link_missing(&mut landing)?;
        let mut summary = tally.summary();
        summary.files += node.names.len() as u64 - already_there;
        summary.bytes += if already_there == 0 { node.bytes() } else { 0 };
        summary.already_there += already_there;
        applied
    }

    /// Gives each directory below the top its metadata, which nothing after this disturbs.
    pub fn finish_folders(&self) {
        self.scan.deepest_first(|id| if self.twins[id].is_some() { self.finish_folder(id) } else { Ok(()) });
    }

    pub fn finish_folder(&self, folder: FolderId) -> Result<(), Cause> {
        let (attr, twin) = (self.scan.folders[folder].attr, self.twin(folder)?);
        let metadata = self.scan.in_folder(folder, |dir| Metadata::of(dir.tree, dir.fd, None, attr))?;
        self.in_twin(folder, |dir| metadata.apply(dir.itself(), twin.passes_on_acls || !twin.fresh, self.scan.tally))
    }
}

//! One entry of the source: reading it, making its like, and telling whether another entry is its like.

use std::os::fd::{AsFd, BorrowedFd};

use names::{Attribute, BackingName, PlainName};
use rustix::fs::{self, Access, FileType, Mode, XattrFlags};
use rustix::io::{Errno, retry_on_intr};
use vault::{Attr, Attributes, Dir, Entry, Fault, Found, Tree};

use crate::Cause;
use crate::content::Content;
use crate::end::is_plain;
use crate::scan::{Manner, Node, Scan};
use crate::tally::Tally;

pub(crate) const DEFAULT_ACL: &[u8] = b"system.posix_acl_default";
const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
/// The system gives each new file its own, so these are no part of what a user keeps.
const LABELS: [&[u8]; 6] =
    [b"security.selinux", b"security.SMACK64", b"security.ima", b"security.evm", b"system.nfs4_acl", b"btrfs."];
const PRIVATE: Mode = Mode::RUSR.union(Mode::WUSR);

/// What a directory does to the files that are made in it.
#[derive(Clone, Copy)]
pub(crate) struct Habits {
    /// It has a default ACL.
    pub passes_on_acls: bool,
    /// A failed write may show only in `fsync`, and `syncfs` may not reach the server.
    pub remote: bool,
    /// They stay there, and whoever finds one takes it to be whole.
    pub is_final: bool,
}

/// Owner, mode, times and extended attributes.
pub(crate) struct Metadata {
    pub attr: Attr,
    attributes: Vec<Attribute>,
    /// Why a copy will lack an attribute.
    shortfall: Option<Cause>,
}

impl Metadata {
    pub fn of(tree: &Tree, fd: BorrowedFd, name: Option<&BackingName>, attr: Attr) -> Result<Self, Cause> {
        let Attributes { intact: mut attributes, damaged, unstorable } = tree.entry(fd, name).attributes()?;
        let shortfall = match unstorable.into_iter().find(|name| !LABELS.iter().any(|label| name.starts_with(label))) {
            _ if !damaged.is_empty() => Some(Fault::DamagedAttribute.into()),
            Some(name) if is_plain(tree) => Some(Cause::UnstorableAttribute(name)),
            _ => None,
        };
        // An ACL sets the mode too, and may take away the right to set the others.
        attributes.sort_by_key(|(name, _)| vault::is_acl(name));
        Ok(Self { attr, attributes, shortfall })
    }

    pub fn ensure_whole(&self) -> Result<(), Cause> {
        self.shortfall.clone().map_or(Ok(()), Err)
    }

    /// Fails if a copy that an earlier run made fell short.
    pub fn ensure_kept_by(&self, copy: Entry) -> Result<(), Cause> {
        self.ensure_whole()?;
        let kept = if self.attributes.is_empty() { Vec::new() } else { copy.attributes()?.intact };
        let missing = self.attributes.iter().find(|(name, _)| kept.iter().all(|(other, _)| other != name));
        missing.map_or(Ok(()), |(name, _)| Err(Cause::AttributeMissing(name.clone())))
    }

    /// Sets all that it can, and returns the first failure. `has_acls` tells that `entry` may have some of its own.
    pub fn apply(&self, entry: Entry, has_acls: bool, tally: &Tally) -> Result<(), Cause> {
        let (attr, mut result) = (&self.attr, self.ensure_whole());
        let mode = self.apply_owner(entry, tally)?;
        if has_acls && !attr.kind.is_symlink() {
            // These fail where there is none.
            let _ = (entry.remove_attribute(ACCESS_ACL), entry.remove_attribute(DEFAULT_ACL));
        }
        for (name, value) in &self.attributes {
            let set = entry.set_attribute(name, value, XattrFlags::empty());
            result = result.and(set.map_err(|fault| Cause::AttributeRefused(name.clone(), fault)));
        }
        let mode_set = if attr.kind.is_symlink() { Ok(()) } else { entry.set_mode(mode) };
        result.and(mode_set.and(entry.set_times(&attr.times())).map_err(Cause::StampRefused))
    }

    /// Returns the mode, without a set-id bit that would now lend someone else's rights.
    fn apply_owner(&self, entry: Entry, tally: &Tally) -> Result<Mode, Cause> {
        let Attr { uid, gid, mut mode, .. } = self.attr;
        match entry.set_owner(Some(uid), Some(gid)) {
            Err(Fault::Os(Errno::PERM | Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS | Errno::ACCESS)) => {}
            set => return Ok(set.map(|()| mode)?),
        }
        let _ = entry.set_owner(None, Some(gid));
        let now = entry.attr()?;
        mode.set(Mode::SUID, mode.contains(Mode::SUID) && now.uid == uid);
        mode.set(Mode::SGID, mode.contains(Mode::SGID) && now.gid == gid);
        tally.summary().owners_changed += u64::from((now.uid, now.gid) != (uid, gid));
        Ok(mode)
    }
}

pub(crate) enum Payload<'a> {
    File(Content<'a>),
    Symlink(Vec<u8>),
    /// A FIFO, a socket or a device.
    Special,
}

impl<'a> Payload<'a> {
    /// What an entry holds, and its attributes as of opening it.
    pub fn open(tree: &'a Tree, entry: Entry, known: &Attr) -> Result<(Self, Attr), Cause> {
        let file = known.kind.is_file().then(|| entry.open_file(false)).transpose()?;
        let attr = file.as_ref().map_or(entry, |file| tree.entry(file.as_fd(), None)).attr()?;
        let payload = match file {
            _ if attr.kind != known.kind => return Err(Cause::Changed),
            Some(file) => Self::File(Content::open(tree, file, &attr)?),
            None if attr.kind.is_symlink() => Self::Symlink(entry.target()?),
            None => Self::Special,
        };
        Ok((payload, attr))
    }
}

/// A copy, and the outcome of giving it its metadata.
type Copied = Result<(Found, Result<(), Cause>), Cause>;

pub(crate) struct Original<'a> {
    tree: &'a Tree,
    pub payload: Payload<'a>,
    pub metadata: Metadata,
}

impl<'a> Original<'a> {
    pub fn open(scan: &Scan<'a>, node: &Node) -> Result<Self, Cause> {
        let (tree, name) = (scan.end.tree, &node.names[0]);
        scan.in_folder(name.folder, |dir| {
            let entry = dir.entry(&name.backing);
            if scan.manner == Manner::HandsOff && node.attr.kind.is_file() && !node.attr.mode.contains(Mode::RUSR) {
                entry.permits(Access::READ_OK)?;
            }
            let (mut payload, mut attr) = Payload::open(tree, entry, &node.attr)?;
            if node.names.len() > 1 && attr.ino != node.attr.ino {
                return Err(Cause::Changed);
            }
            // Reading a symlink moves this time, and it may have been read since the scan.
            attr.atime = node.attr.atime;
            let metadata = match &mut payload {
                Payload::File(content) => {
                    if content.mend((dir.fd, &name.backing), &attr)? {
                        scan.note(name, Cause::Mended);
                    }
                    Metadata::of(tree, content.file.as_fd(), None, attr)?
                }
                _ => Metadata::of(tree, dir.fd, Some(&name.backing), attr)?,
            };
            Ok(Self { tree, payload, metadata })
        })
    }

    /// After an error there is no copy.
    pub fn copy_into(&self, (dir, name): (Dir, &PlainName), habits: Habits, tally: &Tally) -> Copied {
        let attr = self.metadata.attr;
        let backing = match &self.payload {
            Payload::Symlink(target) => dir.make_symlink(name, target)?,
            Payload::Special => dir.make_node(name, attr.kind, PRIVATE, attr.rdev)?,
            Payload::File(content) => return self.copy_file(content, (dir, name), habits, tally),
        };
        let applied = self.metadata.apply(dir.entry(&backing), habits.passes_on_acls, tally);
        Ok((Found { backing, attr }, applied))
    }

    fn copy_file(&self, content: &Content, (dir, name): (Dir, &PlainName), habits: Habits, tally: &Tally) -> Copied {
        let attr = self.metadata.attr;
        let fill = |copy: &mut Content| {
            content.copy_to(copy, |bytes| tally.advance(bytes))?;
            ensure_unchanged(&attr, &self.tree.entry(content.file.as_fd(), None).attr()?)?;
            if habits.remote {
                retry_on_intr(|| fs::fsync(&copy.file))?;
            }
            Ok(self.metadata.apply(dir.tree.entry(copy.file.as_fd(), None), habits.passes_on_acls, tally))
        };
        // Where the store can, a file gets its name last, so that a kill leaves no part of one.
        if let Some(Ok(file)) = (habits.is_final && !habits.remote).then(|| dir.create_unnamed_file(PRIVATE)) {
            let mut copy = Content::create(dir.tree, file);
            let applied = fill(&mut copy)?;
            let backing = dir.link(name, dir.tree.entry(copy.file.as_fd(), None))?;
            return Ok((Found { backing, attr }, applied));
        }
        let (backing, file) = dir.create_file(name, PRIVATE)?;
        let made = Found { backing, attr };
        let applied =
            fill(&mut Content::create(dir.tree, file)).inspect_err(|_: &Cause| _ = dir.remove(name, &made))?;
        Ok((made, applied))
    }

    /// Whether `found` is of the same kind and holds the same.
    pub fn matches(&self, dir: Dir, found: &Found) -> Result<bool, Cause> {
        let (attr, entry) = (&self.metadata.attr, dir.entry(&found.backing));
        if found.attr.kind != attr.kind {
            return Ok(false);
        }
        let (other, other_attr) = match Payload::open(dir.tree, entry, &found.attr) {
            Err(Cause::Damaged(_)) => return Ok(false),
            other => other?,
        };
        let same = match (&self.payload, other) {
            (Payload::File(ours), Payload::File(theirs)) => ours.equals(&theirs)?,
            (Payload::Symlink(ours), Payload::Symlink(theirs)) => *ours == theirs,
            _ => attr.rdev == other_attr.rdev,
        };
        Ok(same)
    }

    /// Gives the metadata to an entry that has had other metadata before.
    pub fn reapply(&self, entry: Entry, tally: &Tally) -> Result<(), Cause> {
        if self.metadata.attr.kind != FileType::Symlink {
            entry.set_mode(PRIVATE)?;
        }
        self.metadata.apply(entry, true, tally)
    }
}

pub(crate) fn ensure_unchanged(before: &Attr, now: &Attr) -> Result<(), Cause> {
    // Opening a file that its owner may not read changes the mode and back, and with it this time.
    let ctime = |attr: &Attr| attr.mode.contains(Mode::RUSR).then_some(attr.ctime);
    let version = |attr: &Attr| (attr.kind, attr.size, attr.mtime, ctime(attr), attr.mode, attr.uid, attr.gid);
    if version(before) == version(now) { Ok(()) } else { Err(Cause::Changed) }
}

//! Copying a tree and removing its originals, so that a crash at any point leaves each file whole in one place.
//!
//! For each batch: copy into a directory of unnamed copies; sync; read each back and give it its names; sync; remove
//! the originals that have not changed. So an entry at the destination is always complete, and is never replaced.

use std::os::fd::{AsFd, OwnedFd};

use names::PlainName;
use rayon::prelude::*;
use rustix::fs::{self, Advice, AtFlags, RenameFlags};
use rustix::io::{Errno, retry_on_intr};
use vault::{Attr, Dir, DirIndex, Found, Vault, sys};

use crate::copier::{Copier, Landing};
use crate::end::is_plain;
use crate::original::{DEFAULT_ACL, Habits, Original, ensure_unchanged};
use crate::scan::{FolderId, Node, TOP};
use crate::writers::Writers;
use crate::{Cause, Error};

const BATCH_BYTES: u64 = 256 << 20;
/// What a copy may take beyond its original's blocks. It also bounds the number of files in a batch.
const BYTES_PER_FILE: u64 = 32 << 10;

/// A node on its way.
struct Move<'a> {
    node: &'a Node,
    /// The original as it was copied.
    version: Attr,
    landing: Landing,
    /// The copy, until it is named. `None` if an earlier run made it.
    unnamed: Option<(PlainName, Found)>,
    /// The names that this run gave to a copy of its own.
    named: Vec<(FolderId, PlainName)>,
}

struct Mover<'a> {
    copier: &'a Copier<'a>,
    vault: &'a Vault,
    incoming: OwnedFd,
    index: DirIndex,
}

/// Leaves the source's top empty and synced, or fails.
pub(crate) fn move_all(copier: &Copier, vault: &Vault) -> Result<(), Error> {
    let (scan, index) = (copier.scan, copier.to.tree.index(None));
    let mover = Mover { copier, vault, incoming: vault.incoming_dir()?, index };
    // This fails where there is none.
    let _ = mover.incoming().itself().remove_attribute(DEFAULT_ACL);
    scan.make_writable();
    let mut rest = &scan.nodes[..];
    while !rest.is_empty() && !scan.tally.is_out_of_room() {
        let batch;
        (batch, rest) = rest.split_at(mover.batch_len(rest)?);
        // Alone, and with the rest of its batch out of the way, a file may fit after all.
        for node in mover.move_batch(batch)? {
            if !scan.tally.is_out_of_room() && !mover.move_batch(std::slice::from_ref(node))?.is_empty() {
                scan.fail_node(node, Errno::NOSPC.into());
            }
        }
    }
    mover.clear_incoming()?;
    vault.remove_incoming_dir()?;
    scan.tally.verdict(Error::Stuck)?;

    copier.finish_folders();
    copier.finish_folder(TOP).unwrap_or_else(|cause| scan.fail_folder(TOP, cause));
    scan.tally.verdict(Error::Stuck)?;
    mover.sync()?;
    scan.remove_folders();
    scan.tally.verdict(Error::Stuck)?;
    mover.sync()
}

pub(crate) fn free_room(fd: impl AsFd) -> Result<u64, Errno> {
    let disk = fs::fstatvfs(fd)?;
    let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    // A store that does not know its size says that it has none.
    Ok(if disk.f_blocks == 0 { u64::MAX } else { blocks.saturating_mul(disk.f_frsize) })
}

impl Mover<'_> {
    fn incoming(&self) -> Dir<'_> {
        Dir { tree: self.copier.to.tree, fd: self.incoming.as_fd(), index: &self.index }
    }

    fn clear_incoming(&self) -> Result<(), Error> {
        for name in sys::names_in(&self.incoming)? {
            sys::remove(&self.incoming, name.as_c_str(), AtFlags::empty())?;
        }
        Ok(())
    }

    fn sync(&self) -> Result<(), Error> {
        Ok(retry_on_intr(|| fs::syncfs(self.vault))?)
    }

    /// At least one node, and no more than fill half of the free room.
    fn batch_len(&self, nodes: &[Node]) -> Result<usize, Error> {
        self.clear_incoming()?;
        let (limit, mut total) = (BATCH_BYTES.min(free_room(self.vault)? / 2), 0u64);
        let fits = |node: &&Node| {
            total = total.saturating_add(node.room()).saturating_add(BYTES_PER_FILE);
            total <= limit
        };
        Ok(nodes.iter().take_while(fits).count().max(1))
    }

    /// Returns the nodes for which there was no room.
    fn move_batch<'n>(&self, nodes: &'n [Node]) -> Result<Vec<&'n Node>, Error> {
        let scan = self.copier.scan;
        let staged: Vec<_> = nodes.par_iter().enumerate().map(|(number, node)| self.stage(number, node)).collect();
        let (mut moves, mut no_room) = (Vec::new(), Vec::new());
        for (node, staged) in nodes.iter().zip(staged) {
            match staged {
                Ok(staged) => moves.push(staged),
                Err(cause) if cause.is_lack_of_room() => no_room.push(node),
                Err(cause) => scan.fail_node(node, cause),
            }
        }
        self.sync()?;
        let publish = |one: &mut Move| self.publish(one).map_err(|cause| scan.fail_node(one.node, cause)).is_ok();
        let moves: Vec<_> = moves.into_par_iter().filter_map(|mut one| publish(&mut one).then_some(one)).collect();
        self.sync()?;
        let writers = Writers::of(scan);
        moves.par_iter().for_each(|one| {
            self.release(one, &writers).unwrap_or_else(|cause| scan.fail_node(one.node, cause));
        });
        self.clear_incoming()?;
        Ok(no_room)
    }

    fn stage<'n>(&self, number: usize, node: &'n Node) -> Result<Move<'n>, Cause> {
        let (copier, tally) = (self.copier, self.copier.scan.tally);
        let original = Original::open(copier.scan, node)?;
        original.metadata.ensure_whole()?;
        let (landing, mut unnamed) = (copier.locate(node, &original)?, None);
        if let Some((folder, found)) = landing.present.first() {
            copier.in_twin(*folder, |dir| original.reapply(dir.entry(&found.backing), tally))?;
            tally.advance(node.bytes());
        } else {
            let name = PlainName::new(number.to_string().as_bytes()).expect("digits");
            let habits = Habits { passes_on_acls: false, remote: copier.remote, is_final: false };
            let (copy, applied) = original.copy_into((self.incoming(), &name), habits, tally)?;
            applied?;
            unnamed = Some((name, copy));
        }
        Ok(Move { node, version: original.metadata.attr, landing, unnamed, named: Vec::new() })
    }

    /// Reads a synced copy back and names it.
    fn publish(&self, one: &mut Move) -> Result<(), Cause> {
        let (copier, incoming) = (self.copier, self.incoming());
        if let Some((number, copy)) = one.unnamed.take() {
            let entry = incoming.entry(&copy.backing);
            if copy.attr.kind.is_file() {
                // What counts is what the device holds.
                let _ = fs::fadvise(entry.open_file(false)?, 0, None, Advice::DontNeed);
            }
            if !Original::open(copier.scan, one.node)?.matches(incoming, &copy)? {
                return self.ensure_as_copied(one).and(Err(Cause::BadCopy));
            }
            self.ensure_as_copied(one)?;
            if copy.attr.kind.is_symlink() {
                entry.set_times(&copy.attr.times())?;
            }
            one.named = one.landing.missing.clone();
            let (folder, name) = one.landing.missing.remove(0);
            let rename =
                |dir: Dir| Ok(incoming.rename((&number, &copy), dir, (&name, None), RenameFlags::NOREPLACE)?);
            let backing = copier.in_twin(folder, rename)?;
            one.landing.present.push((folder, Found { backing, attr: copy.attr }));
        }
        copier.link_missing(&mut one.landing)?;
        for (folder, _) in one.landing.present.iter().filter(|_| copier.remote) {
            copier.in_twin(*folder, |dir| Ok(dir.itself().sync_directory()?))?;
        }
        Ok(())
    }

    fn ensure_as_copied(&self, one: &Move) -> Result<(), Cause> {
        one.node.names.iter().try_for_each(|name| {
            let now = self.copier.scan.in_folder(name.folder, |dir| Ok(dir.entry(&name.backing).attr()?))?;
            let replaced = self.vault.medium().stable_inodes && now.ino != one.version.ino;
            if replaced { Err(Cause::Changed) } else { ensure_unchanged(&one.version, &now) }
        })
    }

    /// Removes the original, or else the copy if the original has moved on.
    fn release(&self, one: &Move, writers: &Writers) -> Result<(), Cause> {
        let (copier, scan, node) = (self.copier, self.copier.scan, one.node);
        if let Err(cause) = writers.ensure_none(node).and_then(|()| self.ensure_as_copied(one)) {
            if matches!(cause, Cause::Changed | Cause::OpenForWriting(_) | Cause::InUse) {
                for (folder, name) in &one.named {
                    copier.in_twin(*folder, |dir| Ok(dir.remove(name, &dir.find(name)?.ok_or(Errno::NOENT)?)?))?;
                }
            }
            return Err(cause);
        }
        if is_plain(scan.end.tree) && one.version.nlink as usize > node.names.len() {
            scan.note(&node.names[0], Cause::LinkedOutside);
        }
        node.names.iter().try_for_each(|name| scan.remove(name, one.version))?;
        let mut summary = scan.tally.summary();
        summary.files += node.names.len() as u64;
        summary.bytes += node.bytes();
        Ok(())
    }
}

//! Finding what would stop a conversion half way, while the directory is still usable as it is.

use cipher::Suite;
use rayon::prelude::*;
use rustix::fs::Access;
use rustix::process::geteuid;

use crate::end::is_plain;
use crate::mover::free_room;
use crate::original::{Metadata, Original, Payload};
use crate::scan::{FolderId, Node, Scan, TOP};
use crate::writers::Writers;
use crate::{Cause, Error, Progress, Stage};

/// Opens every entry and authenticates all that is encrypted. The files are to move to `suite`.
pub(crate) fn check(scan: &Scan, suite: Suite) -> Result<(), Error> {
    (scan.tally.progress)(Progress::Begun { stage: Stage::Checking, bytes: scan.bytes() });
    let (writers, free) = (Writers::of(scan), free_room(scan.end.dir().fd)?);
    let holes = |node: &Node| if suite == Suite::AesCbc { node.bytes().saturating_sub(node.room()) } else { 0 };
    let all_holes = scan.nodes.iter().map(holes).fold(0, u64::saturating_add);
    (TOP..scan.folders.len()).into_par_iter().for_each(|folder| {
        check_folder(scan, folder).unwrap_or_else(|cause| scan.fail_folder(folder, cause));
    });
    scan.nodes.par_iter().for_each(|node| {
        let checked = match node.room().min(node.bytes()) {
            data if data > free => Err(Cause::TooLarge),
            data if holes(node) > 0 && all_holes > free - data => Err(Cause::Holes),
            _ => writers.ensure_none(node).and_then(|()| check_node(scan, node)),
        };
        checked.unwrap_or_else(|cause| scan.fail_node(node, cause));
    });
    scan.tally.verdict(Error::Refused)
}

fn check_folder(scan: &Scan, folder: FolderId) -> Result<(), Cause> {
    let attr = scan.folders[folder].attr;
    scan.in_folder(folder, |dir| {
        if attr.uid != geteuid().as_raw() {
            dir.itself().permits(Access::WRITE_OK)?;
        }
        Metadata::of(dir.tree, dir.fd, None, attr)?.ensure_whole()
    })
}

fn check_node(scan: &Scan, node: &Node) -> Result<(), Cause> {
    let original = Original::open(scan, node)?;
    original.metadata.ensure_whole()?;
    match &original.payload {
        Payload::File(content) if !is_plain(scan.end.tree) => {
            content.for_each_piece(|bytes| scan.tally.advance(bytes), |_, _| Ok(()))
        }
        // Anyone may make the device 0:0, which is a whiteout.
        Payload::Special if node.attr.rdev != 0 && !geteuid().is_root() => Err(Cause::Device),
        _ => {
            scan.tally.advance(node.bytes());
            Ok(())
        }
    }
}

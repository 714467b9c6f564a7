//! Finding what would stop a conversion half way, while the directory is still usable as it is.

use rayon::prelude::*;
use rustix::fs::Access;
use rustix::process::geteuid;

use crate::end::is_plain;
use crate::mover::free_room;
use crate::original::{Metadata, Original, Payload};
use crate::scan::{FolderId, Node, Scan, TOP};
use crate::writers::Writers;
use crate::{Cause, Error, Progress, Stage};

/// Opens every entry and authenticates all that is encrypted.
pub(crate) fn check(scan: &Scan) -> Result<(), Error> {
    (scan.tally.progress)(Progress::Begun { stage: Stage::Checking, bytes: scan.bytes() });
    let (writers, free) = (Writers::now(), free_room(scan.end.dir().fd)?);
    (TOP..scan.folders.len()).into_par_iter().for_each(|folder| {
        check_folder(scan, folder).unwrap_or_else(|cause| scan.fail_folder(folder, cause));
    });
    scan.nodes.par_iter().for_each(|node| {
        let fits = if node.room().min(node.bytes()) > free { Err(Cause::TooLarge) } else { Ok(()) };
        let checked = fits.and(writers.ensure_none(&node.attr)).and_then(|()| check_node(scan, node));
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
        _ => {
            scan.tally.advance(node.bytes());
            Ok(())
        }
    }
}

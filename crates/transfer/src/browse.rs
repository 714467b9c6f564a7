//! `ls` and `cat`: looking into a tree by path.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use names::PlainName;
use vault::{Attr, Dir, Found, Tree};

use crate::content::Content;
use crate::end::End;
use crate::exchange::select;
use crate::original::Payload;
use crate::scan::{Manner, Scan};
use crate::tally::{Tally, on_all_cores};
use crate::{Cause, Error, Problem};

pub struct Row {
    /// Below the directory that is listed.
    pub path: PathBuf,
    pub attr: Attr,
    /// A symlink's.
    pub target: Option<Vec<u8>>,
}

/// The entries of the directory at `path`, or the one other entry there, in order, and what could not be listed.
pub fn list(tree: &Tree, path: &Path, recursive: bool) -> Result<(Vec<Row>, Vec<Problem>), Error> {
    let (end, file) = select(End::resolve(tree, path, false)?).map_err(|cause| Problem::new(path, cause))?;
    let tally = Tally::new(&|_| {});
    let mut rows = on_all_cores(|| -> Result<_, Error> {
        let scan = match file {
            Some((name, found)) => Scan::one(end, Manner::Insist, &tally, name, found)?,
            None if recursive => Scan::all(end, Manner::Insist, &tally, |_| true)?,
            None => Scan::top(end, Manner::Insist, &tally)?,
        };
        let folders = scan.folders.iter().filter_map(|folder| Some((folder.name.as_ref()?, folder.attr)));
        let others = scan.nodes.iter().flat_map(|node| node.names.iter().map(|name| (name, node.attr)));
        let rows = folders.chain(others).map(|(name, attr)| {
            let read = || scan.in_folder(name.folder, |dir| Ok(dir.entry(&name.backing).target()?));
            let target = attr.kind.is_symlink().then(|| read().map_err(|cause| scan.fail(name, cause)).ok());
            Row { path: scan.path(name), attr, target: target.flatten() }
        });
        Ok(rows.collect::<Vec<_>>())
    })?;
    rows.sort_by(|a, b| a.path.cmp(&b.path));
    Ok((rows, tally.take_problems()))
}

/// A regular file of a tree, open for reading.
pub struct Source<'a> {
    path: PathBuf,
    content: Content<'a>,
    mended: bool,
}

impl<'a> Source<'a> {
    pub fn open(tree: &'a Tree, path: &Path) -> Result<Self, Error> {
        let open = |dir: Dir, (_, found): (PlainName, Found)| match Payload::open(
            tree,
            dir.entry(&found.backing),
            &found.attr,
        )? {
            (Payload::File(mut content), attr) => {
                let mended = content.mend((dir.fd, &found.backing), &attr)?;
                Ok(Self { path: path.into(), content, mended })
            }
            (Payload::Symlink(target), _) => Err(Cause::Symlink(target)),
            (Payload::Special, _) => Err(Cause::NotAFile),
        };
        let selected = select(End::resolve(tree, path, false)?);
        let opened = selected.and_then(|(end, file)| open(end.dir(), file.ok_or(Cause::NotAFile)?));
        Ok(opened.map_err(|cause| Problem::new(path, cause))?)
    }

    /// What the reader should know about the file.
    pub fn note(&self) -> Option<Problem> {
        self.mended.then(|| Problem::new(&self.path, Cause::Mended))
    }

    /// Only bytes that authenticate are written. The inner error is the writer's.
    pub fn write_to(&self, out: &mut impl Write) -> Result<io::Result<()>, Error> {
        let mut written = Ok(());
        let streamed = self.content.stream(|bytes| {
            written = out.write_all(bytes);
            written.is_ok()
        });
        streamed.map_err(|cause| Problem::new(&self.path, cause))?;
        Ok(written)
    }
}

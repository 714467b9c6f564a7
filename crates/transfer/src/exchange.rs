//! `import` and `export`: copying between a plain path and a path in a vault.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use names::PlainName;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use vault::{Attr, Fault, Found, Tree, Vault, Widened, sys};

use crate::copier::Copier;
use crate::end::{End, is_within, plain_tree};
use crate::scan::{Manner, Scan, TOP};
use crate::tally::{Tally, on_all_cores};
use crate::{Cause, Error, OnProgress, Problem, Summary};

/// A directory, or with a name, one entry of it.
type Spot<'a> = (End<'a>, Option<PlainName>);

/// Copies what is in the directory `source` into the directory `path`, or a file to `path` or into it.
pub fn import(source: &Path, vault: &Vault, tree: &Tree, path: &Path, progress: OnProgress) -> Result<Summary, Error> {
    let (dir, name) = open_plain(source)?;
    if is_within(dir.as_fd(), vault.as_fd())? || (name.is_none() && is_within(vault.as_fd(), dir.as_fd())?) {
        return Err(Error::Nested);
    }
    let plain = plain_tree(&Vault::from_fd(dir)?)?;
    let missing = |cause| Problem::new(source, if cause == Cause::Missing { Errno::NOENT.into() } else { cause });
    let from = select((End::root(&plain)?, name)).map_err(missing)?;
    let _widened = Widened::new(tree.root_fd(), Mode::RWXU);
    let summary = copy(from, Manner::HandsOff, (End::resolve(tree, path, true)?, path), None, progress);
    retry_on_intr(|| fs::syncfs(vault))?;
    summary
}

/// The reverse of [`import`]. Nothing is written outside `dest`.
pub fn export(vault: &Vault, tree: &Tree, path: &Path, dest: &Path, progress: OnProgress) -> Result<Summary, Error> {
    let from = select(End::resolve(tree, path, false)?).map_err(|cause| Problem::new(path, cause))?;
    let (dir, name) = open_plain(dest)?;
    if is_within(dir.as_fd(), vault.as_fd())? {
        return Err(Error::Nested);
    }
    let dir = Vault::from_fd(dir)?;
    let (plain, off_limits) = (plain_tree(&dir)?, Attr::from_stat(&sys::stat(vault, c"")?));
    let summary = copy(from, Manner::Insist, ((End::root(&plain)?, name), dest), Some(off_limits), progress);
    retry_on_intr(|| fs::syncfs(&dir))?;
    summary
}

/// Whether the path says so itself, whatever is there.
pub fn names_a_directory(path: &Path) -> bool {
    [&b"/"[..], b"/."].iter().any(|end| path.as_os_str().as_encoded_bytes().ends_with(end))
}

/// The directory at `path`, or if there is none, the one above and the last name.
fn open_plain(path: &Path) -> Result<(OwnedFd, Option<PlainName>), Problem> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let open = |path: &Path| retry_on_intr(|| fs::open(path, flags, Mode::empty()));
    let opened = match (open(path), path.parent().zip(path.file_name())) {
        (Err(Errno::NOENT | Errno::NOTDIR), Some((parent, name))) => PlainName::new(name.as_encoded_bytes())
            .map_err(Fault::from)
            .and_then(|name| Ok((open(&Path::new(".").join(parent))?, Some(name)))),
        (dir, _) => dir.map(|dir| (dir, None)).map_err(Fault::from),
    };
    opened.map_err(|fault| Problem::new(path, fault))
}

/// A whole directory, or one other entry of it.
pub(crate) type Selection<'a> = (End<'a>, Option<(PlainName, Found)>);

pub(crate) fn select((end, name): Spot) -> Result<Selection, Cause> {
    let Some(name) = name else { return Ok((end, None)) };
    let found = end.dir().find(&name)?.ok_or(Cause::Missing)?;
    Ok(if found.attr.kind.is_dir() { (end.enter(found)?, None) } else { (end, Some((name, found))) })
}

fn copy(
    (from, file): Selection,
    manner: Manner,
    ((mut to, mut new_name), to_path): (Spot, &Path),
    off_limits: Option<Attr>,
    progress: OnProgress,
) -> Result<Summary, Error> {
    let at_destination = |cause: Cause| Problem::new(to_path, cause);
    let mut made_top = false;
    if let Some(name) = new_name.clone() {
        let existing = to.dir().find(&name).map_err(|fault| at_destination(fault.into()))?;
        made_top = existing.is_none() && file.is_none();
        if file.is_none() || names_a_directory(to_path) || existing.is_some_and(|found| found.attr.kind.is_dir()) {
            (to, new_name) = (to.step(&name, true).map_err(at_destination)?, None);
        }
    }
    if made_top {
        // Like every other new directory, it is private until it is complete. Some stores have no modes.
        let _ = to.itself().set_mode(Mode::RWXU);
    }
    let tally = Tally::new(progress);
    on_all_cores(|| -> Result<(), Error> {
        let scan = match file {
            Some((name, found)) => Scan::one(from, manner, &tally, new_name.unwrap_or(name), found)?,
            None => Scan::all(from, manner, &tally, |_| true)?,
        };
        let copier = Copier::new(&scan, to, off_limits)?;
        copier.copy_files();
        copier.finish_folders();
        if made_top {
            copier.finish_folder(TOP).unwrap_or_else(|cause| scan.fail_folder(TOP, cause));
        }
        tally.verdict(Error::Incomplete)
    })?;
    Ok(tally.into_summary())
}

//! What the file system under a vault supports, found by trying it in a scratch directory.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Result;
use cipher::PAGE_LEN;
use rustix::fs::XattrFlags;
use vault::Vault;

use super::{Finding, Verdict};
use crate::cli::target::{State, Target};

/// Tries something with a path that does not exist yet.
type Probe = fn(&Path) -> io::Result<bool>;

const EXTRAS: [(&str, Probe, &str); 6] = [
    (
        "modes",
        keeps_modes,
        "they are not kept, so chmod will have no effect in the vault. If you need it, use ext4, XFS or btrfs",
    ),
    ("holes", keeps_holes, "a sparse file will take its full size, so keep disk images elsewhere"),
    ("hard links", links, "the vault will have none either, so copy where you would link"),
    (
        "symbolic links",
        symlinks,
        "the vault will have none either, so keep trees that use them elsewhere, or in an archive",
    ),
    (
        "extended attributes",
        keeps_attributes,
        "the vault will have none either. If you need them, try mounting this file system with user_xattr",
    ),
    (
        "long names",
        takes_long_names,
        "names of 220 bytes are refused, so long names will fail in the vault. Keep them short, or use another file system",
    ),
];

pub fn examine(target: &Target) -> Result<Vec<Finding>> {
    let store = match target.state {
        State::Unmounted if target.path.exists() => target.explain(Vault::any_directory(&target.path))?,
        State::Unmounted => {
            crate::cli::init::ensure_blank(target)?;
            target.explain(Vault::any_directory(target.path.parent().unwrap_or(&target.path)))?
        }
        _ => target.vault()?,
    };
    // An overlay hides the path, and leaves the vault's top read-only.
    let top = PathBuf::from(format!("/proc/self/fd/{}", store.as_fd().as_raw_fd()));
    let mut places = [vault::META_DIR, vault::DATA_DIR].into_iter().map(|name| top.join(&*name.to_string_lossy()));
    let place = places.find(|place| place.is_dir()).unwrap_or(top.clone());
    let mut findings = match tempfile::Builder::new().prefix("doctor-").tempdir_in(place) {
        Ok(scratch) => {
            let findings = probe(scratch.path());
            clear_away(scratch.path());
            findings
        }
        Err(error) => vec![("writing", unwritable(error.kind(), store.exists()?))],
    };
    let unstable = "they can change between mounts here, so git and backup programs may read unchanged files again. \
                    With git, set core.checkStat to minimal";
    findings.push(("inode numbers", Verdict::warning_unless(store.medium().stable_inodes, unstable)));
    Ok(findings)
}

/// A remote store closes files in the background, and a directory may not be removable until it has.
fn clear_away(scratch: &Path) {
    for _ in 0..20 {
        if fs::remove_dir_all(scratch).is_ok() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
}

fn unwritable(reason: ErrorKind, is_vault: bool) -> Verdict {
    if is_vault {
        Verdict::Warning(format!("{reason}, so nothing else was tried. `cryptfs-mount --read-only` still works"))
    } else {
        Verdict::Fatal(format!("{reason}. Choose a directory that you can write"))
    }
}

fn probe(scratch: &Path) -> Vec<Finding> {
    let advice = "Use a file system that can rewrite part of a file; rclone needs `--vfs-cache-mode writes`";
    let rewriting = match rewrites(&scratch.join("rewritten")) {
        Ok(true) => Verdict::Fine,
        Ok(false) => Verdict::Fatal(format!("what was written did not come back. {advice}")),
        Err(error) => Verdict::Fatal(format!("{error}. {advice}")),
    };
    let extras = EXTRAS.iter().map(|&(topic, probe, advice)| {
        (topic, Verdict::warning_unless(probe(&scratch.join(topic)).unwrap_or(false), advice))
    });
    [("writes at any offset", rewriting)].into_iter().chain(extras).collect()
}

fn rewrites(path: &Path) -> io::Result<bool> {
    fs::write(path, [1; 3 * PAGE_LEN])?;
    let file = File::options().read(true).write(true).open(path)?;
    file.write_all_at(&[2; PAGE_LEN], PAGE_LEN as u64)?;
    file.set_len(2 * PAGE_LEN as u64)?;
    drop(file);
    Ok(fs::read(path)? == [[1; PAGE_LEN], [2; PAGE_LEN]].as_flattened())
}

fn keeps_modes(path: &Path) -> io::Result<bool> {
    File::create(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o741))?;
    Ok(fs::metadata(path)?.mode() & 0o777 == 0o741)
}

fn keeps_holes(path: &Path) -> io::Result<bool> {
    const LEN: u64 = 1 << 20;
    File::create(path)?.set_len(LEN)?;
    fs::metadata(path).map(|found| found.len() == LEN && found.blocks() * 512 < LEN / 2)
}

fn links(path: &Path) -> io::Result<bool> {
    File::create(path)?;
    fs::hard_link(path, path.with_extension("2")).map(|()| true)
}

fn symlinks(path: &Path) -> io::Result<bool> {
    std::os::unix::fs::symlink("target", path)?;
    Ok(fs::read_link(path)? == Path::new("target"))
}

fn keeps_attributes(path: &Path) -> io::Result<bool> {
    File::create(path)?;
    rustix::fs::setxattr(path, "user.probe", b"1", XattrFlags::empty())?;
    Ok(rustix::fs::getxattr(path, "user.probe", &mut [0; 1])? == 1)
}

fn takes_long_names(path: &Path) -> io::Result<bool> {
    File::create(path.with_file_name("n".repeat(names::MAX_BACKING_LEN))).map(|_| true)
}

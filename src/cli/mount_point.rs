//! Whether a directory is fit to be mounted on.

use std::path::Path;

use anyhow::Result;
use rustix::fs::Access;

use super::exit;
use super::target::store_around;
use super::terminal::{quoted, shown, tell};
use crate::mounts::{DirectoryId, working_directory};
use crate::process::Pid;

/// The synced folder that `path` lies in, and its client.
pub fn synced_folder(path: &Path) -> Option<(&Path, &'static str)> {
    path.ancestors().find_map(|folder| Some((folder, vault::sync_client_of(folder)?)))
}

fn refuse(message: String) -> Result<()> {
    Err(exit::with(exit::BAD_MOUNT_POINT, message))
}

/// A sync client would upload the plain files, and delete the ciphertext on the other machines.
pub fn ensure_not_synced(vault: &Path, mount_point: &Path) -> Result<()> {
    let Some((folder, client)) = synced_folder(mount_point) else {
        return Ok(());
    };
    refuse(format!(
        "{} lies in the {client} folder {}, which would upload your files unencrypted. Mount it outside that folder:\n  \
         mkdir ~/Unlocked && cryptfs-mount {} ~/Unlocked",
        shown(mount_point),
        shown(folder),
        quoted(vault)
    ))
}

/// For any mount but an overlay.
pub fn ensure_free(vault: &Path, mount_point: &Path) -> Result<()> {
    let (path, quoted) = (shown(mount_point), quoted(mount_point));
    if mount_point.starts_with(vault) {
        return refuse(format!("{path} lies inside the vault. Choose a directory outside it"));
    }
    if let Some(other) = crate::mounts::MountInfo::all()?.iter().find(|mount| mount.mount_point == mount_point) {
        let vault = super::terminal::quoted(Path::new(&other.source));
        return refuse(format!(
            "{path} is taken by another vault. Choose another directory, or run `cryptfs unmount {vault}`"
        ));
    }
    match store_around(mount_point) {
        Some(other) if other == mount_point && store_around(vault).is_none() => {
            let vault = super::terminal::quoted(vault);
            return refuse(format!("{path} is a vault, and the vault comes first: `cryptfs-mount {quoted} {vault}`"));
        }
        Some(other) => {
            return refuse(format!("{path} belongs to the vault {}. Choose a directory outside it", shown(other)));
        }
        None => {}
    }
    match std::fs::read_dir(mount_point).map(|mut entries| entries.next().is_none()) {
        Ok(true) if rustix::fs::access(mount_point, Access::WRITE_OK) != Err(rustix::io::Errno::ACCESS) => {
            ensure_nobody_stands_in(mount_point)
        }
        Ok(true) => {
            refuse(format!("{path} is not writable by you, which mounting needs. Choose a directory of your own"))
        }
        Ok(false) => refuse(format!(
            "{path} is not empty. What is in it is NOT encrypted, and a mount would hide it. Move that out, or choose an empty directory"
        )),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            refuse(format!("{path} does not exist. Create it with `mkdir {quoted}`"))
        }
        Err(error) => refuse(format!("{path} cannot be a mount point ({error}). Choose an empty directory")),
    }
}

/// A program keeps the directory that it stands in, even once a mount covers it.
fn ensure_nobody_stands_in(mount_point: &Path) -> Result<()> {
    let covered = DirectoryId::at(mount_point);
    let stands_in = |pid: &Pid| covered.is_some() && DirectoryId::at(format!("/proc/{}/cwd", pid.0)) == covered;
    match std::iter::once(Pid::own()).chain(Pid::all()).find(stands_in) {
        None => Ok(()),
        Some(pid) if pid == Pid::own() => refuse_from_inside(mount_point),
        Some(pid) => refuse(format!(
            "{} (process {}) is in {}, and what it saved there would go under the mount, NOT encrypted. \
             Make it leave, and mount again",
            pid.program(),
            pid.0,
            shown(mount_point)
        )),
    }
}

fn refuse_from_inside(mount_point: &Path) -> Result<()> {
    refuse(format!(
        "you are in {}, and what you saved there would go under the mount, NOT encrypted. \
         Leave with `cd`, mount, and then come back",
        shown(mount_point)
    ))
}

/// The caller may stay under an overlay only where the guard stops its writes: at the top, and unless it is root.
pub fn ensure_guarded_or_outside(vault: &Path, gets_guard: bool) -> Result<()> {
    let is_guarded = |dir: &Path| gets_guard && dir == vault && !rustix::process::geteuid().is_root();
    match working_directory() {
        Ok(dir) if dir.starts_with(vault) && !is_guarded(&dir) => refuse_from_inside(vault),
        _ if gets_guard => Ok(()),
        _ => ensure_nobody_stands_in(vault),
    }
}

pub fn point_out_if_covered(mount_point: &Path) {
    if working_directory().is_ok_and(|dir| dir == mount_point)
        && DirectoryId::at("/proc/self/cwd") != DirectoryId::at(mount_point)
    {
        tell("Your shell is still in the directory under the mount. To see your files there, run: cd \"$PWD\"");
    }
}

//! Whether a directory is fit to be mounted on.

use std::path::Path;

use anyhow::Result;
use rustix::fs::Access;

use super::exit;
use super::terminal::{quoted, shown};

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
    match std::fs::read_dir(mount_point).map(|mut entries| entries.next().is_none()) {
        Ok(true) if rustix::fs::access(mount_point, Access::WRITE_OK) != Err(rustix::io::Errno::ACCESS) => Ok(()),
        Ok(true) => {
            refuse(format!("{path} is not writable by you, which mounting needs. Choose a directory of your own"))
        }
        Ok(false) => {
            refuse(format!("{path} is not empty, and a mount would hide what is in it. Choose an empty directory"))
        }
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            refuse(format!("{path} does not exist. Create it with `mkdir {quoted}`"))
        }
        Err(error) => refuse(format!("{path} cannot be a mount point ({error}). Choose an empty directory")),
    }
}

//! What file systems and sync clients keep at the top of a directory of theirs.

use std::path::Path;

use names::BackingName;

/// How a name starts, and the client whose folder it marks.
const NAMES: [(&str, Option<&str>); 9] = [
    ("lost+found", None),
    (".stignore", None),
    (".stversions", None),
    (".stfolder", Some("Syncthing")),
    (".dropbox", Some("Dropbox")),
    (".nextcloudsync.log", Some("Nextcloud")),
    (".owncloudsync.log", Some("Nextcloud")),
    (".sync_", Some("Nextcloud")),
    ("._sync_", Some("Nextcloud")),
];

fn entry_for(name: &[u8]) -> Option<(&'static str, Option<&'static str>)> {
    let name = std::str::from_utf8(name).ok()?;
    NAMES.into_iter().find(|(start, _)| match name.strip_prefix(start) {
        Some(rest) if start.ends_with('_') => [".db", ".db-wal", ".db-shm"].iter().any(|end| rest.ends_with(end)),
        Some(rest) => ["", ".cache", ".attr", ".1"].contains(&rest),
        None => false,
    })
}

pub fn is_housekeeping(name: &BackingName) -> bool {
    entry_for(name.as_bytes()).is_some()
}

/// The client that syncs `folder`, if that is the top of what it syncs.
pub fn sync_client_of(folder: &Path) -> Option<&'static str> {
    // `~/.dropbox` is a directory of settings.
    let is_settings = |name: &[u8]| name == b".dropbox" && folder.join(".dropbox").is_dir();
    let listed = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    // A folder that cannot be listed may still be searched.
    let guessed = NAMES.iter().map(|(name, _)| name.into()).filter(|name| folder.join(name).symlink_metadata().is_ok());
    listed
        .chain(guessed)
        .find_map(|name| entry_for(name.as_encoded_bytes()).filter(|_| !is_settings(name.as_encoded_bytes()))?.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_file_with_a_similar_name_is_no_housekeeping() {
        for name in ["lost+found", ".dropbox.cache", "._sync_3f.db", ".sync_3f.db-wal", ".owncloudsync.log.1"] {
            assert!(entry_for(name.as_bytes()).is_some(), "{name}");
        }
        for name in ["lost+found.txt", ".dropbox-passwords", ".dropbox-dist", ".sync_notes"] {
            assert_eq!(entry_for(name.as_bytes()), None, "{name}");
        }
    }
}

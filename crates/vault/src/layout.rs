//! The top of a vault: its two directories, its README, and one tree per key.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use cipher::KeyId;
use names::BackingName;
use rustix::fs::{self, AtFlags, FlockOperation, Gid, Mode, OFlags, Uid};
use rustix::io::{Errno, retry_on_intr};

use crate::{Error, Medium, Result, Slot, access, is_housekeeping, sys};

pub const DATA_DIR: &CStr = c"cryptfs.data";
pub const META_DIR: &CStr = c"cryptfs.meta";
pub const README: &CStr = c"README.txt";

const README_TEXT: &str = "\
This directory is a cryptfs vault. Its files are encrypted in cryptfs.data, and
its keys, wrapped under passphrases, in cryptfs.meta. Back up both.

To open it:                   cryptfs-mount THIS-DIRECTORY
If the passphrase is lost:    cryptfs passwd --recovery THIS-DIRECTORY

If you can read this, the vault is not mounted here, and whatever you save in
this directory is NOT encrypted.
";

/// A vault's directory, by descriptor: an overlay hides the path.
pub struct Vault {
    dir: OwnedFd,
    medium: Medium,
}

impl Vault {
    /// Fails while a conversion is unfinished, so that no mount or command works on half of the files.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let vault = Self::any_directory(path)?;
        let exists = vault.exists()?;
        vault.ensure_finished()?;
        if exists { Ok(vault) } else { Err(Error::NotAVault) }
    }

    /// A directory that need not be a vault: the 1998 suite stores nothing beside the files.
    pub fn any_directory(path: &Path) -> Result<Self, Error> {
        match retry_on_intr(|| fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())) {
            Err(Errno::NOENT | Errno::NOTDIR) => Err(Error::NotAVault),
            dir => Self::from_fd(dir?),
        }
    }

    pub fn from_fd(dir: OwnedFd) -> Result<Self, Error> {
        Ok(Self { medium: Medium::of(&dir)?, dir })
    }

    /// The same directory, without a share in this handle's lock.
    pub fn reopen(&self) -> Result<Self, Error> {
        Ok(Self { dir: sys::reopen(&self.dir, OFlags::RDONLY | OFlags::DIRECTORY)?, medium: self.medium })
    }

    /// Makes a vault of a missing or empty directory. On failure the directory is as it was.
    pub fn create(path: &Path, first: &Slot) -> Result<Self, Error> {
        let made = match fs::mkdir(path, Mode::RWXU) {
            Err(Errno::EXIST) => false,
            made => made.map(|()| true)?,
        };
        let vault = Self::any_directory(path)?;
        vault.lock()?;
        vault.ensure_blank()?;
        let filled = vault.furnish(first).and_then(|()| Ok(sys::sync_dir(&vault.dir)?));
        if filled.is_err() {
            for name in [DATA_DIR, META_DIR] {
                let _ = std::fs::remove_dir_all(path.join(name.to_string_lossy().as_ref()));
            }
            let _ = sys::remove(&vault.dir, README, AtFlags::empty());
            let _ = made.then(|| fs::rmdir(path));
        }
        filled.map(|()| vault)
    }

    /// Fails unless a vault could be created here.
    pub fn ensure_blank(&self) -> Result<(), Error> {
        self.ensure_finished()?;
        if self.exists()? {
            return Err(Error::AlreadyAVault);
        }
        if sys::names_in(&self.dir)?.iter().all(is_housekeeping) { Ok(()) } else { Err(Error::NotEmpty) }
    }

    fn furnish(&self, first: &Slot) -> Result<(), Error> {
        sys::make_dir(&self.dir, DATA_DIR, Mode::RWXU)?;
        self.add_key(first)?;
        self.write_readme()
    }

    pub(crate) fn write_readme(&self) -> Result<(), Error> {
        Ok(sys::write_new(&self.dir, README, README_TEXT.as_bytes(), Mode::from(0o644))?)
    }

    /// Removes the README if it holds nothing but cryptfs's own text, whole or cut short by a crash.
    pub fn remove_readme(&self) -> Result<()> {
        let text = sys::read_small(&self.dir, README, README_TEXT.len())?;
        if text.is_some_and(|text| README_TEXT.as_bytes().starts_with(&text)) {
            sys::remove(&self.dir, README, AtFlags::empty())?;
        }
        Ok(())
    }

    /// Writes the README, unless someone else's file has its name.
    pub fn restore_readme(&self) -> Result<(), Error> {
        self.remove_readme()?;
        if sys::if_present(sys::stat(&self.dir, README))?.is_none() {
            self.write_readme()?;
            self.give_to_owner(self.as_fd(), README);
        }
        Ok(())
    }

    pub fn exists(&self) -> Result<bool, Error> {
        Ok(sys::if_present(sys::stat(&self.dir, DATA_DIR))?.is_some())
    }

    pub fn medium(&self) -> Medium {
        self.medium
    }

    /// Keeps out a second daemon, a repair and every other writer, until this handle is dropped.
    pub fn lock(&self) -> Result<(), Error> {
        match retry_on_intr(|| fs::flock(&self.dir, FlockOperation::NonBlockingLockExclusive)) {
            Err(Errno::WOULDBLOCK) => Err(Error::Busy),
            // NFS cannot lock a directory.
            Err(Errno::BADF | Errno::NOLCK | Errno::OPNOTSUPP) if self.medium.remote => Ok(()),
            result => Ok(result?),
        }
    }

    pub(crate) fn data_dir(&self) -> Result<OwnedFd> {
        Ok(sys::open_dir(&self.dir, DATA_DIR)?)
    }

    pub(crate) fn meta_dir(&self) -> Result<Option<OwnedFd>> {
        Ok(sys::if_present(sys::open_dir(&self.dir, META_DIR))?)
    }

    /// The directory of slots and markers, made again if it was lost.
    pub(crate) fn ensure_meta_dir(&self) -> Result<OwnedFd> {
        if let Some(meta) = self.meta_dir()? {
            return Ok(meta);
        }
        access::insisting(self.as_fd(), c"", Mode::WUSR, || sys::make_dir(&self.dir, META_DIR, Mode::RWXU))?;
        self.give_to_owner(self.as_fd(), META_DIR);
        sys::sync_dir(&self.dir)?;
        Ok(sys::open_dir(&self.dir, META_DIR)?)
    }

    /// What root makes in a user's vault must stay usable by that user. Anyone else is refused, which is as well.
    pub(crate) fn give_to_owner(&self, dir: BorrowedFd, name: &CStr) {
        if let Ok(top) = sys::stat(&self.dir, c"") {
            let (uid, gid) = (Uid::from_raw(top.st_uid), Gid::from_raw(top.st_gid));
            let _ = fs::chownat(dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW);
        }
    }

    /// The keys that have a tree, in order.
    pub fn keys(&self) -> Result<Vec<KeyId>> {
        Ok(sys::names_in(self.data_dir()?)?.iter().filter_map(key_id_in).collect())
    }

    /// The top directories of all trees. They have one mode and owner, since a mount shows each as its root.
    pub fn tree_roots(&self) -> Result<Vec<OwnedFd>> {
        let data = self.data_dir()?;
        self.keys()?.iter().map(|&key| Ok(sys::open_dir(&data, tree_name(key).as_c_str())?)).collect()
    }

    /// Makes an empty tree for the key in `first`, and stores that slot.
    pub fn add_key(&self, first: &Slot) -> Result<(), Error> {
        self.make_tree(first.key_id())?;
        self.add_slot(first).map(drop).inspect_err(|_| _ = self.remove_empty_key(first.key_id()))
    }

    pub(crate) fn make_tree(&self, key: KeyId) -> Result<()> {
        let (data, name) = (self.data_dir()?, tree_name(key));
        let model = match self.tree_roots()?.first() {
            Some(root) => sys::stat(root, c"")?,
            None => sys::stat(&self.dir, c"")?,
        };
        sys::make_dir(&data, name.as_c_str(), Mode::RWXU)?;
        self.give_to_owner(self.as_fd(), DATA_DIR);
        // Some stores have no owners or modes.
        let (uid, gid) = (Uid::from_raw(model.st_uid), Gid::from_raw(model.st_gid));
        let _ = fs::chownat(&data, name.as_c_str(), Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW);
        let _ = access::chmod(
            sys::open_dir(&data, name.as_c_str())?.as_fd(),
            Mode::from_raw_mode(model.st_mode) | Mode::RWXU,
        );
        Ok(sys::sync_dir(&data)?)
    }

    /// The directories that hold what is stored under a key.
    pub fn key_dirs(&self, key: KeyId) -> Result<Vec<OwnedFd>> {
        let data = self.data_dir()?;
        let open = |name: &BackingName| sys::if_present(sys::open_dir(&data, name.as_c_str())).transpose();
        Ok([tree_name(key), targets_name(key)].iter().filter_map(open).collect::<Result<_, _>>()?)
    }

    /// Removes a key's directories and then its slots, so the slots stay if anything is still stored under it.
    pub fn remove_empty_key(&self, key: KeyId) -> Result<(), Error> {
        if self.exists()? {
            let data = self.data_dir()?;
            for name in [targets_name(key), tree_name(key)] {
                sys::if_present(sys::remove(&data, name.as_c_str(), AtFlags::REMOVEDIR))?;
            }
            sys::sync_dir(data)?;
        }
        self.keyring()?.of_key(key).slots().try_for_each(|(id, _)| self.discard_slot(id))
    }

    /// Entries at the top that are no part of the vault, such as a file saved there while it was not mounted.
    pub fn strays(&self) -> Result<Vec<BackingName>> {
        let mut names = sys::names_in(&self.dir)?;
        names.retain(|name| ![DATA_DIR, META_DIR, README].contains(&name.as_c_str()) && !is_housekeeping(name));
        Ok(names)
    }

    pub fn mode(&self) -> Result<Mode> {
        Ok(Mode::from_raw_mode(sys::stat(&self.dir, c"")?.st_mode))
    }

    pub fn set_mode(&self, mode: Mode) -> Result<()> {
        Ok(access::chmod(self.as_fd(), mode)?)
    }

    /// Makes the directory read-only, so that nothing is saved there in the clear. Some stores have no modes.
    pub fn guard(&self) {
        let _ = self.set_mode(Mode::RUSR | Mode::XUSR);
    }
}

impl AsFd for Vault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.dir.as_fd()
    }
}

/// Whether no tree may have this name at its top: an overlay and `decrypt` put that top where the store is.
pub fn is_reserved(name: &[u8]) -> bool {
    [DATA_DIR, META_DIR].iter().any(|reserved| reserved.to_bytes() == name)
}

pub(crate) fn tree_name(key: KeyId) -> BackingName {
    sys::text_name(key.to_string())
}

/// The directory, beside a tree, of its symlink targets that are too long for a symlink.
pub(crate) fn targets_name(key: KeyId) -> BackingName {
    sys::text_name(format!("{key}.targets"))
}

fn key_id_in(name: &BackingName) -> Option<KeyId> {
    std::str::from_utf8(name.as_bytes()).ok()?.parse().ok().filter(|&key| tree_name(key) == *name)
}

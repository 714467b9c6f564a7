//! The vault that a command names, by its own path or by its mount point.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use rustix::io::Errno;
use vault::{Keyring, Vault};

use super::exit;
use super::terminal::{quoted, shown};
use crate::control::Client;
use crate::mounts::{DirectoryId, MountInfo, path_of, real_path, source_text};

pub enum State {
    Unmounted,
    Mounted(Client),
    /// The daemon has died, and its mount fails every call.
    Dead(MountInfo),
}

impl State {
    fn of(mount: MountInfo, vault: &Path) -> Result<Self> {
        let is_admitted = mount.is_shared || [0, mount.owner].contains(&rustix::process::geteuid().as_raw());
        let obstacle = match Client::find(&mount)? {
            Some(client) if is_admitted => return Ok(Self::Mounted(client)),
            None if mount.is_dead() => return Ok(Self::Dead(mount)),
            Some(_) => "and serves nobody else",
            None => "but its daemon cannot be reached from here",
        };
        let owner = crate::process::user_name(mount.owner);
        Err(anyhow!("{}: mounted by {owner}, {obstacle}. Try again as that user", shown(vault)))
    }
}

/// A mounted vault can be moved and another put in its place, so the path counts only if the daemon does not say.
fn serves(mount: &MountInfo, vault: &Path) -> bool {
    let has_its_path = mount.source == source_text(vault);
    // Anyone else's daemon could claim the vault, to be sent its key.
    let is_trusted = || {
        [0, rustix::process::geteuid().as_raw()].contains(&mount.owner)
            || vault.metadata().is_ok_and(|metadata| metadata.uid() == mount.owner)
    };
    let store = (has_its_path || is_trusted()).then(|| Client::find(mount).ok()??.glance_at_store()).flatten();
    store.and_then(DirectoryId::of).map_or(has_its_path, |store| Some(store) == DirectoryId::at(vault))
}

/// A mount shows no `cryptfs.data`, so it does not count.
pub fn is_store(dir: &Path) -> bool {
    dir.join(&*vault::DATA_DIR.to_string_lossy()).is_dir()
}

/// The vault whose store is the real path `path`, or holds it.
pub fn store_around(path: &Path) -> Option<&Path> {
    path.ancestors().find(|dir| is_store(dir))
}

pub struct Target {
    /// The vault's own directory, absolute.
    pub path: PathBuf,
    pub state: State,
}

impl Target {
    pub fn find(path: &Path) -> Result<Self> {
        let path = real_path(path).with_context(|| shown(path))?;
        if let Some(mount) = MountInfo::find(&path)? {
            return Self::of_mount(mount);
        }
        let serving = MountInfo::plain()?.find(|mount| serves(mount, &path));
        Ok(Self { state: serving.map_or(Ok(State::Unmounted), |mount| State::of(mount, &path))?, path })
    }

    pub fn of_mount(mount: MountInfo) -> Result<Self> {
        let is_overlay = source_text(&mount.mount_point) == mount.source;
        let mut path = if is_overlay { mount.mount_point.clone() } else { mount.source.clone().into() };
        let state = State::of(mount, &path)?;
        if !is_overlay && let State::Mounted(client) = &state {
            path = client.glance_at_store().and_then(|store| path_of(store).ok()).unwrap_or(path);
        }
        Ok(Self { path, state })
    }

    /// Puts the vault's path in front of an error.
    pub fn explain<T>(&self, result: Result<T, impl Into<anyhow::Error>>) -> Result<T> {
        result.map_err(|error| error.into().context(shown(&self.path)))
    }

    fn dead(&self) -> anyhow::Error {
        let (path, quoted) = (shown(&self.path), quoted(&self.path));
        anyhow!(
            "{path}: its daemon has died. Nothing is lost: mount it again with `cryptfs-mount`, or run `cryptfs unmount {quoted}`"
        )
    }

    /// For the commands that need a mount.
    pub fn client(&self) -> Result<&Client> {
        match &self.state {
            State::Mounted(client) => Ok(client),
            State::Dead(_) => Err(self.dead()),
            State::Unmounted => {
                self.vault()?;
                Err(exit::with(
                    1,
                    format!("{}: not mounted. Run `cryptfs-mount {}`", shown(&self.path), quoted(&self.path)),
                ))
            }
        }
    }

    /// The store, even under an overlay.
    pub fn vault(&self) -> Result<Vault> {
        match &self.state {
            State::Mounted(client) => {
                let vault = self.explain(client.vault())?;
                self.explain(vault.exists().and_then(|exists| exists.then_some(vault).ok_or(vault::Error::NotAVault)))
            }
            State::Dead(mount) if mount.mount_point == self.path => Err(self.dead()),
            State::Dead(_) | State::Unmounted => {
                self.explain(Vault::open(&self.path).map_err(|error| self.name_enclosing_vault(error)))
            }
        }
    }

    fn name_enclosing_vault(&self, error: vault::Error) -> anyhow::Error {
        if !matches!(error, vault::Error::NotAVault | vault::Error::Fault(vault::Fault::Os(Errno::NOKEY))) {
            return error.into();
        }
        let mounted = MountInfo::around(&self.path).map(|mount| mount.mount_point);
        match mounted.as_deref().or_else(|| store_around(&self.path)) {
            Some(vault) => {
                exit::with(exit::NOT_A_VAULT, format!("lies inside the vault {}. Give that path", shown(vault)))
            }
            None => error.into(),
        }
    }

    /// For a vault with no mount here. Its key may still be in a daemon that this mount table does not show.
    pub fn ensure_unused(&self) -> Result<()> {
        match self.vault()?.lock() {
            Err(vault::Error::Busy) => Err(anyhow!(
                "{}: no mount of it is found here, but it is in use, so its key may be in memory. \
                 Wait for other cryptfs commands, or find its daemon with `pgrep -a cryptfs` and `kill` it",
                shown(&self.path)
            )),
            locked => self.explain(locked),
        }
    }

    /// The store, with every other writer kept out.
    pub fn exclusive_vault(&self) -> Result<Vault> {
        let vault = self.vault()?;
        self.explain(vault.lock()).map(|()| vault)
    }

    /// The store, with a rekey kept out: it would drop a new slot, or carry over a removed one. A mount does that too.
    pub fn vault_for_slots(&self) -> Result<Vault> {
        if matches!(self.state, State::Mounted(_)) { self.vault() } else { self.exclusive_vault() }
    }

    /// For a directory that is to become a vault.
    pub fn ensure_not_in_a_store(&self) -> Result<()> {
        if is_store(&self.path) { Ok(()) } else { ensure_outside_stores(&self.path) }
    }

    /// The slots. Any user of a shared mount can get them, to unlock.
    pub fn keyring(&self) -> Result<Keyring> {
        match &self.state {
            State::Mounted(client) => self.explain(client.call(&crate::control::Request::Keyring)),
            _ => self.explain(self.vault()?.keyring()),
        }
    }
}

/// For a place where plain files or another vault are to go.
pub fn ensure_outside_stores(path: &Path) -> Result<()> {
    match store_around(&real_path(path).with_context(|| shown(path))?) {
        Some(vault) => Err(anyhow!(
            "{} lies in the store of the vault {}, which is for its ciphertext alone. Choose a place outside it",
            shown(path),
            shown(vault)
        )),
        None => Ok(()),
    }
}

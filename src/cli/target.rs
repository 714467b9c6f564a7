//! The vault that a command names, by its own path or by its mount point.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use vault::{Keyring, Vault};

use super::exit;
use super::terminal::{quoted, shown};
use crate::control::Client;
use crate::mounts::{MountInfo, real_path};

pub enum State {
    Unmounted,
    Mounted(Client),
    /// The daemon has died, and its mount fails every call.
    Dead(MountInfo),
}

pub struct Target {
    /// The vault's own directory, absolute.
    pub path: PathBuf,
    pub state: State,
}

impl Target {
    pub fn find(path: &Path) -> Result<Self> {
        let path = real_path(path).with_context(|| shown(path))?;
        match MountInfo::find(&path)? {
            Some(mount) => Self::of_mount(mount),
            None => Ok(Self { path, state: State::Unmounted }),
        }
    }

    pub fn of_mount(mount: MountInfo) -> Result<Self> {
        let is_overlay = crate::mounts::source_text(&mount.mount_point) == mount.source;
        let path = if is_overlay { mount.mount_point.clone() } else { mount.source.clone().into() };
        let state = match Client::find(&mount)? {
            Some(client) => State::Mounted(client),
            None if mount.is_dead() => State::Dead(mount),
            None => {
                let owner = crate::process::user_name(mount.owner);
                return Err(anyhow!(
                    "{}: mounted by {owner}, but its daemon cannot be reached from here. Try again as that user",
                    shown(&path)
                ));
            }
        };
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
            State::Dead(_) | State::Unmounted => self.explain(Vault::open(&self.path)),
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

    /// The slots. Any user of a shared mount can get them, to unlock.
    pub fn keyring(&self) -> Result<Keyring> {
        match &self.state {
            State::Mounted(client) => self.explain(client.call(&crate::control::Request::Keyring)),
            _ => self.explain(self.vault()?.keyring()),
        }
    }
}

//! Symlink targets, and the side files of those that are too long for a symlink.
//!
//! A side file outlives its symlink, since a sync client or a merge may have copied that. Repair collects them.

use std::collections::HashSet;
use std::os::fd::{AsFd, OwnedFd};

use names::{BackingName, StoredTarget};
use rustix::fs::{self, AtFlags, Mode};
use rustix::io::{Errno, retry_on_intr};

use crate::layout::targets_name;
use crate::{Entry, Fault, Result, Tree, access, sys};

impl Tree {
    fn targets_dir(&self, create: bool) -> Result<Option<OwnedFd>> {
        let (data, name) = (self.vault.data_dir()?, targets_name(self.key.id()));
        if create {
            match sys::make_dir(&data, name.as_c_str(), Mode::RWXU) {
                Err(Errno::EXIST) => {}
                made => made.and_then(|()| sys::sync_dir(&data))?,
            }
            self.vault.give_to_owner(data.as_fd(), name.as_c_str());
        }
        Ok(sys::if_present(sys::open_dir(&data, name.as_c_str()))?)
    }

    /// Calls `make` with what the backing symlink must hold.
    pub(crate) fn store_target(&self, target: &[u8], make: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let stored = self.names().seal_target(target);
        let Some((name, contents)) = self.names().target_side_file(&stored.link).zip(stored.side) else {
            return make(&stored.link);
        };
        access::as_daemon(|| -> Result<()> {
            let dir = self.targets_dir(true)?.ok_or(Errno::NOENT)?;
            Ok(sys::write_new(dir, name.as_c_str(), &contents, Mode::from(0o644))?)
        })?;
        make(&stored.link).inspect_err(|_| self.discard_target(&name))
    }

    pub(crate) fn discard_targets_except(&self, used: &HashSet<BackingName>) -> Result<()> {
        let Some(dir) = self.targets_dir(false)? else { return Ok(()) };
        let is_side_file = |name: &&BackingName| self.names().target_side_file(name.as_bytes()).is_some();
        let names = sys::names_in(dir)?;
        names
            .iter()
            .filter(is_side_file)
            .filter(|name| !used.contains(name))
            .for_each(|name| self.discard_target(name));
        Ok(())
    }

    /// A side file that stays behind costs only its space.
    fn discard_target(&self, side: &BackingName) {
        access::as_daemon(|| {
            if let Ok(Some(dir)) = self.targets_dir(false) {
                let _ = sys::remove(dir, side.as_c_str(), AtFlags::empty());
            }
        });
    }
}

impl Entry<'_> {
    fn link_text(self) -> Result<Vec<u8>> {
        Ok(retry_on_intr(|| fs::readlinkat(self.fd, self.name, Vec::new()))?.into_bytes())
    }

    pub fn target(self) -> Result<Vec<u8>> {
        let (names, link) = (self.tree.names(), self.link_text()?);
        let read_side = |name: BackingName| -> Result<Vec<u8>> {
            let dir = self.tree.targets_dir(false)?.ok_or(Fault::DamagedTarget)?;
            sys::read_small(dir, name.as_c_str(), StoredTarget::MAX_SIDE_LEN)?.ok_or(Fault::DamagedTarget)
        };
        let side = names.target_side_file(&link).map(|name| access::as_daemon(|| read_side(name))).transpose()?;
        names.open_target(&StoredTarget { link, side }).map_err(|_| Fault::DamagedTarget)
    }

    pub(crate) fn target_len(self, link_len: usize) -> Result<usize> {
        match self.tree.names().target_len(link_len) {
            Some(len) => Ok(len),
            None => Ok(self.tree.names().long_target_len(&self.link_text()?).unwrap_or(0)),
        }
    }

    /// The side file that this symlink needs.
    pub(crate) fn target_side_file(self) -> Result<Option<BackingName>> {
        Ok(self.tree.names().target_side_file(&self.link_text()?))
    }
}

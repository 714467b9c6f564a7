//! All the slots of a vault.

use std::os::fd::AsFd;

use cipher::{Key, KeyId, Passphrase};
use names::{BackingName, Escaped};
use rustix::fs::{AtFlags, Mode};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, Slot, SlotError, Vault, sys};

/// Each passphrase slot costs one key derivation when a passphrase is wrong.
pub const MAX_SLOTS: usize = 64;
const SUFFIX: &str = ".slot";

/// A slot's file name, without its suffix.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotId(String);

impl SlotId {
    pub(crate) fn random() -> Self {
        Self(format!("{:012x}", rand::random::<u64>() >> 16))
    }

    fn file_name(&self) -> Result<BackingName> {
        Ok(BackingName::new(format!("{}{SUFFIX}", self.0))?)
    }
}

impl std::fmt::Display for SlotId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&Escaped(self.0.as_bytes()).to_string())
    }
}

/// The slot files as they were read. A daemon sends them to a client that cannot reach the store.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Keyring(Vec<(SlotId, String)>);

impl Keyring {
    pub fn slots(&self) -> impl Iterator<Item = (&SlotId, Result<Slot, Error>)> {
        self.0.iter().map(|(id, text)| {
            let named = |error| match error {
                SlotError::Damaged(reason) => Error::DamagedSlot { slot: id.to_string(), reason },
                SlotError::Newer(reason) => Error::NewerSlot { slot: id.to_string(), reason },
            };
            (id, Slot::parse(text.as_bytes()).map_err(named))
        })
    }

    pub fn readable(&self) -> impl Iterator<Item = (&SlotId, Slot)> {
        self.slots().filter_map(|(id, slot)| Some((id, slot.ok()?)))
    }

    /// The slots that claim to hold `key`.
    pub fn of_key(&self, key: KeyId) -> Self {
        let holds = |text: &str| Slot::parse(text.as_bytes()).is_ok_and(|slot| slot.key_id() == key);
        Self(self.0.iter().filter(|(_, text)| holds(text)).cloned().collect())
    }

    /// Fails if no secret could open anything, so that nobody is asked for one in vain.
    pub fn ensure_usable(&self) -> Result<(), Error> {
        if self.readable().next().is_some() { Ok(()) } else { Err(self.first_problem().unwrap_or(Error::NoSlots)) }
    }

    pub fn open_with_passphrase(&self, passphrase: &Passphrase) -> Result<(SlotId, Key), Error> {
        for (id, slot) in self.readable() {
            if let Some(key) = slot.open_with_passphrase(passphrase)? {
                return Ok((id.clone(), key));
            }
        }
        Err(self.failure(Error::WrongPassphrase))
    }

    /// Every key that the identities open. Anyone can wrap a key to a public key, so the caller must confirm one.
    pub fn open_with_identities(&self, identities: &[Box<dyn age::Identity>]) -> Result<Vec<(SlotId, Key)>, Error> {
        let mut keys = Vec::new();
        for (id, slot) in self.readable() {
            keys.extend(slot.open_with_identities(identities)?.map(|key| (id.clone(), key)));
        }
        if keys.is_empty() { Err(self.failure(Error::WrongIdentity)) } else { Ok(keys) }
    }

    fn first_problem(&self) -> Option<Error> {
        self.slots().find_map(|(_, slot)| slot.err())
    }

    /// The secret may be right, and belong to a slot that cannot be read.
    fn failure(&self, wrong_secret: Error) -> Error {
        self.first_problem().unwrap_or(if self.0.is_empty() { Error::NoSlots } else { wrong_secret })
    }
}

impl Vault {
    pub fn keyring(&self) -> Result<Keyring, Error> {
        let Some(meta) = self.meta_dir()? else { return Ok(Keyring(Vec::new())) };
        let mut slots = Vec::new();
        for name in sys::names_in(&meta)? {
            let Some(id) = std::str::from_utf8(name.as_bytes()).ok().and_then(|name| name.strip_suffix(SUFFIX)) else {
                continue;
            };
            // While `rekey` runs, each slot may have a successor.
            if slots.len() > 2 * MAX_SLOTS {
                return Err(Error::TooManySlots);
            }
            let bytes = sys::read_small(&meta, name.as_c_str(), Slot::MAX_LEN)?.unwrap_or_default();
            slots.push((SlotId(id.into()), String::from_utf8_lossy(&bytes).into()));
        }
        Ok(Keyring(slots))
    }

    pub fn add_slot(&self, slot: &Slot) -> Result<SlotId, Error> {
        if self.keyring()?.0.len() >= MAX_SLOTS {
            return Err(Error::TooManySlots);
        }
        let id = SlotId::random();
        self.replace_slot(&id, slot).map(|()| id)
    }

    /// Atomic: after any failure the slot is the old one or the new.
    pub fn replace_slot(&self, id: &SlotId, slot: &Slot) -> Result<(), Error> {
        let (meta, name) = (self.ensure_meta_dir()?, id.file_name()?);
        sys::replace(&meta, name.as_c_str(), slot.to_text().as_bytes(), Mode::RUSR | Mode::WUSR)?;
        self.give_to_owner(meta.as_fd(), name.as_c_str());
        Ok(())
    }

    /// Refuses to remove the last slot of a key that has a tree.
    pub fn remove_slot(&self, id: &SlotId) -> Result<(), Error> {
        let keyring = self.keyring()?;
        let key = keyring.readable().find(|(other, _)| *other == id).map(|(_, slot)| slot.key_id());
        let others = keyring.readable().any(|(other, slot)| other != id && key.is_none_or(|key| slot.key_id() == key));
        let trees = self.keys()?;
        if !others && key.is_none_or(|key| trees.contains(&key)) {
            return Err(Error::LastSlot);
        }
        self.discard_slot(id)
    }

    pub(crate) fn discard_slot(&self, id: &SlotId) -> Result<(), Error> {
        let meta = self.ensure_meta_dir()?;
        sys::remove(&meta, id.file_name()?.as_c_str(), AtFlags::empty())?;
        Ok(sys::sync_dir(meta)?)
    }
}

//! Changing a passphrase, and printing the recovery code.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cipher::RecoveryCode;
use vault::{Opener, Slot};

use super::init::KdfArgs;
use super::secret::{NewPassphrase, Secret};
use super::target::Target;
use super::terminal::{count, print, quoted, tell};

/// Change a passphrase, or with --recovery reset a forgotten one
#[derive(clap::Args)]
pub struct Passwd {
    /// The vault, or its mount point
    vault: PathBuf,
    #[command(flatten)]
    kdf: KdfArgs,
    #[command(flatten)]
    secret: Secret,
    #[command(flatten)]
    new: NewPassphrase,
}

impl Passwd {
    pub fn run(self) -> Result<()> {
        ensure!(
            self.secret.identity.is_empty(),
            "an identity has no passphrase to change; `cryptfs slot add` adds one"
        );
        let target = Target::find(&self.vault)?;
        let vault = target.vault_for_slots()?;
        let opened = self.secret.open(&target)?;
        let keyring = target.keyring()?;
        // A sync client's conflict copy of the slot would let the old passphrase live on.
        let is_replaced = |id, slot: &Slot| match &opened.passphrase {
            Some(old) => opened.slot.as_ref() == Some(id) || matches!(slot.open_with_passphrase(old), Ok(Some(_))),
            None => matches!(slot.opener(), Opener::Passphrase { .. }),
        };
        let mut old: Vec<_> = keyring
            .readable()
            .filter(|(id, slot)| slot.key_id() == opened.key.id() && is_replaced(*id, slot))
            .collect();
        // The recovery code does not tell which of several passphrases was forgotten.
        let kept = if self.secret.recovery && old.len() > 1 { std::mem::take(&mut old).len() } else { 0 };
        let (label, before) = match old.first().map(|(_, slot)| (slot.label(), slot.opener())) {
            Some((label, Opener::Passphrase { kdf, .. })) => (label, Some(*kdf)),
            _ => ("", None),
        };
        let new = self.new.read()?;
        super::slot::ensure_unused(keyring.readable().filter(|(id, _)| old.iter().all(|(gone, _)| gone != id)), &new)?;
        let slot = Slot::for_passphrase(&opened.key, label, &new, self.kdf.choose(opened.key.suite(), before))?;
        let unreadable =
            keyring.slots().find(|(_, slot)| matches!(slot, Err(vault::Error::DamagedSlot { .. }))).map(|(id, _)| id);
        let stored = match old.first().map(|(id, _)| *id).or(unreadable.filter(|_| keyring.slots().count() == 1)) {
            Some(id) => vault.replace_slot(id, &slot),
            None => vault.add_slot(&slot).map(drop),
        };
        target.explain(stored.context("the passphrase is unchanged"))?;
        target.explain(old.iter().skip(1).try_for_each(|(id, _)| vault.remove_slot(id)))?;
        tell("The new passphrase is set. The recovery code stays the same.");
        if kept > 0 {
            tell(format_args!(
                "The key's {} still work; see `cryptfs slot list {}`.",
                count(kept, "other passphrase"),
                quoted(&target.path)
            ));
        }
        Ok(())
    }
}

/// Print the code that opens a vault without its passphrase
#[derive(clap::Args)]
pub struct ShowRecoveryCode {
    /// The vault, or its mount point
    vault: PathBuf,
    #[command(flatten)]
    secret: Secret,
}

impl ShowRecoveryCode {
    pub fn run(self) -> Result<()> {
        let key = self.secret.open(&Target::find(&self.vault)?)?.key;
        print(RecoveryCode::of(&key).context("this suite has no recovery code")?.expose_secret())
    }
}

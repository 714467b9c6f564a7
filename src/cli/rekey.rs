//! `cryptfs rekey`: choosing who gets the new key, and moving every file to it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cipher::{Key, KeyId, Suite};
use transfer::{InPlace, Keys, State};
use vault::{Conversion, Keyring, Opener, Slot, Vault};

use super::in_place::{self, open_key};
use super::init::{KdfArgs, announce_recovery_code, suite_parser};
use super::known_keys;
use super::moving::{explain, watch};
use super::recipient::Recipient;
use super::secret::{NewPassphrase, Opened, Secret, Source};
use super::slot::{describe, ensure_unused};
use super::target::Target;
use super::terminal::{confirm, is_interactive, quoted, tell};

/// Encrypt everything again under a new key, which revokes removed slots, old passphrases and the recovery code
#[derive(Default, clap::Args)]
pub struct Rekey {
    vault: PathBuf,
    /// Do not ask before dropping the key's other passphrases
    #[arg(long)]
    yes: bool,
    /// The new key's cipher [default: the old key's]
    #[arg(long, value_parser = suite_parser(&Suite::STORED))]
    suite: Option<Suite>,
    #[command(flatten)]
    kdf: KdfArgs,
    #[command(flatten)]
    secret: Secret,
    #[command(flatten)]
    new: NewPassphrase,
}

/// For a command that holds the key already.
pub fn run_with(target: &Target, opened: Opened) -> Result<()> {
    Rekey::default().convert(target, Some(opened))
}

/// Where the key that an unfinished rekey leads to is confirmed. The vault's own path still stands for the old key.
fn pending(target: &Target) -> PathBuf {
    target.path.join("cryptfs.meta")
}

impl Rekey {
    pub fn run(self) -> Result<()> {
        self.convert(&Target::find(&self.vault)?, None)
    }

    fn convert(&self, target: &Target, opened: Option<Opened>) -> Result<()> {
        let vault = in_place::directory(target)?;
        let work = in_place::open(target, &vault, Conversion::Rekey)?;
        let (mut keys, mut by_identity) = (Keys::default(), !self.secret.identity.is_empty());
        match work.state() {
            State::NotBegun => {
                let opened = opened.map_or_else(|| self.secret.open(target), Ok)?;
                by_identity = opened.slot.is_some() && opened.passphrase.is_none();
                let new = Key::random(self.suite.unwrap_or(opened.key.suite()))?;
                let slots = self.successors(&target.keyring()?, &opened, &new)?;
                if by_identity {
                    known_keys::remember(&pending(target), new.id())?;
                }
                keys = Keys { old: Some(opened.key), new: Some(new), slots };
            }
            State::Moving { old: Some(old), new: Some(new) } => {
                keys = self.reopen(target, &vault, &work, (old, new))?
            }
            _ => {}
        }
        let new = keys.new.as_ref().map(Key::try_clone).transpose()?;
        watch(target, ("Rekeying", "Rekeyed"), |progress| work.run(keys, progress))?;
        tell("The old key and its recovery code open nothing here any more. They still open older copies and backups.");
        let Some(new) = new else {
            tell(format_args!("`cryptfs recovery-code {}` prints the new code.", quoted(&target.path)));
            return Ok(());
        };
        tell(format_args!(
            "The new key's fingerprint is {}. Whoever unlocks with --identity must confirm it.",
            new.id()
        ));
        announce_recovery_code(&new, &target.path);
        if by_identity { known_keys::remember(&target.path, new.id()) } else { Ok(()) }
    }

    /// The new key's slots.
    fn successors(&self, keyring: &Keyring, opened: &Opened, new: &Key) -> Result<Vec<Slot>> {
        let (mut slots, mut own, mut dropped, mut kept) = (Vec::new(), None, 0, 0);
        for (id, slot) in keyring.of_key(opened.key.id()).readable() {
            let line = describe(id, &slot);
            match slot.opener() {
                _ if !slot.is_vouched_for_by(&opened.key) => {
                    tell(format_args!("Dropping  {line}  (no holder of the key made it)"))
                }
                Opener::Recipient(text) => {
                    let recipient = Recipient::parse(text).with_context(|| format!("slot {id} cannot be kept"))?;
                    slots.push(Slot::for_recipient(new, slot.label(), text, &*recipient.wrapper)?);
                    tell(format_args!("Keeping   {line}"));
                    kept += 1;
                }
                Opener::Passphrase { kdf, .. } if opened.slot.as_ref() == Some(id) => {
                    own = Some((slot.label().to_owned(), *kdf))
                }
                Opener::Passphrase { .. } => {
                    tell(format_args!("Dropping  {line}"));
                    dropped += 1;
                }
            }
        }
        // A removed person's slot may have been put back from an old copy, so a person sees the list first.
        let needs_consent = dropped > 0 || (kept > 0 && is_interactive());
        if dropped > 0 {
            tell(
                "A passphrase can be kept only by typing it. Add the others again afterwards with `cryptfs slot add`.",
            );
        }
        ensure!(
            !needs_consent || self.yes || confirm("Go on?")?,
            "nothing was changed. To go on without being asked, pass --yes"
        );

        let chosen = (self.new.new_passfile.is_some() || opened.slot.is_none()).then(|| self.new.read()).transpose()?;
        let others = || keyring.readable().filter(|(_, slot)| slot.key_id() != opened.key.id());
        chosen.iter().try_for_each(|passphrase| ensure_unused(others(), passphrase))?;
        if let Some(passphrase) = chosen.as_ref().or(opened.passphrase.as_ref()) {
            let (label, before) = own.unzip();
            let kdf = self.kdf.choose(new.suite(), before);
            slots.push(Slot::for_passphrase(new, &label.unwrap_or_default(), passphrase, kdf)?);
        }
        Ok(slots)
    }

    /// Both keys of an interrupted run. The new one is stored only in its own slots: under the old key, whoever is
    /// being shut out could read it.
    fn reopen(&self, target: &Target, vault: &Vault, work: &InPlace, (old, new): (KeyId, KeyId)) -> Result<Keys> {
        let advice = "finishing takes the secret, and any --new-passfile, that the rekey was started with";
        // Whoever is being shut out holds the old key, and so can plant a rekey to a key of their own.
        let names_new = self.secret.accept_key == Some(Some(new));
        let accepting =
            |is_meant| Secret { accept_key: self.secret.accept_key.filter(|_| is_meant), ..self.secret.clone() };
        let opened = open_key(target, vault, &accepting(!names_new), old).context(advice)?;
        explain(target, work.ensure_begun_with(&opened.key))?;
        let successors = target.explain(vault.keyring())?.of_key(new);
        successors
            .readable()
            .for_each(|(id, slot)| tell(format_args!("The new key has the slot {}", describe(id, &slot))));
        let source = Source { passfile: self.new.new_passfile.clone(), extpass: None };
        let kept = opened.passphrase.as_ref().filter(|_| !source.is_given());
        let new = match kept.and_then(|passphrase| successors.open_with_passphrase(passphrase).ok()) {
            Some((_, key)) => key,
            None if !self.secret.identity.is_empty() => {
                accepting(names_new).open_by_identity(target, &successors, &pending(target)).context(advice)?.key
            }
            None => {
                if !source.is_given() {
                    tell("The new passphrase is needed too.");
                }
                open_key(target, vault, &Secret { source, ..Secret::default() }, new).context(advice)?.key
            }
        };
        Ok(Keys { old: Some(opened.key), new: Some(new), slots: Vec::new() })
    }
}

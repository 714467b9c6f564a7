//! `cryptfs slot`: the passphrases and public keys that open a key.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use cipher::{Kdf, Key, KeyId, Passphrase};
use names::Escaped;
use serde::Serialize;
use vault::{Opener, Slot, SlotId};

use super::init::KdfArgs;
use super::recipient::Recipient;
use super::rekey;
use super::secret::{NewPassphrase, Secret};
use super::target::{State, Target};
use super::terminal::{confirm, print, print_json, quoted, tell};

/// Add, list and remove the passphrases and public keys that open a vault
#[derive(clap::Subcommand)]
pub enum SlotCommand {
    Add(Add),
    List(List),
    Remove(Remove),
}

impl SlotCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Add(command) => command.run(),
            Self::List(command) => command.run(),
            Self::Remove(command) => command.run(),
        }
    }
}

pub fn describe(id: &SlotId, slot: &Slot) -> String {
    let opener = match slot.opener() {
        Opener::Passphrase { kdf: Kdf::Pbkdf2 { .. }, .. } => "passphrase (pbkdf2)".into(),
        Opener::Passphrase { .. } => "passphrase (argon2id)".into(),
        Opener::Recipient(text) => Escaped(text.as_bytes()).to_string(),
    };
    format!("{id}  {opener}  {}", Escaped(slot.label().as_bytes())).trim_end().into()
}

/// A passphrase opens the first slot that it fits, so a second one with it would never be reached.
pub fn ensure_unused<'a>(slots: impl Iterator<Item = (&'a SlotId, Slot)>, passphrase: &Passphrase) -> Result<()> {
    for (id, slot) in slots {
        ensure!(
            slot.open_with_passphrase(passphrase)?.is_none(),
            "that passphrase opens slot {id} already. Choose another"
        );
    }
    Ok(())
}

fn is_for(slot: &Slot, recipient: &Recipient) -> bool {
    matches!(slot.opener(), Opener::Recipient(text) if *text == recipient.text)
}

/// Let another passphrase, or a public key, open the same files as your secret
#[derive(clap::Args)]
pub struct Add {
    vault: PathBuf,
    /// An age, age plugin or SSH public key, or a file of them. Without this, a passphrase is added
    #[arg(long, value_name = "KEY", conflicts_with_all = ["new_passfile", "kdf", "kdf_cost"])]
    recipient: Vec<String>,
    /// A note for `slot list`, which anyone who has the vault can read [default: an SSH key's comment]
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    #[command(flatten)]
    kdf: KdfArgs,
    #[command(flatten)]
    secret: Secret,
    #[command(flatten)]
    new: NewPassphrase,
}

impl Add {
    fn run(self) -> Result<()> {
        let (recipients, target) = (Recipient::from_arguments(&self.recipient)?, Target::find(&self.vault)?);
        let vault = target.vault_for_slots()?;
        let (key, keyring) = (self.secret.open(&target)?.key, target.keyring()?);
        let mut slots = Vec::new();
        for recipient in &recipients {
            let label = self.label.as_ref().unwrap_or(&recipient.comment);
            match keyring.readable().find(|(_, slot)| is_for(slot, recipient) && slot.is_vouched_for_by(&key)) {
                Some((id, slot)) => tell(format_args!("Already there: {}", describe(id, &slot))),
                None => slots.push(Slot::for_recipient(&key, label, &recipient.text, &*recipient.wrapper)?),
            }
        }
        if recipients.is_empty() {
            let (passphrase, kdf) = (self.new.read()?, self.kdf.choose(key.suite(), None));
            ensure_unused(keyring.readable(), &passphrase)?;
            slots.push(Slot::for_passphrase(&key, &self.label.unwrap_or_default(), &passphrase, kdf)?);
        }
        for slot in &slots {
            tell(format_args!("Added {}", describe(&target.explain(vault.add_slot(slot))?, slot)));
        }
        if !recipients.is_empty() {
            tell(format_args!(
                "Tell the key's holder this fingerprint, by some other way than the vault: {}",
                key.id()
            ));
            tell("Their first unlock with --identity asks for it.");
        }
        Ok(())
    }
}

/// List the slots. With a secret, those that no holder of its key made are marked
#[derive(clap::Args)]
pub struct List {
    vault: PathBuf,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    secret: Secret,
}

#[derive(Default, Serialize)]
struct Listed {
    id: String,
    /// `passphrase`, `recipient` or `unreadable`.
    kind: &'static str,
    key: Option<KeyId>,
    label: Option<String>,
    recipient: Option<String>,
    /// Known only for the key that was unlocked.
    authentic: Option<bool>,
    error: Option<String>,
}

impl List {
    fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        let key = self.secret.is_given().then(|| self.secret.open(&target)).transpose()?.map(|opened| opened.key);
        let (keyring, mut listed, mut lines) = (target.keyring()?, Vec::new(), Vec::new());
        for (id, slot) in keyring.slots() {
            let (entry, line) = match slot {
                Ok(slot) => Self::entry(id, &slot, key.as_ref()),
                Err(error) => {
                    let line = format!("{id}  unreadable: {error}");
                    (Listed { kind: "unreadable", error: Some(error.to_string()), ..Listed::default() }, line)
                }
            };
            listed.push(Listed { id: id.to_string(), ..entry });
            lines.push(line);
        }
        if self.json { print_json(&listed) } else { lines.iter().try_for_each(print) }
    }

    fn entry(id: &SlotId, slot: &Slot, key: Option<&Key>) -> (Listed, String) {
        let authentic = key.filter(|key| key.id() == slot.key_id()).map(|key| slot.is_vouched_for_by(key));
        let (kind, recipient) = match slot.opener() {
            Opener::Passphrase { .. } => ("passphrase", None),
            Opener::Recipient(text) => ("recipient", Some(text.clone())),
        };
        let warning = if authentic == Some(false) { "  PLANTED: no holder of the key made it" } else { "" };
        let line = format!("{}  key {}{warning}", describe(id, slot), slot.key_id());
        let (key, label) = (Some(slot.key_id()), Some(slot.label().into()));
        (Listed { kind, key, label, recipient, authentic, ..Listed::default() }, line)
    }
}

/// Remove a slot. Only `cryptfs rekey` shuts out someone who has used it
#[derive(clap::Args)]
pub struct Remove {
    vault: PathBuf,
    /// The slot's id or label, from `cryptfs slot list`
    #[arg(required_unless_present = "recipient")]
    slot: Option<String>,
    /// Remove the slots of this public key, or of those in this file
    #[arg(long, value_name = "KEY", conflicts_with = "slot")]
    recipient: Vec<String>,
    #[command(flatten)]
    secret: Secret,
}

impl Remove {
    fn run(self) -> Result<()> {
        let (recipients, target) = (Recipient::from_arguments(&self.recipient)?, Target::find(&self.vault)?);
        let vault = target.vault_for_slots()?;
        let (opened, keyring) = (self.secret.open(&target)?, target.keyring()?);
        let (trees, mut doomed, mut staying) = (target.explain(vault.keys())?, Vec::new(), 0);
        for (id, slot) in keyring.slots().map(|(id, slot)| (id, slot.ok())) {
            let is_named = |name: &String| {
                *name == id.to_string() || slot.iter().any(|slot| !name.is_empty() && slot.label() == name)
            };
            let is_meant = self.slot.iter().any(is_named)
                || slot.iter().any(|slot| recipients.iter().any(|one| is_for(slot, one)));
            let is_anothers =
                slot.iter().any(|slot| slot.key_id() != opened.key.id() && trees.contains(&slot.key_id()));
            if is_meant && !is_anothers {
                doomed.push(id);
            } else if slot.is_some_and(|slot| slot.is_vouched_for_by(&opened.key)) {
                staying += 1;
            }
        }
        let path = quoted(&target.path);
        match doomed.len() {
            0 => bail!("the key that your secret opens has no such slot. See `cryptfs slot list {path}`"),
            2.. if self.slot.is_some() => {
                bail!("several slots have that label. Give an id from `cryptfs slot list {path}`")
            }
            _ if staying == 0 => return target.explain(Err(vault::Error::LastSlot)),
            _ => {}
        }
        for id in &doomed {
            target.explain(vault.remove_slot(id))?;
            tell(format_args!("Removed slot {id}."));
        }
        tell(
            "Whoever has used it, or has an old copy of the vault, may still hold the key, and can read new files too.",
        );
        // A rekey keeps the secret that it is given, which must not be the one that has just been removed.
        let can_rekey =
            matches!(target.state, State::Unmounted) && opened.slot.as_ref().is_some_and(|id| !doomed.contains(&id));
        if can_rekey && confirm("Only `cryptfs rekey` revokes that. Run it now?")? {
            drop(vault);
            return rekey::run_with(&target, opened);
        }
        tell(format_args!("To revoke that, run `cryptfs rekey {path}` while the vault is not mounted."));
        Ok(())
    }
}

//! `cryptfs key`: the keys of a vault, each with files of its own.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use cipher::{Key, KeyId, Suite};
use serde::Serialize;
use vault::Slot;

use super::in_place::open_key;
use super::init::{KdfArgs, announce_recovery_code, suite_parser};
use super::moving::explain;
use super::secret::{NewPassphrase, Secret};
use super::slot::ensure_unused;
use super::target::Target;
use super::terminal::{confirm, count, print, print_json, quoted, tell};

/// Add, list and remove keys. Each key has files of its own, which the others cannot see
#[derive(clap::Subcommand)]
pub enum KeyCommand {
    Add(Add),
    List(List),
    Remove(Remove),
}

impl KeyCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Add(add) => add.run(),
            Self::List(list) => list.run(),
            Self::Remove(remove) => remove.run(),
        }
    }
}

/// Add a key with no files yet, and print its fingerprint
#[derive(clap::Args)]
pub struct Add {
    vault: PathBuf,
    /// The key's cipher
    #[arg(long, value_parser = suite_parser(&Suite::STORED), default_value = "aes-256-gcm")]
    suite: Suite,
    /// A note for `slot list`, which anyone who has the vault can read
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    #[command(flatten)]
    kdf: KdfArgs,
    #[command(flatten)]
    new: NewPassphrase,
}

impl Add {
    fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        let (vault, passphrase, key) = (target.vault_for_slots()?, self.new.read()?, Key::random(self.suite)?);
        ensure_unused(target.keyring()?.readable(), &passphrase)?;
        let slot = Slot::for_passphrase(
            &key,
            &self.label.unwrap_or_default(),
            &passphrase,
            self.kdf.choose(self.suite, None),
        )?;
        target.explain(vault.add_key(&slot))?;
        tell("Added a key. Its passphrase opens an empty directory of its own.");
        announce_recovery_code(&key, &target.path);
        print(key.id())
    }
}

/// List the keys by fingerprint. With a secret, the one that it opens is marked
#[derive(clap::Args)]
pub struct List {
    vault: PathBuf,
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    secret: Secret,
}

#[derive(Serialize)]
struct Listed {
    key: KeyId,
    /// Only a slot tells it.
    suite: Option<Suite>,
    slots: usize,
    /// The secret that was given opens it.
    yours: bool,
}

impl List {
    fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        let (keys, keyring) = (target.explain(target.vault()?.keys())?, target.keyring()?);
        let own = if self.secret.is_given() { Some(self.secret.open(&target)?.key.id()) } else { None };
        let entry = |key| {
            let suites: Vec<_> = keyring.of_key(key).readable().map(|(_, slot)| slot.suite()).collect();
            Listed { key, suite: suites.first().copied(), slots: suites.len(), yours: own == Some(key) }
        };
        let listed: Vec<_> = keys.into_iter().map(entry).collect();
        if self.json {
            return print_json(&listed);
        }
        listed.iter().try_for_each(|Listed { key, suite, slots, yours }| {
            let (suite, mark) = (suite.map_or("unknown", Suite::name), if *yours { "  (yours)" } else { "" });
            print(format_args!("{key}  {suite}  {}{mark}", count(*slots, "slot")))
        })
    }
}

/// Delete the key that your secret opens, with all its files and slots
#[derive(clap::Args)]
pub struct Remove {
    vault: PathBuf,
    /// Refuse unless it is the key with this fingerprint
    key: Option<KeyId>,
    /// Do not ask before deleting the key's files
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    secret: Secret,
}

impl Remove {
    fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        let vault = target.exclusive_vault()?;
        if let Some(key) = self.key {
            let is_there =
                target.explain(vault.keys())?.contains(&key) || target.keyring()?.of_key(key).slots().count() > 0;
            ensure!(is_there, "the vault has no key {key}. See `cryptfs key list {}`", quoted(&target.path));
        }
        let key = self
            .key
            .map_or_else(|| self.secret.open(&target), |id| open_key(&target, &vault, &self.secret, id))?
            .key
            .id();
        explain(&target, transfer::ensure_removable(&vault, key))?;
        let is_empty = |dir| vault::sys::names_in(dir).is_ok_and(|names| names.is_empty());
        let goes_unasked = self.yes || target.explain(vault.key_dirs(key))?.iter().all(is_empty);
        ensure!(
            goes_unasked || confirm(format_args!("Delete key {key} and all its files, for good?"))?,
            "key {key} has files, and nothing was deleted. To delete them without being asked, pass --yes"
        );
        explain(&target, transfer::remove_key(&vault, key))?;
        tell(format_args!("Removed key {key}, with its files and slots."));
        Ok(())
    }
}

//! `cryptfs encrypt` and `cryptfs decrypt`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use cipher::{Key, KeyId};
use transfer::{InPlace, Keys, Progress, State};
use vault::{Conversion, Vault};

use super::init::{NewVault, announce_recovery_code};
use super::mount_point::synced_folder;
use super::moving::{explain, watch};
use super::secret::{Opened, Secret, Source};
use super::target::{self, Target};
use super::terminal::{confirm, quoted, shown, tell};

/// The target's directory, which may be a vault, a plain directory, or on its way from one to the other.
pub fn directory(target: &Target) -> Result<Vault> {
    match &target.state {
        target::State::Mounted(_) => target.vault(),
        target::State::Dead(mount) if mount.mount_point == target.path => target.vault(),
        _ => target.explain(Vault::any_directory(&target.path)),
    }
}

pub fn open<'a>(target: &Target, vault: &'a Vault, conversion: Conversion) -> Result<InPlace<'a>> {
    let work = explain(target, InPlace::open(vault, conversion))?;
    if work.state() != State::NotBegun {
        tell(format_args!("Going on with the `cryptfs {conversion}` that was interrupted."));
    }
    Ok(work)
}

/// Opens one particular key, whatever state the vault is in.
pub fn open_key(target: &Target, vault: &Vault, secret: &Secret, id: KeyId) -> Result<Opened> {
    let opened = secret.open_among(target, Some(id), || target.explain(vault.keyring()))?;
    if opened.key.id() == id { Ok(opened) } else { target.explain(Err(vault::Error::NotForKey(id))) }
}

/// Turn a directory into a vault, in place
#[derive(clap::Args)]
pub struct Encrypt {
    dir: PathBuf,
    #[command(flatten)]
    new: NewVault,
}

impl Encrypt {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.dir)?;
        target.ensure_not_in_a_store()?;
        let passfile = self.new.new_passfile.clone().or(self.new.source.passfile.clone());
        let source = Source { passfile, ..self.new.source.clone() };
        let is_inside = source.files().iter().any(|file| file.starts_with(&target.path));
        ensure!(!is_inside, "the passphrase's file is in {}, and would be locked in. Move it out", shown(&target.path));
        let is_missing = matches!(target.state, target::State::Unmounted) && !target.path.is_dir();
        ensure!(!is_missing, "{}: no such directory. `cryptfs init` creates an empty vault", shown(&target.path));
        let vault = directory(&target)?;
        let work = open(&target, &vault, Conversion::Encrypt)?;
        let keys = match work.state() {
            State::NotBegun => {
                let (key, slot) = self.new.key_and_slot()?;
                Keys { old: None, new: Some(key), slots: vec![slot] }
            }
            State::Moving { new: Some(new), .. } => {
                let secret = Secret { source, ..Secret::default() };
                Keys { new: Some(open_key(&target, &vault, &secret, new)?.key), ..Keys::default() }
            }
            _ => Keys::default(),
        };
        let key = keys.new.as_ref().map(Key::try_clone).transpose()?;
        watch(&target, ("Encrypting", "Encrypted"), |progress| {
            work.run(keys, &|event| {
                progress(event);
                // Before the first file moves: it may be the one that keeps the passphrase.
                key.iter()
                    .filter(|_| event == Progress::Committed)
                    .for_each(|key| announce_recovery_code(key, &target.path));
            })
        })?;
        tell(format_args!("{} is now a vault.", shown(&target.path)));
        if key.is_none() {
            tell(format_args!("`cryptfs recovery-code {}` prints its recovery code.", quoted(&target.path)));
        }
        tell("The deleted plaintext may linger on the disk, and stays in snapshots and backups.");
        tell(format_args!("Mount the vault with `cryptfs-mount {}`.", quoted(&target.path)));
        Ok(())
    }
}

/// Turn a vault into a plain directory, in place
#[derive(clap::Args)]
pub struct Decrypt {
    vault: PathBuf,
    /// Do not ask before decrypting in a folder that is synced
    #[arg(long)]
    yes: bool,
    #[command(flatten)]
    secret: Secret,
}

impl Decrypt {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        let vault = directory(&target)?;
        let work = open(&target, &vault, Conversion::Decrypt)?;
        if let Some((folder, client)) = synced_folder(&target.path).filter(|_| work.state() == State::NotBegun) {
            let danger = format!(
                "{} lies in the {client} folder {}, which would upload your files unencrypted",
                shown(&target.path),
                shown(folder)
            );
            ensure!(
                self.yes || confirm(format_args!("{danger}. Go on?"))?,
                "{danger}. Use `cryptfs export` to a place outside it, or pass --yes"
            );
        }
        let old = match work.state() {
            State::NotBegun => Some(self.secret.open(&target)?.key),
            State::Moving { old: Some(old), .. } => Some(open_key(&target, &vault, &self.secret, old)?.key),
            _ => None,
        };
        watch(&target, ("Decrypting", "Decrypted"), |progress| work.run(Keys { old, ..Keys::default() }, progress))?;
        tell(format_args!("{} is now a plain directory.", shown(&target.path)));
        Ok(())
    }
}

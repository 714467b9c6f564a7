//! Creating a vault.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cipher::{Kdf, KdfCost, Key, RecoveryCode, Suite};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use vault::{Slot, Vault};

use super::secret::Source;
use super::target::{State, Target};
use super::terminal::{self, quoted, shown, tell};

/// Create a vault in a new or empty directory
#[derive(clap::Args)]
pub struct Init {
    /// The directory that is to hold the ciphertext
    vault: PathBuf,
    #[command(flatten)]
    new: NewVault,
}

#[derive(Debug, Clone, Default, clap::Args)]
pub struct NewVault {
    /// The cipher [default: aes-256-gcm]. xchacha20-poly1305 suits processors without AES instructions; aes-cbc is NCryptfs's
    #[arg(long, value_parser = suite_parser(&Suite::STORED))]
    pub suite: Option<Suite>,
    #[command(flatten)]
    pub kdf: KdfArgs,
    #[command(flatten)]
    pub source: Source,
    /// Read the passphrase from the first line of FILE, as --passfile does
    #[arg(long, value_name = "FILE", conflicts_with_all = ["passfile", "extpass"], hide = true)]
    pub new_passfile: Option<PathBuf>,
    /// Accept a passphrase of fewer than 16 characters
    #[arg(long)]
    pub allow_short_passphrase: bool,
}

pub fn suite_parser(suites: &'static [Suite]) -> impl TypedValueParser<Value = Suite> {
    PossibleValuesParser::new(suites.iter().map(|suite| suite.name()))
        .map(|name| *suites.iter().find(|suite| suite.name() == name).expect("a listed name"))
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum KdfName {
    Argon2id,
    Pbkdf2,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum CostName {
    /// For tests: no protection against guessing
    Minimal,
    Default,
    High,
}

#[derive(Debug, Clone, Default, clap::Args)]
pub struct KdfArgs {
    /// How the passphrase is stretched [default: argon2id]
    #[arg(long)]
    kdf: Option<KdfName>,
    /// How much each guess at the passphrase costs
    #[arg(long, value_name = "COST")]
    kdf_cost: Option<CostName>,
}

impl KdfArgs {
    /// What was asked for, and otherwise what the slot being replaced had, and otherwise the suite's default.
    pub fn choose(&self, suite: Suite, before: Option<Kdf>) -> Kdf {
        let cost = match (self.kdf_cost, before) {
            (None, Some(before)) if self.kdf.is_none() => return before,
            (Some(CostName::Minimal), _) => KdfCost::Minimal,
            (Some(CostName::High), _) => KdfCost::High,
            (Some(CostName::Default) | None, _) => KdfCost::Default,
        };
        match (self.kdf, before, suite) {
            (Some(KdfName::Pbkdf2), ..) | (None, Some(Kdf::Pbkdf2 { .. }), _) | (None, None, Suite::AesCbc) => {
                Kdf::pbkdf2(cost)
            }
            _ => Kdf::argon2id(cost),
        }
    }
}

impl NewVault {
    /// Asks for the passphrase, and makes a key with its first slot.
    pub fn key_and_slot(&self) -> Result<(Key, Slot)> {
        let source =
            Source { passfile: self.new_passfile.clone().or(self.source.passfile.clone()), ..self.source.clone() };
        let passphrase = source.read_new(self.allow_short_passphrase)?;
        let key = Key::random(self.suite.unwrap_or(Suite::Aes256Gcm))?;
        let slot = Slot::for_passphrase(&key, "", &passphrase, self.kdf.choose(key.suite(), None))?;
        Ok((key, slot))
    }

    pub fn create(&self, path: &Path) -> Result<Key> {
        let (key, slot) = self.key_and_slot()?;
        Vault::create(path, &slot).with_context(|| format!("cannot create {}", shown(path)))?;
        tell(format_args!("Created the vault {}.", shown(path)));
        announce_recovery_code(&key, path);
        Ok(key)
    }
}

/// Shows the code on a terminal. Anywhere else the output may be a log.
pub fn announce_recovery_code(key: &Key, vault: &Path) {
    match RecoveryCode::of(key).filter(|_| terminal::is_interactive()) {
        Some(code) => tell(format_args!(
            "\nThis recovery code opens it if you forget the passphrase:\n\n    {}\n\n\
             Write it down and keep it away from this computer. Whoever has it can read your files.\n",
            code.expose_secret()
        )),
        None => tell(format_args!(
            "Keep its recovery code somewhere safe: `cryptfs recovery-code {}` prints it.",
            quoted(vault)
        )),
    }
}

/// Fails unless a vault could be created at the target, so that nobody types a passphrase in vain.
pub fn ensure_blank(target: &Target) -> Result<()> {
    target.ensure_not_in_a_store()?;
    let blank = match (&target.state, target.path.symlink_metadata()) {
        (State::Mounted(_) | State::Dead(_), _) => Err(vault::Error::AlreadyAVault),
        (_, Ok(metadata)) if !metadata.is_dir() => Err(vault::Error::NotEmpty),
        (_, Ok(_)) => Vault::any_directory(&target.path).and_then(|vault| vault.ensure_blank()),
        (_, Err(_)) => {
            let parent = target.path.parent().unwrap_or(&target.path);
            let missing =
                format!("{}: there is no such directory to create the vault in. Make it first", shown(parent));
            return if parent.is_dir() { Ok(()) } else { Err(super::exit::with(super::exit::NOT_A_VAULT, missing)) };
        }
    };
    target.explain(blank)
}

impl Init {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        ensure_blank(&target)?;
        self.new.create(&target.path)?;
        tell(format_args!("Mount it with `cryptfs-mount {}`.", quoted(&target.path)));
        Ok(())
    }
}

//! Where secrets come from. Never from an argument or the environment, which other programs can read.

use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use cipher::{Iv1998, Key, KeyId, MasterKey, Passphrase, PassphraseError, RecoveryCode, RecoveryError, Suite};
use vault::{Keyring, SlotId};
use zeroize::Zeroizing;

use super::target::Target;
use super::terminal::{shown, tell};
use super::{exit, known_keys};

const MIN_CHARACTERS: usize = 16;
const TRIES: usize = 3;

/// One line of text: from a file, a command, a pipe or the terminal.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Secret")]
pub struct Source {
    /// Read the passphrase from the first line of FILE
    #[arg(long, value_name = "FILE")]
    pub passfile: Option<PathBuf>,
    /// Read the passphrase from the output of a shell command
    #[arg(long, value_name = "COMMAND", conflicts_with = "passfile")]
    pub extpass: Option<String>,
}

impl Source {
    pub fn is_given(&self) -> bool {
        self.passfile.is_some() || self.extpass.is_some()
    }

    /// The files that the secret is read from, as far as that shows, by their real paths.
    pub fn files(&self) -> Vec<PathBuf> {
        let named = match (&self.passfile, &self.extpass) {
            (Some(file), _) => vec![file.clone()],
            (_, Some(command)) => shlex::Shlex::new(command).map(PathBuf::from).collect(),
            _ => vec!["/proc/self/fd/0".into()],
        };
        named.iter().flat_map(|file| file.canonicalize()).filter(|file| file.is_file()).collect()
    }

    fn prompts(&self) -> bool {
        !self.is_given() && std::io::stdin().is_terminal()
    }

    fn read(&self, prompt: &str) -> Result<Passphrase> {
        if let Some(path) = &self.passfile {
            let mut file = File::open(path).with_context(|| format!("cannot read {}", shown(path)))?;
            return checked(Passphrase::read_line(&mut file)).with_context(|| shown(path));
        }
        if let Some(command) = &self.extpass {
            let mut child = Command::new("/bin/sh").arg("-c").arg(command).stdout(Stdio::piped()).spawn()?;
            let mut output = child.stdout.take().expect("piped");
            let line = Passphrase::read_line(&mut output);
            // Password managers print more lines, and must not die of a closed pipe.
            std::io::copy(&mut std::io::Read::take(output, 1 << 20), &mut std::io::sink())?;
            let status = child.wait()?;
            ensure!(status.success(), "the --extpass command failed ({status}); check it in a shell");
            return checked(line).context("--extpass");
        }
        if self.prompts() {
            let typed = Zeroizing::new(rpassword::prompt_password(prompt).context("cannot ask at the terminal")?);
            ensure!(!typed.is_empty(), exit::with(exit::WRONG_SECRET, "nothing was typed"));
            return checked(Passphrase::new(typed.as_bytes()));
        }
        // Not through std's buffer, which would keep a copy and take the lines after this one.
        let mut input = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        checked(Passphrase::read_line(&mut input))
            .context("standard input (there is no terminal, --passfile or --extpass)")
    }

    /// At a prompt, a mistake can be corrected without starting again.
    fn retrying<T>(&self, attempt: impl Fn() -> Result<T>, is_mistake: impl Fn(&anyhow::Error) -> bool) -> Result<T> {
        for _ in 1..if self.prompts() { TRIES } else { 1 } {
            match attempt() {
                Err(error) if is_mistake(&error) => tell(format_args!("{}", error.root_cause())),
                result => return result,
            }
        }
        attempt()
    }

    /// A passphrase to protect a key with. A prompt asks for it twice.
    pub fn read_new(&self, allow_short: bool) -> Result<Passphrase> {
        let attempt = || {
            let rule = if allow_short { String::new() } else { format!(" ({MIN_CHARACTERS} characters or more)") };
            let passphrase = self.read(&format!("New passphrase{rule}: "))?;
            let characters = passphrase.characters();
            if characters < MIN_CHARACTERS && !allow_short {
                let advice = "Four or five random words do well; --allow-short-passphrase overrides this";
                return Err(exit::with(
                    1,
                    format!("a new passphrase needs {MIN_CHARACTERS} characters, and that has {characters}. {advice}"),
                ));
            }
            if self.prompts() && self.read("Repeat it: ")?.expose_secret() != passphrase.expose_secret() {
                return Err(exit::with(1, "the two passphrases differ"));
            }
            point_out_invisible(&passphrase);
            Ok(passphrase)
        };
        self.retrying(attempt, |error| error.is::<exit::Exit>())
    }

    /// The 1998 suite stores nothing to check a passphrase against: each one is a key.
    pub fn key_1998(&self, iv: Iv1998) -> Result<Key> {
        let passphrase = self.read("Passphrase: ")?;
        if passphrase.characters() < MIN_CHARACTERS {
            return Err(exit::with(
                exit::WRONG_SECRET,
                format!("a cryptfs-1998 passphrase has at least {MIN_CHARACTERS} characters"),
            ));
        }
        Ok(Key::new(Suite::Cryptfs1998, MasterKey::from_1998(&passphrase, iv)?)?)
    }
}

/// Editors and pasting add such characters unnoticed.
fn point_out_invisible(passphrase: &Passphrase) {
    let text = passphrase.expose_secret();
    if text != text.trim()
        || text.chars().any(|letter| letter.is_control() || (letter.is_whitespace() && letter != ' '))
    {
        tell("Note: this passphrase has a space at one end or an invisible character, which counts as part of it.");
    }
}

fn checked(read: Result<Passphrase, PassphraseError>) -> Result<Passphrase> {
    read.map_err(|error| match error {
        PassphraseError::Lock(_) | PassphraseError::Io(_) => error.into(),
        _ => exit::with(exit::WRONG_SECRET, error),
    })
}

/// The passphrase that a command is to set.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Secret")]
pub struct NewPassphrase {
    /// Read the new passphrase from the first line of FILE
    #[arg(long, value_name = "FILE")]
    pub new_passfile: Option<PathBuf>,
    /// Accept a new passphrase of fewer than 16 characters
    #[arg(long)]
    pub allow_short_passphrase: bool,
}

impl NewPassphrase {
    pub fn read(&self) -> Result<Passphrase> {
        Source { passfile: self.new_passfile.clone(), extpass: None }.read_new(self.allow_short_passphrase)
    }
}

/// Whatever opens a vault.
#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Secret")]
pub struct Secret {
    #[command(flatten)]
    pub source: Source,
    /// The secret is the recovery code, not a passphrase
    #[arg(long)]
    pub recovery: bool,
    /// Unlock with an age identity or an SSH private key
    #[arg(long, value_name = "FILE", conflicts_with_all = ["passfile", "extpass", "recovery"])]
    pub identity: Vec<String>,
    /// With --identity, trust the key with this fingerprint; without one, trust the first key seen in this vault
    #[arg(long, value_name = "FINGERPRINT", num_args = 0..=1, require_equals = true, requires = "identity")]
    pub accept_key: Option<Option<KeyId>>,
}

pub struct Opened {
    pub key: Key,
    /// `None` for the recovery code.
    pub slot: Option<SlotId>,
    pub passphrase: Option<Passphrase>,
}

impl Secret {
    pub fn is_given(&self) -> bool {
        self.source.is_given() || self.recovery || !self.identity.is_empty()
    }

    pub fn open(&self, target: &Target) -> Result<Opened> {
        self.open_among(target, None, || target.keyring())
    }

    /// With `wanted`, only that key's slots are tried.
    pub fn open_among(
        &self,
        target: &Target,
        wanted: Option<KeyId>,
        keyring: impl FnOnce() -> Result<Keyring>,
    ) -> Result<Opened> {
        if self.recovery {
            let key = self.source.retrying(|| self.read_recovery_code(), |error| error.is::<exit::Exit>())?;
            // A user of a shared mount cannot look at the store. The daemon then checks.
            if let Ok(vault) = target.vault()
                && !target.explain(vault.keys())?.contains(&key.id())
            {
                return target.explain(Err(vault::Error::OtherKey(key.id())));
            }
            return Ok(Opened { key, slot: None, passphrase: None });
        }
        let keyring = keyring()?;
        let keyring = wanted.map(|key| keyring.of_key(key)).unwrap_or(keyring);
        target.explain(keyring.ensure_usable())?;
        if !self.identity.is_empty() {
            return self.open_by_identity(target, &keyring, &target.path);
        }
        let attempt = || {
            let passphrase = self.source.read(&format!("Passphrase for {}: ", shown(&target.path)))?;
            let opened = keyring.open_with_passphrase(&passphrase).inspect_err(|_| point_out_invisible(&passphrase));
            let (slot, key) = target.explain(opened.map_err(|error| match (error, wanted) {
                (vault::Error::WrongPassphrase, Some(key)) => vault::Error::NotForKey(key),
                (error, _) => error,
            }))?;
            Ok(Opened { key, slot: Some(slot), passphrase: Some(passphrase) })
        };
        self.source.retrying(attempt, |error| {
            matches!(error.downcast_ref(), Some(vault::Error::WrongPassphrase | vault::Error::NotForKey(_)))
        })
    }

    /// `confirmed_as` is the path under which the key's confirmation is kept.
    pub fn open_by_identity(&self, target: &Target, keyring: &Keyring, confirmed_as: &Path) -> Result<Opened> {
        let candidates = keyring.open_with_identities(&read_identities(&self.identity)?);
        if let Err(vault::Error::WrongIdentity) = candidates {
            self.identity.iter().try_for_each(|file| ensure_can_ask_for(Path::new(file)))?;
        }
        let candidates = target.explain(candidates)?;
        let (slot, key) = target.explain(known_keys::choose(confirmed_as, candidates, self.accept_key))?;
        Ok(Opened { key, slot: Some(slot), passphrase: None })
    }

    fn read_recovery_code(&self) -> Result<Key> {
        RecoveryCode::parse(self.source.read("Recovery code: ")?.expose_secret()).map_err(|error| match error {
            RecoveryError::Malformed | RecoveryError::Checksum => exit::with(exit::WRONG_SECRET, error),
            _ => error.into(),
        })
    }
}

fn read_identities(files: &[String]) -> Result<Vec<Box<dyn age::Identity>>> {
    match age::cli_common::read_identities(files.into(), None, &mut age::cli_common::StdinGuard::new(false)) {
        Ok(identities) => Ok(identities),
        Err(error) => {
            bail!("{}: {error}", files.iter().map(|file| shown(Path::new(file))).collect::<Vec<_>>().join(", "))
        }
    }
}

/// age takes an SSH key whose passphrase it could not ask for to be a key that does not fit.
fn ensure_can_ask_for(identity: &Path) -> Result<()> {
    // A pipe has been read already.
    let text = Zeroizing::new(identity.is_file().then(|| std::fs::read(identity)).transpose()?.unwrap_or_default());
    let is_protected = matches!(age::ssh::Identity::from_buffer(&text[..], None), Ok(age::ssh::Identity::Encrypted(_)));
    let message = format!(
        "{} is protected by a passphrase, and there is no terminal to ask for it. Run this in a terminal, or use another secret",
        shown(identity)
    );
    ensure!(!is_protected || File::open("/dev/tty").is_ok(), exit::with(exit::WRONG_SECRET, message));
    Ok(())
}

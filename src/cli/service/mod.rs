//! `cryptfs service`: a systemd user unit that mounts a vault at login.

mod unit;

use std::ffi::OsString;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use names::Escaped;

use super::mount_point;
use super::target::{State, Target};
use super::terminal::{quoted, shown, tell};
use super::unlock::{LifetimeArgs, value_name};
use crate::control::Scope;
use crate::daemon::LockOn;
use crate::mounts::real_path;

/// Mount a vault at every login, with a systemd user unit
#[derive(clap::Subcommand)]
pub enum ServiceCommand {
    Install(Install),
    Remove(Remove),
}

impl ServiceCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Install(command) => command.run(),
            Self::Remove(command) => command.run(),
        }
    }
}

/// Mount a vault now and at every login: locked, unless --extpass gives the passphrase
#[derive(clap::Args)]
pub struct Install {
    /// The directory that holds the ciphertext
    vault: PathBuf,
    /// Where the files appear [default: VAULT itself]
    mountpoint: Option<PathBuf>,
    /// Whom a later `cryptfs unlock` serves
    #[arg(long, default_value = "user", conflicts_with = "extpass")]
    scope: Scope,
    /// Unlock for all your programs with the output of this shell command, such as "secret-tool lookup cryptfs Private"
    #[arg(long, value_name = "COMMAND")]
    extpass: Option<String>,
    #[command(flatten)]
    lifetime: LifetimeArgs,
    /// Lock on these events, as logind announces them
    #[arg(long, value_name = "EVENTS", value_delimiter = ',', help_heading = "Key lifetime")]
    lock_on: Vec<LockOn>,
}

impl Install {
    fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        target.vault()?;
        let current = target.client().ok().map(|client| client.mount.mount_point.clone());
        let chosen = self.mountpoint.as_deref().map(real_path).transpose()?;
        let at = chosen.or(current.clone()).unwrap_or(target.path.clone());
        mount_point::ensure_not_synced(&target.path, &at)?;
        if at != target.path && Some(&at) != current.as_ref() {
            mount_point::ensure_free(&target.path, &at)?;
        }
        let unit = Unit::of(&target.path)?;
        let text = unit::text(&target.path, &super::mount::program()?, &self.arguments(&target.path, &at));
        unit.write(&text).with_context(|| format!("cannot write {}", shown(&unit.file)))?;
        tell(format_args!("{} will be mounted at every login, by {}.", shown(&at), shown(&unit.file)));

        let (name, at) = (quoted(Path::new(&unit.name)), quoted(&at));
        if let Err(error) = systemctl(&["daemon-reload"]) {
            tell(format_args!("It is not started now, because your systemd does not answer ({error:#})."));
        } else if current.is_some() {
            tell(format_args!(
                "It is mounted already. To switch now:\n  cryptfs unmount {at}\n  systemctl --user restart {name}"
            ));
        } else {
            let _ = systemctl(&["reset-failed", &unit.name]);
            let failed = format!("the unit did not start. `journalctl --user -u {name}` says why");
            systemctl(&["restart", &unit.name]).ok().context(failed)?;
            match self.extpass {
                Some(_) => tell("It is mounted now, and unlocked for all your programs."),
                None => tell(format_args!("It is mounted now, and locked. Open it with `cryptfs unlock {at}`.")),
            }
        }
        Ok(())
    }

    /// For `cryptfs-mount`.
    fn arguments(&self, vault: &Path, mount_point: &Path) -> Vec<OsString> {
        let secret = self.extpass.as_ref().map_or("--locked".into(), |command| format!("--extpass={command}"));
        let options = ["--foreground".into(), secret, format!("--scope={}", value_name(self.scope))].into_iter();
        let events = self.lock_on.iter().map(|&event| format!("--lock-on={}", value_name(event)));
        let options = options.chain(self.lifetime.arguments()).chain(events).map(Into::into);
        options.chain([vault.into()]).chain((mount_point != vault).then(|| mount_point.into())).collect()
    }
}

/// Stop a vault's unit, which unmounts it, and delete the unit. The vault stays as it is
#[derive(clap::Args)]
pub struct Remove {
    /// The vault, even if it has been moved or deleted since
    vault: PathBuf,
}

impl Remove {
    fn run(self) -> Result<()> {
        let vault = Target::find(&self.vault)?.path;
        let (unit, path) = (Unit::of(&vault)?, shown(&vault));
        let installed: Vec<_> =
            [&unit.link, &unit.file].into_iter().filter(|at| at.symlink_metadata().is_ok()).collect();
        ensure!(!installed.is_empty(), "{path} has no unit in {}", shown(unit.file.parent().unwrap_or(&unit.file)));
        // Without a running systemd there is nothing to stop or to reload.
        let _ = systemctl(&["stop", &unit.name]);
        installed
            .iter()
            .try_for_each(|at| fs::remove_file(at).with_context(|| format!("cannot remove {}", shown(at))))?;
        let _ = systemctl(&["daemon-reload"]);
        let _ = systemctl(&["reset-failed", &unit.name]);
        super::unmount::clear_dead_mounts(&vault)?;
        tell(format_args!("{path} will no longer be mounted at login."));
        if let State::Mounted(_) = Target::find(&vault)?.state {
            tell(format_args!("It is still mounted; `cryptfs unmount {}` ends that.", quoted(&vault)));
        }
        Ok(())
    }
}

struct Unit {
    name: String,
    file: PathBuf,
    /// What `systemctl enable` would make. That needs a running systemd, which `su` or a first set-up may lack.
    link: PathBuf,
}

impl Unit {
    fn of(vault: &Path) -> Result<Self> {
        let configured = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let config = configured.or_else(|| Some(std::env::home_dir()?.join(".config")));
        let (dir, name) =
            (config.context("there is no home directory; set HOME")?.join("systemd/user"), unit::name(vault));
        Ok(Self { file: dir.join(&name), link: dir.join("default.target.wants").join(&name), name })
    }

    fn write(&self, text: &str) -> std::io::Result<()> {
        self.link.parent().into_iter().try_for_each(fs::create_dir_all)?;
        // Either may be a link, to the packaged unit or to /dev/null, which must not be written through.
        for old in [&self.link, &self.file] {
            fs::remove_file(old)
                .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        }
        fs::write(&self.file, text)?;
        std::os::unix::fs::symlink(Path::new("..").join(&self.name), &self.link)
    }
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    let output = Command::new("systemctl").arg("--user").args(arguments).output().context("cannot run systemctl")?;
    ensure!(output.status.success(), "{}", Escaped(output.stderr.trim_ascii()));
    Ok(())
}

//! Unlocking and locking a mounted vault.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use cipher::{Key, Suite};

use super::secret::Secret;
use super::target::{State, Target};
use super::terminal::{quoted, shown, tell};
use crate::control::{Audience, Client, Helper, Lifetime, OnExpiry, Pid, Reach, Request, Scope, Unlocked};

/// What an expiry helper needs to show a prompt on the user's desktop.
const HELPER_VARIABLES: [&str; 11] = [
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "HOME",
    "LANG",
    "PATH",
    "TMUX",
    "USER",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
    "XDG_STATE_HOME",
];

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(&text.to_lowercase()) {
        // humantime reads M as months and m as minutes.
        Ok(_) if text.ends_with('M') => Err("M could mean minutes or months; write m for minutes".into()),
        Ok(duration) if !duration.is_zero() => Ok(duration),
        _ => Err("write a time such as 90s, 15m, 8h or 1h30m".into()),
    }
}

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Key lifetime")]
pub struct LifetimeArgs {
    /// Lock after this long, such as 8h, counting time asleep
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Lock after this long without use, such as 15m, counting time asleep
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    idle: Option<Duration>,
    /// What programs meet once the key has expired [default: fail]
    #[arg(long, value_name = "POLICY")]
    on_expiry: Option<OnExpiry>,
    /// Run this shell command in / when the key expires, with the mount point in $CRYPTFS_VAULT
    #[arg(long, value_name = "COMMAND")]
    on_expiry_run: Option<String>,
}

impl LifetimeArgs {
    pub fn lifetime(&self) -> Lifetime {
        let environment =
            HELPER_VARIABLES.iter().filter_map(|&name| Some((name.into(), std::env::var(name).ok()?))).collect();
        let helper = self.on_expiry_run.clone().map(|command| Helper { command, environment });
        Lifetime { timeout: self.timeout, idle: self.idle, on_expiry: self.on_expiry, helper }
    }

    /// The options again, for another command line.
    pub fn arguments(&self) -> impl Iterator<Item = String> {
        let time = |time| humantime::format_duration(time).to_string();
        let values = [
            ("timeout", self.timeout.map(time)),
            ("idle", self.idle.map(time)),
            ("on-expiry", self.on_expiry.map(value_name)),
            ("on-expiry-run", self.on_expiry_run.clone()),
        ];
        values.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)))
    }
}

/// As it is typed on the command line.
pub fn value_name(value: impl clap::ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().into()
}

/// Let this terminal, or all your programs, into a mounted vault
#[derive(clap::Args)]
pub struct Unlock {
    /// The vault, or its mount point
    vault: PathBuf,
    /// Whom the key serves [default: as the vault was mounted]
    #[arg(long)]
    scope: Option<Scope>,
    /// Let in the session of this running program instead. It gets your key if you hold one
    #[arg(long, conflicts_with = "scope")]
    pid: Option<u32>,
    #[command(flatten)]
    lifetime: LifetimeArgs,
    #[command(flatten)]
    secret: Secret,
}

impl Unlock {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        let audience = self.pid.map_or(Audience::Caller(self.scope), |pid| Audience::SessionOf(Pid(pid)));
        let key = key_for(&target, &self.secret, audience)?;
        let unlocked = give_key(&target, key, audience, self.lifetime.lifetime())?;
        announce(target.client()?, &unlocked, audience);
        Ok(())
    }
}

/// `None` if the caller holds a key that it can pass on to `audience`.
pub fn key_for(target: &Target, secret: &Secret, audience: Audience) -> Result<Option<Key>> {
    let status = target.explain(target.client()?.status())?;
    if !matches!(audience, Audience::Caller(_)) && status.caller_has_key && !secret.is_given() {
        return Ok(None);
    }
    match status.iv {
        Some(iv) => secret.source.key_1998(iv).map(Some),
        None => Ok(Some(secret.open(target)?.key)),
    }
}

pub fn give_key(target: &Target, key: Option<Key>, audience: Audience, lifetime: Lifetime) -> Result<Unlocked> {
    let client = target.client()?;
    if let Some(suite) = key.as_ref().map(Key::suite) {
        warn_of_weak_suite(suite);
    }
    let unlocked = target.explain(client.unlock(key.as_ref(), audience, lifetime))?;
    let is_for_others = !matches!(audience, Audience::Caller(_));
    if restore_working_directories(client, &unlocked, key.as_ref().filter(|_| is_for_others)).is_err() {
        tell("A shell that is in one of the vault's directories may need `cd \"$PWD\"` to find its path again.");
    }
    if unlocked.recovering {
        let advice = format!("`cryptfs status {}` lists them", quoted(&client.mount.mount_point));
        tell(format_args!(
            "The last mount did not end cleanly. Files that it was changing are being mended; {advice}."
        ));
    }
    Ok(unlocked)
}

/// The lookups take the key, so this process holds `borrowed` for as long as they last.
fn restore_working_directories(client: &Client, unlocked: &Unlocked, borrowed: Option<&Key>) -> Result<()> {
    if unlocked.directories.is_empty() {
        return Ok(());
    }
    if borrowed.is_some() {
        client.unlock(borrowed, Audience::DescendantsOf(Pid::own()), Lifetime::default())?;
    }
    for name in unlocked.directories.iter().filter_map(|name| names::PlainName::new(name).ok()) {
        let _ = client.mount.mount_point.join(OsStr::from_bytes(name.as_bytes())).symlink_metadata();
    }
    if borrowed.is_some() {
        client.call::<usize>(&Request::Lock { this_session: true })?;
    }
    Ok(())
}

pub fn warn_of_weak_suite(suite: Suite) {
    if !suite.layout().is_sealed() {
        tell(format_args!(
            "Warning: the suite {suite} detects no tampering, and a crash can lose bytes that were synced."
        ));
    }
}

/// Says who can now read the files, and how to let in others.
pub fn announce(client: &Client, unlocked: &Unlocked, audience: Audience) {
    let (path, quoted) = (shown(&client.mount.mount_point), quoted(&client.mount.mount_point));
    let limits = super::status::limits(&unlocked.holder);
    let mut holders = client.status().map_or(Vec::new(), |status| status.holders);
    holders.retain(|holder| holder.uid == unlocked.holder.uid && holder.key == unlocked.holder.key && !holder.expired);
    let only = if holders.len() > 1 { " too" } else { " only" };
    match (&unlocked.holder.reach, audience) {
        (Reach::User, _) => tell(format_args!("{path} is unlocked for all your programs{limits}.")),
        (reach, Audience::SessionOf(_)) => {
            tell(format_args!("{path} is unlocked for {}{limits}.", super::status::reach(reach)))
        }
        _ if holders.iter().any(|holder| matches!(holder.reach, Reach::User)) => tell(format_args!(
            "{path} is unlocked for this terminal session{limits}, and all your other programs still have the key.\n  \
             To shut them out, run `cryptfs lock {quoted}` and unlock again."
        )),
        _ => tell(format_args!(
            "{path} is unlocked for this terminal session{only}{limits}.\n  \
             Another terminal:         cryptfs unlock {quoted}\n  \
             The desktop and all else: cryptfs unlock --scope user {quoted}"
        )),
    }
}

/// Wipe a mounted vault's keys from memory, even while its files are open
#[derive(clap::Args)]
pub struct Lock {
    /// The vault, or its mount point
    vault: PathBuf,
    /// Drop only this session's key, and leave the other holders theirs
    #[arg(long)]
    this_session: bool,
}

impl Lock {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        if let State::Unmounted = target.state {
            target.ensure_unused()?;
            tell(format_args!("{} is not mounted, so no key is in memory.", shown(&target.path)));
            return Ok(());
        }
        let client = target.client()?;
        target.explain(client.call::<usize>(&Request::Lock { this_session: self.this_session }))?;
        let (status, path) = (target.explain(client.status())?, shown(&client.mount.mount_point));
        if status.caller_has_key && self.this_session {
            bail!("{path}: this session still has the key that serves all your programs. Lock without --this-session");
        }
        let whom = if status.locked {
            ""
        } else if self.this_session {
            " for this session"
        } else {
            " for you"
        };
        tell(format_args!("{path} is locked{whom}."));
        Ok(())
    }
}

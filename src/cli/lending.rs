//! Ad-hoc groups: lending a key to another user of a shared mount.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::target::Target;
use super::terminal::{shown, tell};
use crate::control::{HolderStatus, Request};
use crate::process::user_name;

fn parse_user(text: &str) -> Result<u32, String> {
    let named = nix::unistd::User::from_name(text).ok().flatten().map(|user| user.uid.as_raw());
    named.or(text.parse().ok()).ok_or("there is no such user; give a login name or a number".into())
}

/// Lend your key to another user of a shared mount, without telling them a passphrase
#[derive(clap::Args)]
pub struct Grant {
    vault: PathBuf,
    /// The borrower's login name or user id
    #[arg(long, value_name = "NAME", value_parser = parse_user)]
    user: u32,
    /// They cannot change anything
    #[arg(long)]
    read_only: bool,
    /// Take the key back after this long, such as 2h
    #[arg(long, value_name = "TIME", value_parser = super::unlock::parse_duration)]
    timeout: Option<Duration>,
    /// They act as you: your permissions apply, and you own what they create
    #[arg(long)]
    bypass_permissions: bool,
}

impl Grant {
    pub fn run(self) -> Result<()> {
        let Self { user: uid, read_only, bypass_permissions, timeout, .. } = self;
        let target = Target::find(&self.vault)?;
        let loan: HolderStatus =
            target.explain(target.client()?.call(&Request::Grant { uid, read_only, bypass_permissions, timeout }))?;
        let (user, limits) = (user_name(uid), super::status::limits(&loan));
        tell(format_args!(
            "{user} has your key to {}{limits}. `cryptfs revoke` or your own lock takes it back.",
            shown(&target.path)
        ));
        Ok(())
    }
}

/// Take back a lent key at once, even from open files
#[derive(clap::Args)]
pub struct Revoke {
    vault: PathBuf,
    /// The borrower's login name or user id
    #[arg(long, value_name = "NAME", value_parser = parse_user)]
    user: u32,
}

impl Revoke {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        target.explain(target.client()?.call::<()>(&Request::Revoke { uid: self.user }))?;
        tell(format_args!("{} no longer has your key to {}.", user_name(self.user), shown(&target.path)));
        Ok(())
    }
}

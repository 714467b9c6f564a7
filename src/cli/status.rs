//! `cryptfs status`.

use std::fmt::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use super::target::{State, Target};
use super::terminal::{count, print, print_json, quoted, shown};
use crate::control::{self, HolderStatus, Reach};
use crate::mounts::MountInfo;
use crate::process::user_name;

/// Show who holds a vault's key, until when, and which programs were refused
#[derive(clap::Args)]
pub struct Status {
    /// Without it, every vault that you can reach and that is mounted
    vault: Option<PathBuf>,
    /// Print the status as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    vault: String,
    /// `unmounted`, `dead`, `locked` or `unlocked`.
    state: &'static str,
    mounted: bool,
    mount_point: Option<String>,
    #[serde(flatten)]
    daemon: Option<control::Status>,
}

impl Status {
    pub fn run(self) -> Result<()> {
        if let Some(path) = &self.vault {
            let target = Target::find(path)?;
            let report = report(&target)?;
            return if self.json { print_json(&report) } else { print(describe(&target, &report)?) };
        }
        let targets = MountInfo::all()?
            .into_iter()
            .filter(|mount| !mount.is_ciphertext)
            .filter_map(|mount| Target::of_mount(mount).ok());
        let (targets, reports): (Vec<_>, Vec<_>) =
            targets.filter_map(|target| report(&target).ok().map(|report| (target, report))).unzip();
        match (self.json, reports.is_empty()) {
            (true, _) => print_json(&reports),
            (false, true) => print("No vault is mounted."),
            (false, false) => {
                targets.iter().zip(&reports).try_for_each(|(target, report)| print(describe(target, report)?))
            }
        }
    }
}

fn report(target: &Target) -> Result<Report> {
    let (state, mount, daemon) = match &target.state {
        State::Unmounted => target.vault().map(|_| ("unmounted", None, None))?,
        State::Dead(mount) => ("dead", Some(mount), None),
        State::Mounted(client) => {
            let status = target.explain(client.status())?;
            (if status.locked { "locked" } else { "unlocked" }, Some(&client.mount), Some(status))
        }
    };
    let mount_point = mount.map(|mount| shown(&mount.mount_point));
    Ok(Report { vault: shown(&target.path), state, mounted: daemon.is_some(), mount_point, daemon })
}

fn span(seconds: u64) -> impl std::fmt::Display {
    // Seconds matter only when few are left.
    humantime::format_duration(Duration::from_secs(if seconds < 600 {
        seconds
    } else {
        seconds.saturating_add(30) / 60 * 60
    }))
}

pub fn reach(reach: &Reach) -> String {
    match reach {
        Reach::User => "all programs".into(),
        Reach::Session { session, program } => format!("session {session} ({program})"),
        Reach::Command { pid } => format!("the command under process {}", pid.0),
    }
}

/// The terms of a key, to follow a sentence.
pub fn limits(holder: &HolderStatus) -> String {
    let terms = [
        holder.read_only.then(|| "read-only".into()),
        holder.expires_in_seconds.map(|left| format!("for another {}", span(left))),
        holder.idle_seconds.map(|idle| format!("until idle for {}", span(idle))),
    ];
    terms.into_iter().flatten().map(|term: String| format!(", {term}")).collect()
}

fn describe(target: &Target, report: &Report) -> Result<String> {
    let (vault, quoted) = (&report.vault, quoted(&target.path));
    let Some(status) = &report.daemon else {
        let state =
            if report.mount_point.is_some() { "its daemon has died, and nothing is lost" } else { "not mounted" };
        return Ok(format!("{vault}: {state}. Mount it with `cryptfs-mount {quoted}`."));
    };
    let at = report.mount_point.as_ref().filter(|at| *at != vault).map_or_else(String::new, |at| format!(" at {at}"));
    let flags = [(status.read_only, ", read-only"), (status.shared, ", shared"), (status.write_back, ", write-back")];
    let flags: String = flags.iter().filter(|(on, _)| *on).map(|(_, text)| *text).collect();
    let mut text = format!("{vault}: mounted{at}{flags}, {}", report.state);
    if !status.caller_has_key {
        write!(text, "\n  This session has no key. Run `cryptfs unlock {quoted}`.")?;
    }
    for holder in &status.holders {
        let lent = holder.lent_by.map_or_else(String::new, |lender| format!(", lent by {}", user_name(lender)));
        let terms = if holder.expired { ", expired until the next unlock".into() } else { limits(holder) };
        write!(text, "\n  Key {:.8}: {}, {}{lent}{terms}", holder.key, user_name(holder.uid), reach(&holder.reach))?;
    }
    for refusal in &status.refused {
        let ago = span(control::unix_time().saturating_sub(refusal.time));
        write!(
            text,
            "\n  Refused {ago} ago: {} (process {} of {})",
            refusal.program,
            refusal.pid.0,
            user_name(refusal.uid)
        )?;
    }
    if !status.refused.is_empty() {
        write!(text, "\n  To let in a running program: `cryptfs unlock --pid PROCESS {quoted}`")?;
    }
    if status.waiting_calls > 0 {
        write!(text, "\n  Waiting for the next unlock: {}", count(status.waiting_calls, "call"))?;
    }
    if status.undecryptable_names > 0 {
        write!(
            text,
            "\n  Hidden: {}. `cryptfs check` lists them.",
            count(status.undecryptable_names, "undecryptable name")
        )?;
    }
    if status.recovering {
        write!(text, "\n  Files are being checked after a crash or a full disk. You can use them meanwhile.")?;
    }
    status.mended.iter().try_for_each(|path| write!(text, "\n  Mended after a crash: {path}"))?;
    Ok(text)
}

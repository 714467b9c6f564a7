//! `cryptfs run`: a key for one command and everything that descends from it.
//!
//! A keeper process is the command's parent and adopts its orphans, so "descends from the keeper" stays true across
//! `setsid` and double forks. It outlives `cryptfs run` for as long as any of them runs.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use anyhow::{Context, Result};
use rustix::process::{self, Signal, WaitOptions};
use tokio::io::AsyncReadExt;
use tokio::signal::unix::{SignalKind, signal};

use super::exit;
use super::secret::Secret;
use super::target::{State, Target};
use super::terminal::tell;
use super::unlock::{LifetimeArgs, give_key, key_for};
use crate::control::{Audience, Pid};
use crate::mounts::MountInfo;

/// The first argument of a keeper.
pub const KEEPER: &str = "run-keeper";

/// As a shell reports them.
const CANNOT_RUN: i32 = 126;
const NOT_FOUND: i32 = 127;

/// Run a command that has the key, as do all its descendants and nobody else
#[derive(clap::Args)]
pub struct Run {
    /// The vault, or its mount point. If it is not mounted, it is mounted locked and stays so
    vault: PathBuf,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    lifetime: LifetimeArgs,
    #[command(flatten)]
    secret: Secret,
}

impl Run {
    pub fn run(self) -> Result<()> {
        let mut target = Target::find(&self.vault)?;
        let key = if let State::Unmounted = target.state {
            let key = self.secret.open(&target)?.key;
            target = super::mount::locked(&target)?;
            Some(key)
        } else {
            key_for(&target, &self.secret, Audience::DescendantsOf(Pid::own()))?
        };
        let (mut channel, theirs) = UnixStream::pair()?;
        rustix::io::fcntl_setfd(&theirs, rustix::io::FdFlags::empty())?;
        let mut keeper = Command::new(std::env::current_exe()?);
        let keeper = keeper.args([KEEPER, &theirs.as_raw_fd().to_string(), "--"]).args(&self.command).spawn()?;
        drop(theirs);
        give_key(&target, key, Audience::DescendantsOf(Pid(keeper.id())), self.lifetime.lifetime())?;
        channel.write_all(&[1])?;
        channel.set_nonblocking(true)?;
        match runtime()?.block_on(follow(channel)).context("lost track of the command")? {
            0 => Ok(()),
            code => Err(exit::with(code as u8, "")),
        }
    }
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_io().build()?)
}

/// A handler, unlike ignoring a signal, does not pass to the command. The terminal sends these to it directly.
fn survive(signals: &[SignalKind]) -> std::io::Result<()> {
    signals.iter().try_for_each(|&kind| signal(kind).map(drop))
}

/// The keeper sends the command's process id, and later its exit code.
async fn follow(channel: UnixStream) -> Result<i32> {
    survive(&[SignalKind::interrupt(), SignalKind::quit()])?;
    let (mut channel, mut terminate) = (tokio::net::UnixStream::from_std(channel)?, signal(SignalKind::terminate())?);
    let command = process::Pid::from_raw(channel.read_i32().await?);
    let mut code = std::pin::pin!(channel.read_i32());
    loop {
        tokio::select! {
            code = &mut code => return Ok(code?),
            _ = terminate.recv() => command.into_iter().for_each(|command| _ = process::kill_process(command, Signal::TERM)),
        }
    }
}

#[derive(clap::Parser)]
pub struct Keeper {
    channel: i32,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Keeper {
    pub fn run(self) -> Result<()> {
        let mut channel = UnixStream::from(crate::sys::inherit(self.channel)?);
        process::set_child_subreaper(Some(process::getpid()))?;
        // Without the go-ahead the unlock has failed, and `cryptfs run` has said why.
        if channel.read(&mut [0])? == 0 {
            return Ok(());
        }
        // The caller may stand in the directory that the mount covers.
        if let Ok(dir) = std::env::current_dir()
            && MountInfo::find(&dir)?.is_some()
        {
            let _ = std::env::set_current_dir(dir);
        }
        let runtime = runtime()?;
        let _entered = runtime.enter();
        survive(&[SignalKind::interrupt(), SignalKind::quit(), SignalKind::hangup(), SignalKind::terminate()])?;
        let command = match Command::new(&self.command[0]).args(&self.command[1..]).spawn() {
            Ok(child) => child.id() as i32,
            Err(error) => {
                tell(format_args!("cryptfs: cannot run {}: {error}", names::Escaped::path(&self.command[0])));
                let code = if error.kind() == std::io::ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
                return Ok(channel.write_all([0, code].map(i32::to_be_bytes).as_flattened())?);
            }
        };
        // `cryptfs run` may be gone by now, and the keeper must still stay.
        let _ = channel.write_all(&command.to_be_bytes());
        crate::sys::release_standard_streams()?;
        std::env::set_current_dir("/")?;
        while let Ok(Some((pid, status))) = rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty())) {
            if pid.as_raw_pid() == command {
                let status = ExitStatus::from_raw(status.as_raw());
                let _ = channel.write_all(&status.code().unwrap_or(128 + status.signal().unwrap_or(0)).to_be_bytes());
            }
        }
        Ok(())
    }
}

//! `cryptfs unmount`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};

use super::target::{State, Target};
use super::terminal::{quoted, shown, tell};
use crate::control::Request;
use crate::mounts::{MountInfo, source_text, working_directory};

/// Unmount a vault, and wait until everything is on the disk
#[derive(clap::Args)]
pub struct Unmount {
    /// The vault, or its mount point
    vault: PathBuf,
    /// Lock and unmount even while programs use it. Their later calls fail
    #[arg(long)]
    force: bool,
}

impl Unmount {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        match &target.state {
            State::Mounted(client) => {
                let daemon = client.daemon.watch().context("cannot watch the daemon")?;
                if self.force {
                    // It may exit before it has answered.
                    target.explain(client.vault())?;
                } else {
                    unmount(&client.mount)?;
                }
                // The mount may live on in another namespace, and the daemon with it.
                let _ = client.call::<()>(&Request::Finish);
                rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&daemon, PollFlags::IN)], None))?;
            }
            State::Dead(_) => {}
            State::Unmounted => {
                target.ensure_unused()?;
                tell(format_args!("{} is not mounted.", shown(&target.path)));
            }
        }
        clear_dead_mounts(&target.path)
    }
}

fn unmount(mount: &MountInfo) -> Result<()> {
    let (path, quoted) = (shown(&mount.mount_point), quoted(&mount.mount_point));
    let stands_inside = working_directory().is_ok_and(|dir| dir.starts_with(&mount.mount_point));
    let leave = if stands_inside { "You are in it; leave: cd\n  " } else { "" };
    match mount.unmount(false) {
        Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => bail!(
            "{path} is in use, so it stays mounted and its files stay readable.\n  \
             {leave}See who uses it:      fuser -vm {quoted}\n  \
             Lock it regardless:   cryptfs lock {quoted}\n  \
             Unmount regardless:   cryptfs unmount --force {quoted}"
        ),
        result => result.with_context(|| format!("cannot unmount {path}")),
    }
}

/// Removes what a dead daemon of `vault` left, even if programs still stand in it.
pub fn clear_dead_mounts(vault: &Path) -> Result<()> {
    let mounts =
        MountInfo::all()?.into_iter().rev().filter(|mount| mount.source == source_text(vault) && mount.is_dead());
    mounts.into_iter().try_for_each(|mount| {
        mount.unmount(true).with_context(|| format!("cannot unmount {}", shown(&mount.mount_point)))
    })
}

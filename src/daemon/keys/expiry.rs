//! The task that ends a grant when its processes have gone or its time is up.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};
use tokio::task::spawn_blocking;

use super::grant::uptime;
use super::{Ending, Grant, Standing};
use crate::daemon::fs::Mount;

/// Starts the task. Should it fail, the grant ends, since nothing else would ever end it.
pub fn supervise(mount: Arc<Mount>, grant: Arc<Grant>) {
    let watching = tokio::spawn(watch(mount.clone(), grant.clone()));
    tokio::spawn(async move {
        let _ = watching.await;
        if grant.standing() != Standing::Ended {
            spawn_blocking(move || mount.end_grants(Ending::Final, |other| Arc::ptr_eq(other, &grant), || ()));
        }
    });
}

/// Completes when the grant has ended, or its processes have.
async fn watch(mount: Arc<Mount>, grant: Arc<Grant>) {
    while grant.standing() != Standing::Ended {
        let own = grant.clone();
        tokio::select! {
            () = grant.changed.notified() => {}
            () = grant.holder.ended() => return,
            timer = sleep_until(grant.deadline()) => {
                // Without a timer the key must not outlive its terms.
                let is_due = move |other: &Grant| timer.is_err() || other.deadline().is_some_and(|deadline| deadline <= uptime());
                if is_due(&grant) {
                    mount.expire(move |other| Arc::ptr_eq(other, &own) && is_due(other)).await;
                }
            }
        }
    }
}

/// tokio's timers stand still while the machine sleeps.
async fn sleep_until(deadline: Option<Duration>) -> std::io::Result<()> {
    let Some(it_value) = deadline.and_then(|deadline| deadline.try_into().ok()) else {
        return std::future::pending().await;
    };
    let timer = timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)?;
    timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &Itimerspec { it_interval: Default::default(), it_value })?;
    crate::sys::readable(std::os::fd::AsFd::as_fd(&timer)).await
}

impl Mount {
    /// Expires the chosen grants and starts their helpers. Completes once the keys are wiped.
    pub async fn expire(self: &Arc<Self>, chosen: impl Fn(&Arc<Grant>) -> bool + Send + 'static) {
        let (mount, (wiped, is_wiped)) = (self.clone(), tokio::sync::oneshot::channel());
        let ending = spawn_blocking(move || mount.end_grants(Ending::Expiry, chosen, || _ = wiped.send(())));
        let mount = self.clone();
        tokio::spawn(async move {
            let mut expired = ending.await.unwrap_or_default();
            // One prompt is enough for all of a user's sessions.
            expired.sort_by_key(|grant| (grant.uid, grant.view.key_id));
            expired.dedup_by_key(|grant| (grant.uid, grant.view.key_id, grant.lifetime.helper.clone()));
            expired.iter().for_each(|grant| mount.start_helper(grant));
        });
        let _ = is_wiped.await;
    }

    fn start_helper(&self, grant: &Grant) {
        let Some(helper) = &grant.lifetime.helper else { return };
        let mut command = std::process::Command::new("/bin/sh");
        command.arg("-c").arg(&helper.command).current_dir("/").env_clear().envs(helper.environment.iter().cloned());
        command
            .env("CRYPTFS_VAULT", &self.mount_point)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        crate::sys::detach(&mut command, grant.user.as_ref());
        match tokio::process::Command::from(command).spawn() {
            Ok(mut child) => drop(tokio::spawn(async move {
                // Only the status: its output may hold a passphrase or plain names.
                if let Some(status) = child.wait().await.ok().filter(|status| !status.success()) {
                    log::warn!("the --on-expiry-run command failed ({status}); try it in a shell, in /");
                }
            })),
            Err(error) => log::warn!("could not start the --on-expiry-run command: {error}"),
        }
    }
}

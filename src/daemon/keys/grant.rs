//! One entry of the key table: a user, a set of that user's processes, a key, and the terms.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

use super::Holder;
use crate::control::{HolderStatus, Lifetime, OnExpiry};
use crate::daemon::fs::View;
use crate::process::Credentials;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Live,
    /// Expired, and comes back when its user next unlocks the key.
    Suspended,
    Ended,
}

pub struct Loan {
    pub lender: u32,
    pub read_only: bool,
    /// The lender's ids, if the borrower bypasses permissions.
    pub acts_as: Option<Credentials>,
}

pub struct Grant {
    /// The real user id.
    pub uid: u32,
    pub holder: Holder,
    pub view: Arc<View>,
    pub lifetime: Lifetime,
    pub loan: Option<Loan>,
    /// Whom the expiry helper runs as on a shared mount.
    pub user: Option<Credentials>,
    /// Wakes the task that watches the grant.
    pub(super) changed: Notify,
    standing: AtomicU8,
    /// Both in milliseconds of [`uptime`].
    started: AtomicU64,
    last_used: AtomicU64,
}

/// Unlike `Instant`, it goes on while the machine sleeps.
pub(super) fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

impl Grant {
    pub fn new(uid: u32, holder: Holder, view: Arc<View>, lifetime: Lifetime) -> Self {
        let (changed, standing, started, last_used) = Default::default();
        let grant = Self { uid, holder, view, lifetime, loan: None, user: None, changed, standing, started, last_used };
        grant.set_standing(Standing::Live);
        grant
    }

    pub fn lent(self, loan: Loan) -> Self {
        Self { loan: Some(loan), ..self }
    }

    pub fn standing(&self) -> Standing {
        [Standing::Live, Standing::Suspended, Standing::Ended][usize::from(self.standing.load(Ordering::SeqCst))]
    }

    pub(super) fn set_standing(&self, standing: Standing) {
        if standing == Standing::Live {
            let now = uptime().as_millis() as u64;
            self.started.store(now, Ordering::SeqCst);
            self.last_used.store(now, Ordering::SeqCst);
        }
        self.standing.store(standing as u8, Ordering::SeqCst);
        self.changed.notify_one();
    }

    pub fn is_live(&self) -> bool {
        self.standing() == Standing::Live
    }

    /// Whether calls wait for the next unlock.
    pub fn is_waiting(&self) -> bool {
        self.standing() == Standing::Suspended && self.lifetime.on_expiry == Some(OnExpiry::Wait)
    }

    pub fn is_read_only(&self) -> bool {
        self.loan.as_ref().is_some_and(|loan| loan.read_only)
    }

    pub fn lender(&self) -> Option<u32> {
        self.loan.as_ref().map(|loan| loan.lender)
    }

    pub fn note_use(&self) {
        if self.lifetime.idle.is_some() {
            self.last_used.store(uptime().as_millis() as u64, Ordering::Relaxed);
        }
    }

    fn after(since: &AtomicU64, span: Option<Duration>) -> Option<Duration> {
        Some(Duration::from_millis(since.load(Ordering::SeqCst)).saturating_add(span?))
    }

    /// How long until the timeout.
    pub fn time_left(&self) -> Option<Duration> {
        Some(Self::after(&self.started, self.lifetime.timeout)?.saturating_sub(uptime()))
    }

    /// The [`uptime`] at which the key expires unless it is used.
    pub(super) fn deadline(&self) -> Option<Duration> {
        let deadlines =
            [Self::after(&self.started, self.lifetime.timeout), Self::after(&self.last_used, self.lifetime.idle)];
        deadlines.into_iter().flatten().min().filter(|_| self.is_live())
    }

    pub fn status(&self) -> HolderStatus {
        HolderStatus {
            uid: self.uid,
            key: self.view.key_id,
            suite: self.view.suite.to_string(),
            reach: self.holder.reach(),
            read_only: self.is_read_only(),
            lent_by: self.lender(),
            expired: !self.is_live(),
            expires_in_seconds: self
                .time_left()
                .filter(|_| self.is_live())
                .map(|left| left.as_secs_f64().round() as u64),
            idle_seconds: self.lifetime.idle.map(|idle| idle.as_secs()),
        }
    }
}

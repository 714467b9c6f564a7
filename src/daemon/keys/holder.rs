//! The set of processes that a key serves.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Access, AtFlags, Mode, OFlags};

use crate::control::Reach;
use crate::process::{Pid, SessionId};

/// A member other than the leader can leave a session without any event.
const LEADERLESS_RECHECK: Duration = Duration::from_secs(5);
const MAX_REMEMBERED_THREADS: usize = 32;

pub enum Holder {
    Descendants(Descendants),
    Session(Session),
    User,
}

impl Holder {
    /// `None` if the process is gone.
    pub fn session_of(member: Pid) -> Option<Self> {
        let id = member.session()?;
        let session =
            Session { id, marks: Marks::of(id, member), witness: Mutex::new(None), known: Verdicts::default() };
        *session.witness.lock() = Some(session.find_witness()?);
        Some(Self::Session(session))
    }

    /// `ancestor` must be a child subreaper, or its orphans stop counting.
    pub fn descendants_of(ancestor: Pid) -> Option<Self> {
        Some(Self::Descendants(Descendants { ancestor: Watched::new(ancestor)?, known: Verdicts::default() }))
    }

    /// The narrowest holder that covers a caller decides its key.
    pub fn breadth(&self) -> u8 {
        match self {
            Self::Descendants(_) => 0,
            Self::Session(_) => 1,
            Self::User => 2,
        }
    }

    pub fn is_same(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Descendants(one), Self::Descendants(other)) => one.ancestor.pid == other.ancestor.pid,
            (Self::Session(one), Self::Session(other)) => {
                one.id == other.id && one.marks.autogroup == other.marks.autogroup
            }
            (Self::User, Self::User) => true,
            _ => false,
        }
    }

    pub fn covers(&self, thread: Pid, session: impl FnOnce() -> Option<SessionId>) -> bool {
        match self {
            Self::Descendants(descendants) => descendants.include(thread),
            Self::Session(own) => {
                session() == Some(own.id) && own.is_not_a_namesake(thread) && own.living_witness().is_some()
            }
            Self::User => true,
        }
    }

    pub fn reach(&self) -> Reach {
        match self {
            Self::Descendants(descendants) => Reach::Command { pid: descendants.ancestor.pid },
            Self::Session(session) => {
                let program = session.living_witness().map_or_else(String::new, |witness| witness.pid.program());
                Reach::Session { session: session.id.0, program }
            }
            Self::User => Reach::User,
        }
    }

    /// Completes when the last process has gone.
    pub async fn ended(&self) {
        match self {
            Self::Descendants(descendants) => descendants.ancestor.exit().await,
            Self::Session(session) => {
                while let Some(witness) = session.living_witness() {
                    // A process group's leader cannot start a session of its own, and init does not.
                    if witness.pid.leads_group() || witness.pid == Pid::INIT {
                        witness.exit().await;
                    } else {
                        let _ = tokio::time::timeout(LEADERLESS_RECHECK, witness.exit()).await;
                    }
                }
            }
            Self::User => std::future::pending().await,
        }
    }
}

#[derive(Clone)]
struct Watched {
    pid: Pid,
    pidfd: Arc<OwnedFd>,
}

impl Watched {
    fn new(pid: Pid) -> Option<Self> {
        Some(Self { pid, pidfd: Arc::new(pid.watch().ok()?) })
    }

    fn is_alive(&self) -> bool {
        let mut fds = [PollFd::new(&self.pidfd, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut fds, Some(&Timespec::default()))) == Ok(0)
    }

    async fn exit(&self) {
        while self.is_alive() && crate::sys::readable(self.pidfd.as_fd()).await.is_err() {
            tokio::time::sleep(LEADERLESS_RECHECK).await;
        }
    }
}

/// What tells a session from another that has the same id.
struct Marks {
    leader_started: Option<u64>,
    autogroup: Option<String>,
}

impl Marks {
    fn of(session: SessionId, member: Pid) -> Self {
        Self { leader_started: Pid(session.0).stat().map(|leader| leader.started), autogroup: member.autogroup() }
    }

    fn still_fit(&self, now: &Self) -> bool {
        now.autogroup == self.autogroup && now.leader_started.is_none_or(|started| Some(started) == self.leader_started)
    }
}

pub struct Session {
    id: SessionId,
    marks: Marks,
    /// A process of the session. While it is one, the id cannot be reused. `None` once the session has ended.
    witness: Mutex<Option<Watched>>,
    known: Verdicts,
}

impl Session {
    /// All sessions that began outside this PID namespace have the same id here.
    fn is_not_a_namesake(&self, thread: Pid) -> bool {
        self.id != SessionId::OUTSIDE || self.known.of(thread, || Some(thread.autogroup() == self.marks.autogroup))
    }

    fn living_witness(&self) -> Option<Watched> {
        let mut witness = self.witness.lock();
        let is_member = |witness: &Watched| witness.pid.0 == self.id.0 || witness.pid.session() == Some(self.id);
        if witness.as_ref().is_some_and(|witness| !(is_member(witness) && witness.is_alive())) {
            // A process that forks and exits can slip past one scan.
            *witness = (0..3).find_map(|_| self.find_witness());
        }
        witness.clone()
    }

    fn find_witness(&self) -> Option<Watched> {
        let candidates = std::iter::once(Pid(self.id.0)).chain(Pid::all()).filter(|pid| pid.session() == Some(self.id));
        candidates.filter_map(Watched::new).find(|member| {
            member.pid.stat().is_some_and(|stat| stat.session == self.id && !stat.is_zombie)
                && self.marks.still_fit(&Marks::of(self.id, member.pid))
                && member.is_alive()
        })
    }
}

/// Whether threads belong to a holder, each with its /proc directory, which stops working when the thread exits.
#[derive(Default)]
struct Verdicts(Mutex<HashMap<Pid, (OwnedFd, bool)>>);

impl Verdicts {
    fn of(&self, thread: Pid, judge: impl FnOnce() -> Option<bool>) -> bool {
        let lives = |dir: &OwnedFd| rustix::fs::accessat(dir, c"stat", Access::EXISTS, AtFlags::empty()).is_ok();
        let remembered = self.0.lock().get(&thread).filter(|(dir, _)| lives(dir)).map(|&(_, verdict)| verdict);
        let verdict = remembered.or_else(|| {
            let dir =
                rustix::fs::open(format!("/proc/{}", thread.0), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
            let verdict = judge()?;
            let mut known = self.0.lock();
            if known.len() == MAX_REMEMBERED_THREADS {
                known.clear();
            }
            known.insert(thread, (dir, verdict));
            Some(verdict)
        });
        verdict == Some(true)
    }
}

pub struct Descendants {
    ancestor: Watched,
    known: Verdicts,
}

impl Descendants {
    fn include(&self, thread: Pid) -> bool {
        // A parent may exit during the climb.
        self.known.of(thread, || (0..8).find_map(|_| self.climb_from(thread))) && self.ancestor.is_alive()
    }

    fn climb_from(&self, mut pid: Pid) -> Option<bool> {
        let mut child_started = u64::MAX;
        while pid != self.ancestor.pid && pid.0 > 1 {
            // A parent younger than its child has only inherited the number.
            let stat = pid.stat().filter(|stat| stat.started <= child_started)?;
            (pid, child_started) = (stat.parent, stat.started);
        }
        Some(pid == self.ancestor.pid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recycled_session_id_inherits_nothing() {
        let marks = |leader_started, group: &str| Marks { leader_started, autogroup: Some(group.into()) };
        let original = marks(Some(100), "/autogroup-7");
        assert!(original.still_fit(&marks(Some(100), "/autogroup-7")));
        assert!(original.still_fit(&marks(None, "/autogroup-7")));
        assert!(!original.still_fit(&marks(Some(900), "/autogroup-7")));
        assert!(!original.still_fit(&marks(None, "/autogroup-8")));
    }
}

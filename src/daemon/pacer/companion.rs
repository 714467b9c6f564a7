//! The companion: one thread that serves a lone caller on the caller's own processor.
//!
//! Handing over between two threads on one processor is several times cheaper than waking another processor. The
//! scheduler would move a woken caller to an idle one, unless the thread that wakes it has idle priority. Such a
//! thread starves on a busy machine, so it serves only while there is a processor to spare.

use std::os::fd::OwnedFd;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use crate::process::Pid;

pub struct Companion {
    allowed: CpuSet,
    /// Ends the companion's wait for a request.
    bell: OwnedFd,
}

impl Companion {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self {
            allowed: sched_getaffinity(None)?,
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    /// Moves this thread to where `caller` last ran.
    pub fn join(&self, caller: Pid, is_pinned: bool) -> bool {
        let processor =
            caller.stat().map(|stat| stat.processor).filter(|&at| at < CpuSet::MAX_CPU && self.allowed.is_set(at));
        processor.is_some_and(|processor| {
            let mut only = CpuSet::new();
            only.set(processor);
            (is_pinned && processor == sched_getcpu()) || sched_setaffinity(None, &only).is_ok()
        })
    }

    /// Waits for a request. False if the companion was dismissed first.
    ///
    /// It must not wait in fuser's `read`: nothing could call it back from there, to leave the request to a normal thread.
    pub fn wait(&self, device: &OwnedFd) -> bool {
        let mut fds = [PollFd::new(device, PollFlags::IN), PollFd::new(&self.bell, PollFlags::IN)];
        let rung = rustix::io::retry_on_intr(|| poll(&mut fds, None)).is_err() || !fds[1].revents().is_empty();
        !rung
    }

    /// Lets `thread` run anywhere, so that it can finish what it holds, and calls it back from `wait`.
    pub fn dismiss(&self, thread: rustix::process::Pid) {
        let _ = (sched_setaffinity(Some(thread), &self.allowed), rustix::io::write(&self.bell, &1u64.to_ne_bytes()));
    }

    pub fn silence_bell(&self) {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }
}

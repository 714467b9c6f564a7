//! Decides which of fuser's threads read from the kernel, and how they wait.
//!
//! Waking a thread on another processor costs several times more than a typical request. So one thread serves a burst
//! alone while the others stay parked here, where the kernel does not wake them. For a lone caller that thread is the
//! [`Companion`], and until then a normal one, which polls briefly between requests. A watchdog releases more threads
//! whenever requests queue up. Between bursts nothing polls and nothing ticks.

mod companion;
mod load;

use std::cell::{Cell, OnceCell};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use companion::Companion;
use load::Load;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::process::Pid;

/// Longer than most programs think between two calls of a burst.
const POLL_FOR: Duration = Duration::from_micros(120);
/// After this many polls in vain, a thread polls only now and then, until one pays off. After this many reviews in a
/// row that find the machine busy, the companion rests.
const PATIENCE: u32 = 4;
const PAUSES_PER_POLL: usize = 32;
const RETRY_EVERY: u32 = 16;
const TICK: Duration = Duration::from_millis(2);
/// How many requests in a row from one caller make it a lone one. Each change of caller takes this many off the count.
const STREAK: i32 = 12;
/// Where the count stays while callers take turns. One of them often runs alone for a while.
const CROWDED: i32 = -256;
/// The companion looks this often, in requests, at where its caller is and how busy the machine is.
const REVIEW_EVERY: u64 = 48;

/// Who is waiting for a request's answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Caller(Pid),
    /// A caller that works on meanwhile, and so needs a processor of its own.
    Pipeline(Pid),
    Background,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Duty {
    #[default]
    Resting,
    Serving,
    /// It has been told to stop, but may be too starved to notice.
    Dismissed,
}

#[derive(Default)]
struct Threads {
    /// How many have not had a request yet. They sleep in the kernel, and each request wakes one.
    unseen: usize,
    /// The normal threads that will take the next request.
    listening: usize,
    busy: usize,
    parked: usize,
    /// How many parked threads may leave.
    released: usize,
    finished: u64,
    watching: bool,
    closed: bool,
    companion: Option<rustix::process::Pid>,
    duty: Duty,
    caller: Option<Pid>,
    streak: i32,
    /// One caller is reading ahead. Its next request is always waiting, which is no sign of too few threads.
    is_streaming: bool,
}

impl Threads {
    fn note(&mut self, source: Source) {
        let (Source::Caller(caller) | Source::Pipeline(caller)) = source else { return };
        let is_same = self.caller.replace(caller) == Some(caller);
        self.is_streaming = is_same && source == Source::Pipeline(caller);
        self.streak = match self.streak {
            streak @ 1.. if self.is_streaming => (streak - STREAK).max(0),
            streak if self.is_streaming => (streak + 1).min(0),
            streak if is_same => (streak + 1).min(4 * STREAK),
            streak => (streak - STREAK).max(CROWDED),
        };
    }
}

struct Parts {
    device: OwnedFd,
    companion: Companion,
    load: Load,
}

#[derive(Default)]
pub struct Pacer {
    parts: OnceLock<Parts>,
    threads: Mutex<Threads>,
    unpark: Condvar,
    summon: Condvar,
    alert: Condvar,
}

/// A thread leaves fuser's loop only when the connection has ended. The parked ones must then follow.
struct Enrolment(Arc<Pacer>);

impl Drop for Enrolment {
    fn drop(&mut self) {
        self.0.threads.lock().closed = true;
        [&self.0.unpark, &self.0.summon, &self.0.alert].iter().for_each(|waiters| _ = waiters.notify_all());
    }
}

thread_local! {
    static ENROLMENT: OnceCell<Enrolment> = const { OnceCell::new() };
    static MISSES: Cell<u32> = const { Cell::new(0) };
    static IS_COMPANION: Cell<bool> = const { Cell::new(false) };
}

impl Pacer {
    pub fn start(self: &Arc<Self>, device: OwnedFd, threads: usize) -> std::io::Result<()> {
        let _ = self.parts.set(Parts { device, companion: Companion::new()?, load: Load::new()? });
        self.threads.lock().unseen = threads;
        let pacer = self.clone();
        std::thread::Builder::new().name("watchdog".into()).spawn(move || pacer.watch()).map(drop)
    }

    fn parts(&self) -> &Parts {
        self.parts.get().expect("started before the first request is read")
    }

    /// Runs one request's `handler`, which returns whether the thread may then be kept from fuser.
    pub fn run(self: &Arc<Self>, source: Source, handler: impl FnOnce() -> bool) {
        let is_new = ENROLMENT.with(|own| own.get().is_none() && own.set(Enrolment(self.clone())).is_ok());
        self.begin(source, is_new);
        let may_keep = handler();
        let mut threads = self.threads.lock();
        threads.finished += 1;
        if IS_COMPANION.get() {
            return self.accompany(threads, may_keep);
        }
        threads.busy -= 1;
        // Several callers keep a thread per processor busy, and leave no processor free to poll on.
        let is_crowded = threads.streak < -STREAK;
        let has_place = is_crowded && threads.listening + threads.busy < self.parts().load.processors;
        let is_needed =
            (threads.listening == 0 || (has_place && threads.listening == 1)) && threads.duty != Duty::Serving;
        if may_keep && (!is_needed || self.hand_to_companion(&mut threads)) {
            if IS_COMPANION.get() {
                return self.accompany_from_start(threads);
            }
            threads.parked += 1;
            self.unpark.wait_while(&mut threads, |threads| threads.released == 0 && !threads.closed);
            threads.released = threads.released.saturating_sub(1);
            return;
        }
        threads.listening += 1;
        let is_alone = threads.busy == 0 && threads.unseen == 0 && !is_crowded;
        drop(threads);
        if is_alone {
            self.poll_briefly();
        }
    }

    fn begin(&self, source: Source, is_new: bool) {
        let mut threads = self.threads.lock();
        if !IS_COMPANION.get() {
            let was = if is_new { &mut threads.unseen } else { &mut threads.listening };
            *was = was.saturating_sub(1);
            threads.busy += 1;
        }
        threads.note(source);
        if threads.listening == 0 && !std::mem::replace(&mut threads.watching, true) {
            self.alert.notify_one();
        }
    }

    /// Whether the companion takes over from this thread. The first thread to ask becomes the companion.
    fn hand_to_companion(&self, threads: &mut Threads) -> bool {
        if threads.streak < STREAK || threads.unseen + threads.busy > 0 || threads.duty != Duty::Resting {
            return false;
        }
        if !self.parts().load.has_room() || (threads.companion.is_none() && !crate::sys::take_idle_priority()) {
            threads.streak = 0;
            return false;
        }
        if threads.companion.is_none() {
            threads.companion = Some(rustix::thread::gettid());
            IS_COMPANION.set(true);
        }
        threads.duty = Duty::Serving;
        self.summon.notify_one();
        true
    }

    fn accompany_from_start(&self, threads: MutexGuard<Threads>) {
        let caller = threads.caller;
        drop(threads);
        if !self.await_request(caller, false) {
            self.rest();
        }
    }

    /// Returns when there is a request for the companion to read.
    fn accompany(&self, threads: MutexGuard<Threads>, may_keep: bool) {
        let review = threads.caller.filter(|_| threads.finished.is_multiple_of(REVIEW_EVERY));
        let is_wanted = threads.duty == Duty::Serving && threads.streak > 0;
        drop(threads);
        if may_keep && !(is_wanted && self.await_request(review, true)) {
            self.rest();
        }
    }

    /// With `review`, first moves to that caller's processor. False if the companion should rest.
    fn await_request(&self, review: Option<Pid>, is_pinned: bool) -> bool {
        let Parts { device, companion, load } = self.parts();
        if let Some(caller) = review {
            // One busy moment is often just the kernel's own work.
            let strikes = if is_pinned && !load.has_room() { MISSES.get() + 1 } else { 0 };
            MISSES.set(strikes);
            if strikes == PATIENCE {
                return false;
            }
            if !companion.join(caller, is_pinned) && !is_pinned {
                return false;
            }
        }
        companion.wait(device)
    }

    /// Leaves the requests to a normal thread until the companion is summoned and one arrives.
    fn rest(&self) {
        loop {
            let mut threads = self.threads.lock();
            self.dismiss(&mut threads);
            self.parts().companion.silence_bell();
            threads.duty = Duty::Resting;
            self.summon.wait_while(&mut threads, |threads| threads.duty == Duty::Resting && !threads.closed);
            let (caller, closed) = (threads.caller, threads.closed);
            drop(threads);
            if closed || self.await_request(caller, false) {
                return;
            }
        }
    }

    fn dismiss(&self, threads: &mut Threads) {
        if let Some(thread) = threads.companion.filter(|_| threads.duty == Duty::Serving) {
            (threads.duty, threads.streak) = (Duty::Dismissed, 0);
            self.parts().companion.dismiss(thread);
            self.release_one(threads);
        }
    }

    fn release_one(&self, threads: &mut Threads) -> bool {
        let is_needed = threads.listening == 0 && threads.parked > 0;
        if is_needed {
            (threads.parked, threads.released, threads.listening) = (threads.parked - 1, threads.released + 1, 1);
            self.unpark.notify_one();
        }
        is_needed
    }

    fn has_request(&self) -> bool {
        poll(&mut [PollFd::new(&self.parts().device, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    fn poll_briefly(&self) {
        let misses = MISSES.get();
        if misses >= PATIENCE && !misses.is_multiple_of(RETRY_EVERY) {
            return MISSES.set(misses.wrapping_add(1));
        }
        let started = Instant::now();
        while !self.has_request() {
            if started.elapsed() > POLL_FOR {
                return MISSES.set(misses.wrapping_add(1));
            }
            // Each poll takes the lock that the caller needs for its next request.
            (0..PAUSES_PER_POLL).for_each(|_| std::hint::spin_loop());
        }
        MISSES.set(0);
    }

    fn watch(&self) {
        let mut threads = self.threads.lock();
        while !threads.closed {
            if !threads.watching {
                self.alert.wait(&mut threads);
                continue;
            }
            let finished = threads.finished;
            self.alert.wait_for(&mut threads, TICK);
            let is_stalled = threads.finished == finished;
            if threads.duty == Duty::Serving {
                if is_stalled {
                    self.dismiss(&mut threads);
                }
            } else if is_stalled {
                threads.watching = self.release_one(&mut threads);
            } else if threads.listening == 0 && self.has_request() {
                let load = &self.parts().load;
                let helps = match threads.is_streaming {
                    true => threads.busy.max(1) + 1 < load.processors,
                    // More threads than processors help only while they wait for the disk.
                    false => threads.busy < load.processors || load.runnable() < load.processors,
                };
                if helps {
                    self.release_one(&mut threads);
                }
            }
        }
    }
}

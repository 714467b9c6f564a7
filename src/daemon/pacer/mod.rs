//! Decides which of fuser's threads read from the kernel, and whether they poll or sleep.
//!
//! Waking a sleeping thread costs several times more than a typical request. So one thread serves a burst alone and
//! polls between requests, while the others stay parked here, where the kernel does not wake them. A watchdog
//! releases one whenever requests queue up. Between bursts nothing polls and nothing ticks.

use std::cell::{Cell, OnceCell};
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Longer than most programs think between two calls of a burst.
const POLL_FOR: Duration = Duration::from_micros(120);
/// After this many polls in vain, a thread polls only now and then, until one pays off.
const PATIENCE: u32 = 4;
const RETRY_EVERY: u32 = 16;
const TICK: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Threads {
    /// Those that will take the next request.
    listening: usize,
    busy: usize,
    parked: usize,
    /// How many parked threads may leave.
    released: usize,
    finished: u64,
    watching: bool,
    closed: bool,
}

#[derive(Default)]
pub struct Pacer {
    device: OnceLock<OwnedFd>,
    threads: Mutex<Threads>,
    unpark: Condvar,
    alert: Condvar,
}

/// A thread leaves fuser's loop only when the connection has ended. The parked ones must then follow.
struct Enrolment(Arc<Pacer>);

impl Drop for Enrolment {
    fn drop(&mut self) {
        self.0.threads.lock().closed = true;
        self.0.unpark.notify_all();
        self.0.alert.notify_all();
    }
}

thread_local! {
    static ENROLMENT: OnceCell<Enrolment> = const { OnceCell::new() };
    static MISSES: Cell<u32> = const { Cell::new(0) };
}

impl Pacer {
    pub fn start(self: &Arc<Self>, device: OwnedFd) -> std::io::Result<()> {
        let _ = self.device.set(device);
        let pacer = self.clone();
        std::thread::Builder::new().name("watchdog".into()).spawn(move || pacer.watch()).map(drop)
    }

    /// Runs one request's `handler`, which returns whether the thread may then be parked.
    pub fn run(self: &Arc<Self>, handler: impl FnOnce() -> bool) {
        let was_listening = ENROLMENT.with(|own| own.get().is_some() || own.set(Enrolment(self.clone())).is_err());
        {
            let mut threads = self.threads.lock();
            threads.listening -= usize::from(was_listening);
            threads.busy += 1;
            if threads.listening == 0 && !std::mem::replace(&mut threads.watching, true) {
                self.alert.notify_one();
            }
        }
        let may_park = handler();
        let mut threads = self.threads.lock();
        threads.busy -= 1;
        threads.finished += 1;
        if may_park && threads.listening > 0 {
            threads.parked += 1;
            self.unpark.wait_while(&mut threads, |threads| threads.released == 0 && !threads.closed);
            threads.released = threads.released.saturating_sub(1);
            return;
        }
        threads.listening += 1;
        let alone = threads.busy == 0;
        drop(threads);
        if alone {
            self.poll_briefly();
        }
    }

    fn has_request(&self) -> bool {
        self.device
            .get()
            .is_none_or(|device| poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&Timespec::default())) != Ok(0))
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
            let stalled = threads.finished == finished;
            if threads.listening == 0 && threads.parked > 0 && (stalled || self.has_request()) {
                (threads.parked, threads.released, threads.listening) = (threads.parked - 1, threads.released + 1, 1);
                self.unpark.notify_one();
            } else if stalled {
                threads.watching = false;
            }
        }
    }
}

//! What the workers of a transfer report.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, MutexGuard};

use crate::{Error, Problem};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Checking,
    Copying,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Progress<'a> {
    Begun {
        stage: Stage,
        bytes: u64,
    },
    Advanced {
        bytes: u64,
    },
    /// A conversion's keys are on the disk, and its files are about to move.
    Committed,
    /// Told at once, since a run that is killed or fails has no summary, and the next one may not find it again.
    Noted(&'a Problem),
}

pub type OnProgress<'a> = &'a (dyn Fn(Progress) + Sync);

#[derive(Debug, Default)]
pub struct Summary {
    /// Everything but directories, with a file counted once for each of its names.
    pub files: u64,
    pub bytes: u64,
    /// Files that the destination already had, with the same contents.
    pub already_there: u64,
    /// Entries whose owner or group this user may not give away.
    pub owners_changed: u64,
}

pub(crate) struct Tally<'a> {
    pub progress: OnProgress<'a>,
    summary: Mutex<Summary>,
    problems: Mutex<Vec<Problem>>,
    noted: Mutex<HashSet<String>>,
    out_of_room: AtomicBool,
}

impl<'a> Tally<'a> {
    pub fn new(progress: OnProgress<'a>) -> Self {
        Self {
            progress,
            summary: Mutex::default(),
            problems: Mutex::default(),
            noted: Mutex::default(),
            out_of_room: false.into(),
        }
    }

    pub fn advance(&self, bytes: u64) {
        (self.progress)(Progress::Advanced { bytes });
    }

    pub fn summary(&self) -> MutexGuard<'_, Summary> {
        self.summary.lock()
    }

    pub fn note(&self, note: Problem) {
        if self.noted.lock().insert(note.to_string()) {
            (self.progress)(Progress::Noted(&note));
        }
    }

    pub fn fail(&self, problem: Problem) {
        self.out_of_room.fetch_or(problem.cause.is_lack_of_room(), Ordering::Relaxed);
        self.problems.lock().push(problem);
    }

    pub fn is_out_of_room(&self) -> bool {
        self.out_of_room.load(Ordering::Relaxed)
    }

    pub fn take_problems(&self) -> Vec<Problem> {
        let mut problems = std::mem::take(&mut *self.problems.lock());
        problems.sort_by(|a, b| a.path.cmp(&b.path));
        problems.dedup();
        problems
    }

    /// Fails with `error` if any entry has failed.
    pub fn verdict(&self, error: fn(Vec<Problem>) -> Error) -> Result<(), Error> {
        let problems = self.take_problems();
        match problems.is_empty() {
            _ if self.is_out_of_room() => Err(Error::NoRoom(problems)),
            true => Ok(()),
            false => Err(error(problems)),
        }
    }

    pub fn into_summary(self) -> Summary {
        self.summary.into_inner()
    }
}

/// Runs `work` on every core, or on as many as the limit on descriptors allows.
pub(crate) fn on_all_cores<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    const DESCRIPTORS_PER_WORKER: u64 = 16;
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap_or(u64::MAX);
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
    let workers = cores.min(limit / DESCRIPTORS_PER_WORKER).max(1);
    match rayon::ThreadPoolBuilder::new().num_threads(workers as usize).build() {
        Ok(pool) => pool.install(work),
        Err(_) => work(),
    }
}

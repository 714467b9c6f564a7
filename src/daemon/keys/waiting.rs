//! Calls that wait for an expired key. They are set aside with their replies, and hold no thread.

use std::sync::Arc;

use fuser::{Errno, INodeNo, RequestId};
use parking_lot::Mutex;

use super::Grant;
use crate::daemon::fs::Pages;
use crate::process::Pid;

pub enum Resume {
    /// From the start, which may set the call aside again.
    Retry,
    /// With the key that is being locked.
    Force,
    Fail(Errno),
}

pub struct Parked {
    pub request: RequestId,
    pub thread: Pid,
    pub grant: Arc<Grant>,
    /// The pages that the kernel keeps locked, or will not write back, until the call is answered.
    pub holds: Option<Pages>,
    pub resume: Box<dyn FnOnce(Resume) + Send>,
}

#[derive(Default)]
pub struct Waiting(Mutex<Vec<Parked>>);

impl Waiting {
    pub fn park(&self, call: Parked) {
        let mut calls = self.0.lock();
        // Checked under the lock, or an unlock could pass between the caller's check and the push.
        if call.grant.is_waiting() {
            return calls.push(call);
        }
        drop(calls);
        (call.resume)(Resume::Retry);
    }

    pub fn take(&self, mut wanted: impl FnMut(&Parked) -> bool) -> Vec<Parked> {
        self.0.lock().extract_if(.., |call| wanted(call)).collect()
    }

    pub fn holds_pages_of(&self, node: INodeNo) -> bool {
        self.0.lock().iter().any(|call| call.holds.is_some_and(|pages| pages.node == node))
    }

    pub fn count(&self) -> usize {
        self.0.lock().len()
    }

    /// `EAGAIN` makes fuser ask again later, because the kernel reports only a call's first signal.
    pub fn interrupt(&self, request: RequestId) -> Result<(), Errno> {
        // Resizing the editor's window must not fail its save.
        const HARMLESS: u64 =
            1 << (libc::SIGWINCH - 1) | 1 << (libc::SIGCHLD - 1) | 1 << (libc::SIGURG - 1) | 1 << (libc::SIGCONT - 1);
        let Some(thread) = self.0.lock().iter().find(|call| call.request == request).map(|call| call.thread) else {
            return Ok(());
        };
        if thread.pending_signals().is_some_and(|signals| signals & !HARMLESS == 0) {
            return Err(Errno::EAGAIN);
        }
        self.take(|call| call.request == request)
            .into_iter()
            .for_each(|call| (call.resume)(Resume::Fail(Errno::EINTR)));
        Ok(())
    }
}

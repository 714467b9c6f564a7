//! From a caller to its key.

use std::cell::LazyCell;
use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::{Grant, Standing};
use crate::control::{Refusal, unix_time};
use crate::process::Pid;

const MAX_REFUSALS: usize = 20;

#[derive(Debug, Clone, Copy)]
pub struct Caller {
    pub thread: Pid,
    /// The real user id, so that a setuid program works with its runner's key.
    pub uid: u32,
}

#[derive(Default)]
pub struct KeyTable {
    /// Narrowest holders first, and a user's own keys before borrowed ones.
    grants: RwLock<Vec<Arc<Grant>>>,
    refusals: Mutex<VecDeque<Refusal>>,
}

impl KeyTable {
    /// The caller's live grant, or else the one that it is waiting for.
    pub fn resolve(&self, caller: Caller) -> Option<Arc<Grant>> {
        let session = LazyCell::new(|| caller.thread.session());
        let grants = self.grants.read();
        let usable = grants.iter().filter(|grant| grant.uid == caller.uid && (grant.is_live() || grant.is_waiting()));
        let mut covering = usable.filter(|grant| grant.holder.covers(caller.thread, || *session));
        let first = covering.next()?;
        // A program that waits for one key must not be handed another's files instead.
        let stand_in = |grant: &&Arc<Grant>| grant.is_live() && Arc::ptr_eq(&grant.view, &first.view);
        Some(if first.is_live() { first } else { covering.find(stand_in).unwrap_or(first) }.clone())
    }

    pub fn all(&self) -> Vec<Arc<Grant>> {
        self.grants.read().clone()
    }

    pub(super) fn insert(&self, grant: Arc<Grant>) {
        let mut grants = self.grants.write();
        grants.insert(0, grant);
        grants.sort_by_key(|grant| (grant.loan.is_some(), grant.holder.breadth()));
    }

    pub(super) fn drop_ended(&self) {
        self.grants.write().retain(|grant| grant.standing() != Standing::Ended);
    }

    pub fn note_refusal(&self, caller: Caller) {
        if caller.thread.0 == 0 {
            return;
        }
        let refusal =
            Refusal { uid: caller.uid, pid: caller.thread, program: caller.thread.program(), time: unix_time() };
        let mut refusals = self.refusals.lock();
        refusals.retain(|earlier| (earlier.uid, &earlier.program) != (refusal.uid, &refusal.program));
        refusals.truncate(MAX_REFUSALS - 1);
        refusals.push_front(refusal);
    }

    /// Newest first, one per program.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.refusals.lock().iter().cloned().collect()
    }
}

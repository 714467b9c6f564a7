//! Adding and ending grants, and with them unlocking and locking keys.
//!
//! All of this blocks on the kernel, so it runs on a thread that serves no requests and holds none of their locks.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cipher::Key;
use fuser::Errno;
use vault::{Closing, TreeOptions};

use super::{Grant, Holder, Resume, Standing};
use crate::daemon::fs::{Gate, Mount, Pages, View};

const MAX_GRANTS_PER_USER: usize = 256;
/// An invalidation that takes longer may be stuck behind a call that waits for a key.
const STALL: Duration = Duration::from_millis(50);
const MAX_DRAIN_ROUNDS: usize = 16;
/// A write that adds no page for this long is taken to have ended.
const WRITE_PAUSE: Duration = Duration::from_millis(100);
const MAX_WRITE_WAIT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// For good.
    Final,
    /// By a timeout, sleep or the screen lock: the grant's terms say whether it can come back.
    Expiry,
}

impl Mount {
    /// Unlocks `key` and enters the grant that `make` builds for it.
    pub fn unlock(self: &Arc<Self>, key: Key, make: impl FnOnce(Arc<View>) -> Grant) -> Result<Arc<Grant>> {
        let changing = self.changing_keys.lock();
        let options = TreeOptions { writable: !self.policy.read_only, outside_changes: self.policy.outside_changes };
        let tree = self.vault.tree(key, options)?;
        let view = self.views.for_tree(&tree, &self.policy)?;
        let grant = Arc::new(make(view.clone()));
        self.ensure_room_for(&grant)?;
        // Before the key serves anyone, the kernel must stop answering from a cache that was filled for others.
        self.adjust_gate(Some(&grant));
        if view.install(tree) {
            self.start_recovery(&view);
        }
        let returning = |other: &&Arc<Grant>| {
            other.standing() == Standing::Suspended && other.uid == grant.uid && Arc::ptr_eq(&other.view, &view)
        };
        self.keys.all().iter().filter(returning).for_each(|other| other.set_standing(Standing::Live));
        let closing = self.enter(&grant);
        drop(changing);
        finish(closing);
        Ok(grant)
    }

    /// Enters a grant for the key that `source` has.
    pub fn pass_on(self: &Arc<Self>, source: &Grant, grant: Grant) -> Result<Arc<Grant>> {
        let (changing, grant) = (self.changing_keys.lock(), Arc::new(grant));
        ensure!(source.is_live(), "your key has just expired; unlock it and try again");
        self.ensure_room_for(&grant)?;
        let closing = self.enter(&grant);
        drop(changing);
        finish(closing);
        Ok(grant)
    }

    fn ensure_room_for(&self, grant: &Grant) -> Result<()> {
        let maker = |grant: &Grant| grant.lender().unwrap_or(grant.uid);
        let held = self.keys.all().iter().filter(|other| maker(other) == maker(grant)).count();
        ensure!(
            held < MAX_GRANTS_PER_USER,
            "{held} sessions and loans of this user hold a key already; use `--scope user`"
        );
        Ok(())
    }

    /// A holder has one key at a time, so this replaces the holder's earlier grant.
    fn enter(self: &Arc<Self>, grant: &Arc<Grant>) -> Vec<Closing> {
        let mut replaced = self.keys.all();
        replaced
            .retain(|old| old.uid == grant.uid && old.lender() == grant.lender() && old.holder.is_same(&grant.holder));
        self.keys.insert(grant.clone());
        replaced.iter().for_each(|old| old.set_standing(Standing::Ended));
        // Open files of a holder that only renews its key carry on undisturbed.
        replaced.retain(|old| !Arc::ptr_eq(&old.view, &grant.view) || grant.is_read_only());
        self.follow_up(&replaced)
    }

    /// Ends the chosen grants and wipes the keys that nobody holds any more. Returns the grants that were live.
    ///
    /// `wiped` is called before the slow part, which is syncing the store.
    pub fn end_grants(
        self: &Arc<Self>,
        ending: Ending,
        chosen: impl Fn(&Arc<Grant>) -> bool,
        wiped: impl FnOnce(),
    ) -> Vec<Arc<Grant>> {
        let changing = self.changing_keys.lock();
        let mut ended = self.keys.all();
        ended.retain(|grant| chosen(grant) && (grant.is_live() || ending == Ending::Final));
        let were_live: Vec<_> = ended.iter().filter(|grant| grant.is_live()).cloned().collect();
        for grant in &ended {
            let can_return =
                grant.lifetime.on_expiry == Some(crate::control::OnExpiry::Wait) || grant.lifetime.helper.is_some();
            grant.set_standing(if ending == Ending::Expiry && can_return {
                Standing::Suspended
            } else {
                Standing::Ended
            });
        }
        let closing = self.follow_up(&were_live);
        drop(changing);
        wiped();
        finish(closing);
        were_live
    }

    /// Brings the waiting calls, the kernel's caches and the keys in memory into line with the table.
    fn follow_up(self: &Arc<Self>, lost: &[Arc<Grant>]) -> Vec<Closing> {
        self.keys.drop_ended();
        self.waiting.take(|call| !call.grant.is_waiting()).into_iter().for_each(|call| (call.resume)(Resume::Retry));
        self.adjust_gate(None);
        let grants = self.keys.all();
        let mut closing = Vec::new();
        for view in self.views.unlocked() {
            if !grants.iter().any(|grant| grant.is_live() && Arc::ptr_eq(&grant.view, &view)) {
                closing.extend(self.lock_view(&view));
            } else if lost.iter().any(|grant| Arc::ptr_eq(&grant.view, &view)) {
                view.await_calls();
                self.drain(&view, self.handles.orphans(&view).into_iter().map(Pages::all).collect());
            }
        }
        self.adjust_gate(None);
        closing
    }

    /// New calls are refused already, since no grant is live. Dirty mapped pages are accepted until the key is taken.
    fn lock_view(self: &Arc<Self>, view: &Arc<View>) -> Option<Closing> {
        view.await_calls();
        self.drain(view, view.nodes.ids().into_iter().map(Pages::all).collect());
        if self.policy.write_back {
            self.await_buffered_writes(view);
        }
        self.forget_top_names(view);
        self.kernel().forget_all_names();
        let closing = view.take_tree()?.close();
        view.nodes.forget_plaintext();
        crate::sys::trim_heap();
        log::info!("key {} is locked", view.key_id);
        Some(closing)
    }

    /// A `write` that has begun fills the kernel's cache without asking, and only its pages show that it goes on.
    fn await_buffered_writes(self: &Arc<Self>, view: &Arc<View>) {
        let (mut files, deadline) = (self.handles.written(view), Instant::now() + MAX_WRITE_WAIT);
        while !files.is_empty() && Instant::now() < deadline {
            let (before, pages) =
                (view.write_backs.load(Ordering::Relaxed), files.iter().copied().map(Pages::all).collect());
            std::thread::sleep(WRITE_PAUSE);
            // Draining serves a call that waits for the key, so its file would never come to rest.
            files.retain(|&file| !self.waiting.holds_pages_of(file));
            self.drain(view, pages);
            if view.write_backs.load(Ordering::Relaxed) == before {
                return;
            }
        }
    }

    /// Makes the kernel write back and drop `pages`, and the attributes of their inodes.
    ///
    /// A call that waits for the key may hold a page that this needs. It is served, and that page dropped next.
    fn drain(self: &Arc<Self>, view: &Arc<View>, mut pages: Vec<Pages>) {
        for round in 0.. {
            if pages.is_empty() {
                break;
            }
            let batch = std::mem::take(&mut pages);
            let done =
                self.on_own_thread(move |mount| batch.iter().for_each(|pages| mount.kernel().forget_pages(*pages)));
            while done.recv_timeout(STALL) == Err(RecvTimeoutError::Timeout) {
                for call in self.waiting.take(|call| call.holds.is_some() && Arc::ptr_eq(&call.grant.view, view)) {
                    if round < MAX_DRAIN_ROUNDS {
                        // A truncation holds the whole file, but brings no page into the cache.
                        pages.extend(call.holds.filter(|pages| pages.len > 0));
                        (call.resume)(Resume::Force);
                    } else {
                        (call.resume)(Resume::Fail(Errno::from_i32(libc::ENOKEY)));
                    }
                }
            }
        }
    }

    /// Drops the view's entries in the root, and every unused entry below them.
    fn forget_top_names(self: &Arc<Self>, view: &View) {
        let names = view.top_entries();
        let done = self
            .on_own_thread(move |mount| names.iter().for_each(|listed| mount.kernel().forget_top_name(&listed.name)));
        // A waiting call may hold the root's lock. The thread then finishes later; opening by a stale name fails meanwhile.
        while done.recv_timeout(STALL) == Err(RecvTimeoutError::Timeout) && self.waiting.count() == 0 {}
    }

    /// The receiver disconnects when `work` is done.
    fn on_own_thread(self: &Arc<Self>, work: impl FnOnce(&Self) + Send + 'static) -> mpsc::Receiver<()> {
        let ((running, done), mount) = (mpsc::channel(), self.clone());
        std::thread::spawn(move || {
            work(&mount);
            drop(running);
        });
        done
    }

    /// Chooses how much the kernel may answer from its caches, counting `coming` as if it were in the table.
    fn adjust_gate(self: &Arc<Self>, coming: Option<&Arc<Grant>>) {
        let unlocked = self.views.unlocked();
        let is_new = coming.is_some_and(|grant| !grant.view.is_unlocked());
        let for_all =
            self.keys.all().iter().chain(coming).any(|grant| grant.is_live() && matches!(grant.holder, Holder::User));
        let gate = match unlocked.len() + usize::from(is_new) {
            _ if self.policy.sharing.is_some() => Gate::EveryEntry,
            0 => Gate::Locked,
            1 if for_all => Gate::Open,
            1 if self.kernel().checks_permissions => Gate::RootAttributes,
            _ => Gate::EveryEntry,
        };
        if self.replace_gate(gate) == gate {
            return;
        }
        // Replies that were composed under the old gate must reach the kernel before it is told to forget them.
        unlocked.iter().for_each(|view| view.await_calls());
        self.kernel().forget_attributes(fuser::INodeNo::ROOT);
        if gate == Gate::EveryEntry && !self.kernel().forget_all_names() {
            unlocked.iter().for_each(|view| self.forget_top_names(view));
        }
    }
}

fn finish(closing: Vec<Closing>) {
    for fault in closing.into_iter().filter_map(|closing| closing.finish().err()) {
        log::warn!("could not sync the store ({fault}); the next mount will check it as after a crash");
    }
}

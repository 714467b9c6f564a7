//! The file system: fuser's requests, mapped onto the trees of the unlocked keys.
//!
//! Locks are taken in this order: a view's tree, a directory's listing, its entries, an open file's content, a
//! node's state.

mod adapter;
mod attributes;
mod bypassed;
mod call;
mod descriptors;
mod entries;
mod files;
mod handles;
mod kernel;
mod links;
mod listing;
mod locate;
mod node;
mod node_table;
mod opened;
mod recovery;
mod replies;
mod snapshot;
mod view;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use adapter::Adapter;
pub use kernel::{Kernel, Pages};
use parking_lot::Mutex;
use vault::Vault;
pub use view::View;

use super::keys::{Grant, KeyTable, Waiting};
use super::pacer::Pacer;
use super::shared::Sharing;

/// What is fixed when a vault is mounted.
#[derive(Debug, Clone, Default)]
pub struct Policy {
    pub read_only: bool,
    pub write_back: bool,
    /// Something else may write the store, so nothing is cached for long.
    pub outside_changes: bool,
    pub stable_inodes: bool,
    pub max_name_len: usize,
    /// Set if the mount serves all users.
    pub sharing: Option<Sharing>,
}

/// How callers are kept from the kernel's caches, which all of them share.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gate {
    /// No key is unlocked.
    Locked,
    /// Everyone who can reach the mount holds the one key.
    Open,
    /// One key. The root's attributes are not cached, so every path through it asks the daemon.
    RootAttributes,
    /// No entry is cached. Caching all but the root's would not do: a rename carries an entry's lifetime with it.
    EveryEntry,
}

pub struct Mount {
    pub policy: Policy,
    pub vault: Vault,
    pub mount_point: PathBuf,
    pub keys: KeyTable,
    pub waiting: Waiting,
    /// Held while grants are added or ended.
    pub changing_keys: Mutex<()>,
    pub views: view::Views,
    pub handles: handles::Handles,
    /// What root sees of a shared mount without a key.
    pub backup: OnceLock<Arc<Grant>>,
    pub pacer: Arc<Pacer>,
    pub kernel: OnceLock<Kernel>,
    descriptors: Arc<descriptors::Descriptors>,
    gate: AtomicU8,
    runs_as_root: bool,
}

impl Mount {
    pub fn new(vault: Vault, mount_point: PathBuf, policy: Policy, descriptor_budget: usize) -> Arc<Self> {
        let gate = if policy.sharing.is_some() { Gate::EveryEntry } else { Gate::Locked };
        Arc::new(Self {
            policy,
            vault,
            mount_point,
            keys: KeyTable::default(),
            waiting: Waiting::default(),
            changing_keys: Mutex::default(),
            views: view::Views::default(),
            handles: handles::Handles::default(),
            backup: OnceLock::new(),
            pacer: Arc::default(),
            kernel: OnceLock::new(),
            descriptors: Arc::new(descriptors::Descriptors::new(descriptor_budget)),
            gate: AtomicU8::new(gate as u8),
            runs_as_root: rustix::process::geteuid().is_root(),
        })
    }

    pub fn kernel(&self) -> &Kernel {
        self.kernel.get().expect("set before the first request is read")
    }

    fn gate(&self) -> Gate {
        Self::GATES[usize::from(self.gate.load(Ordering::SeqCst))]
    }

    pub fn replace_gate(&self, gate: Gate) -> Gate {
        Self::GATES[usize::from(self.gate.swap(gate as u8, Ordering::SeqCst))]
    }

    const GATES: [Gate; 4] = [Gate::Locked, Gate::Open, Gate::RootAttributes, Gate::EveryEntry];

    /// How long the kernel may keep what it is told, where the gate allows it to keep anything.
    fn lifetime(&self) -> Duration {
        if self.policy.outside_changes { Duration::from_millis(500) } else { Duration::from_secs(365 * 24 * 60 * 60) }
    }

    fn entry_lifetime(&self) -> Duration {
        if self.gate() == Gate::EveryEntry { Duration::ZERO } else { self.lifetime() }
    }

    fn attribute_lifetime(&self, node: fuser::INodeNo) -> Duration {
        // On a shared mount even a cached read then asks the daemon, which is what makes `revoke` immediate.
        let asks_always = self.policy.sharing.is_some() || (node == fuser::INodeNo::ROOT && self.gate() != Gate::Open);
        if asks_always { Duration::ZERO } else { self.lifetime() }
    }
}

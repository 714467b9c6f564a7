//! The daemon. Requests run on fuser's threads; tokio runs what waits: the control socket, timers, exits, signals.

mod fs;
mod keys;
mod logind;
mod pacer;
mod requests;
mod server;
mod session;
mod shared;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use cipher::{Iv1998, Key};
pub use fs::Policy;
use fuser::MountOption;
pub use logind::LockOn;
use rustix::fs::Mode;
pub use session::{Session, check_fuse};
pub use shared::{Cloak, RangeMap, Sharing};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio::task::{JoinError, JoinSet};
use vault::{TreeOptions, Vault};

use self::fs::Mount;
use self::keys::{Ending, Grant, Holder};
use crate::control::{Lifetime, Scope};
use crate::mounts::{CIPHERTEXT_SUBTYPE, MountInfo, SUBTYPE};

pub struct Settings {
    pub vault: PathBuf,
    /// What the mount table shows for the vault.
    pub source: String,
    pub mount_point: PathBuf,
    pub ciphertext_at: Option<PathBuf>,
    pub policy: Policy,
    pub mount_options: Vec<MountOption>,
    /// The scope and the lifetime of an unlock that gives none.
    pub scope: Scope,
    pub lifetime: Lifetime,
    pub lock_on: Vec<LockOn>,
    /// Whether to prepare for keys that serve only some of the user's processes.
    pub expects_sessions: bool,
    /// Set for the 1998 suite.
    pub iv: Option<Iv1998>,
}

struct Daemon {
    settings: Settings,
    mount: Arc<Mount>,
    finish: Notify,
}

/// Serves `vault` until it is unmounted. `ready` runs on a thread of its own once the mount answers.
pub fn run(vault: Vault, settings: Settings, ready: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    vault.lock()?;
    let budget = session::reserve_descriptors();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(serve(vault, settings, budget, ready));
    runtime.shutdown_background();
    served
}

async fn serve(
    vault: Vault,
    settings: Settings,
    budget: usize,
    ready: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<()> {
    let (mut terminate, mut interrupt, mut hangup) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    let logind = logind::Logind::connect(&settings.lock_on).await?;
    let budget = if settings.ciphertext_at.is_some() { budget / 2 } else { budget };
    let ciphertext = settings
        .ciphertext_at
        .as_ref()
        .map(|at| mount_unencrypted(vault.reopen()?, settings.source.clone(), at, false, budget));
    let _ciphertext = ciphertext.transpose()?;
    let mount = Mount::new(vault, settings.mount_point.clone(), settings.policy.clone(), budget);
    if settings.policy.sharing.is_some() {
        let tree = mount.vault.tree(Key::identity()?, TreeOptions { writable: false, outside_changes: true })?;
        let view = mount.views.for_tree(&tree, &mount.policy)?;
        view.install(tree);
        let _ = mount.backup.set(Arc::new(Grant::new(0, Holder::User, view, Lifetime::default())));
    }
    let mut session = mount_vault(&mount, &settings)?;
    let info = MountInfo::find(&settings.mount_point)?.context("the new mount is not in the mount table")?;
    let daemon = Arc::new(Daemon { settings, mount: mount.clone(), finish: Notify::new() });
    // Without these the keys could not be locked, so a panic in one ends the mount.
    let mut guards = JoinSet::new();
    guards.spawn(server::listen(daemon.clone(), &info)?);
    if let Some(logind) = logind {
        guards.spawn(logind.follow(mount.clone()));
    }
    let (announced, announcement) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || announced.send(ready()));
    let outcome = tokio::select! {
        Ok(Err(error)) = announcement => Err(error),
        error = first_failure(&mut guards) => Err(error.into()),
        () = session.ended() => Ok(()),
        () = daemon.finish.notified() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        _ = hangup.recv() => Ok(()),
    };
    // Locking first, while the mount still answers, stores the dirty mapped pages.
    tokio::task::spawn_blocking(move || mount.end_grants(Ending::Final, |_| true, || ())).await?;
    outcome
}

async fn first_failure(tasks: &mut JoinSet<()>) -> JoinError {
    while let Some(outcome) = tasks.join_next().await {
        if let Err(error) = outcome {
            return error;
        }
    }
    std::future::pending().await
}

/// An overlay leaves the directory under it read-only, so that nothing is saved there in the clear once it is unmounted.
fn mount_vault(mount: &Arc<Mount>, settings: &Settings) -> Result<Session> {
    let start = || {
        let checks = settings.expects_sessions && settings.policy.sharing.is_none();
        Session::start(mount, settings.source.clone(), SUBTYPE, &settings.mount_options, checks)
    };
    if settings.vault != settings.mount_point || settings.iv.is_some() {
        return start();
    }
    // fusermount3 mounts only on a directory that the user can write. Some stores have no modes.
    let before = mount.vault.mode()?;
    let _ = mount.vault.set_mode(before | Mode::RWXU);
    start().inspect(|_| mount.vault.guard()).inspect_err(|_| _ = mount.vault.set_mode(before))
}

/// Shows `store` as it is, to all of this user's programs: read-only for backups, or writable as the benchmarks' baseline.
pub fn mount_unencrypted(
    store: Vault,
    source: String,
    at: &Path,
    writable: bool,
    descriptor_budget: usize,
) -> Result<Session> {
    let (stable_inodes, max_name_len) = (store.medium().stable_inodes, names::MAX_NAME_LEN);
    let policy =
        Policy { read_only: !writable, outside_changes: !writable, stable_inodes, max_name_len, ..Policy::default() };
    let mount = Mount::new(store, at.into(), policy, descriptor_budget);
    let session = Session::start(&mount, source, CIPHERTEXT_SUBTYPE, &[], false)?;
    let uid = rustix::process::getuid().as_raw();
    mount.unlock(Key::identity()?, |view| Grant::new(uid, Holder::User, view, Lifetime::default()))?;
    Ok(session)
}

//! Markers, which tell a crash from tampering: both leave a file whose length and pages disagree.
//!
//! A marker is an empty file whose name holds a keyed hash, so it can be made on a disk with no free block.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};

use cipher::{Key, Purpose};
use data_encoding::HEXLOWER;
use names::BackingName;
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, Mode, StatxFlags};

use crate::{Result, Vault, access, sys};

const NONCE_DIGITS: usize = 16;
/// A clock may have been set back since a marker was made.
const CLOCK_SLACK_SECONDS: i64 = 24 * 60 * 60;
const NEVER: i64 = i64::MAX;

#[derive(Default)]
struct Files {
    own: Option<BackingName>,
    dead: Vec<BackingName>,
}

pub(crate) struct Markers {
    files: Mutex<Files>,
    /// A marker is on the disk. Lets writes skip the lock.
    armed: AtomicBool,
    /// This mount left a file unsettled, so its marker must outlive it.
    troubled: AtomicBool,
    /// Files changed since this time may be as a crash left them.
    suspect_since: AtomicI64,
}

impl Markers {
    pub fn none() -> Self {
        Self { files: Mutex::default(), armed: true.into(), troubled: false.into(), suspect_since: NEVER.into() }
    }

    /// Finds the markers that dead mounts of this vault left on this machine.
    pub fn find(vault: &Vault, key: &Key) -> Result<Self> {
        let markers = Self { armed: false.into(), ..Self::none() };
        let Some(meta) = vault.meta_dir()? else { return Ok(markers) };
        let binding = binding(vault)?;
        for name in sys::names_in(&meta)? {
            let nonce = name.as_bytes().get(..NONCE_DIGITS).and_then(|nonce| std::str::from_utf8(nonce).ok());
            if nonce.is_some_and(|nonce| marker_name(key, nonce, &binding).as_bytes() == name.as_bytes()) {
                markers.suspect(&meta, &name);
                markers.files.lock().dead.push(name);
            }
        }
        Ok(markers)
    }

    fn suspect(&self, meta: &OwnedFd, marker: &BackingName) {
        let made = sys::stat(meta, marker.as_c_str()).map_or(i64::MIN, |stat| stat.st_mtime);
        self.suspect_since.fetch_min(made.saturating_sub(CLOCK_SLACK_SECONDS), Ordering::SeqCst);
    }

    pub fn suspect_since(&self) -> Option<i64> {
        Some(self.suspect_since.load(Ordering::SeqCst)).filter(|&since| since != NEVER)
    }

    /// Syncs this mount's marker, once.
    pub fn arm(&self, vault: &Vault, key: &Key) -> Result<()> {
        if self.armed.load(Ordering::Acquire) {
            return Ok(());
        }
        let mut files = self.files.lock();
        if files.own.is_none() {
            let name = sys::text_name(marker_name(key, &format!("{:016x}", rand::random::<u64>()), &binding(vault)?));
            access::as_daemon(|| -> Result<()> {
                Ok(sys::write_new(vault.ensure_meta_dir()?, name.as_c_str(), &[], Mode::from(0o644))?)
            })?;
            files.own = Some(name);
        }
        self.armed.store(true, Ordering::Release);
        Ok(())
    }

    /// A failed call left a file as a crash would.
    pub fn note_unsettled(&self) {
        self.troubled.store(true, Ordering::SeqCst);
        self.suspect_since.store(i64::MIN, Ordering::SeqCst);
    }

    /// Every file has been mended, so the dead mounts' markers can go.
    pub fn clear_dead(&self, vault: &Vault) -> Result<()> {
        if self.troubled.load(Ordering::SeqCst) {
            return Ok(());
        }
        let dead = std::mem::take(&mut self.files.lock().dead);
        if !dead.is_empty() {
            sync_and_remove(vault, &dead)?;
        }
        self.suspect_since.store(NEVER, Ordering::SeqCst);
        if self.troubled.load(Ordering::SeqCst) {
            self.note_unsettled();
        }
        Ok(())
    }

    /// The marker to remove once the store is synced.
    pub fn into_own(self) -> Option<BackingName> {
        self.files.into_inner().own.filter(|_| !self.troubled.into_inner())
    }
}

pub(crate) fn sync_and_remove(vault: &Vault, markers: &[BackingName]) -> Result<()> {
    rustix::io::retry_on_intr(|| fs::syncfs(vault))?;
    if markers.is_empty() {
        return Ok(());
    }
    let Some(meta) = vault.meta_dir()? else { return Ok(()) };
    for marker in markers {
        sys::if_present(sys::remove(&meta, marker.as_c_str(), AtFlags::empty()))?;
    }
    Ok(sys::sync_dir(meta)?)
}

fn marker_name(key: &Key, nonce: &str, binding: &[u8]) -> String {
    format!("{nonce}{}.marker", HEXLOWER.encode(&key.hash(Purpose::Marker, &[nonce.as_bytes(), binding].concat())))
}

/// This machine and this directory: a marker that a backup or a sync client copied must not excuse damage there.
fn binding(vault: &Vault) -> Result<Vec<u8>> {
    let machine = std::fs::read("/etc/machine-id").unwrap_or_default();
    let place = if vault.medium().stable_inodes {
        format!("{}{}", sys::stat(vault, c"")?.st_ino, birth(vault).unwrap_or_default()).into_bytes()
    } else {
        fs::readlink(sys::proc_path(vault.as_fd(), c""), Vec::new())?.into_bytes()
    };
    Ok([machine.trim_ascii(), b"\0", &place].concat())
}

fn birth(vault: &Vault) -> Option<String> {
    let stat = fs::statx(vault, c"", AtFlags::EMPTY_PATH, StatxFlags::BTIME).ok()?;
    let tells = vault.medium().reuses_inodes && StatxFlags::from_bits_retain(stat.stx_mask).contains(StatxFlags::BTIME);
    tells.then(|| format!(" {}.{:09}", stat.stx_btime.tv_sec, stat.stx_btime.tv_nsec))
}

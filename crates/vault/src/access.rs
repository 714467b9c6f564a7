//! Getting past an entry's mode for cryptfs's own needs, such as reading a page of a write-only file to rewrite it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use parking_lot::RwLock;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::process::{Uid, geteuid, getuid};
use rustix::thread::set_thread_res_uid;

use crate::sys;

/// Held for writing while a mode is widened or set, and for reading by `stat`, so that nobody sees a widened mode.
pub(crate) static MODES: RwLock<()> = RwLock::new(());

pub(crate) fn chmod(fd: BorrowedFd, mode: Mode) -> Result<()> {
    retry_on_intr(|| match fs::fchmod(fd, mode) {
        Err(Errno::BADF) => fs::chmod(sys::proc_path(fd, c""), mode),
        result => result,
    })
}

/// Runs `work` as root, if this is a thread of root's that is acting for some user.
pub fn as_daemon<T>(work: impl FnOnce() -> T) -> T {
    struct Restore(Uid);
    impl Drop for Restore {
        fn drop(&mut self) {
            set_thread_res_uid(None, self.0, None).expect("root can become any user");
        }
    }
    let acting = geteuid();
    let raised = !acting.is_root() && getuid().is_root() && set_thread_res_uid(None, Uid::ROOT, None).is_ok();
    let _restore = raised.then(|| Restore(acting));
    work()
}

/// Runs `work`, and if it is refused, again with `bits` lent to the owner of `name` in `dir`.
pub(crate) fn insisting<T>(
    dir: BorrowedFd,
    name: &std::ffi::CStr,
    bits: Mode,
    work: impl Fn() -> Result<T>,
) -> Result<T> {
    match work() {
        Err(Errno::ACCESS) if getuid().is_root() => as_daemon(work),
        Err(Errno::ACCESS) => {
            let _modes = MODES.write();
            let named = (!name.is_empty()).then(|| sys::open(dir, name, OFlags::PATH, Mode::empty())).transpose()?;
            let _widened = Widened::new(named.as_ref().map_or(dir, AsFd::as_fd), bits);
            work()
        }
        result => result,
    }
}

/// Lends the owner of an entry some permission bits until it is dropped.
pub struct Widened(OwnedFd, Mode);

impl Widened {
    /// `None` if the bits are there already, or cannot be set.
    pub fn new(fd: BorrowedFd, bits: Mode) -> Option<Self> {
        let mode = Mode::from_raw_mode(sys::stat(fd, c"").ok()?.st_mode);
        let own = (!mode.contains(bits) && !geteuid().is_root()).then(|| fd.try_clone_to_owned().ok())??;
        chmod(fd, mode | bits).ok().map(|()| Self(own, mode))
    }
}

impl Drop for Widened {
    fn drop(&mut self) {
        if let Err(errno) = chmod(self.0.as_fd(), self.1) {
            log::warn!("could not restore an entry's mode to {:o}: {errno}", self.1);
        }
    }
}

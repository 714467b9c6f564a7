//! Asking the kernel whether a file is open or mapped for writing. It has no safe wrapper for that.

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::io::Errno;

/// Takes a read lease, which lasts until `file` is closed. `EAGAIN` if there is a writer.
pub(crate) fn take(file: BorrowedFd) -> Result<(), Errno> {
    const F_SETSIG: libc::c_int = 10;
    // Whoever opens the file meanwhile has a signal sent. The default, SIGIO, would kill; SIGURG is ignored.
    for (command, argument) in [(F_SETSIG, libc::SIGURG), (libc::F_SETLEASE, libc::F_RDLCK)] {
        // SAFETY: both commands take an integer, and the descriptor is open.
        if unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } != 0 {
            return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO));
        }
    }
    Ok(())
}

//! The few calls that have no safe wrapper, and process hardening.

use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{self, DumpableBehavior, Resource, Rlimit};

/// No core dump, and no tracing or reading of this process by others of the same user.
pub fn forbid_inspection() -> rustix::io::Result<()> {
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)
}

/// Raises the descriptor limit as far as it goes, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let limit = process::getrlimit(Resource::Nofile);
    let raised = process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    if raised.is_ok() { limit.maximum } else { limit.current }.unwrap_or(u64::MAX)
}

/// Points standard input, output and error at /dev/null, so that whoever reads from them sees the end.
pub fn release_standard_streams() -> std::io::Result<()> {
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}

/// Makes `command` start in a session of its own, as `user` if given, with no descriptor but its standard streams.
pub fn detach(command: &mut Command, user: Option<&crate::process::Credentials>) {
    let user = user.map(|user| (user.uid, user.gid, user.groups.clone()));
    let prepare = move || {
        process::setsid()?;
        // SAFETY: plain system calls on values that were prepared before the fork.
        unsafe {
            libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, libc::CLOSE_RANGE_CLOEXEC);
            if let Some((uid, gid, groups)) = &user
                && (libc::setgroups(groups.len(), groups.as_ptr()) != 0
                    || libc::setgid(*gid) != 0
                    || libc::setuid(*uid) != 0)
            {
                return Err(std::io::Error::last_os_error());
            }
        }
        Ok(())
    };
    // SAFETY: `prepare` neither allocates nor locks, so it is sound between fork and exec.
    unsafe { command.pre_exec(prepare) };
}

/// Returns freed memory to the kernel, which glibc does not do for small blocks unless asked.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Takes over a descriptor that the parent process left open for this one. Call it before opening anything.
pub fn inherit(fd: std::os::fd::RawFd) -> std::io::Result<std::os::fd::OwnedFd> {
    // SAFETY: `fcntl` only sets a flag, and fails if `fd` is not open.
    if fd <= libc::STDERR_FILENO || unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } != 0 {
        return Err(rustix::io::Errno::BADF.into());
    }
    // SAFETY: it is open, and nothing in this process has opened anything that could own it.
    Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(fd) })
}

/// Completes when `fd` is readable.
pub async fn readable(fd: std::os::fd::BorrowedFd<'_>) -> std::io::Result<()> {
    // SAFETY: the borrow keeps the descriptor open for as long as it is registered.
    let registered = unsafe { tokio::io::unix::AsyncFd::register_with_interest(fd, tokio::io::Interest::READABLE) }?;
    registered.readable().await.map(drop)
}

/// Makes this thread give way to every other on its processor. Without privileges there is no way back.
pub fn take_idle_priority() -> bool {
    const WHO_THREAD: libc::c_int = 1;
    /// Class "best effort", level 4: what a normal thread has. Disk priority would otherwise follow the processor's.
    const NORMAL_DISK_PRIORITY: libc::c_int = 2 << 13 | 4;
    // SAFETY: both calls concern this thread's scheduling only, and the parameter outlives its call.
    unsafe {
        libc::syscall(libc::SYS_ioprio_set, WHO_THREAD, 0, NORMAL_DISK_PRIORITY);
        libc::sched_setscheduler(0, libc::SCHED_IDLE, &std::mem::zeroed()) == 0
    }
}

/// The supplementary groups that the other end of a socket had when it connected.
pub fn peer_groups(socket: std::os::fd::BorrowedFd) -> std::io::Result<Vec<u32>> {
    const MAX_GROUPS: usize = 65_536;
    let mut groups = vec![0u32; MAX_GROUPS];
    let (fd, mut len) = (std::os::fd::AsRawFd::as_raw_fd(&socket), size_of_val(&groups[..]) as libc::socklen_t);
    // SAFETY: the buffer is `len` bytes long, and the kernel writes no more.
    if unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_PEERGROUPS, groups.as_mut_ptr().cast(), &mut len) } != 0
    {
        return Err(std::io::Error::last_os_error());
    }
    Ok(groups[..len as usize / size_of::<u32>()].into())
}

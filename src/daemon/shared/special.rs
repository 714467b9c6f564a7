//! Checks that the kernel leaves out when the store checks permissions. It opens FIFOs, connects to sockets and follows
//! symlinks without saying so, and only the caller's current system call tells what a request is for.

use rustix::fs::{Access, Mode};
use vault::Attr;

use crate::process::Pid;

/// Its number, and its arguments in hexadecimal.
fn current_call(thread: Pid) -> Option<(libc::c_long, String)> {
    let text = vault::as_daemon(|| thread.read("syscall"))?;
    let (number, arguments) = text.split_once(' ')?;
    Some((number.parse().ok()?, arguments.into()))
}

/// The rule of `fs.protected_symlinks`: in a directory like /tmp, someone else's symlink can be read but not followed.
pub fn may_read_link(thread: Pid, uid: u32, link: &Attr, dir: &Attr) -> bool {
    let is_planted = dir.mode.contains(Mode::SVTX | Mode::WOTH) && link.uid != uid && link.uid != dir.uid;
    !is_planted || current_call(thread).is_some_and(|(call, _)| READS_LINK.contains(&call))
}

#[cfg(target_arch = "x86_64")]
const READS_LINK: [libc::c_long; 2] = [libc::SYS_readlinkat, libc::SYS_readlink];
#[cfg(not(target_arch = "x86_64"))]
const READS_LINK: [libc::c_long; 1] = [libc::SYS_readlinkat];

pub fn access_wanted_by(thread: Pid) -> Access {
    let everything = Access::READ_OK | Access::WRITE_OK;
    let Some((call, arguments)) = current_call(thread) else { return everything };
    let mut words = arguments.split_whitespace();
    // `O_PATH` counts as opening for both, since /proc/self/fd turns such a descriptor into any other.
    let mut by_flags =
        |argument| match words.nth(argument).and_then(|word| i64::from_str_radix(word.get(2..)?, 16).ok()) {
            Some(flags) if flags as i32 & (libc::O_ACCMODE | libc::O_PATH) == libc::O_RDONLY => Access::READ_OK,
            Some(flags) if flags as i32 & (libc::O_ACCMODE | libc::O_PATH) == libc::O_WRONLY => Access::WRITE_OK,
            _ => everything,
        };
    match call {
        libc::SYS_openat => by_flags(2),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open => by_flags(1),
        libc::SYS_connect | libc::SYS_sendto | libc::SYS_sendmsg | libc::SYS_sendmmsg => Access::WRITE_OK,
        _ if opens_nothing(call) => Access::empty(),
        _ => everything,
    }
}

fn opens_nothing(call: libc::c_long) -> bool {
    use libc::*;
    #[cfg(target_arch = "x86_64")]
    const OLD: &[c_long] = &[
        SYS_stat,
        SYS_lstat,
        SYS_access,
        SYS_chmod,
        SYS_chown,
        SYS_lchown,
        SYS_link,
        SYS_unlink,
        SYS_rename,
        SYS_renameat,
        SYS_mkdir,
        SYS_rmdir,
        SYS_mknod,
        SYS_symlink,
        SYS_readlink,
        SYS_utime,
        SYS_utimes,
    ];
    #[cfg(not(target_arch = "x86_64"))]
    const OLD: &[c_long] = &[];
    /// The C library's name for it is missing on some processors.
    const SYS_FCHMODAT2: c_long = 452;
    const NEW: &[c_long] = &[
        SYS_statx,
        SYS_newfstatat,
        SYS_statfs,
        SYS_faccessat,
        SYS_faccessat2,
        SYS_fchmodat,
        SYS_FCHMODAT2,
        SYS_fchownat,
        SYS_linkat,
        SYS_unlinkat,
        SYS_renameat2,
        SYS_mkdirat,
        SYS_mknodat,
        SYS_symlinkat,
        SYS_readlinkat,
        SYS_utimensat,
        SYS_truncate,
        SYS_chdir,
        SYS_bind,
        SYS_execve,
        SYS_getxattr,
        SYS_lgetxattr,
        SYS_setxattr,
        SYS_lsetxattr,
        SYS_listxattr,
        SYS_llistxattr,
        SYS_removexattr,
        SYS_lremovexattr,
    ];
    OLD.contains(&call) || NEW.contains(&call)
}

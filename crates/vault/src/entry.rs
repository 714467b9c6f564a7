//! One entry of a tree: its attributes, and opening it.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use page_cache::{Geometry, Offset, StoreOffset};
use rustix::fs::{self, Access, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::{Errno, retry_on_intr};

use crate::access::{self, MODES};
use crate::{Result, Tree, sys};

/// What `stat` says of an entry, with the plain size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Attr {
    pub dev: u64,
    pub ino: u64,
    pub kind: FileType,
    pub mode: Mode,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u64,
    pub size: Offset,
    pub blocks: u64,
    pub atime: Timespec,
    pub mtime: Timespec,
    pub ctime: Timespec,
}

impl Attr {
    #[allow(clippy::unnecessary_cast, reason = "the field types differ between processors")]
    pub fn from_stat(stat: &fs::Stat) -> Self {
        let time = |seconds, nanoseconds| Timespec { tv_sec: seconds as _, tv_nsec: nanoseconds as _ };
        Self {
            dev: stat.st_dev,
            ino: stat.st_ino,
            kind: FileType::from_raw_mode(stat.st_mode),
            mode: Mode::from_raw_mode(stat.st_mode),
            nlink: stat.st_nlink as u32,
            uid: stat.st_uid,
            gid: stat.st_gid,
            rdev: stat.st_rdev,
            size: Offset(stat.st_size as u64),
            blocks: stat.st_blocks as u64,
            atime: time(stat.st_atime, stat.st_atime_nsec),
            mtime: time(stat.st_mtime, stat.st_mtime_nsec),
            ctime: time(stat.st_ctime, stat.st_ctime_nsec),
        }
    }

    pub fn times(&self) -> Timestamps {
        Timestamps { last_access: self.atime, last_modification: self.mtime }
    }
}

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub(crate) tree: &'a Tree,
    pub(crate) fd: BorrowedFd<'a>,
    /// Empty if `fd` is the entry itself.
    pub(crate) name: &'a CStr,
}

const ITSELF: AtFlags = AtFlags::SYMLINK_NOFOLLOW.union(AtFlags::EMPTY_PATH);

impl Entry<'_> {
    pub fn attr(self) -> Result<Attr> {
        let mut attr = {
            let _modes = MODES.read();
            Attr::from_stat(&sys::stat(self.fd, self.name)?)
        };
        match attr.kind {
            FileType::RegularFile => {
                attr.size = Geometry(self.tree.key.suite().layout()).size(StoreOffset(attr.size.0))
            }
            FileType::Symlink => attr.size = Offset(self.target_len(attr.size.0 as usize)? as u64),
            _ => {}
        }
        Ok(attr)
    }

    /// Whether this thread's user may use the entry in that way.
    pub fn permits(self, access: Access) -> Result<()> {
        let _modes = MODES.read();
        Ok(retry_on_intr(|| {
            if self.name.is_empty() {
                fs::accessat(fs::CWD, sys::proc_path(self.fd, c""), access, AtFlags::EACCESS)
            } else {
                fs::accessat(self.fd, self.name, access, AtFlags::EACCESS | AtFlags::SYMLINK_NOFOLLOW)
            }
        })?)
    }

    pub(crate) fn insisting<T>(self, bits: Mode, work: impl Fn() -> rustix::io::Result<T>) -> Result<T> {
        Ok(access::insisting(self.fd, self.name, bits, work)?)
    }

    /// Opens the entry whatever its mode: the caller has checked what the user may do.
    fn open(self, flags: OFlags, bits: Mode) -> Result<OwnedFd> {
        self.insisting(bits, || {
            if self.name.is_empty() {
                sys::reopen(self.fd, flags)
            } else {
                sys::open(self.fd, self.name, flags, Mode::empty())
            }
        })
    }

    /// A descriptor that keeps the entry alive and reachable, and that serves as a directory's.
    pub fn pin(self) -> Result<OwnedFd> {
        self.open(OFlags::PATH, Mode::empty())
    }

    /// The backing file. Writing needs reading too, to change part of a page.
    pub fn open_file(self, write: bool) -> Result<OwnedFd> {
        let (flags, bits) = if write { (OFlags::RDWR, Mode::RUSR | Mode::WUSR) } else { (OFlags::RDONLY, Mode::RUSR) };
        // Reading must not write to the store, but only an owner may ask for that.
        match self.open(flags | OFlags::NOATIME, bits) {
            Err(crate::Fault::Os(Errno::PERM)) => self.open(flags, bits),
            result => result,
        }
    }

    pub(crate) fn open_listing(self) -> Result<OwnedFd> {
        if self.name.is_empty() {
            // Faster than the way through /proc, but it needs search permission.
            if let Ok(dir) =
                sys::open(self.fd, c".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOATIME, Mode::empty())
            {
                return Ok(dir);
            }
        }
        self.open(OFlags::RDONLY | OFlags::DIRECTORY, Mode::RUSR)
    }

    pub fn sync_directory(self) -> Result<()> {
        self.insisting(Mode::RUSR, || sys::sync_dir(self.fd))
    }

    pub fn set_mode(self, mode: Mode) -> Result<()> {
        let pinned = (!self.name.is_empty()).then(|| self.pin()).transpose()?;
        let _modes = MODES.write();
        Ok(access::chmod(pinned.as_ref().map_or(self.fd, AsFd::as_fd), mode)?)
    }

    pub fn set_owner(self, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        let (uid, gid) = (uid.map(Uid::from_raw_unchecked), gid.map(Gid::from_raw_unchecked));
        Ok(retry_on_intr(|| fs::chownat(self.fd, self.name, uid, gid, ITSELF))?)
    }

    pub fn set_times(self, times: &Timestamps) -> Result<()> {
        Ok(retry_on_intr(|| fs::utimensat(self.fd, self.name, times, ITSELF))?)
    }
}

//! System calls on the untrusted store: by descriptor, one component at a time, never through a symlink or a mount.

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use names::BackingName;
use page_cache::{Store, StoreOffset};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags, Stat};
use rustix::io::{Errno, Result, retry_on_intr};

/// `O_NONBLOCK` keeps a FIFO that was planted in place of a file from hanging the call.
pub fn open(dir: impl AsFd, name: &CStr, mut flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    flags |= OFlags::CLOEXEC | OFlags::NOFOLLOW;
    if !flags.contains(OFlags::PATH) {
        flags |= OFlags::NONBLOCK | OFlags::NOCTTY;
    }
    retry_on_intr(|| fs::openat2(&dir, name, flags, mode, ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV))
}

pub fn open_dir(dir: impl AsFd, name: &CStr) -> Result<OwnedFd> {
    open(dir, name, OFlags::PATH | OFlags::DIRECTORY, Mode::empty())
}

/// A path for the calls that take no `O_PATH` descriptor. Its last step is the descriptor itself if `name` is empty.
pub fn proc_path(fd: BorrowedFd, name: &CStr) -> CString {
    let slash = if name.is_empty() { "" } else { "/" };
    let start = format!("/proc/self/fd/{}{slash}", fd.as_raw_fd());
    CString::new([start.as_bytes(), name.to_bytes()].concat()).expect("no NUL in either part")
}

pub fn reopen(fd: impl AsFd, flags: OFlags) -> Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    retry_on_intr(|| fs::open(proc_path(fd.as_fd(), c""), flags, Mode::empty()))
}

pub fn stat(dir: impl AsFd, name: &CStr) -> Result<Stat> {
    retry_on_intr(|| fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH))
}

pub fn remove(dir: impl AsFd, name: &CStr, flags: AtFlags) -> Result<()> {
    retry_on_intr(|| fs::unlinkat(&dir, name, flags))
}

pub fn make_dir(dir: impl AsFd, name: &CStr, mode: Mode) -> Result<()> {
    retry_on_intr(|| fs::mkdirat(&dir, name, mode))
}

pub fn if_present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Errno::NOENT) => Ok(None),
        result => result.map(Some),
    }
}

pub fn sync_dir(dir: impl AsFd) -> Result<()> {
    let dir = reopen(dir, OFlags::RDONLY | OFlags::DIRECTORY)?;
    match retry_on_intr(|| fs::fsync(&dir)) {
        // Some remote stores sync files only.
        Err(Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS) => Ok(()),
        result => result,
    }
}

/// `None` for anything but a regular file of at most `limit` bytes.
pub fn read_small(dir: impl AsFd, name: &CStr, limit: usize) -> Result<Option<Vec<u8>>> {
    let found = if_present(stat(&dir, name))?;
    if !found.is_some_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_size <= limit as _) {
        return Ok(None);
    }
    let Some(file) = if_present(open(dir, name, OFlags::RDONLY, Mode::empty()))? else { return Ok(None) };
    let mut contents = vec![0; limit];
    let len = <dyn Store>::read_full(&file, &mut contents, StoreOffset(0))?;
    contents.truncate(len);
    Ok(Some(contents))
}

/// Makes a new file and syncs it with its name. On failure there is no such file.
pub fn write_new(dir: impl AsFd, name: &CStr, contents: &[u8], mode: Mode) -> Result<()> {
    let file = open(&dir, name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, mode)?;
    let written =
        <dyn Store>::write_all(&file, contents, StoreOffset(0)).and_then(|()| retry_on_intr(|| fs::fsync(&file)));
    drop(file);
    written.and_then(|()| sync_dir(&dir)).inspect_err(|_| _ = remove(&dir, name, AtFlags::empty()))
}

/// Puts `contents` under `name`. After a failure or a crash the name holds the old contents or the new.
pub fn replace(dir: impl AsFd, name: &CStr, contents: &[u8], mode: Mode) -> Result<()> {
    let temporary = text_name(format!("{:016x}.tmp", rand::random::<u64>()));
    write_new(&dir, temporary.as_c_str(), contents, mode)?;
    retry_on_intr(|| fs::renameat(&dir, temporary.as_c_str(), &dir, name))
        .inspect_err(|_| _ = remove(&dir, temporary.as_c_str(), AtFlags::empty()))?;
    sync_dir(dir)
}

/// A name that this crate makes up.
pub fn text_name(text: String) -> BackingName {
    BackingName::new(text).expect("short, and without a slash")
}

pub struct RawEntry {
    pub name: BackingName,
    pub kind: FileType,
    pub ino: u64,
}

/// The entries of a directory that is open for reading, without `.` and `..`.
pub fn read_dir(dir: &OwnedFd) -> Result<Vec<RawEntry>> {
    let mut buffer = [MaybeUninit::uninit(); 32 * 1024];
    let (mut reader, mut entries) = (RawDir::new(dir, &mut buffer), Vec::new());
    while let Some(entry) = reader.next() {
        let entry = match entry {
            Err(Errno::INTR) => continue,
            // The directory has been removed.
            Err(Errno::NOENT) => break,
            entry => entry?,
        };
        let Ok(name) = BackingName::new(entry.file_name().to_bytes()) else { continue };
        let kind = match entry.file_type() {
            FileType::Unknown => {
                if_present(stat(dir, name.as_c_str()))?.map(|stat| FileType::from_raw_mode(stat.st_mode))
            }
            kind => Some(kind),
        };
        entries.extend(kind.map(|kind| RawEntry { name, kind, ino: entry.ino() }));
    }
    Ok(entries)
}

/// The sorted names in a directory.
pub fn names_in(dir: impl AsFd) -> Result<Vec<BackingName>> {
    let entries = read_dir(&reopen(dir, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
    let mut names: Vec<_> = entries.into_iter().map(|entry| entry.name).collect();
    names.sort();
    Ok(names)
}

use std::fs::File;

use rustix::mm::{self, MapFlags, ProtFlags};

/// A shared, writable mapping of the start of a file.
pub struct Mapping(*mut u8, usize);

impl Mapping {
    pub fn new(file: &File, len: usize) -> Self {
        // SAFETY: a fresh mapping aliases nothing.
        let start = unsafe {
            mm::mmap(std::ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0)
        };
        Self(start.unwrap().cast(), len)
    }

    pub fn write(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= self.1);
        // SAFETY: the range lies inside the mapping, and no reference points into it.
        unsafe { self.0.add(at).copy_from(bytes.as_ptr(), bytes.len()) }
    }

    /// One `write` call that is slow, since each page that it needs is fetched on its own.
    pub fn trickle_into(&self, file: &File) -> usize {
        // SAFETY: the range is this mapping, and nothing changes it during the call.
        unsafe {
            mm::madvise(self.0.cast(), self.1, mm::Advice::Random).unwrap();
            rustix::io::write(file, std::slice::from_raw_parts(self.0, self.1)).unwrap()
        }
    }

    /// Through the kernel, so that a page that cannot be had is an error and not `SIGBUS`.
    pub fn read(&self, at: usize, len: usize) -> std::io::Result<Vec<u8>> {
        assert!(at + len <= self.1);
        let mut bytes = vec![0u8; len];
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: len };
        let remote = libc::iovec { iov_base: self.0.wrapping_add(at).cast(), iov_len: len };
        // SAFETY: `local` is a live buffer of `len` bytes, and the kernel checks `remote`.
        let copied = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &remote, 1, 0) };
        if copied == len as isize { Ok(bytes) } else { Err(rustix::io::Errno::FAULT.into()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping any more.
        unsafe { mm::munmap(self.0.cast(), self.1) }.unwrap();
    }
}

//! Memory that is never swapped, is left out of core dumps and is wiped on drop.

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use zeroize::Zeroize;

#[derive(Debug, thiserror::Error)]
#[error(
    "cannot lock memory for keys ({0}). Raise the limit to at least 256 KiB with `ulimit -l 256`, \
     `memlock` in /etc/security/limits.conf or LimitMEMLOCK= in a systemd unit"
)]
pub struct LockError(rustix::io::Errno);

/// A `T` in pages of its own, so that unlocking one value never unlocks another.
pub struct Locked<T>(NonNull<T>);

// SAFETY: `Locked` owns its `T` exclusively, as a `Box` does.
unsafe impl<T: Send> Send for Locked<T> {}
// SAFETY: shared access hands out only `&T`.
unsafe impl<T: Sync> Sync for Locked<T> {}

impl<T> Locked<T> {
    /// `make` runs only once the memory is locked.
    pub fn new(make: impl FnOnce() -> T) -> Result<Self, LockError> {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= 4096) };
        let len = size_of::<T>();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a fresh anonymous mapping aliases nothing.
        let start =
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE) }.map_err(LockError)?;
        // SAFETY: the range is the mapping made above, and neither call changes its contents.
        let locked = unsafe { mm::mlock(start, len).and_then(|()| mm::madvise(start, len, Advice::LinuxDontDump)) };
        if let Err(errno) = locked {
            // SAFETY: nothing refers to the mapping.
            let _ = unsafe { mm::munmap(start, len) };
            return Err(LockError(errno));
        }
        let value = NonNull::new(start.cast::<T>()).expect("mmap never returns null");
        // SAFETY: the mapping is page-aligned, writable and large enough for a `T`.
        crate::scrubbed(|| unsafe { value.write(make()) });
        Ok(Self(value))
    }
}

impl<const N: usize> Locked<[u8; N]> {
    pub fn zeroed() -> Result<Self, LockError> {
        Self::new(|| [0; N])
    }
}

impl<T> Deref for Locked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: initialised in `new`, and valid until `drop`.
        unsafe { self.0.as_ref() }
    }
}

impl<T> DerefMut for Locked<T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and `&mut self` makes the access exclusive.
        unsafe { self.0.as_mut() }
    }
}

impl<T> Drop for Locked<T> {
    fn drop(&mut self) {
        // SAFETY: the value is dropped once, and afterwards its pages are only wiped and unmapped.
        unsafe {
            self.0.drop_in_place();
            std::slice::from_raw_parts_mut(self.0.as_ptr().cast::<std::mem::MaybeUninit<u8>>(), size_of::<T>())
                .zeroize();
            let _ = mm::munmap(self.0.as_ptr().cast(), size_of::<T>());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_reports_the_pages_locked_and_not_dumped() {
        let secret = Locked::<[u8; 32]>::zeroed().unwrap();
        let address = secret.as_ptr() as usize;
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let covers = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            Some((usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?).contains(&address))
        };
        let mut lines = maps.lines().skip_while(|line| covers(line) != Some(true));
        let flags = lines.find(|line| line.starts_with("VmFlags")).unwrap();
        assert!(flags.contains(" lo") && flags.contains(" dd"), "{flags}");
    }
}

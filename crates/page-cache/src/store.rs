//! The backing file.

use std::os::fd::OwnedFd;

use rustix::fs::{self, FallocateFlags, SeekFrom};
use rustix::io::{Errno, Result, retry_on_intr};

use crate::StoreOffset;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Seek {
    Data,
    Hole,
}

/// The system calls on a backing file. Reads and writes may be short, and any call may be interrupted.
pub trait Store {
    fn read_at(&self, buffer: &mut [u8], at: StoreOffset) -> Result<usize>;
    fn write_at(&self, data: &[u8], at: StoreOffset) -> Result<usize>;
    fn length(&self) -> Result<StoreOffset>;
    fn set_length(&self, len: StoreOffset) -> Result<()>;
    /// `EOPNOTSUPP` where the store has no holes.
    fn punch(&self, start: StoreOffset, end: StoreOffset) -> Result<()>;
    /// Reserves room without changing the length.
    fn reserve(&self, start: StoreOffset, end: StoreOffset) -> Result<()>;
    /// `ENXIO` if there is no such place.
    fn seek(&self, from: StoreOffset, to: Seek) -> Result<StoreOffset>;
}

impl dyn Store + '_ {
    /// Fills `buffer`, or as much of it as lies before the end of the file.
    pub fn read_full(&self, buffer: &mut [u8], at: StoreOffset) -> Result<usize> {
        let mut done = 0;
        while done < buffer.len() {
            match retry_on_intr(|| self.read_at(&mut buffer[done..], StoreOffset(at.0 + done as u64)))? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    pub fn write_all(&self, data: &[u8], at: StoreOffset) -> Result<()> {
        let mut done = 0;
        while done < data.len() {
            match retry_on_intr(|| self.write_at(&data[done..], StoreOffset(at.0 + done as u64)))? {
                0 => return Err(Errno::IO),
                count => done += count,
            }
        }
        Ok(())
    }

    pub(crate) fn resize(&self, len: StoreOffset) -> Result<()> {
        retry_on_intr(|| self.set_length(len))
    }

    /// Makes whole pages read as zeros, by writing them where the store has no holes.
    pub(crate) fn clear(&self, pages: std::ops::Range<u64>) -> Result<()> {
        match retry_on_intr(|| self.punch(StoreOffset::of(pages.start), StoreOffset::of(pages.end))) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL) => {
                pages.into_iter().try_for_each(|page| self.write_all(&[0; cipher::PAGE_LEN], StoreOffset::of(page)))
            }
            result => result,
        }
    }

    /// The next data or hole. A store that cannot tell is all data.
    pub(crate) fn find(&self, from: StoreOffset, to: Seek) -> Result<Option<StoreOffset>> {
        match retry_on_intr(|| self.seek(from, to)) {
            Ok(found) => Ok(Some(found.max(from))),
            Err(Errno::NXIO) => Ok(None),
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::INVAL) => Ok((to == Seek::Data).then_some(from)),
            Err(errno) => Err(errno),
        }
    }
}

impl Store for OwnedFd {
    fn read_at(&self, buffer: &mut [u8], at: StoreOffset) -> Result<usize> {
        rustix::io::pread(self, buffer, at.0)
    }

    fn write_at(&self, data: &[u8], at: StoreOffset) -> Result<usize> {
        rustix::io::pwrite(self, data, at.0)
    }

    fn length(&self) -> Result<StoreOffset> {
        Ok(StoreOffset(fs::fstat(self)?.st_size as u64))
    }

    fn set_length(&self, len: StoreOffset) -> Result<()> {
        fs::ftruncate(self, len.0)
    }

    fn punch(&self, start: StoreOffset, end: StoreOffset) -> Result<()> {
        fs::fallocate(self, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, start.0, end.0 - start.0)
    }

    fn reserve(&self, start: StoreOffset, end: StoreOffset) -> Result<()> {
        fs::fallocate(self, FallocateFlags::KEEP_SIZE, start.0, end.0 - start.0)
    }

    fn seek(&self, from: StoreOffset, to: Seek) -> Result<StoreOffset> {
        fs::seek(self, if to == Seek::Data { SeekFrom::Data(from.0) } else { SeekFrom::Hole(from.0) }).map(StoreOffset)
    }
}

//! A store in which each page and the length reach the disk independently, and any call can fail or be short.
#![allow(dead_code, reason = "each test file uses a part")]

use std::cell::{Cell, RefCell};

use cipher::{Key, PAGE_LEN};
use cryptfs_page_cache::*;
use rustix::io::Errno;

pub const PAYLOAD: u64 = 4048;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// One call fails with `ENOSPC`.
    Once,
    /// That call and every later write fail, as on a full btrfs.
    Full,
    /// That call and every later change fail, as if the daemon had died.
    Dead,
    /// Every other call is interrupted, and the rest move a few bytes.
    Stutter,
}

#[derive(Default)]
pub struct Sim {
    /// Every content that the file has had since the last sync. Writes land one page at a time.
    pub history: RefCell<Vec<Vec<u8>>>,
    pub fault: Cell<Option<(Fault, usize)>>,
    pub calls: Cell<usize>,
    pub has_no_holes: bool,
}

impl Sim {
    pub fn holding(bytes: Vec<u8>) -> Self {
        Self { history: RefCell::new(vec![bytes]), ..Self::default() }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.history.borrow().last().cloned().unwrap_or_default()
    }

    pub fn sync(&self) {
        self.history.replace(vec![self.bytes()]);
    }

    pub fn io<'a>(&'a self, key: &'a Key) -> Io<'a> {
        Io { store: self, key: key.content() }
    }

    /// Every combination of one past length with one past version of each page.
    pub fn crash_states(&self) -> Vec<Vec<u8>> {
        let history = self.history.borrow();
        let mut lengths: Vec<usize> = history.iter().map(Vec::len).collect();
        lengths.sort_unstable();
        lengths.dedup();
        let states_of = |len: usize| {
            let mut states = vec![Vec::new()];
            for start in (0..len).step_by(PAGE_LEN) {
                let version = |bytes: &Vec<u8>| {
                    (start..len.min(start + PAGE_LEN)).map(|at| *bytes.get(at).unwrap_or(&0)).collect()
                };
                let mut versions: Vec<Vec<u8>> = history.iter().map(version).collect();
                versions.sort();
                versions.dedup();
                states = states
                    .iter()
                    .flat_map(|state| versions.iter().map(move |page| [&state[..], page].concat()))
                    .collect();
            }
            states
        };
        lengths.into_iter().flat_map(states_of).collect()
    }

    fn call(&self, changes: bool, writes: bool) -> Result<(), Errno> {
        let call = self.calls.replace(self.calls.get() + 1);
        match self.fault.get() {
            Some((Fault::Once, at)) if call == at => Err(Errno::NOSPC),
            Some((Fault::Full, at)) if call >= at && writes => Err(Errno::NOSPC),
            Some((Fault::Dead, at)) if call >= at && changes => Err(Errno::IO),
            Some((Fault::Stutter, _)) if call.is_multiple_of(2) => Err(Errno::INTR),
            _ => Ok(()),
        }
    }

    fn portion(&self, at: StoreOffset, len: usize) -> usize {
        let stutters = matches!(self.fault.get(), Some((Fault::Stutter, _)));
        len.min(if stutters { 1500 } else { PAGE_LEN - at.0 as usize % PAGE_LEN })
    }

    fn change(&self, change: impl FnOnce(&mut Vec<u8>)) {
        let mut bytes = self.bytes();
        change(&mut bytes);
        self.history.borrow_mut().push(bytes);
    }
}

use std::result::Result;

impl Store for Sim {
    fn read_at(&self, buffer: &mut [u8], at: StoreOffset) -> Result<usize, Errno> {
        self.call(false, false)?;
        let history = self.history.borrow();
        let rest = history.last().and_then(|bytes| bytes.get(at.0 as usize..)).unwrap_or_default();
        let len = self.portion(at, buffer.len().min(rest.len()));
        buffer[..len].copy_from_slice(&rest[..len]);
        Ok(len)
    }

    fn write_at(&self, data: &[u8], at: StoreOffset) -> Result<usize, Errno> {
        self.call(true, true)?;
        let (start, len) = (at.0 as usize, self.portion(at, data.len()));
        self.change(|bytes| {
            bytes.resize(bytes.len().max(start + len), 0);
            bytes[start..start + len].copy_from_slice(&data[..len]);
        });
        Ok(len)
    }

    fn length(&self) -> Result<StoreOffset, Errno> {
        self.call(false, false).map(|()| StoreOffset(self.bytes().len() as u64))
    }

    fn set_length(&self, len: StoreOffset) -> Result<(), Errno> {
        self.call(true, false).map(|()| self.change(|bytes| bytes.resize(len.0 as usize, 0)))
    }

    fn punch(&self, start: StoreOffset, end: StoreOffset) -> Result<(), Errno> {
        if self.has_no_holes {
            return Err(Errno::OPNOTSUPP);
        }
        self.call(true, false).map(|()| self.change(|bytes| bytes[start.0 as usize..end.0 as usize].fill(0)))
    }

    fn reserve(&self, _: StoreOffset, _: StoreOffset) -> Result<(), Errno> {
        self.call(true, true)
    }

    fn seek(&self, _: StoreOffset, _: Seek) -> Result<StoreOffset, Errno> {
        Err(Errno::INVAL)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Write { offset: u64, len: u64 },
    SetSize(u64),
    Punch { offset: u64, len: u64 },
}

impl Op {
    /// `fill` is the byte that a write stores.
    pub fn apply(self, file: &mut PagedFile, io: Io, fill: u8) -> cryptfs_page_cache::Result<()> {
        let buffer = &mut Buffer::default();
        match self {
            Op::Write { offset, len } => file.write(io, buffer, Offset(offset), &vec![fill; len as usize]),
            Op::SetSize(size) => file.set_size(io, buffer, Offset(size)),
            Op::Punch { offset, len } => file.punch(io, buffer, Offset(offset)..Offset(offset + len)),
        }
    }

    pub fn model(self, plain: &[u8], fill: u8) -> Vec<u8> {
        let mut plain = plain.to_vec();
        match self {
            Op::Write { offset, len } => {
                plain.resize(plain.len().max((offset + len) as usize), 0);
                plain[offset as usize..][..len as usize].fill(fill);
            }
            Op::SetSize(size) => plain.resize(size as usize, 0),
            Op::Punch { offset, len } => {
                plain.iter_mut().skip(offset as usize).take(len as usize).for_each(|byte| *byte = 0)
            }
        }
        plain
    }
}

pub fn read(file: &PagedFile, io: Io, offset: u64, len: usize) -> cryptfs_page_cache::Result<Vec<u8>> {
    Ok(file
        .read(io, &mut Buffer::default(), Offset(offset), len)?
        .iter()
        .map(|piece| &**piece)
        .collect::<Vec<_>>()
        .concat())
}

/// The whole file, as a fresh `open` sees it.
pub fn reopen_and_read(io: Io) -> cryptfs_page_cache::Result<Vec<u8>> {
    read(&PagedFile::open(io, &mut Buffer::default())?, io, 0, 1 << 20)
}

pub fn mend(io: Io, mend: Mend) {
    let buffer = &mut Buffer::default();
    let survey = Survey::of(io, buffer).unwrap();
    if survey.needs(mend) {
        survey.mend(io, buffer, mend, &mut survey.mended_view()).unwrap();
    }
}

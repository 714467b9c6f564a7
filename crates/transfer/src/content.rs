//! Reading, copying and comparing file contents in pieces of a fixed size, without filling in holes.

use std::ops::Range;
use std::os::fd::OwnedFd;

use page_cache::{Mend, Offset, PagedFile, Seek, Store, StoreOffset};
use rustix::io::{Errno, retry_on_intr};
use vault::{Attr, Place, Tree};

use crate::Cause;
use crate::end::is_plain;

/// Small enough to stay in the processor's cache between reading, sealing and writing.
const PIECE_LEN: u64 = 256 * 1024;

pub(crate) struct Content<'a> {
    tree: &'a Tree,
    pub file: OwnedFd,
    /// `None` for a plain file, which is used directly: the paged form has no holes unless it is sealed.
    paged: Option<PagedFile>,
    pub size: u64,
    may_have_holes: bool,
}

impl<'a> Content<'a> {
    pub fn open(tree: &'a Tree, file: OwnedFd, attr: &Attr) -> Result<Self, Cause> {
        let paged = (!is_plain(tree)).then(|| tree.load(&file)).transpose()?;
        let size = paged.as_ref().map_or(attr.size, PagedFile::size).0;
        Ok(Self { tree, file, paged, size, may_have_holes: attr.blocks.saturating_mul(512) < size })
    }

    pub fn create(tree: &'a Tree, file: OwnedFd) -> Self {
        Self { tree, file, paged: (!is_plain(tree)).then(PagedFile::empty), size: 0, may_have_holes: false }
    }

    /// Deals with what a dead mount left, in memory if the tree is read-only. True if there was something.
    pub fn mend(&mut self, place: Place, attr: &Attr) -> Result<bool, Cause> {
        let (tree, damaged_end) = (self.tree, self.paged.as_ref().is_some_and(PagedFile::has_damaged_end));
        if !tree.is_recovering() || !(damaged_end || tree.may_have_crashed(attr)) {
            return Ok(false);
        }
        let Some(mended) = tree.mend(&self.file, Some(place), Mend::Crash)? else { return Ok(false) };
        (self.size, self.paged) = (mended.size().0, Some(mended));
        Ok(true)
    }

    /// The start of the next data or hole, or else the size.
    fn seek(&self, from: u64, to: Seek) -> Result<u64, Cause> {
        let all_data = if to == Seek::Data { from } else { self.size };
        let found = match &self.paged {
            Some(paged) => {
                let found = paged.seek(self.tree.io(&self.file), Offset(from), to).map_err(vault::Fault::from)?;
                found.map_or(self.size, |offset| offset.0)
            }
            None if !self.may_have_holes => all_data,
            None => match retry_on_intr(|| self.file.seek(StoreOffset(from), to)) {
                Ok(offset) => offset.0,
                Err(Errno::NXIO) => self.size,
                Err(_) => all_data,
            },
        };
        Ok(found.clamp(from, self.size))
    }

    /// The first piece of data at or after `from`.
    fn next_piece(&self, from: u64) -> Result<Option<Range<u64>>, Cause> {
        let start = self.seek(from, Seek::Data)?;
        if start == self.size {
            return Ok(None);
        }
        let end = Some(self.seek(start, Seek::Hole)?).filter(|&end| end > start).unwrap_or(self.size);
        Ok(Some(start..end.min(start + PIECE_LEN)))
    }

    fn read<T>(&self, range: Range<u64>, deliver: impl FnOnce(&[u8]) -> Result<T, Cause>) -> Result<T, Cause> {
        self.tree.with_buffer(|buffer| {
            let room = buffer.take((range.end - range.start) as usize);
            let len = match &self.paged {
                None => <dyn Store>::read_full(&self.file, room, StoreOffset(range.start))?,
                Some(paged) => self.tree.read(&self.file, paged, (Offset(range.start), room.len()), |parts| {
                    parts.iter().fold(0, |at, part| {
                        room[at..at + part.len()].copy_from_slice(part);
                        at + part.len()
                    })
                })?,
            };
            if len < room.len() { Err(Cause::Changed) } else { deliver(room) }
        })
    }

    /// Gives every byte to `deliver`, in order, until it returns false.
    pub fn stream(&self, mut deliver: impl FnMut(&[u8]) -> bool) -> Result<(), Cause> {
        for start in (0..self.size).step_by(PIECE_LEN as usize) {
            if !self.read(start..self.size.min(start + PIECE_LEN), |bytes| Ok(deliver(bytes)))? {
                break;
            }
        }
        Ok(())
    }

    /// Gives every piece of data to `deliver`, with its offset. `advance` hears of holes too.
    pub fn for_each_piece(
        &self,
        advance: impl Fn(u64),
        mut deliver: impl FnMut(u64, &[u8]) -> Result<(), Cause>,
    ) -> Result<(), Cause> {
        let mut done = 0;
        while let Some(piece) = self.next_piece(done)? {
            self.read(piece.clone(), |bytes| deliver(piece.start, bytes))?;
            advance(piece.end - std::mem::replace(&mut done, piece.end));
        }
        advance(self.size - done);
        Ok(())
    }

    fn write(&mut self, at: u64, bytes: &[u8]) -> Result<(), Cause> {
        match &mut self.paged {
            None => <dyn Store>::write_all(&self.file, bytes, StoreOffset(at))?,
            Some(paged) => {
                self.tree.change(&self.file, paged, |paged, io, buffer| paged.write(io, buffer, Offset(at), bytes))?
            }
        }
        self.size = at + bytes.len() as u64;
        Ok(())
    }

    pub fn copy_to(&self, copy: &mut Content, advance: impl Fn(u64)) -> Result<(), Cause> {
        self.for_each_piece(advance, |at, bytes| copy.write(at, bytes))?;
        match &mut copy.paged {
            _ if copy.size == self.size => Ok(()),
            None => Ok(retry_on_intr(|| copy.file.set_length(StoreOffset(self.size)))?),
            Some(paged) => Ok(copy.tree.set_size(&copy.file, paged, Offset(self.size))?),
        }
    }

    /// Damage in `other` is a difference, not an error.
    pub fn equals(&self, other: &Content) -> Result<bool, Cause> {
        let (mut same, mut done) = (self.size == other.size, 0);
        while same {
            let pieces = [self.next_piece(done)?, other.next_piece(done)?];
            let Some(piece) = pieces.into_iter().flatten().min_by_key(|piece| piece.start) else { break };
            done = piece.end;
            same = self.read(piece.clone(), |ours| match other.read(piece, |theirs| Ok(ours == theirs)) {
                Err(Cause::Damaged(_)) => Ok(false),
                same => same,
            })?;
        }
        Ok(same)
    }
}

//! Truncating, growing, punching holes and reserving room.

use std::ops::Range;

use cipher::{PAGE_LEN, PageIndex};
use rustix::io::{Errno, retry_on_intr};

use crate::file::Anchor;
use crate::write::Change;
use crate::{Buffer, Io, Offset, PagedFile, Result, StoreOffset};

impl PagedFile {
    pub fn set_size(&mut self, io: Io, buffer: &mut Buffer, size: Offset) -> Result<()> {
        if size.0 == 0 {
            io.store.resize(StoreOffset(0))?;
            *self = Self::empty();
            Ok(())
        } else if size > self.size {
            self.write(io, buffer, Offset(size.0 - 1), &[0])
        } else if size == self.size && self.anchor == Anchor::Sound {
            Ok(())
        } else {
            self.cut(io, buffer, size)
        }
    }

    /// Makes the store agree with the size, if a failed call or a crash left it otherwise.
    pub fn settle(&mut self, io: Io, buffer: &mut Buffer) -> Result<()> {
        if self.is_unsettled() { self.set_size(io, buffer, self.size) } else { Ok(()) }
    }

    fn cut(&mut self, io: Io, buffer: &mut Buffer, size: Offset) -> Result<()> {
        let geometry = io.geometry();
        let last = geometry.pages(size) - 1;
        // Read first: if the new last page is damaged, nothing changes.
        let page = buffer.take(PAGE_LEN);
        self.load(io, &mut io.key.for_file(self.id), last..last + 1, page)?;
        self.edge.remember(last, &page[geometry.0.payload()]);
        // Cutting at a page boundary first frees room for the rewrite, and leaves no old ciphertext in the tail.
        let stored_len = geometry.stored_len(size);
        self.resize_store(io, StoreOffset::of(last + 1).min(stored_len))?;
        (self.size, self.anchor) = (size, Anchor::Unsettled);
        if self.stored_len != stored_len {
            self.resize_store(io, stored_len)?;
        }
        self.reseal(io, buffer, last)
    }

    /// Seals `page` again with today's flags.
    pub(crate) fn reseal(&mut self, io: Io, buffer: &mut Buffer, page: u64) -> Result<()> {
        self.store_pages(io, buffer, Change { offset: Offset(0), data: &[], size: self.size }, page..page + 1)
    }

    /// Makes `range` read as zeros, and frees the pages that lie wholly inside it. The size stays.
    pub fn punch(&mut self, io: Io, buffer: &mut Buffer, range: Range<Offset>) -> Result<()> {
        let (geometry, end) = (io.geometry(), range.end.min(self.size));
        if range.start >= end {
            return Ok(());
        }
        self.settle(io, buffer)?;
        let last = geometry.pages(self.size) - 1;
        let whole = geometry.pages(range.start)..geometry.page_at(end).min(last);
        if whole.is_empty() || !geometry.0.is_sealed() {
            return self.write_zeros(io, buffer, range.start..end);
        }
        // Even if `sparse` is set here, a call that failed may have left the anchor without it.
        self.sparse = true;
        self.reseal(io, buffer, last)?;
        io.store.clear(whole.clone())?;
        self.write_zeros(io, buffer, range.start..geometry.start_of(PageIndex(whole.start)))?;
        self.write_zeros(io, buffer, geometry.start_of(PageIndex(whole.end))..end)
    }

    /// Reserves room for `range` in the store and, unless `keep_size`, grows the file to its end.
    pub fn allocate(&mut self, io: Io, buffer: &mut Buffer, range: Range<Offset>, keep_size: bool) -> Result<()> {
        if range.end > Offset::MAX {
            return Err(Errno::FBIG.into());
        }
        let (geometry, old_size) = (io.geometry(), self.size);
        // Growing cuts the tail, and with it any room reserved past the end. So it comes first.
        if !keep_size && range.end > old_size {
            self.set_size(io, buffer, range.end)?;
        }
        let (start, end) = (StoreOffset::of(geometry.page_at(range.start)), StoreOffset::of(geometry.pages(range.end)));
        let reserved = retry_on_intr(|| io.store.reserve(start, end));
        if reserved.is_err() && self.size > old_size {
            self.set_size(io, buffer, old_size)?;
        }
        Ok(reserved?)
    }
}

//! Writing byte ranges: read-modify-write at the edges, and one backing write for the whole range.

use std::ops::Range;

use cipher::{FileCipher, PAGE_LEN, PageHeader, PageIndex};
use rustix::io::Errno;

use crate::file::Anchor;
use crate::{Buffer, Io, Offset, PagedFile, Result, StoreOffset};

/// New bytes for a file, and the size that it has with them.
#[derive(Clone, Copy)]
pub(crate) struct Change<'a> {
    pub offset: Offset,
    pub data: &'a [u8],
    pub size: Offset,
}

impl PagedFile {
    /// When this returns, the ciphertext is in the store. When it fails, the size is as before.
    pub fn write(&mut self, io: Io, buffer: &mut Buffer, offset: Offset, data: &[u8]) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let end = Offset(offset.0.saturating_add(data.len() as u64));
        if end > Offset::MAX {
            return Err(Errno::FBIG.into());
        }
        self.settle(io, buffer)?;
        let geometry = io.geometry();
        if !geometry.0.is_sealed() && offset > self.size {
            let size = self.size;
            let filled = self.write_zeros(io, buffer, size..offset).and_then(|()| self.write(io, buffer, offset, data));
            return filled.inspect_err(|_| drop(self.set_size(io, buffer, size)));
        }
        let change = Change { offset, data, size: end.max(self.size) };
        let written = self.apply(io, buffer, change, geometry.page_at(offset)..geometry.pages(end));
        if written.is_err() && self.is_unsettled() {
            // On a full disk this may fail too. The file then stays unsettled, which the caller can see.
            let _ = self.settle(io, buffer);
        }
        written
    }

    pub(crate) fn write_zeros(&mut self, io: Io, buffer: &mut Buffer, range: Range<Offset>) -> Result<()> {
        static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
        (range.start.0..range.end.0).step_by(ZEROS.len()).try_for_each(|start| {
            self.write(io, buffer, Offset(start), &ZEROS[..(range.end.0 - start).min(ZEROS.len() as u64) as usize])
        })
    }

    fn apply(&mut self, io: Io, buffer: &mut Buffer, change: Change, mut pages: Range<u64>) -> Result<()> {
        let old_pages = io.geometry().pages(self.size);
        let old_last = old_pages.saturating_sub(1)..old_pages;
        // Growth always reseals the old last page. Mending relies on it: a page flagged `last` with nothing after
        // it proves that nothing after it was synced.
        if pages.start == old_pages && io.geometry().0.is_sealed() {
            pages.start = old_last.start;
        } else if pages.start > old_pages {
            self.sparse = true;
            self.store_pages(io, buffer, change, old_last)?;
            // The tail is about to lie inside a hole, and nothing has ever checked that it is zeros.
            self.anchor = Anchor::Unsettled;
            self.resize_store(io, StoreOffset::of(old_pages))?;
        }
        self.store_pages(io, buffer, change, pages)?;
        self.size = change.size;
        Ok(())
    }

    /// Seals `pages` with `change` applied and writes them, with the tail if the file's last page is among them.
    pub(crate) fn store_pages(&mut self, io: Io, buffer: &mut Buffer, change: Change, pages: Range<u64>) -> Result<()> {
        if pages.is_empty() {
            return Ok(());
        }
        let geometry = io.geometry();
        let (start, stored_len) = (StoreOffset::of(pages.start), geometry.stored_len(change.size));
        let last = geometry.pages(change.size) - 1;
        let has_last = pages.end > last;
        let pages_len = (pages.end - pages.start) as usize * PAGE_LEN;
        let room = buffer.take(pages_len + PAGE_LEN);
        let mut cipher = io.key.for_file(self.id);
        let mut len = 0;
        let sealed = pages.clone().zip(room.as_chunks_mut().0).try_for_each(|(page, bytes)| {
            let header = PageHeader { used: geometry.used(change.size, page), last: page == last, sparse: self.sparse };
            self.compose(io, &mut cipher, change, page, bytes)?;
            if page + 1 == pages.end {
                self.edge.remember(page, &bytes[geometry.0.payload()]);
            }
            len += cipher.seal(PageIndex(page), header, bytes);
            Ok(())
        });
        let written = sealed.and_then(|()| {
            // Zeros in the same call are several times cheaper than a second call that sets the length.
            if has_last && stored_len > self.stored_len {
                let with_tail = (stored_len.0 - start.0) as usize;
                room[len..with_tail].fill(0);
                len = with_tail;
            }
            if change.size != self.size {
                self.anchor = Anchor::Unsettled;
            }
            io.store.write_all(&room[..len], start)?;
            self.stored_len = self.stored_len.max(StoreOffset(start.0 + len as u64));
            if has_last {
                self.anchor = Anchor::Unsettled;
                if self.stored_len != stored_len {
                    self.resize_store(io, stored_len)?;
                }
                self.anchor = Anchor::Sound;
            }
            Ok(())
        });
        written.inspect_err(|_| self.edge.page = None)
    }

    /// Fills the payload of `bytes` with what `page` holds after `change`.
    fn compose(&mut self, io: Io, cipher: &mut FileCipher, change: Change, page: u64, bytes: &mut [u8]) -> Result<()> {
        let geometry = io.geometry();
        let payload = geometry.0.payload();
        let end = Offset(change.offset.0 + change.data.len() as u64);
        let new = geometry.used(change.offset, page)..geometry.used(end, page);
        let mut kept = geometry.used(self.size.min(change.size), page);
        if kept == 0 || (new.start == 0 && new.end >= kept) {
            kept = 0;
        } else if self.edge.page == Some(page) {
            bytes[payload.clone()].copy_from_slice(self.edge.payload.take(payload.len()));
        } else {
            self.load(io, cipher, page..page + 1, bytes)?;
        }
        let payload = &mut bytes[payload];
        if new.len() < payload.len() {
            payload[kept..].fill(0);
        }
        if !new.is_empty() {
            let from = (geometry.start_of(PageIndex(page)).0 + new.start as u64 - change.offset.0) as usize;
            payload[new.clone()].copy_from_slice(&change.data[from..from + new.len()]);
        }
        Ok(())
    }

    pub(crate) fn resize_store(&mut self, io: Io, len: StoreOffset) -> Result<()> {
        io.store.resize(len)?;
        self.stored_len = len;
        Ok(())
    }
}

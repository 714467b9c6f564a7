//! The state of an open file, and reading it.

use std::io::IoSlice;
use std::ops::Range;

use cipher::{ContentKey, FileCipher, FileId, PAGE_LEN, PageHeader, PageIndex};
use rustix::io::retry_on_intr;

use crate::{Buffer, Error, Geometry, Offset, Result, Seek, Store, StoreOffset, survey};

/// The backing file and the key, lent for one call. An open file holds neither, so both can be taken away.
#[derive(Clone, Copy)]
pub struct Io<'a> {
    pub store: &'a dyn Store,
    pub key: &'a ContentKey,
}

impl Io<'_> {
    pub fn geometry(self) -> Geometry {
        Geometry(self.key.layout())
    }
}

/// How the end of the stored file stands to `size`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Anchor {
    Sound,
    /// `size` is right, but the length or the last page does not say so yet.
    Unsettled,
    /// `size` is only what the length implies, and the last page reads as damage.
    Damaged,
}

/// The payload of the page that the next small write is most likely to change.
#[derive(Default)]
pub(crate) struct Edge {
    pub page: Option<u64>,
    pub payload: Buffer,
}

impl Edge {
    pub fn remember(&mut self, page: u64, payload: &[u8]) {
        self.payload.take(payload.len()).copy_from_slice(payload);
        self.page = Some(page);
    }
}

pub struct PagedFile {
    pub(crate) id: FileId,
    pub(crate) size: Offset,
    pub(crate) stored_len: StoreOffset,
    pub(crate) sparse: bool,
    pub(crate) anchor: Anchor,
    pub(crate) edge: Edge,
}

impl PagedFile {
    /// The state of a backing file of length 0.
    pub fn empty() -> Self {
        let (size, stored_len) = Default::default();
        Self { id: FileId::random(), size, stored_len, sparse: false, anchor: Anchor::Sound, edge: Edge::default() }
    }

    /// Damage is no error here: it shows when the damaged part is read.
    pub fn open(io: Io, buffer: &mut Buffer) -> Result<Self> {
        let stored_len = retry_on_intr(|| io.store.length())?;
        let geometry = io.geometry();
        let mut file = Self { size: geometry.size(stored_len), stored_len, ..Self::empty() };
        if stored_len.0 == 0 || !geometry.0.is_sealed() {
            return Ok(file);
        }
        let last = geometry.pages(file.size) - 1;
        let page = buffer.take(PAGE_LEN);
        let whole = io.store.read_full(page, StoreOffset::of(last))? == PAGE_LEN;
        let id = FileId::claimed_by(page).unwrap_or_default();
        let header = io.key.for_file(id).open(PageIndex(last), page).ok().filter(|_| whole);
        let anchors = |header: &PageHeader| {
            header.last && header.used == geometry.used(file.size, last) && geometry.stored_len(file.size) == stored_len
        };
        let anchor = header.filter(anchors);
        if anchor.is_some() {
            file.edge.remember(last, &page[geometry.0.payload()]);
        }
        // A last page spliced in from another file must cost that page, not all the others.
        (file.id, file.sparse) = match anchor {
            Some(header) if last == 0 || first_page_agrees(io, id)? => (id, header.sparse),
            _ => survey::sample(io, buffer, last, header.map(|header| (id, header)))?.unwrap_or((file.id, false)),
        };
        if anchor.is_none() || file.id != id {
            file.anchor = Anchor::Damaged;
            file.forget_plaintext();
        }
        Ok(file)
    }

    pub fn size(&self) -> Offset {
        self.size
    }

    /// Whether the length and the last page disagree, as after a cut or a crash.
    pub fn has_damaged_end(&self) -> bool {
        self.anchor == Anchor::Damaged
    }

    /// Whether a failed call left the store as a crash would. It must then be mended as after one.
    pub fn is_unsettled(&self) -> bool {
        self.anchor == Anchor::Unsettled
    }

    pub fn forget_plaintext(&mut self) {
        self.edge = Edge::default();
    }

    /// Up to `len` bytes at `offset`, as pieces of `buffer`. Fewer only at the end of the file.
    pub fn read<'b>(&self, io: Io, buffer: &'b mut Buffer, offset: Offset, len: usize) -> Result<Vec<IoSlice<'b>>> {
        let geometry = io.geometry();
        let end = Offset(offset.0.saturating_add(len as u64)).min(self.size);
        if offset >= end {
            return Ok(Vec::new());
        }
        let pages = geometry.page_at(offset)..geometry.pages(end);
        let stored = buffer.take((pages.end - pages.start) as usize * PAGE_LEN);
        self.load(io, &mut io.key.for_file(self.id), pages.clone(), stored)?;
        let pieces = pages.zip(stored.chunks(PAGE_LEN)).map(|(page, bytes)| {
            IoSlice::new(&bytes[geometry.0.payload()][geometry.used(offset, page)..geometry.used(end, page)])
        });
        Ok(pieces.collect())
    }

    /// Reads `pages`, which lie inside the file, into `stored` and opens them there.
    pub(crate) fn load(&self, io: Io, cipher: &mut FileCipher, pages: Range<u64>, stored: &mut [u8]) -> Result<()> {
        let geometry = io.geometry();
        let sealed = geometry.0.is_sealed();
        let start = StoreOffset::of(pages.start);
        let wanted = if sealed { stored.len() } else { stored.len().min((self.size.0 - start.0) as usize) };
        let present = io.store.read_full(&mut stored[..wanted], start)?;
        if present < wanted {
            return Err(Error::Damaged(PageIndex(pages.start + (present / PAGE_LEN) as u64)));
        }
        let last = geometry.pages(self.size) - 1;
        for (page, bytes) in pages.zip(stored[..wanted].chunks_mut(PAGE_LEN)) {
            let intact = if page == last && self.anchor == Anchor::Damaged {
                false
            } else if self.sparse && is_zero(bytes) {
                page != last || self.anchor == Anchor::Unsettled
            } else {
                cipher.open(PageIndex(page), bytes).is_ok()
            };
            if !intact {
                return Err(Error::Damaged(PageIndex(page)));
            }
        }
        Ok(())
    }

    /// `lseek` with `SEEK_DATA` or `SEEK_HOLE`. `None` at or past the end.
    pub fn seek(&self, io: Io, from: Offset, to: Seek) -> Result<Option<Offset>> {
        if from >= self.size {
            return Ok(None);
        }
        let geometry = io.geometry();
        let found = if self.sparse { io.store.find(StoreOffset::of(geometry.page_at(from)), to)? } else { None };
        let last = geometry.pages(self.size) - 1;
        Ok(Some(match (to, found) {
            (Seek::Data, None) => from,
            (Seek::Data, Some(data)) => geometry.start_of(PageIndex(data.whole_pages().min(last))).max(from),
            (Seek::Hole, Some(hole)) if hole.0.div_ceil(PAGE_LEN as u64) < last => {
                geometry.start_of(PageIndex(hole.0.div_ceil(PAGE_LEN as u64))).max(from)
            }
            (Seek::Hole, _) => self.size,
        }))
    }
}

fn first_page_agrees(io: Io, id: FileId) -> Result<bool> {
    let mut start = [0; size_of::<FileId>()];
    io.store.read_full(&mut start, StoreOffset(0))?;
    Ok(is_zero(&start) || FileId::claimed_by(&start) == Some(id))
}

pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes == &[0; PAGE_LEN][..bytes.len()]
}

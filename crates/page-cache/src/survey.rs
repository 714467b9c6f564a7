//! Reading every page of a file to find what a crash or damage did to it, and mending that.

use std::ops::Range;

use cipher::{FileCipher, FileId, PAGE_LEN, PageHeader, PageIndex};
use rustix::io::retry_on_intr;

use crate::file::{Anchor, is_zero};
use crate::{Buffer, Geometry, Io, Offset, PagedFile, Result, Seek, Store, StoreOffset};

const PAGES_PER_READ: u64 = 256;
/// How many pages `open` reads to learn a damaged file's id.
const SAMPLE_PAGES: usize = 64;
/// How long it looks for them, so that opening a huge file of garbage does not read all of it.
const SAMPLE_READS: usize = 64;

/// How much may be given up to make a file whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mend {
    /// Only what a crash can cause. Pages that do not authenticate stay damage.
    Crash,
    /// Pages that do not authenticate become holes too.
    Repair,
}

/// A stored page that is not all zeros, with its id and header if it authenticates.
type Found = (u64, Option<(FileId, PageHeader)>);

/// Calls `visit` with each of the first `pages` pages that is not a hole, until it returns false or `reads` are used up.
fn scan(io: Io, buffer: &mut Buffer, pages: u64, reads: usize, mut visit: impl FnMut(Found) -> bool) -> Result<()> {
    let mut cipher: Option<(FileId, FileCipher)> = None;
    let mut next = 0;
    for _ in 0..reads {
        if next == pages {
            break;
        }
        let Some(data) = io.store.find(StoreOffset::of(next), Seek::Data)? else { break };
        let batch = data.whole_pages().min(pages)..pages.min(data.whole_pages() + PAGES_PER_READ);
        let stored = buffer.take((batch.end - batch.start) as usize * PAGE_LEN);
        let present = io.store.read_full(stored, StoreOffset::of(batch.start))?;
        next = batch.end;
        for (page, bytes) in batch.zip(stored[..present].chunks_mut(PAGE_LEN)).filter(|(_, bytes)| !is_zero(bytes)) {
            let id = FileId::claimed_by(bytes).unwrap_or_default();
            cipher.take_if(|(current, _)| *current != id);
            let (_, cipher) = cipher.get_or_insert_with(|| (id, io.key.for_file(id)));
            if !visit((page, cipher.open(PageIndex(page), bytes).ok().map(|header| (id, header)))) {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Counts pages by id. The id with the most pages is the file's, and the earlier one wins a tie.
#[derive(Default)]
struct Votes(std::collections::HashMap<FileId, Vote>);

struct Vote {
    pages: u64,
    first: u64,
    sparse: bool,
}

impl Votes {
    fn add(&mut self, page: u64, id: FileId, header: PageHeader) {
        let vote = self.0.entry(id).or_insert(Vote { pages: 0, first: page, sparse: false });
        vote.pages += 1;
        vote.sparse |= header.sparse;
    }

    fn winner(&self) -> Option<(FileId, bool)> {
        let most = self.0.iter().max_by_key(|(_, vote)| (vote.pages, std::cmp::Reverse(vote.first)));
        most.map(|(id, vote)| (*id, vote.sparse))
    }
}

/// A file's id and whether it is sparse, judged by its first pages and its `last`.
pub(crate) fn sample(
    io: Io,
    buffer: &mut Buffer,
    last: u64,
    last_page: Option<(FileId, PageHeader)>,
) -> Result<Option<(FileId, bool)>> {
    let (mut votes, mut valid) = (Votes::default(), 0);
    scan(io, buffer, last, SAMPLE_READS, |(page, opened)| {
        if let Some((id, header)) = opened {
            votes.add(page, id, header);
            valid += 1;
        }
        valid < SAMPLE_PAGES
    })?;
    if let Some((id, header)) = last_page {
        votes.add(last, id, header);
    }
    Ok(votes.winner())
}

/// Sorted runs of pages.
#[derive(Debug, Default)]
struct Runs(Vec<Range<u64>>);

impl Runs {
    fn add(&mut self, pages: Range<u64>) {
        match self.0.last_mut() {
            _ if pages.is_empty() => {}
            Some(run) if run.end == pages.start => run.end = pages.end,
            _ => self.0.push(pages),
        }
    }

    fn end(&self) -> u64 {
        self.0.last().map_or(0, |run| run.end)
    }
}

/// What is in every page of a file.
pub struct Survey {
    geometry: Geometry,
    stored_len: StoreOffset,
    id: Option<FileId>,
    /// The last page that authenticates under `id`.
    last_valid: Option<(u64, PageHeader)>,
    /// Earlier pages that still say `last`.
    stale: Vec<u64>,
    sparse: bool,
    zero: Runs,
    garbage: Runs,
    /// Pages that authenticate under another id.
    foreign: Runs,
    dirty_tail: bool,
}

impl Survey {
    pub fn of(io: Io, buffer: &mut Buffer) -> Result<Self> {
        let stored_len = retry_on_intr(|| io.store.length())?;
        let (survey, votes) = Self::assuming(io, buffer, stored_len, None)?;
        match votes.winner() {
            Some((id, _)) if Some(id) != survey.id => Ok(Self::assuming(io, buffer, stored_len, Some(id))?.0),
            _ => Ok(survey),
        }
    }

    /// Without `id`, the first valid page gives it.
    fn assuming(io: Io, buffer: &mut Buffer, stored_len: StoreOffset, id: Option<FileId>) -> Result<(Self, Votes)> {
        let (zero, garbage, foreign, stale, mut votes): (_, _, _, _, Votes) = Default::default();
        let geometry = io.geometry();
        let mut survey = Self {
            geometry,
            stored_len,
            id,
            last_valid: None,
            stale,
            sparse: false,
            zero,
            garbage,
            foreign,
            dirty_tail: false,
        };
        if !geometry.0.is_sealed() {
            return Ok((survey, votes));
        }
        let (pages, mut next) = (stored_len.whole_pages(), 0);
        scan(io, buffer, pages, usize::MAX, |(page, opened)| {
            survey.zero.add(next..page);
            next = page + 1;
            let Some((id, header)) = opened else {
                survey.garbage.add(page..next);
                return true;
            };
            votes.add(page, id, header);
            if *survey.id.get_or_insert(id) == id {
                let earlier = survey.last_valid.replace((page, header));
                survey.stale.extend(earlier.filter(|(_, header)| header.last).map(|(page, _)| page));
                survey.sparse |= header.sparse;
            } else {
                survey.foreign.add(page..next);
            }
            true
        })?;
        survey.zero.add(next..pages);
        let tail = buffer.take(PAGE_LEN);
        let tail_len = io.store.read_full(tail, StoreOffset::of(pages))?;
        survey.dirty_tail = !is_zero(&tail[..tail_len]);
        Ok((survey, votes))
    }

    /// The size after mending. It is never less than what was synced.
    pub fn size(&self) -> Offset {
        match self.last_valid {
            Some((page, header)) if header.last || page + 1 == self.stored_len.whole_pages() => {
                Offset(self.geometry.start_of(PageIndex(page)).0 + header.used as u64)
            }
            // No whole page: the first append was cut short.
            _ if self.geometry.0.is_sealed() && self.stored_len.whole_pages() == 0 => Offset(0),
            _ => self.geometry.size(self.stored_len),
        }
    }

    /// Whether the length and the last page agree. If not, the file may once have been longer.
    pub fn has_sound_end(&self) -> bool {
        let anchored = self.last_valid.is_some_and(|(_, header)| header.last);
        (anchored || self.size().0 == 0 || !self.geometry.0.is_sealed())
            && self.geometry.stored_len(self.size()) == self.stored_len
    }

    fn has_unexplained_holes(&self) -> bool {
        let explained =
            if self.has_sound_end() { self.last_valid.is_some_and(|(_, header)| header.sparse) } else { self.sparse };
        !explained && !self.zero.0.is_empty()
    }

    /// Whether every byte of the file reads.
    pub fn is_sound(&self) -> bool {
        self.has_sound_end() && self.lost().is_empty()
    }

    /// The byte ranges whose pages are gone, in order.
    pub fn lost(&self) -> Vec<Range<Offset>> {
        let holes = if self.has_unexplained_holes() { &self.zero.0[..] } else { &[] };
        let mut all: Vec<_> = [holes, &self.garbage.0, &self.foreign.0].concat();
        all.sort_by_key(|run| run.start);
        let mut runs = Runs::default();
        all.into_iter().for_each(|run| runs.add(run));
        let size = self.geometry.size(self.stored_len);
        let bytes = |page| self.geometry.start_of(PageIndex(page)).min(size);
        runs.0.into_iter().map(|run| bytes(run.start)..bytes(run.end)).collect()
    }

    /// Whether [`Survey::mend`] would change the store.
    pub fn needs(&self, mend: Mend) -> bool {
        let ends_in_garbage = self.garbage.end() > self.last_valid.map_or(0, |(page, _)| page + 1);
        let crashed = !self.has_sound_end()
            || self.has_unexplained_holes()
            || self.has_foreign_pages()
            || self.dirty_tail
            || !self.stale.is_empty();
        match mend {
            Mend::Crash => crashed && !ends_in_garbage,
            Mend::Repair => crashed || self.has_garbage(),
        }
    }

    /// Whether some pages do not authenticate. No crash causes that.
    pub fn has_garbage(&self) -> bool {
        !self.garbage.0.is_empty()
    }

    /// Whether some pages are valid but belong to another file, or to this one before it was emptied.
    pub fn has_foreign_pages(&self) -> bool {
        !self.foreign.0.is_empty()
    }

    /// Copies the foreign pages to the same places in `rescue`, which then needs mending itself.
    pub fn rescue_foreign_pages(&self, io: Io, rescue: &dyn Store) -> Result<()> {
        let mut bytes = [0; PAGE_LEN];
        for page in self.foreign.0.iter().cloned().flatten() {
            io.store.read_full(&mut bytes, StoreOffset::of(page))?;
            rescue.write_all(&bytes, StoreOffset::of(page))?;
        }
        Ok(())
    }

    /// The file as mending leaves it. It can be read at once, even where the store cannot be written.
    pub fn mended_view(&self) -> PagedFile {
        let pages = self.geometry.pages(self.size());
        let has_holes =
            [&self.zero, &self.garbage, &self.foreign].iter().any(|runs| runs.0.iter().any(|run| run.start < pages));
        PagedFile {
            id: self.id.unwrap_or_else(FileId::random),
            size: self.size(),
            stored_len: self.stored_len,
            sparse: self.sparse || has_holes,
            anchor: Anchor::Unsettled,
            ..PagedFile::empty()
        }
    }

    /// Writes the result of [`Survey::mended_view`] to the store. Foreign pages are cleared, so rescue them first.
    pub fn mend(&self, io: Io, buffer: &mut Buffer, mend: Mend, view: &mut PagedFile) -> Result<()> {
        let garbage = if mend == Mend::Repair { &self.garbage.0[..] } else { &[] };
        self.foreign.0.iter().chain(garbage).try_for_each(|run| io.store.clear(run.clone()))?;
        self.stale.iter().try_for_each(|&page| view.reseal(io, buffer, page))?;
        view.settle(io, buffer)
    }
}

//! File contents within a tree: every change comes after the marker, and what a crash left is mended.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;

use names::BackingName;
use page_cache::{Buffer, Io, Mend, Offset, PagedFile, Survey};
use rustix::fs::{AtFlags, OFlags};

use crate::{Attr, Result, Tree, sys};

/// Each costs a pass over the pages that are left. The last copy keeps any more, for the next repair.
const MAX_RESCUED_FILES: usize = 16;

/// A file's directory and its name there.
pub type Place<'a> = (BorrowedFd<'a>, &'a BackingName);

impl Tree {
    pub fn io<'a>(&'a self, file: &'a OwnedFd) -> Io<'a> {
        Io { store: file, key: self.key.content() }
    }

    pub fn load(&self, file: &OwnedFd) -> Result<PagedFile> {
        Ok(self.with_buffer(|buffer| PagedFile::open(self.io(file), buffer))?)
    }

    /// Calls `deliver` with up to `len` bytes at `offset`.
    pub fn read<T>(
        &self,
        file: &OwnedFd,
        content: &PagedFile,
        (offset, len): (Offset, usize),
        deliver: impl FnOnce(&[IoSlice]) -> T,
    ) -> Result<T> {
        self.with_buffer(|buffer| Ok(deliver(&content.read(self.io(file), buffer, offset, len)?)))
    }

    /// The one way to change contents, other than emptying a file.
    pub fn change(
        &self,
        file: &OwnedFd,
        content: &mut PagedFile,
        change: impl FnOnce(&mut PagedFile, Io, &mut Buffer) -> page_cache::Result<()>,
    ) -> Result<()> {
        self.markers.arm(&self.vault, &self.key)?;
        let result = self.with_buffer(|buffer| change(content, self.io(file), buffer));
        if content.is_unsettled() {
            self.markers.note_unsettled();
        }
        Ok(result?)
    }

    pub fn set_size(&self, file: &OwnedFd, content: &mut PagedFile, size: Offset) -> Result<()> {
        // Emptying is one backing call, so it needs no marker and works on a disk too full for one.
        if size.0 == 0 {
            return Ok(content.set_size(self.io(file), &mut Buffer::default(), size)?);
        }
        self.change(file, content, |content, io, buffer| content.set_size(io, buffer, size))
    }

    /// Whether a crash may have left holes inside the file, which only reading all of it shows.
    pub fn may_have_crashed(&self, attr: &Attr) -> bool {
        self.markers.suspect_since().is_some_and(|since| attr.ctime.tv_sec >= since)
    }

    /// Reads the whole file and mends it. `None` if there was nothing to mend.
    ///
    /// Where the store cannot be written, the result still reads as the mended file would.
    pub fn mend(&self, file: &OwnedFd, place: Option<Place>, mend: Mend) -> Result<Option<PagedFile>> {
        let survey = self.survey(file)?;
        if !survey.needs(mend) {
            return Ok(None);
        }
        let mut content = survey.mended_view();
        if self.options.writable {
            match crate::as_daemon(|| self.store_mended(file, place, &survey, mend, &mut content)) {
                Err(fault) if mend == Mend::Crash => {
                    log::warn!("a file could not be mended on the disk ({fault}); the next mount will try again");
                    self.markers.note_unsettled();
                }
                stored => stored?,
            }
        }
        Ok(Some(content))
    }

    pub fn survey(&self, file: &OwnedFd) -> Result<Survey> {
        Ok(self.with_buffer(|buffer| Survey::of(self.io(file), buffer))?)
    }

    fn store_mended(
        &self,
        file: &OwnedFd,
        place: Option<Place>,
        survey: &Survey,
        mend: Mend,
        content: &mut PagedFile,
    ) -> Result<()> {
        let entry = self.entry(file.as_fd(), None);
        let (before, file) = (entry.attr()?, entry.open_file(true)?);
        if let Some(place) = place.filter(|_| survey.has_foreign_pages()) {
            self.rescue(&file, place, survey, &before)?;
        }
        self.change(&file, content, |content, io, buffer| survey.mend(io, buffer, mend, content))?;
        // Builds and sync clients go by the time. Only an owner may set it.
        let _ = entry.set_times(&before.times());
        Ok(())
    }

    /// Keeps pages that authenticate under other ids as conflict copies of the file, one for each id.
    fn rescue(&self, file: &OwnedFd, place: Place, survey: &Survey, attr: &Attr) -> Result<()> {
        let mut copy = self.copy_foreign_pages(file, place, survey, attr)?;
        for _ in 1..MAX_RESCUED_FILES {
            let survey = self.survey(&copy)?;
            let rest = survey.has_foreign_pages().then(|| self.copy_foreign_pages(&copy, place, &survey, attr));
            let rest = rest.transpose()?;
            self.mend(&copy, None, Mend::Repair)?;
            let Some(rest) = rest else { break };
            copy = rest;
        }
        Ok(())
    }

    fn copy_foreign_pages(&self, file: &OwnedFd, (dir, name): Place, survey: &Survey, attr: &Attr) -> Result<OwnedFd> {
        let stem = &name.as_bytes()[..name.as_bytes().len().min(names::MAX_BACKING_LEN)];
        let name = BackingName::new([stem, format!(" (rescued {:08x})", rand::random::<u32>()).as_bytes()].concat())?;
        let create = || sys::open(dir, name.as_c_str(), OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, attr.mode);
        let (dir, bits) = (self.entry(dir, None), rustix::fs::Mode::RWXU);
        let copy = dir.insisting(bits, create)?;
        self.rescues.fetch_add(1, Ordering::SeqCst);
        let _ = self.entry(copy.as_fd(), None).set_owner(Some(attr.uid), Some(attr.gid));
        let fill = || {
            survey.rescue_foreign_pages(self.io(file), &copy)?;
            rustix::io::retry_on_intr(|| rustix::fs::fsync(&copy))?;
            dir.sync_directory()
        };
        // On a full disk, each attempt would otherwise leave one more damaged file.
        fill().inspect_err(|_| _ = dir.insisting(bits, || sys::remove(dir.fd, name.as_c_str(), AtFlags::empty())))?;
        Ok(copy)
    }
}

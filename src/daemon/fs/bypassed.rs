//! Keeping a mapping from undoing a write that bypassed the kernel's cache.
//!
//! The kernel drops the pages of such a write before it sends it. A mapping can read one back in before the write
//! arrives, and that page is later written back whole, with the old bytes.

use std::ops::Range;

use rangemap::RangeSet;

#[derive(Default)]
pub struct Bypassed {
    /// Written since the kernel last read them, so a page in its cache cannot hold them.
    unseen: RangeSet<u64>,
    end: u64,
}

impl Bypassed {
    pub fn note_write(&mut self, range: Range<u64>) {
        // One call can come as several requests. When it has ended, the kernel drops its pages once more.
        if std::mem::replace(&mut self.end, range.end) != range.start {
            self.unseen.clear();
        }
        if !range.is_empty() {
            self.unseen.insert(range);
        }
    }

    pub fn note_read(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.unseen.remove(range);
        }
    }

    /// The parts of `range` in which the kernel's cache is current.
    pub fn seen<'a>(&'a self, range: &'a Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.unseen.gaps(range)
    }
}

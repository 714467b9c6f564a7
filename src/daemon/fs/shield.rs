//! Keeping a mapping from undoing a write that bypassed the kernel's cache.
//!
//! A mapped page that was read just before such a write holds the old bytes, and would be written back whole. So the
//! written range is shielded from write-back until the kernel has dropped those pages.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::opened::OpenFile;

/// One range is enough: the kernel sends a file's direct writes one at a time.
#[derive(Default)]
pub struct Shielded(Mutex<Option<Range<u64>>>);

impl Shielded {
    /// The parts of `range` that may be written.
    pub fn around(&self, range: Range<u64>, is_write_back: bool) -> impl Iterator<Item = Range<u64>> {
        let gap = is_write_back.then(|| self.0.lock().clone()).flatten().unwrap_or(range.end..range.end);
        let parts = [range.start..gap.start.min(range.end), gap.end.max(range.start)..range.end];
        parts.into_iter().filter(|part| !part.is_empty())
    }
}

pub struct Shield {
    file: Arc<OpenFile>,
    pub range: Range<u64>,
}

impl Shield {
    pub fn over(file: &Arc<OpenFile>, range: Range<u64>) -> Self {
        *file.shielded.0.lock() = Some(range.clone());
        Self { file: file.clone(), range }
    }
}

impl Drop for Shield {
    fn drop(&mut self) {
        *self.file.shielded.0.lock() = None;
    }
}

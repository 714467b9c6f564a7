//! Arithmetic between plain offsets, pages and offsets in the store.

use cipher::{Layout, PAGE_LEN, PageIndex};

const PAGE: u64 = PAGE_LEN as u64;

/// A position or a size as programs see it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Offset(pub u64);

impl Offset {
    /// The largest file. Its stored length still fits an `off_t`.
    pub const MAX: Self = Self(1 << 62);
}

/// A position or a length in the backing file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StoreOffset(pub u64);

impl StoreOffset {
    pub fn of(page: u64) -> Self {
        Self(page * PAGE)
    }

    pub(crate) fn whole_pages(self) -> u64 {
        self.0 / PAGE
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Geometry(pub Layout);

impl Geometry {
    pub(crate) fn payload(self) -> u64 {
        self.0.payload_len() as u64
    }

    /// The page that holds the byte at `offset`.
    pub(crate) fn page_at(self, offset: Offset) -> u64 {
        offset.0 / self.payload()
    }

    pub fn start_of(self, page: PageIndex) -> Offset {
        Offset(page.0 * self.payload())
    }

    pub(crate) fn pages(self, size: Offset) -> u64 {
        size.0.div_ceil(self.payload())
    }

    /// How many bytes of a file of `size` are in `page`.
    pub(crate) fn used(self, size: Offset, page: u64) -> usize {
        size.0.saturating_sub(page * self.payload()).min(self.payload()) as usize
    }

    /// Sealed pages are followed by a tail as long as the last page's partial payload, so that `stat` tells the size.
    pub fn stored_len(self, size: Offset) -> StoreOffset {
        StoreOffset(if self.0.is_sealed() { self.pages(size) * PAGE + size.0 % self.payload() } else { size.0 })
    }

    /// The size that a stored length implies. A length that no file has gives a size whose end reads as damage.
    pub fn size(self, len: StoreOffset) -> Offset {
        let (pages, tail) = (len.whole_pages(), len.0 % PAGE);
        Offset(if !self.0.is_sealed() {
            len.0
        } else if pages == 0 {
            tail.min(self.payload())
        } else if tail == 0 || tail >= self.payload() {
            pages * self.payload()
        } else {
            (pages - 1) * self.payload() + tail
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worked_sizes_of_the_format() {
        let geometry = Geometry(cipher::Suite::Aes256Gcm.layout());
        for (size, len) in [(0, 0), (1, 4097), (4047, 8143), (4048, 4096), (4049, 8193), (1_000_000, 1_015_952)] {
            assert_eq!(geometry.stored_len(Offset(size)), StoreOffset(len));
            assert_eq!(geometry.size(StoreOffset(len)), Offset(size));
        }
    }
}

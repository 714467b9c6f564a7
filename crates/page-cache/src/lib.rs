//! One open file: byte ranges to sealed pages, written through to a store. Knows nothing of names, FUSE or slots.
//!
//! Every page checks out alone, so whichever pages and whichever length a crash leaves, [`Survey`] can make a
//! whole file of them that holds every synced byte.

mod buffer;
mod file;
mod offsets;
mod resize;
mod store;
mod survey;
mod write;

pub use buffer::Buffer;
pub use file::{Io, PagedFile};
pub use offsets::{Geometry, Offset, StoreOffset};
pub use store::{Seek, Store};
pub use survey::{Mend, Survey};

use cipher::PageIndex;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("page {} is damaged", .0.0)]
    Damaged(PageIndex),
    #[error(transparent)]
    Store(#[from] rustix::io::Errno),
}

pub type Result<T> = std::result::Result<T, Error>;

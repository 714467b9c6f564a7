//! A vault on disk: its slots, one encrypted tree per key, check and repair. Knows nothing of FUSE or callers.

mod access;
mod change;
mod check;
mod content;
mod conversion;
mod dir;
mod entry;
mod error;
mod housekeeping;
mod keyring;
mod layout;
mod marker;
mod medium;
mod slot;
mod symlink;
pub mod sys;
mod tree;
mod walk;
mod xattr;

pub use access::{Widened, as_daemon};
pub use check::{Finding, Problem, Report};
pub use content::Place;
pub use conversion::Conversion;
pub use dir::{Dir, DirIndex, Found, Listed, Listing};
pub use entry::{Attr, Entry};
pub use error::{Error, Fault, Result};
pub use housekeeping::{is_housekeeping, sync_client_of};
pub use keyring::{Keyring, MAX_SLOTS, SlotId};
pub use layout::{DATA_DIR, META_DIR, README, Vault, is_reserved};
pub use medium::Medium;
pub use slot::{Opener, Slot, SlotError};
pub use tree::{Closing, Tree, TreeOptions};
pub use walk::{MAX_DEPTH, Visit};
pub use xattr::{Attributes, is_acl, is_stored_attribute};

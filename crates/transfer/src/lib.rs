//! Moving data into, out of and within a vault without a mount. Knows nothing of FUSE, secrets or terminals.
//!
//! A plain directory is a tree under the key that encrypts nothing, so one copier serves every direction: `scan`
//! lists the source, `copier` reproduces it, and `mover` adds what it takes to delete the originals safely.

mod browse;
mod content;
mod copier;
mod end;
mod erase;
mod error;
mod exchange;
mod in_place;
mod journal;
#[allow(unsafe_code)]
mod lease;
mod mover;
mod original;
mod preflight;
mod scan;
mod tally;
mod writers;

pub use browse::{Row, Source, list};
pub use erase::{ensure_removable, remove_key};
pub use error::{Cause, Error, Problem};
pub use exchange::{export, import, names_a_directory};
pub use in_place::{InPlace, Keys, State};
pub use tally::{OnProgress, Progress, Stage, Summary};

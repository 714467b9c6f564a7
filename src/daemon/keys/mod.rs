//! Who holds which key, for how long, and what happens when a key goes.

mod changes;
mod expiry;
mod grant;
mod holder;
mod table;
mod waiting;

pub use changes::Ending;
pub use expiry::supervise;
pub use grant::{Grant, Loan, Standing};
pub use holder::Holder;
pub use table::{Caller, KeyTable};
pub use waiting::{Parked, Resume, Waiting};

//! Keys, locked memory, and the sealing of one page or one short string. Knows nothing of files or FUSE.

mod chained;
mod kdf;
mod key;
#[allow(unsafe_code)]
mod locked;
mod page;
mod passphrase;
mod recovery;
mod siv;
mod suite;

pub use chained::{Iv1998, Key1998};
pub use kdf::{Kdf, KdfCost, KdfError, WrappingKey};
pub use key::{Key, KeyId, MasterKey, Purpose};
pub use locked::{LockError, Locked};
pub use page::{ContentKey, FileCipher, FileId, Layout, PAGE_LEN, PageHeader, PageIndex};
pub use passphrase::{Passphrase, PassphraseError};
pub use recovery::{RecoveryCode, RecoveryError};
pub use siv::{Domain, NameKey, SIV_LEN};
pub use suite::Suite;

/// The version of every stored format. Slots and recovery codes carry it.
pub const FORMAT_VERSION: u8 = 1;

/// Stored bytes did not authenticate.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("does not authenticate")]
pub struct Inauthentic;

/// Runs `work`, then wipes the stack that it used: moves and hash states leave key material there.
fn scrubbed<T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn in_own_frame<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let result = in_own_frame(work);
    zeroize::zeroize_stack::<{ 12 * 1024 }>();
    result
}

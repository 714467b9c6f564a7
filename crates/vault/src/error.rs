use cipher::{KdfError, KeyId, LockError, PageIndex};
use rustix::io::Errno;

/// Why an operation inside a tree failed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error(transparent)]
    Os(#[from] Errno),
    #[error("page {} is damaged", .0.0)]
    DamagedPage(PageIndex),
    #[error("the symlink's target is damaged")]
    DamagedTarget,
    #[error("an extended attribute is damaged")]
    DamagedAttribute,
}

pub type Result<T, E = Fault> = std::result::Result<T, E>;

impl From<page_cache::Error> for Fault {
    fn from(error: page_cache::Error) -> Self {
        match error {
            page_cache::Error::Damaged(page) => Self::DamagedPage(page),
            page_cache::Error::Store(errno) => Self::Os(errno),
        }
    }
}

impl From<names::BadName> for Fault {
    fn from(error: names::BadName) -> Self {
        Self::Os(if error == names::BadName::TooLong { Errno::NAMETOOLONG } else { Errno::INVAL })
    }
}

/// Why an operation on a vault as a whole failed. The messages follow the vault's path.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not a vault. Check the path, or create one in an empty directory with `cryptfs init`")]
    NotAVault,
    #[error("already a vault. Mount it with `cryptfs-mount`")]
    AlreadyAVault,
    #[error("not empty. Choose an empty directory, or turn this one into a vault with `cryptfs encrypt`")]
    NotEmpty,
    #[error("in use by a mount or another cryptfs command. Run `cryptfs unmount`, or wait for that command")]
    Busy,
    #[error("`cryptfs {0}` has not finished here. Nothing is lost: run `cryptfs {0}` on this directory again")]
    Unfinished(crate::Conversion),
    #[error("wrong passphrase. Try again, or reset it with `cryptfs passwd --recovery`")]
    WrongPassphrase,
    #[error("no slot opens with that identity. Ask a key holder to run `cryptfs slot add --recipient`")]
    WrongIdentity,
    #[error("that secret does not open key {0}. Give one that does; `cryptfs slot list` shows each key's slots")]
    NotForKey(KeyId),
    #[error(
        "that secret opens key {0}, which is not in cryptfs.data. Check that it is this vault's, or restore cryptfs.data"
    )]
    OtherKey(KeyId),
    #[error(
        "no key slots are left in cryptfs.meta. Restore it (after `chmod u+w` on the vault), or run `cryptfs passwd --recovery`"
    )]
    NoSlots,
    #[error("key slot {slot} is damaged: {reason}. Restore it from a backup, or run `cryptfs passwd --recovery`")]
    DamagedSlot { slot: String, reason: String },
    #[error("key slot {slot} needs a newer cryptfs ({reason}). Upgrade to open it")]
    NewerSlot { slot: String, reason: String },
    #[error("more than {} key slots. Remove some from cryptfs.meta", crate::MAX_SLOTS)]
    TooManySlots,
    #[error("that is the key's last slot, and without it only the recovery code opens the files. Add another first")]
    LastSlot,
    #[error("age: {0}")]
    Age(String),
    #[error(transparent)]
    Kdf(#[from] KdfError),
    #[error(transparent)]
    Lock(#[from] LockError),
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::Fault(errno.into())
    }
}

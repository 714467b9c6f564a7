use std::fmt;
use std::path::PathBuf;

use names::Escaped;
use rustix::io::Errno;
use vault::Fault;

/// What went wrong with one entry, or is worth knowing about it. The messages follow its path.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    #[error(transparent)]
    Os(Errno),
    #[error("{0}. `cryptfs check` shows what is lost")]
    Damaged(Fault),
    #[error("holds a name that does not authenticate. Move that out of the vault")]
    Foreign,
    #[error("something different is already there, and was left alone. Rename one of the two")]
    Exists,
    #[error("its directory could not be made")]
    NoDirectory,
    #[error("changed while it was being copied. Close the program that writes it")]
    Changed,
    #[error("process {0} has it open for writing. Close that program")]
    OpenForWriting(u32),
    #[error("a program has it open or mapped for writing. Close the programs that use the directory")]
    InUse,
    #[error("is a device, which only root can make. Run the command as root, or delete it")]
    Device,
    #[error("has holes, and there is no space for the zeros that aes-cbc stores for them. Choose another suite")]
    Holes,
    #[error("is there already, but without its attribute {}. Remove it, and run the command again", Escaped(.0))]
    AttributeMissing(Vec<u8>),
    #[error("there is no space for a second copy of it, which moving it takes. Free some room")]
    TooLarge,
    #[error("the copy read back differently, so the original was kept. Check the disk")]
    BadCopy,
    #[error("another file system is mounted there. Unmount it, or deal with it separately")]
    MountPoint,
    #[error("that name is reserved at the top of a vault. Rename it")]
    Reserved,
    #[error("is the vault itself, where nothing plain may go. Choose another destination")]
    IsTheVault,
    #[error("is another vault, where nothing plain may go. Choose another destination")]
    IsAnotherVault,
    #[error("a vault cannot keep its attribute {}. Remove that with `setfattr -x`", Escaped(.0))]
    UnstorableAttribute(Vec<u8>),
    #[error("the destination refused its attribute {}: {}", Escaped(.0), .1)]
    AttributeRefused(Vec<u8>, Fault),
    #[error("the destination refused its mode or times: {0}")]
    StampRefused(Fault),
    #[error("no such entry in the vault. `cryptfs ls` shows what is there")]
    Missing,
    #[error("is a symlink to {}, and symlinks are not followed. Give the path that it leads to", Escaped(.0))]
    Symlink(Vec<u8>),
    #[error("is not a regular file")]
    NotAFile,
    #[error("a path in a vault starts at its top, and cannot hold `..`")]
    Climbs,
    #[error("was left half written by a mount, and may lack its last changes")]
    Mended,
    #[error("has hard links outside the directory, and can still be read through them")]
    LinkedOutside,
    #[error("belongs to the file system or a sync client, and stays unencrypted")]
    Housekeeping,
    #[error("holds something that is not this key's, and was left behind")]
    LeftBehind,
}

impl Cause {
    pub(crate) fn is_lack_of_room(&self) -> bool {
        matches!(self, Self::Os(Errno::NOSPC | Errno::DQUOT))
    }

    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged(_) | Self::Foreign)
    }
}

impl From<Errno> for Cause {
    fn from(errno: Errno) -> Self {
        if errno == Errno::XDEV { Self::MountPoint } else { Self::Os(errno) }
    }
}

impl From<Fault> for Cause {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Os(errno) => errno.into(),
            damage => Self::Damaged(damage),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Problem {
    pub path: PathBuf,
    pub cause: Cause,
    /// Where it is stored, below the directory that was read, if that is the only way to reach it.
    pub stored: Option<PathBuf>,
}

impl Problem {
    pub(crate) fn new(path: impl Into<PathBuf>, cause: impl Into<Cause>) -> Self {
        Self { path: path.into(), cause: cause.into(), stored: None }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = if self.path.as_os_str().is_empty() { Escaped(b".") } else { Escaped::path(&self.path) };
        write!(f, "{path}: {}", self.cause)?;
        self.stored.iter().try_for_each(|stored| write!(f, " (stored as {})", Escaped::path(stored)))
    }
}

impl std::error::Error for Problem {}

/// Why a transfer as a whole failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Vault(vault::Error),
    #[error(transparent)]
    Entry(#[from] Problem),
    #[error("nothing was changed, because of the entries above. Deal with them and run the command again")]
    Refused(Vec<Problem>),
    #[error("the entries above are still where they were. Deal with them and run the command again to finish")]
    Stuck(Vec<Problem>),
    #[error("the entries above were not copied in full; all others were")]
    Incomplete(Vec<Problem>),
    #[error("no space left on the device. Nothing is lost: free some room and run the command again")]
    NoRoom(Vec<Problem>),
    #[error("the plain path and the vault lie one inside the other. Choose a path outside the vault")]
    Nested,
    #[error("the vault has other keys, whose files need it. Use `cryptfs export`, or first `cryptfs key remove`")]
    OtherKeys,
    #[error(
        "that is the vault's only key. Use `cryptfs decrypt` to keep the files, or `chmod u+w` the directory and delete it"
    )]
    LastKey,
    #[error(
        "the journal in cryptfs.meta is damaged or is not this key's. If you never began this command, someone planted \
         it: delete it. Otherwise change nothing, and restore the journal or the whole directory from a backup"
    )]
    BadJournal,
    #[error("a `cryptfs decrypt` that had moved no file was taken back. Mount the vault, or decrypt it from the start")]
    TakenBack,
}

impl Error {
    pub fn problems(&self) -> &[Problem] {
        match self {
            Self::Refused(problems) | Self::Stuck(problems) | Self::Incomplete(problems) | Self::NoRoom(problems) => {
                problems
            }
            _ => &[],
        }
    }

    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Entry(problem) if problem.cause.is_damage())
            || self.problems().iter().any(|problem| problem.cause.is_damage())
    }
}

impl From<vault::Error> for Error {
    fn from(error: vault::Error) -> Self {
        match error {
            vault::Error::Fault(fault) if Cause::from(fault).is_lack_of_room() => Self::NoRoom(Vec::new()),
            error => Self::Vault(error),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        vault::Error::from(fault).into()
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Fault::from(errno).into()
    }
}

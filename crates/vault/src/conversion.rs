//! What a vault holds while it is converted in place: a journal, which keeps every other command out, and a
//! directory of copies that have no name yet. The `transfer` crate decides what goes in them.

use std::ffi::CStr;
use std::fmt;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};

use names::BackingName;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::layout::targets_name;
use crate::{DATA_DIR, Dir, Error, META_DIR, Result, Slot, SlotId, Tree, Vault, sys};

const INCOMING_DIR: &CStr = c"incoming";
/// It is read whole, from the untrusted store.
const MAX_JOURNAL_LEN: i64 = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Conversion {
    Encrypt,
    Decrypt,
    Rekey,
}

impl Conversion {
    fn journal_name(self) -> BackingName {
        sys::text_name(format!("{self}.journal"))
    }
}

impl fmt::Display for Conversion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Encrypt => "encrypt",
            Self::Decrypt => "decrypt",
            Self::Rekey => "rekey",
        })
    }
}

impl Vault {
    pub fn unfinished(&self) -> Result<Option<Conversion>> {
        let meta = match sys::open_dir(self, META_DIR) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            meta => meta?,
        };
        for conversion in [Conversion::Encrypt, Conversion::Decrypt, Conversion::Rekey] {
            if sys::if_present(sys::stat(&meta, conversion.journal_name().as_c_str()))?.is_some() {
                return Ok(Some(conversion));
            }
        }
        Ok(None)
    }

    /// Fails while the files are partly in one place and partly in another.
    pub fn ensure_finished(&self) -> Result<(), Error> {
        self.unfinished()?.map_or(Ok(()), |conversion| Err(Error::Unfinished(conversion)))
    }

    pub fn read_journal(&self, conversion: Conversion) -> Result<Vec<u8>> {
        let name = conversion.journal_name();
        let file = sys::open(self.ensure_meta_dir()?, name.as_c_str(), OFlags::RDONLY, Mode::empty())?;
        if sys::stat(&file, c"")?.st_size > MAX_JOURNAL_LEN {
            return Err(Errno::FBIG.into());
        }
        let mut contents = Vec::new();
        let read = std::fs::File::from(file).read_to_end(&mut contents);
        read.map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
        Ok(contents)
    }

    pub fn write_journal(&self, conversion: Conversion, contents: &[u8]) -> Result<()> {
        let (meta, name) = (self.ensure_meta_dir()?, conversion.journal_name());
        sys::replace(&meta, name.as_c_str(), contents, Mode::RUSR | Mode::WUSR)?;
        self.give_to_owner(meta.as_fd(), name.as_c_str());
        Ok(())
    }

    pub fn remove_journal(&self, conversion: Conversion) -> Result<()> {
        let Some(meta) = self.meta_dir()? else { return Ok(()) };
        remove_all_ending(&meta, ".tmp")?;
        sys::if_present(sys::remove(&meta, conversion.journal_name().as_c_str(), AtFlags::empty()))?;
        Ok(sys::sync_dir(meta)?)
    }

    /// Adds the key that a conversion moves the files to. Its slots do not count against the limit.
    pub fn add_successor(&self, slots: &[Slot]) -> Result<(), Error> {
        let key = slots.first().ok_or(Error::LastSlot)?.key_id();
        if !self.exists()? {
            sys::make_dir(self, DATA_DIR, Mode::RWXU)?;
            sys::sync_dir(self)?;
        }
        self.make_tree(key)?;
        slots.iter().try_for_each(|slot| self.replace_slot(&SlotId::random(), slot))
    }

    pub fn incoming_dir(&self) -> Result<OwnedFd> {
        let data = self.data_dir()?;
        match sys::make_dir(&data, INCOMING_DIR, Mode::RWXU) {
            Err(Errno::EXIST) => {}
            made => made?,
        }
        self.give_to_owner(data.as_fd(), INCOMING_DIR);
        Ok(sys::open_dir(data, INCOMING_DIR)?)
    }

    pub fn remove_incoming_dir(&self) -> Result<()> {
        Ok(sys::remove(self.data_dir()?, INCOMING_DIR, AtFlags::REMOVEDIR)?)
    }

    /// Makes a plain directory of a vault that has no key left. False if something unknown keeps a part of it there.
    pub fn dismantle(&self, conversion: Conversion) -> Result<bool> {
        let remove = |name| match sys::remove(self, name, AtFlags::REMOVEDIR) {
            Ok(()) | Err(Errno::NOENT) => Ok(true),
            Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
            Err(errno) => Err(errno),
        };
        let data_gone = remove(DATA_DIR)?;
        if let Some(meta) = self.meta_dir()? {
            remove_all_ending(&meta, ".marker")?;
        }
        sys::sync_dir(self)?;
        self.remove_journal(conversion)?;
        Ok(remove(META_DIR)? && data_gone)
    }

    /// Whether there is only a `cryptfs.meta` with nothing of worth in it, as just before a journal or just after.
    pub fn is_husk(&self) -> Result<bool, Error> {
        let Some(meta) = sys::open_dir(self, META_DIR).ok() else { return Ok(false) };
        Ok(!self.exists()? && sys::names_in(meta)?.iter().all(|name| name.as_bytes().ends_with(b".tmp")))
    }
}

impl Tree {
    /// Removes the side files of a tree that has no entries. `ENOTEMPTY` if it has any, even ones that do not decrypt.
    pub fn remove_side_files(&self) -> Result<()> {
        let listing = Dir { tree: self, fd: self.root_fd(), index: &self.index(None) }.list()?;
        if !listing.entries.is_empty() || !listing.foreign.is_empty() {
            return Err(Errno::NOTEMPTY.into());
        }
        for side in &listing.side_files {
            sys::remove(self.root_fd(), side.as_c_str(), AtFlags::empty())?;
        }
        let targets = sys::open_dir(self.vault.data_dir()?, targets_name(self.key.id()).as_c_str());
        sys::if_present(targets)?.map_or(Ok(()), |targets| remove_all_ending(&targets, ""))
    }
}

fn remove_all_ending(dir: &OwnedFd, suffix: &str) -> Result<()> {
    for name in sys::names_in(dir)?.iter().filter(|name| name.as_bytes().ends_with(suffix.as_bytes())) {
        sys::remove(dir, name.as_c_str(), AtFlags::empty())?;
    }
    Ok(())
}

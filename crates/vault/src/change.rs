//! Making, removing and renaming entries. Each is one backing call, plus a side file for a long name.

use std::os::fd::{AsFd, OwnedFd};

use names::{BackingName, PlainName, SideFile};
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, retry_on_intr};

use crate::{Dir, Entry, Fault, Found, Result, Widened, access, sys};

impl Dir<'_> {
    /// Calls `make` with the backing name for a new entry.
    fn add<T>(self, name: &PlainName, make: impl FnOnce(&BackingName) -> Result<T>) -> Result<(BackingName, T)> {
        let learned = self.learned()?;
        if self.find_in_table(&learned, name)?.is_some() {
            return Err(Errno::EXIST.into());
        }
        let encoded = self.tree.names().encode(learned.tag, name)?;
        if let Some(side) = &encoded.side {
            self.write_side_file(side)?;
        }
        match make(&encoded.backing) {
            Ok(made) => Ok((encoded.backing, made)),
            Err(fault) => {
                self.tidy_side_file(name, &encoded.backing);
                Err(fault)
            }
        }
    }

    pub(crate) fn write_side_file(self, side: &SideFile) -> Result<()> {
        let name = side.name.as_c_str();
        if sys::read_small(self.fd, name, SideFile::MAX_LEN)?.as_ref() == Some(&side.contents) {
            return Ok(());
        }
        // What is there was cut short by a crash.
        sys::if_present(sys::remove(self.fd, name, AtFlags::empty()))?;
        self.itself().permits(fs::Access::WRITE_OK)?;
        self.itself().insisting(Mode::RUSR, || {
            sys::write_new(self.fd, name, &side.contents, Mode::from(0o644))?;
            // Whoever may list the directory must be able to read it, whatever the umask. Some stores have no modes.
            let _ = access::chmod(sys::open(self.fd, name, OFlags::PATH, Mode::empty())?.as_fd(), Mode::from(0o644));
            Ok(())
        })
    }

    /// Removes the side file of an entry that is gone, unless its twin or a conflict copy still needs it.
    fn tidy_side_file(self, name: &PlainName, backing: &BackingName) {
        let names = self.tree.names();
        if !names.is_long(name) && !names::looks_like_conflict(name) {
            return;
        }
        let (Some(side), Ok(learned)) = (names.side_file_of(backing), self.learned()) else { return };
        let stand_in =
            side.as_bytes().split(|&byte| byte == b'.').next().and_then(|start| BackingName::new(start).ok());
        let mut users = stand_in.iter().chain(learned.copies.get(&side).into_iter().flatten());
        if users.all(|user| matches!(sys::stat(self.fd, user.as_c_str()), Err(Errno::NOENT))) {
            // One that stays behind goes with its directory.
            let _ = access::as_daemon(|| sys::remove(self.fd, side.as_c_str(), AtFlags::empty()));
        }
    }

    /// The new file's descriptor is open for reading and writing, whatever `mode` is.
    pub fn create_file(self, name: &PlainName, mode: Mode) -> Result<(BackingName, OwnedFd)> {
        self.add(name, |backing| {
            Ok(sys::open(self.fd, backing.as_c_str(), OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, mode)?)
        })
    }

    pub fn create_unnamed_file(self, mode: Mode) -> Result<OwnedFd> {
        Ok(sys::open(self.fd, c".", OFlags::RDWR | OFlags::TMPFILE, mode)?)
    }

    pub fn make_dir(self, name: &PlainName, mode: Mode) -> Result<BackingName> {
        Ok(self.add(name, |backing| Ok(sys::make_dir(self.fd, backing.as_c_str(), mode)?))?.0)
    }

    /// An empty file, a FIFO, a socket or a device.
    pub fn make_node(self, name: &PlainName, kind: FileType, mode: Mode, rdev: u64) -> Result<BackingName> {
        if kind.is_file() {
            return Ok(self.create_file(name, mode)?.0);
        }
        Ok(self
            .add(name, |backing| Ok(retry_on_intr(|| fs::mknodat(self.fd, backing.as_c_str(), kind, mode, rdev))?))?
            .0)
    }

    pub fn make_symlink(self, name: &PlainName, target: &[u8]) -> Result<BackingName> {
        if target.len() > names::MAX_TARGET_LEN {
            return Err(Errno::NAMETOOLONG.into());
        }
        let make = |backing: &BackingName| {
            self.tree
                .store_target(target, |link| Ok(retry_on_intr(|| fs::symlinkat(link, self.fd, backing.as_c_str()))?))
        };
        Ok(self.add(name, make)?.0)
    }

    pub fn link(self, name: &PlainName, source: Entry) -> Result<BackingName> {
        let make = |backing: &BackingName| {
            Ok(retry_on_intr(|| match source.name.is_empty() {
                true => fs::linkat(
                    fs::CWD,
                    sys::proc_path(source.fd, c""),
                    self.fd,
                    backing.as_c_str(),
                    AtFlags::SYMLINK_FOLLOW,
                ),
                false => fs::linkat(source.fd, source.name, self.fd, backing.as_c_str(), AtFlags::empty()),
            })?)
        };
        Ok(self.add(name, make)?.0)
    }

    /// Removes a file or an empty directory.
    pub fn remove(self, name: &PlainName, found: &Found) -> Result<()> {
        let flags = if found.attr.kind.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.displacing(found, || sys::remove(self.fd, found.backing.as_c_str(), flags))?;
        self.tidy_side_file(name, &found.backing);
        Ok(())
    }

    /// Runs `call`, which takes away `victim`, and again if only side files were in its way.
    fn displacing(self, victim: &Found, call: impl Fn() -> rustix::io::Result<()>) -> Result<()> {
        Ok(match call() {
            Err(Errno::NOTEMPTY | Errno::EXIST) if access::as_daemon(|| self.clear_leftovers(&victim.backing))? => {
                call()
            }
            result => result,
        }?)
    }

    /// Empties a directory that holds only side files. Anything else in it, even unreadable, is left alone.
    fn clear_leftovers(self, backing: &BackingName) -> Result<bool> {
        let (fd, index) = (self.entry(backing).pin()?, self.tree.index(Some(backing)));
        let listing = Dir { tree: self.tree, fd: fd.as_fd(), index: &index }.list()?;
        if !listing.entries.is_empty() || !listing.foreign.is_empty() {
            return Ok(false);
        }
        let _widened = Widened::new(fd.as_fd(), Mode::RWXU);
        listing.side_files.iter().try_for_each(|side| sys::remove(&fd, side.as_c_str(), AtFlags::empty()))?;
        Ok(true)
    }

    /// Moves `source` to `new_name` in `to`, where `victim` is what has that name now. Returns its new backing name.
    pub fn rename(
        self,
        (name, source): (&PlainName, &Found),
        to: Dir,
        (new_name, victim): (&PlainName, Option<&Found>),
        flags: RenameFlags,
    ) -> Result<BackingName> {
        let call = |backing: &BackingName, flags| {
            retry_on_intr(|| fs::renameat_with(self.fd, source.backing.as_c_str(), to.fd, backing.as_c_str(), flags))
        };
        let backing = match victim {
            Some(_) if flags.contains(RenameFlags::NOREPLACE) => return Err(Errno::EXIST.into()),
            None if flags.contains(RenameFlags::EXCHANGE) => return Err(Errno::NOENT.into()),
            Some(victim) if flags.contains(RenameFlags::EXCHANGE) => {
                call(&victim.backing, flags).map(|()| victim.backing.clone())?
            }
            Some(victim) => {
                let replace = || match call(&victim.backing, flags) {
                    // rclone will not rename over a directory, even an empty one.
                    Err(Errno::EXIST) if self.tree.vault.medium().remote => {
                        sys::remove(to.fd, victim.backing.as_c_str(), AtFlags::REMOVEDIR)?;
                        call(&victim.backing, flags)
                    }
                    result => result,
                };
                to.displacing(victim, replace).map(|()| victim.backing.clone())?
            }
            None => {
                let make = |backing: &BackingName| match call(backing, flags) {
                    // The store lacks the flag, and the name was free a moment ago.
                    Err(Errno::INVAL) if flags == RenameFlags::NOREPLACE => call(backing, RenameFlags::empty()),
                    result => result,
                };
                to.add(new_name, |backing| make(backing).map_err(Fault::from))?.0
            }
        };
        self.tidy_side_file(name, &source.backing);
        Ok(backing)
    }
}

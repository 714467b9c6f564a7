//! `encrypt`, `decrypt` and `rekey`: moving every file from one tree of a directory to another.

use std::os::fd::AsFd;
use std::path::Path;

use cipher::{Key, KeyId, Suite};
use page_cache::Mend;
use rustix::fs::Mode;
use rustix::io::Errno;
use vault::{Conversion, DATA_DIR, META_DIR, Slot, Tree, TreeOptions, Vault, Visit, Widened, sys};

use crate::copier::Copier;
use crate::end::{End, plain_tree};
use crate::journal::{Journal, Phase};
use crate::scan::{Manner, Name, Scan, TOP};
use crate::tally::{Tally, on_all_cores};
use crate::{Cause, Error, OnProgress, Problem, Progress, Summary, mover, preflight};

/// How far an earlier run got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    NotBegun,
    /// Going on takes these keys.
    Moving {
        old: Option<KeyId>,
        new: Option<KeyId>,
    },
    /// Going on takes no key.
    Tidying,
}

/// `None` stands for the plain directory.
#[derive(Default)]
pub struct Keys {
    pub old: Option<Key>,
    pub new: Option<Key>,
    /// The new key's slots, for a conversion that has not begun.
    pub slots: Vec<Slot>,
}

/// A conversion of a directory that is locked for it.
pub struct InPlace<'a> {
    vault: &'a Vault,
    conversion: Conversion,
    plain: Tree,
    journal: Option<Journal>,
    /// `decrypt` was stopped one call before its end.
    husk: bool,
}

impl<'a> InPlace<'a> {
    /// Fails at once, before anyone is asked for a secret, if the directory is not in a state for `conversion`.
    pub fn open(vault: &'a Vault, conversion: Conversion) -> Result<Self, Error> {
        vault.lock()?;
        let journal = match vault.unfinished()? {
            Some(other) if other != conversion => return Err(vault::Error::Unfinished(other).into()),
            begun => begun.map(|_| Journal::read(vault, conversion)).transpose()?,
        };
        let mut this = Self { vault, conversion, plain: plain_tree(vault)?, journal, husk: vault.is_husk()? };
        if let Some(journal) = this.journal.take_if(|journal| journal.phase == Phase::Preparing) {
            this.undo(&journal)?;
            // Anyone can plant such a journal, and every command then tells the user to run `decrypt`.
            if conversion == Conversion::Decrypt {
                return Err(Error::TakenBack);
            }
        }
        if this.state() == State::NotBegun {
            this.ensure_possible()?;
        }
        Ok(this)
    }

    pub fn state(&self) -> State {
        match &self.journal {
            Some(Journal { phase: Phase::Moving, old, new, .. }) => State::Moving { old: *old, new: *new },
            None if !(self.husk && self.conversion == Conversion::Decrypt) => State::NotBegun,
            _ => State::Tidying,
        }
    }

    /// Fails unless a holder of `key` began the conversion, and so chose the key that it leads to.
    pub fn ensure_begun_with(&self, key: &Key) -> Result<(), Error> {
        if self.journal.iter().all(|journal| journal.is_vouched_for_by(key)) { Ok(()) } else { Err(Error::BadJournal) }
    }

    fn ensure_possible(&self) -> Result<(), Error> {
        let (vault, is_vault) = (self.vault, self.vault.exists()?);
        match self.conversion {
            Conversion::Encrypt if is_vault => Err(vault::Error::AlreadyAVault.into()),
            Conversion::Encrypt if !self.husk && sys::stat(vault, META_DIR).is_ok() => {
                Err(Problem::new(&*META_DIR.to_string_lossy(), Cause::Reserved).into())
            }
            Conversion::Encrypt => Ok(()),
            _ if !is_vault => Err(vault::Error::NotAVault.into()),
            Conversion::Decrypt => self.ensure_one_key(),
            Conversion::Rekey => Ok(()),
        }
    }

    fn ensure_one_key(&self) -> Result<(), Error> {
        let (keys, keyring) = (self.vault.keys()?, self.vault.keyring()?);
        // A `key add` that was killed leaves an empty tree that has no slot, and so cannot be removed by its secret.
        let has_slots = |key: KeyId| keyring.of_key(key).slots().next().is_some();
        if keys.iter().any(|&key| has_slots(key)) && keyring.slots().all(|(_, slot)| slot.is_ok()) {
            keys.iter().filter(|&&key| !has_slots(key)).for_each(|&key| _ = self.vault.remove_empty_key(key));
        }
        if self.vault.keys()?.len() > 1 { Err(Error::OtherKeys) } else { Ok(()) }
    }

    pub fn run(mut self, keys: Keys, progress: OnProgress) -> Result<Summary, Error> {
        let tally = Tally::new(progress);
        if self.state() != State::Tidying {
            let journal = self.journal.take();
            self.journal = Some(on_all_cores(|| self.move_files(journal, keys, &tally))?);
        }
        self.tidy(&tally)?;
        Ok(tally.into_summary())
    }

    fn move_files(&self, journal: Option<Journal>, keys: Keys, tally: &Tally) -> Result<Journal, Error> {
        let ids = (keys.old.as_ref().map(Key::id), keys.new.as_ref().map(Key::id));
        let open = |key| self.vault.tree(key, TreeOptions { writable: true, outside_changes: false });
        let key = keys.old.as_ref().or(keys.new.as_ref()).ok_or(Error::BadJournal)?;
        let key = key.try_clone().map_err(vault::Error::from)?;
        if journal.as_ref().is_some_and(|journal| (journal.old, journal.new) != ids || !journal.is_vouched_for_by(&key))
        {
            return Err(Error::BadJournal);
        }
        let old = keys.old.map(open).transpose()?;
        old.iter().try_for_each(|old| recover(old, tally))?;

        let mut scan = self.scan(old.as_ref().unwrap_or(&self.plain), tally)?;
        let mut journal = match journal {
            Some(journal) => journal,
            None => {
                preflight::check(&scan, keys.new.as_ref().map_or(Suite::Identity, Key::suite))?;
                let mut journal = Journal::new(&scan, &key, ids.0, ids.1);
                self.prepare(&mut journal, &scan, &keys.slots).inspect_err(|_| _ = self.undo(&journal))?;
                journal
            }
        };
        (tally.progress)(Progress::Committed);
        journal.restore(&mut scan, &key);
        scan.is_unmountable = old.is_some();
        let new = keys.new.map(open).transpose()?;
        let to = End::root(new.as_ref().unwrap_or(&self.plain))?;
        to.itself().set_mode(to.itself().attr()?.mode | Mode::RWXU)?;
        mover::move_all(&Copier::new(&scan, to, None)?, self.vault)?;
        drop(scan);

        self.ensure_emptied(old.as_ref())?;
        for tree in [old, new].into_iter().flatten() {
            // A file got its name only after it was synced, so no earlier run's crash has left anything to mend.
            tree.finish_recovery()?;
            tree.close().finish()?;
        }
        journal.enter(Phase::Tidying, self.vault, self.conversion)?;
        Ok(journal)
    }

    fn scan<'s>(&self, source: &'s Tree, tally: &'s Tally) -> Result<Scan<'s>, Error> {
        let wanted = |name: &Name| {
            let (reserved, path) = (vault::is_reserved(name.plain.as_bytes()), name.plain.as_os_str());
            match self.conversion {
                Conversion::Encrypt if reserved => {}
                Conversion::Encrypt if vault::is_housekeeping(&name.backing) => {
                    tally.note(Problem::new(path, Cause::Housekeeping))
                }
                _ if reserved => tally.fail(Problem::new(path, Cause::Reserved)),
                _ => return true,
            }
            false
        };
        Ok(Scan::all(End::root(source)?, Manner::Insist, tally, wanted)?)
    }

    fn prepare(&self, journal: &mut Journal, scan: &Scan, slots: &[Slot]) -> Result<(), Error> {
        let _widened = Widened::new(self.vault.as_fd(), Mode::RWXU);
        if self.conversion == Conversion::Encrypt && !self.husk {
            // The journal is not there yet to keep the time that this changes.
            sys::make_dir(self.vault, META_DIR, Mode::RWXU)?;
            let top = scan.folders[TOP].attr;
            let _ = self.plain.root().set_times(&top.times());
            let _ = sys::open_dir(self.vault, META_DIR)
                .map(|meta| self.plain.entry(meta.as_fd(), None).set_owner(Some(top.uid), Some(top.gid)));
        }
        journal.enter(Phase::Preparing, self.vault, self.conversion)?;
        match self.conversion {
            // The tree may have a README of its own.
            Conversion::Decrypt => self.vault.remove_readme().and_then(|()| self.plain.root().sync_directory())?,
            _ => self.vault.add_successor(slots)?,
        }
        journal.enter(Phase::Moving, self.vault, self.conversion)
    }

    /// Takes back [`InPlace::prepare`], or as much of it as was done.
    fn undo(&self, journal: &Journal) -> Result<(), Error> {
        let widened = Widened::new(self.vault.as_fd(), Mode::RWXU);
        journal.new.map_or(Ok(()), |key| self.vault.remove_empty_key(key))?;
        match self.conversion {
            Conversion::Encrypt => {
                self.vault.dismantle(self.conversion)?;
                drop(widened);
                Ok(journal.top.apply(self.plain.root())?)
            }
            Conversion::Decrypt => {
                // A full disk must not keep the vault closed for the sake of a README.
                let _ = self.vault.restore_readme();
                Ok(self.vault.remove_journal(self.conversion)?)
            }
            Conversion::Rekey => Ok(self.vault.remove_journal(self.conversion)?),
        }
    }

    /// Fails if something was saved at the top of the source after the scan.
    fn ensure_emptied(&self, old: Option<&Tree>) -> Result<(), Error> {
        let tally = Tally::new(&|_| {});
        let left = self.scan(old.unwrap_or(&self.plain), &tally)?;
        left.nodes.iter().for_each(|node| left.fail_node(node, Cause::Changed));
        (TOP + 1..left.folders.len()).for_each(|folder| left.fail_folder(folder, Cause::Changed));
        tally.verdict(Error::Stuck)?;
        Ok(old.map_or(Ok(()), Tree::remove_side_files)?)
    }

    fn tidy(&self, tally: &Tally) -> Result<(), Error> {
        let (vault, top) = (self.vault, self.journal.as_ref().map(|journal| journal.top));
        self.journal.iter().filter_map(|journal| journal.old).try_for_each(|old| vault.remove_empty_key(old))?;
        if self.conversion == Conversion::Rekey {
            return Ok(vault.remove_journal(self.conversion)?);
        }
        vault.set_mode(vault.mode()? | Mode::RWXU)?;
        let restamp = || top.map_or(Ok(()), |top| top.apply(self.plain.root()));
        if self.conversion == Conversion::Encrypt {
            vault.restore_readme()?;
            restamp()?;
            // Programs still save to their old paths. The tree's root has the directory's own mode.
            vault.guard();
            return Ok(vault.remove_journal(self.conversion)?);
        }
        if !vault.dismantle(self.conversion)? {
            let left = [DATA_DIR, META_DIR].into_iter().filter(|name| sys::stat(vault, name).is_ok());
            left.for_each(|name| tally.note(Problem::new(&*name.to_string_lossy(), Cause::LeftBehind)));
        }
        restamp()?;
        Ok(self.plain.root().sync_directory()?)
    }
}

/// Mends what a dead mount left, on the disk: that may add entries, so it comes before the scan.
fn recover(tree: &Tree, tally: &Tally) -> Result<(), Error> {
    if !tree.is_recovering() {
        return Ok(());
    }
    tree.walk(&|path: &Path, visit| {
        let mended = match visit {
            Visit::Entry { dir, listed } if listed.kind.is_file() => {
                let file = dir.entry(&listed.backing).open_file(false);
                file.and_then(|file| tree.mend(&file, Some((dir.fd, &listed.backing)), Mend::Crash))
            }
            Visit::Unlisted(fault) => Err(fault),
            _ => Ok(None),
        };
        match mended {
            Ok(None) => {}
            Ok(Some(_)) => tally.note(Problem::new(path, Cause::Mended)),
            Err(fault) => tally.fail(Problem::new(path, fault)),
        }
    });
    tally.verdict(Error::Refused)?;
    tree.finish_recovery()?;
    // The marker stays only if a mended file could not be written.
    if tree.is_recovering() { Err(Errno::NOSPC.into()) } else { Ok(()) }
}

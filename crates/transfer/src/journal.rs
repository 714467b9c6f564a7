//! What a conversion must remember across a crash. It holds no name and no secret.
//!
//! Which files have moved shows in the trees themselves. But emptying a directory changes its times, and maybe its
//! mode, so those are noted beforehand under a keyed hash of its path.

use std::collections::BTreeMap;

use cipher::{Key, KeyId, Purpose};
use data_encoding::HEXLOWER;
use rustix::fs::{Mode, Timespec};
use serde::{Deserialize, Serialize};
use vault::{Attr, Conversion, Entry, Vault};

use crate::Error;
use crate::scan::{Scan, TOP};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Phase {
    /// No file has moved, so the next run undoes this one and starts afresh.
    Preparing,
    Moving,
    /// Every file has moved. What is left needs no key.
    Tidying,
}

/// A mode, and the times of last access and change in seconds and nanoseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Stamp(u32, (i64, i64), (i64, i64));

impl Stamp {
    fn of(attr: &Attr) -> Self {
        let time = |time: Timespec| (time.tv_sec, time.tv_nsec as _);
        Self(attr.mode.bits(), time(attr.atime), time(attr.mtime))
    }

    fn restore(self, attr: &mut Attr) {
        let time = |(tv_sec, nanoseconds)| Timespec { tv_sec, tv_nsec: nanoseconds as _ };
        (attr.mode, attr.atime, attr.mtime) = (Mode::from_raw_mode(self.0), time(self.1), time(self.2));
    }

    pub fn apply(self, entry: Entry) -> vault::Result<()> {
        let mut attr = entry.attr()?;
        self.restore(&mut attr);
        entry.set_times(&attr.times()).and(entry.set_mode(attr.mode))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Journal {
    pub phase: Phase,
    pub old: Option<KeyId>,
    pub new: Option<KeyId>,
    /// Shows that a holder of the old key chose the new one: anyone can plant a key and a journal.
    proof: String,
    pub top: Stamp,
    folders: BTreeMap<String, Stamp>,
}

/// Markers hash a message that starts with hexadecimal digits, so the two uses cannot meet.
fn hash(key: &Key, parts: &[&[u8]]) -> String {
    HEXLOWER.encode(&key.hash(Purpose::Marker, &[b"journal ", &parts.concat()[..]].concat()))
}

fn proof(key: &Key, new: Option<KeyId>) -> String {
    hash(key, &[b"to ", new.map(String::from).unwrap_or_default().as_bytes()])
}

/// One for each of the scan's folders.
fn path_hashes(scan: &Scan, key: &Key) -> Vec<String> {
    let mut hashes = Vec::<String>::new();
    for folder in &scan.folders {
        let named = folder.name.as_ref().map(|name| [hashes[name.folder].as_bytes(), b"/", name.plain.as_bytes()]);
        hashes.push(named.map(|parts| hash(key, &parts)).unwrap_or_default());
    }
    hashes
}

impl Journal {
    /// `key` is the old key if there is one, and otherwise the new.
    pub fn new(scan: &Scan, key: &Key, old: Option<KeyId>, new: Option<KeyId>) -> Self {
        let stamps = scan.folders.iter().map(|folder| Stamp::of(&folder.attr));
        let folders = path_hashes(scan, key).into_iter().zip(stamps).skip(1).collect();
        Self {
            phase: Phase::Preparing,
            old,
            new,
            proof: proof(key, new),
            top: Stamp::of(&scan.folders[TOP].attr),
            folders,
        }
    }

    pub fn read(vault: &Vault, conversion: Conversion) -> Result<Self, Error> {
        let journal: Self = serde_json::from_slice(&vault.read_journal(conversion)?).map_err(|_| Error::BadJournal)?;
        let fits = journal.old.is_none() == (conversion == Conversion::Encrypt)
            && journal.new.is_none() == (conversion == Conversion::Decrypt)
            && journal.old != journal.new;
        if fits { Ok(journal) } else { Err(Error::BadJournal) }
    }

    pub fn enter(&mut self, phase: Phase, vault: &Vault, conversion: Conversion) -> Result<(), Error> {
        self.phase = phase;
        if phase == Phase::Tidying {
            self.folders.clear();
        }
        Ok(vault.write_journal(conversion, &serde_json::to_vec(self).expect("plain data"))?)
    }

    pub fn is_vouched_for_by(&self, key: &Key) -> bool {
        self.proof == proof(key, self.new)
    }

    /// Puts the modes and times from before the conversion into a scan of what is left.
    pub fn restore(&self, scan: &mut Scan, key: &Key) {
        for (hash, folder) in path_hashes(scan, key).iter().zip(&mut scan.folders) {
            let stamp = if folder.name.is_none() { Some(&self.top) } else { self.folders.get(hash) };
            stamp.inspect(|stamp| stamp.restore(&mut folder.attr));
        }
    }
}

//! Finding and listing the entries of a directory.
//!
//! Most entries carry one tag, so their backing names can be computed. The rest (other tags, conflict copies) are
//! found through a table that a listing builds.

use std::collections::{HashMap, HashSet};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use names::{BackingName, Decoded, DirTag, PlainName, SideFile};
use parking_lot::Mutex;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::{Attr, Entry, Fault, Result, Tree, sys};

/// How long a listing is trusted where others can write the store. With the kernel's own lifetime it makes a second.
const FRESH_FOR: Duration = Duration::from_millis(400);
/// A huge directory is trusted longer, so that listing it again takes at most this share of the time.
const RELIST_SHARE: u32 = 20;

/// What is remembered about a directory between calls.
pub struct DirIndex {
    derived: DirTag,
    learned: Mutex<Option<Arc<Learned>>>,
}

pub(crate) struct Learned {
    /// The tag of most entries, and of every new one.
    pub tag: DirTag,
    pub table: HashMap<PlainName, BackingName>,
    /// The conflict copies that need each side file.
    pub copies: HashMap<BackingName, Vec<BackingName>>,
    fresh_until: Instant,
    /// The tree's count when the listing began.
    rescues: u64,
}

impl Learned {
    fn new(tag: DirTag) -> Self {
        Self { tag, table: HashMap::new(), copies: HashMap::new(), fresh_until: Instant::now() + FRESH_FOR, rescues: 0 }
    }
}

impl DirIndex {
    pub(crate) fn unlisted(derived: DirTag) -> Self {
        Self { derived, learned: Mutex::new(None) }
    }

    pub(crate) fn empty(derived: DirTag) -> Self {
        Self { derived, learned: Mutex::new(Some(Arc::new(Learned::new(derived)))) }
    }

    fn known(&self) -> Option<Arc<Learned>> {
        self.learned.lock().clone()
    }
}

#[derive(Debug, Clone)]
pub struct Found {
    pub backing: BackingName,
    pub attr: Attr,
}

#[derive(Debug, Clone)]
pub struct Listed {
    pub name: PlainName,
    pub backing: BackingName,
    pub kind: FileType,
    pub ino: u64,
}

#[derive(Default)]
pub struct Listing {
    pub entries: Vec<Listed>,
    /// Names that do not authenticate.
    pub foreign: Vec<BackingName>,
    pub(crate) side_files: Vec<BackingName>,
}

#[derive(Clone, Copy)]
pub struct Dir<'a> {
    pub tree: &'a Tree,
    pub fd: BorrowedFd<'a>,
    pub index: &'a DirIndex,
}

impl<'a> Dir<'a> {
    pub fn entry<'b>(self, backing: &'b BackingName) -> Entry<'b>
    where
        'a: 'b,
    {
        self.tree.entry(self.fd, Some(backing))
    }

    pub fn itself(self) -> Entry<'a> {
        self.tree.entry(self.fd, None)
    }

    /// As [`Entry::pin`], even if this directory may not be searched.
    pub fn pin_regardless(self, backing: &BackingName) -> Result<OwnedFd> {
        self.itself().insisting(Mode::XUSR, || sys::open(self.fd, backing.as_c_str(), OFlags::PATH, Mode::empty()))
    }

    pub(crate) fn probe(self, backing: BackingName) -> Result<Option<Found>> {
        match self.entry(&backing).attr() {
            Err(Fault::Os(Errno::NOENT)) => Ok(None),
            attr => Ok(Some(Found { attr: attr?, backing })),
        }
    }

    pub fn find(self, name: &PlainName) -> Result<Option<Found>> {
        let under = |tag| -> Result<_> {
            let encoded = self.tree.names().encode(tag, name)?;
            let found = self.probe(encoded.backing)?;
            // A sync client can bring back an entry without its side file. What is saved there would not be listed.
            if let Some(side) = encoded.side.filter(|_| found.is_some() && self.tree.options.writable) {
                let _ = self.write_side_file(&side);
            }
            Ok(found)
        };
        let likely = self.index.known().map_or(self.index.derived, |known| known.tag);
        if let Some(found) = under(likely)? {
            return Ok(Some(found));
        }
        let learned = self.learned()?;
        if learned.tag != likely
            && let Some(found) = under(learned.tag)?
        {
            return Ok(Some(found));
        }
        self.find_in_table(&learned, name)
    }

    pub(crate) fn find_in_table(self, learned: &Learned, name: &PlainName) -> Result<Option<Found>> {
        learned.table.get(name).map_or(Ok(None), |backing| self.probe(backing.clone()))
    }

    /// Lists the directory if that has not been done, or if someone else may have changed it since.
    pub(crate) fn learned(self) -> Result<Arc<Learned>> {
        if !self.tree.names().has_tags() {
            return Ok(Arc::new(Learned::new(self.index.derived)));
        }
        let fresh = |known: &Arc<Learned>| {
            (!self.tree.options.outside_changes || Instant::now() < known.fresh_until)
                && known.rescues == self.tree.rescues.load(Ordering::SeqCst)
        };
        self.index.known().filter(fresh).map_or_else(|| Ok(self.list_and_learn()?.1), Ok)
    }

    fn decode(self, backing: &BackingName) -> Result<Decoded> {
        self.tree.names().decode(backing, |side| {
            match self.itself().insisting(Mode::XUSR, || sys::read_small(self.fd, side.as_c_str(), SideFile::MAX_LEN)) {
                // That costs one name, not the directory.
                Err(Fault::Os(Errno::ACCESS)) => Ok(None),
                contents => contents,
            }
        })
    }

    /// The name that an entry is shown under.
    pub fn plain_name(self, backing: &BackingName) -> Result<Option<PlainName>> {
        let known = self.index.known();
        let shown = known.iter().flat_map(|known| &known.table).find(|(_, other)| *other == backing);
        Ok(match self.decode(backing)? {
            Decoded::Entry { name, .. } => Some(shown.map_or(name, |(shown, _)| shown.clone())),
            Decoded::SideFile | Decoded::Foreign => None,
        })
    }

    pub fn list(self) -> Result<Listing> {
        Ok(self.list_and_learn()?.0)
    }

    fn list_and_learn(self) -> Result<(Listing, Arc<Learned>)> {
        let (started, rescues, names) = (Instant::now(), self.tree.rescues.load(Ordering::SeqCst), self.tree.names());
        let (mut listing, mut decoded) = (Listing::default(), Vec::new());
        for raw in sys::read_dir(&self.itself().open_listing()?)? {
            match self.decode(&raw.name)? {
                Decoded::Entry { tag, name, copy } => {
                    decoded.push((tag, copy, Listed { name, backing: raw.name, kind: raw.kind, ino: raw.ino }));
                }
                Decoded::SideFile => listing.side_files.push(raw.name),
                // A long name that was deleted a moment ago.
                Decoded::Foreign if matches!(sys::stat(self.fd, raw.name.as_c_str()), Err(Errno::NOENT)) => {}
                Decoded::Foreign => listing.foreign.push(raw.name),
            }
        }
        self.report_foreign(listing.foreign.len())?;

        let mut slot = self.index.learned.lock();
        let before = slot.take();
        let mut learned =
            Learned::new(before.as_ref().map_or_else(|| main_tag(self.index.derived, &decoded), |before| before.tag));
        let (usual, mut others): (Vec<_>, Vec<_>) =
            decoded.into_iter().partition(|(tag, copy, _)| *tag == learned.tag && !copy);
        listing.entries = usual.into_iter().map(|(_, _, listed)| listed).collect();
        if !others.is_empty() {
            // An entry keeps the name that it was shown under, even when its twin has been deleted since.
            let shown: HashMap<_, _> =
                before.iter().flat_map(|before| &before.table).map(|(name, backing)| (backing, name)).collect();
            others.sort_by_cached_key(|(_, _, listed)| (!shown.contains_key(&listed.backing), listed.backing.clone()));
            let mut taken: HashSet<_> = listing.entries.iter().map(|listed| listed.name.clone()).collect();
            for (_, copy, mut listed) in others {
                let wanted = shown
                    .get(&listed.backing)
                    .map(|&name| name.clone())
                    .or_else(|| (!copy).then(|| listed.name.clone()));
                let conflicts = (0..).map(|attempt| names::conflict_name(&listed.name, &listed.backing, attempt));
                let name =
                    wanted.into_iter().chain(conflicts).find(|name| taken.insert(name.clone())).expect("endless");
                if let Some(side) = names.side_file_of(&listed.backing).filter(|_| copy) {
                    learned.copies.entry(side).or_default().push(listed.backing.clone());
                }
                learned.table.insert(name.clone(), listed.backing.clone());
                listed.name = name;
                listing.entries.push(listed);
            }
        }
        learned.rescues = rescues;
        learned.fresh_until = started + FRESH_FOR.max(started.elapsed() * RELIST_SHARE);
        Ok((listing, slot.insert(Arc::new(learned)).clone()))
    }

    /// The names themselves stay out of the log: one may be a plain name that was saved into the store.
    fn report_foreign(self, count: usize) -> Result<()> {
        // In the 1998 suite they are other keys' files.
        if !self.tree.names().has_tags() || (count == 0 && self.tree.foreign.lock().is_empty()) {
            return Ok(());
        }
        let ino = self.itself().attr()?.ino;
        let mut counts = self.tree.foreign.lock();
        let before = if count == 0 { counts.remove(&ino) } else { counts.insert(ino, count) };
        if count > before.unwrap_or(0) {
            log::warn!(
                "directory inode {ino}: {count} names do not authenticate and are hidden; `cryptfs check` lists them"
            );
        }
        Ok(())
    }
}

/// The derived tag if any entry has it, since `find` tries that one first. Otherwise the commonest.
fn main_tag(derived: DirTag, entries: &[(DirTag, bool, Listed)]) -> DirTag {
    if entries.iter().any(|(tag, _, _)| *tag == derived) {
        return derived;
    }
    let mut counts = HashMap::<DirTag, usize>::new();
    entries.iter().for_each(|(tag, _, _)| *counts.entry(*tag).or_default() += 1);
    counts.into_iter().max_by_key(|&(tag, count)| (count, tag)).map_or(derived, |(tag, _)| tag)
}

//! A directory's entries while it is being listed.
//!
//! The kernel puts together one cached listing from the replies to all of a directory's handles. So they share one
//! snapshot, and it follows every change: an entry missing from a slow reader's reply would be missing for everyone.

use std::collections::BTreeMap;
use std::ops::Bound;

use foldhash::HashMap;
use itertools::Itertools;
use names::PlainName;
use vault::{Dir, Found, Listed, Result};

use super::node_table::stable_hash;

/// The positions after `.` and `..`.
pub const DOTS: [(u64, &str); 2] = [(1, "."), (2, "..")];
/// Changes are followed until they outnumber the entries by this many. Listing again is then the cheaper way.
const SPARE_CHANGES: usize = 1024;

/// A hash of the backing name, so it means the same in every snapshot.
fn position(listed: &Listed) -> u64 {
    (stable_hash(listed.backing.as_bytes()) >> 2) + DOTS.len() as u64 + 1
}

pub struct Snapshot {
    /// By position.
    listed: Vec<(u64, Listed)>,
    /// The names for which `listed` no longer holds, each with its position in `added`.
    changed: HashMap<PlainName, Option<u64>>,
    added: BTreeMap<u64, Listed>,
    /// Changed, and not looked up since.
    unresolved: Vec<PlainName>,
}

impl Snapshot {
    pub fn of(dir: Dir) -> Result<Self> {
        let mut listed: Vec<_> = dir.list()?.entries.into_iter().map(|listed| (position(&listed), listed)).collect();
        listed.sort_unstable_by_key(|(position, _)| *position);
        Ok(Self { listed, changed: HashMap::default(), added: BTreeMap::new(), unresolved: Vec::new() })
    }

    pub fn first_len(&self) -> usize {
        self.listed.len()
    }

    /// False if the snapshot is not worth keeping any more.
    pub fn note_change(&mut self, name: &PlainName) -> bool {
        self.unresolved.push(name.clone());
        self.unresolved.len() + self.changed.len() <= self.listed.len() + SPARE_CHANGES
    }

    pub fn catch_up(&mut self, dir: Dir) -> Result<()> {
        while let Some(name) = self.unresolved.pop() {
            let to_listed =
                |Found { backing, attr }| Listed { name: name.clone(), backing, kind: attr.kind, ino: attr.ino };
            let now = dir.find(&name)?.map(to_listed);
            if let Some(before) = self.changed.insert(name, now.as_ref().map(position)).flatten() {
                self.added.remove(&before);
            }
            self.added.extend(now.map(|listed| (position(&listed), listed)));
        }
        Ok(())
    }

    pub fn after(&self, offset: u64) -> impl Iterator<Item = (u64, &Listed)> {
        let rest = &self.listed[self.listed.partition_point(|(position, _)| *position <= offset)..];
        let kept = rest.iter().map(|(position, listed)| (*position, listed));
        let added = self.added.range((Bound::Excluded(offset), Bound::Unbounded)).map(|(at, listed)| (*at, listed));
        kept.filter(|(_, listed)| !self.changed.contains_key(&listed.name))
            .merge_by(added, |one, other| one.0 < other.0)
    }
}

/// The snapshot that a directory's handles share. It goes with the last of them.
#[derive(Default)]
pub struct Listing {
    pub handles: u32,
    pub snapshot: Option<Box<Snapshot>>,
}

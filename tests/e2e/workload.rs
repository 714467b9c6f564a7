//! Random changes to files, what they must lead to, and ways to see what a directory holds.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::BuildHasher;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use rand::RngExt;
use rand::rngs::SmallRng;
use rustix::fs::FallocateFlags;

use crate::harness::{Scene, eventually, noise};

/// Plain bytes in a page of the default suite.
pub const PAYLOAD: usize = 4048;

#[derive(Debug, Clone, Copy)]
pub enum Change {
    Write {
        offset: usize,
        len: usize,
        seed: u64,
    },
    Resize(usize),
    Punch {
        offset: usize,
        len: usize,
    },
    /// Empties the file and writes it again.
    Rewrite {
        len: usize,
        seed: u64,
    },
}

/// From 1 to `max`, and often within a byte of the edge of some suite's page.
pub fn edgy(rng: &mut SmallRng, max: usize) -> usize {
    let (any, page) = (rng.random_range(1..=max.max(1)), [PAYLOAD, PAYLOAD, 4036, 4096][rng.random_range(0..4)]);
    let edge = (any / page * page + rng.random_range(0..3)).saturating_sub(1);
    if rng.random() && (1..=max).contains(&edge) { edge } else { any }
}

impl Change {
    pub const KINDS: usize = 8;

    /// A change of about `reach` bytes at most, to a file of `size`.
    pub fn of_kind(kind: usize, rng: &mut SmallRng, size: usize, reach: usize) -> Self {
        let (seed, inside, len) = (rng.random(), edgy(rng, size), edgy(rng, reach));
        match kind % Self::KINDS {
            0 => Self::Write { offset: size, len: len % 300 + 1, seed },
            1 => Self::Write { offset: size, len, seed },
            2 => Self::Write { offset: inside - 1, len, seed },
            3 => Self::Write { offset: size + edgy(rng, reach), len, seed },
            4 => Self::Resize(inside),
            5 => Self::Resize(size + len),
            6 => Self::Punch { offset: inside - 1, len },
            _ => Self::Rewrite { len, seed },
        }
    }

    pub fn random(rng: &mut SmallRng, size: usize, reach: usize) -> Self {
        Self::of_kind(rng.random_range(0..Self::KINDS), rng, size, reach)
    }

    pub fn apply(self, path: &Path) -> io::Result<()> {
        // Write-only handles bypass the kernel's cache, so both kinds get their turn.
        let reads = matches!(self, Self::Write { seed, .. } if seed % 2 == 0);
        let file = File::options().read(reads).write(true).truncate(matches!(self, Self::Rewrite { .. })).open(path)?;
        match self {
            Self::Write { offset, len, seed } => file.write_all_at(&noise(seed, len), offset as u64),
            Self::Resize(size) => file.set_len(size as u64),
            Self::Punch { offset, len } => {
                let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                Ok(rustix::fs::fallocate(&file, flags, offset as u64, len as u64)?)
            }
            Self::Rewrite { len, seed } => file.write_all_at(&noise(seed, len), 0),
        }
    }

    pub fn outcome(self, before: &[u8]) -> Vec<u8> {
        let mut after = before.to_vec();
        match self {
            Self::Write { offset, len, seed } => {
                after.resize(before.len().max(offset + len), 0);
                after[offset..offset + len].copy_from_slice(&noise(seed, len));
            }
            Self::Resize(size) => after.resize(size, 0),
            Self::Punch { offset, len } => after[offset.min(before.len())..before.len().min(offset + len)].fill(0),
            Self::Rewrite { len, seed } => after = noise(seed, len),
        }
        after
    }

    /// After a crash during this change, every byte is the old one or the new, and none that both have is missing.
    #[track_caller]
    pub fn assert_interrupted(self, before: &[u8], found: &[u8]) {
        let after = self.outcome(before);
        let kept = if matches!(self, Self::Rewrite { .. }) { 0 } else { before.len().min(after.len()) };
        assert!(found.len() >= kept, "{} of {kept} bytes are left after {self:?}", found.len());
        let is_possible = |at: usize| {
            let byte = Some(&found[at]);
            byte == before.get(at) || byte == after.get(at) || (at >= kept && found[at] == 0)
        };
        assert_eq!((0..found.len()).find(|&at| !is_possible(at)), None, "a wrong byte after {self:?}");
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Item {
    Directory,
    /// `hash` keeps a failure's message short.
    File {
        len: u64,
        hash: u64,
    },
    Symlink(PathBuf),
}

/// Everything below `top`, by relative path.
pub fn snapshot(top: &Path) -> BTreeMap<PathBuf, Item> {
    let (mut items, mut pending) = (BTreeMap::new(), vec![top.to_owned()]);
    while let Some(dir) = pending.pop() {
        for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
            let metadata = fs::symlink_metadata(&path).unwrap();
            let item = if metadata.is_dir() {
                pending.push(path.clone());
                Item::Directory
            } else if metadata.is_symlink() {
                Item::Symlink(fs::read_link(&path).unwrap())
            } else {
                let bytes = fs::read(&path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
                Item::File { len: metadata.len(), hash: foldhash::quality::FixedState::default().hash_one(bytes) }
            };
            assert!(items.insert(path.strip_prefix(top).unwrap().into(), item).is_none(), "{path:?} is listed twice");
        }
    }
    items
}

/// The entry below `store` that backs the mounted `path`. They have the same inode number.
pub fn backing(scene: &Scene, store: &str, path: &str) -> PathBuf {
    let inode = fs::symlink_metadata(scene.path(path)).unwrap().ino();
    scene.path(scene.ok(format!("find {store}/cryptfs.data -inum {inode} | grep .")))
}

/// A name that needs a side file.
pub fn long_name(start: &str) -> String {
    format!("{start:-<200}")
}

/// The report of `cryptfs check`, which must exit with `code`.
#[track_caller]
pub fn check(scene: &Scene, arguments: &str, code: i32) -> serde_json::Value {
    let outcome = scene.sh(format!("cryptfs check --passfile pw --json {arguments} > report.json"));
    let report = fs::read_to_string(scene.path("report.json")).unwrap();
    assert_eq!(outcome.code, code, "{}{report}", outcome.text);
    serde_json::from_str(&report).unwrap()
}

pub fn markers(scene: &Scene, vault: &str) -> usize {
    scene.ok(format!("find {vault}/cryptfs.meta -name '*.marker'")).lines().count()
}

/// Mounts with the daemon's log going to the file `log`.
pub fn mount_logging(scene: &Scene, options: &str) {
    scene.ok(format!("cryptfs-mount --foreground --passfile pw v {options} >log 2>&1 &"));
    eventually("the mount answers", || scene.sh("cryptfs status --json v").text.contains("\"unlocked\""));
}

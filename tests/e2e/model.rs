//! The same random calls go to a mount and to a plain directory, and must have the same results.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::harness::Scene;
use crate::posix::in_every_configuration;
use crate::workload::{Change, snapshot};

pub struct Model {
    mounted: PathBuf,
    plain: PathBuf,
    rng: SmallRng,
    /// rclone has no links, and 1.60 loses track of files whose directory is renamed before they are uploaded.
    pub is_on_rclone: bool,
}

#[derive(Debug)]
enum Call {
    Create,
    Change(Change),
    Read,
    MakeDir,
    Remove,
    RemoveDir,
    Rename(PathBuf),
    Link(PathBuf),
    Symlink(usize),
}

impl Call {
    /// What a program could see of the result.
    fn make(&self, top: &Path, path: &Path) -> io::Result<Option<(Vec<u8>, u64)>> {
        let path = top.join(path);
        match self {
            Self::Read => return Ok(Some((fs::read(&path)?, fs::metadata(&path)?.nlink()))),
            Self::Create => fs::File::create_new(path).map(drop),
            Self::Change(change) => change.apply(&path),
            Self::MakeDir => fs::create_dir(path),
            Self::Remove => fs::remove_file(path),
            Self::RemoveDir => fs::remove_dir(path),
            Self::Rename(to) => fs::rename(path, top.join(to)),
            Self::Link(to) => fs::hard_link(path, top.join(to)),
            Self::Symlink(len) => symlink("x/".repeat(*len), path),
        }
        .map(|()| None)
    }
}

/// A rename over a directory with entries may give either of these.
fn errno(error: io::Error) -> Option<i32> {
    error.raw_os_error().map(|errno| if errno == libc::EEXIST { libc::ENOTEMPTY } else { errno })
}

impl Model {
    /// `CRYPTFS_TEST_SEED` tries other sequences.
    pub fn new(scene: &Scene, mounted: &Path, seed: u64) -> Self {
        let seed = seed + std::env::var("CRYPTFS_TEST_SEED").map_or(0, |seed| seed.parse::<u64>().unwrap() << 16);
        scene.ok("mkdir plain");
        Self {
            mounted: mounted.into(),
            plain: scene.path("plain"),
            rng: SmallRng::seed_from_u64(seed),
            is_on_rclone: false,
        }
    }

    /// Few names, so that they collide. The last two lie on either side of the need for a side file.
    fn path(&mut self) -> PathBuf {
        let mut path = PathBuf::new();
        while path.as_os_str().is_empty() || (self.plain.join(&path).is_dir() && self.rng.random_ratio(3, 4)) {
            path.push("n".repeat([1, 2, 9, 188, 136, 137][self.rng.random_range(0..6)]));
        }
        path
    }

    fn call(&mut self, path: &Path) -> Call {
        let existing = fs::symlink_metadata(self.plain.join(path)).ok();
        match (self.rng.random_range(0..20), existing) {
            (0..9, None) | (0, _) => Call::Create,
            (9..17, None) | (1, _) if path.components().count() < 4 => Call::MakeDir,
            (17, None) if !self.is_on_rclone => Call::Symlink(self.rng.random_range(1..900)),
            (2, _) => Call::Remove,
            (3, _) => Call::RemoveDir,
            (4..7, Some(entry)) if entry.is_dir() && self.is_on_rclone => Call::RemoveDir,
            (4..7, _) => Call::Rename(self.path()),
            (7 | 8, _) if !self.is_on_rclone => Call::Link(self.path()),
            (9..12, _) | (_, None) => Call::Read,
            (_, Some(file)) => Call::Change(Change::random(&mut self.rng, file.len() as usize, 20_000)),
        }
    }

    pub fn run(&mut self, steps: usize, remount: impl Fn()) {
        for step in 1..=steps {
            let path = self.path();
            let call = self.call(&path);
            let [mounted, plain] = [&self.mounted, &self.plain].map(|top| call.make(top, &path).map_err(errno));
            assert!(mounted == plain, "step {step}: {call:?} on {path:?}: {:?}, not {:?}", mounted.err(), plain.err());
            if step % 200 == 0 {
                // Every other time, the calls that follow meet directories that have not been listed.
                if step % 400 == 0 {
                    assert_eq!(snapshot(&self.mounted), snapshot(&self.plain), "step {step}");
                }
                remount();
            }
        }
        assert_eq!(snapshot(&self.mounted), snapshot(&self.plain));
    }
}

#[test]
fn a_mount_behaves_as_a_plain_directory() {
    let seeds = std::sync::atomic::AtomicU64::new(0);
    in_every_configuration(|volume| {
        let seed = seeds.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        Model::new(volume.scene, &volume.root, seed).run(1600, || volume.remount());
    });
}

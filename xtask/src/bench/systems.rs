//! The file systems to compare. Each has its default settings, but the cheapest key derivation.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use tempfile::TempDir;

#[derive(PartialEq, Eq)]
pub enum Role {
    Baseline,
    Peer,
    Cryptfs,
}

/// The commands run in a directory that holds `store`, `mnt` and the passphrase file `pw`.
pub struct System {
    pub name: &'static str,
    pub role: Role,
    pub needs: Option<&'static str>,
    create: &'static str,
    mount: &'static str,
}

const CRYPTFS_INIT: &str = "cryptfs init --kdf-cost minimal --passfile pw store";

pub const SYSTEMS: &[System] = &[
    System { name: "bare disk", role: Role::Baseline, needs: None, create: "", mount: "" },
    System {
        name: "gocryptfs",
        role: Role::Peer,
        needs: Some("gocryptfs"),
        create: "gocryptfs -init -scryptn 10 -passfile pw store",
        mount: "gocryptfs -passfile pw store mnt",
    },
    System {
        name: "securefs",
        role: Role::Peer,
        needs: Some("securefs"),
        create: "securefs create -r 1000 --pbkdf pkcs5-pbkdf2-hmac-sha256 --pass $(cat pw) store",
        mount: "securefs mount --background --log /dev/null --pass $(cat pw) $PWD/store $PWD/mnt; until mountpoint mnt; do sleep 0.002; done",
    },
    System {
        name: "cryptfs, user scope",
        role: Role::Cryptfs,
        needs: None,
        create: CRYPTFS_INIT,
        mount: "cryptfs-mount --scope user --passfile pw store",
    },
    System {
        name: "cryptfs, session scope",
        role: Role::Cryptfs,
        needs: None,
        create: CRYPTFS_INIT,
        mount: "cryptfs-mount --passfile pw store",
    },
    System {
        name: "cryptfs, write-back",
        role: Role::Cryptfs,
        needs: None,
        create: CRYPTFS_INIT,
        mount: "cryptfs-mount --write-back --passfile pw store",
    },
    System {
        name: "cryptfs, second path",
        role: Role::Cryptfs,
        needs: None,
        create: CRYPTFS_INIT,
        mount: "cryptfs-mount --scope user --passfile pw store mnt",
    },
];

impl System {
    fn mount_point(&self) -> &'static str {
        if self.mount.contains("mnt") { "mnt" } else { "store" }
    }
}

pub struct Volume<'a> {
    system: &'a System,
    programs: &'a Path,
    home: TempDir,
}

impl<'a> Volume<'a> {
    pub fn create(system: &'a System, programs: &'a Path, scratch: &Path) -> Result<Self> {
        let volume = Self { system, programs, home: tempfile::tempdir_in(scratch)? };
        volume.sh(&format!("mkdir store mnt; echo a-benchmark-passphrase > pw; {}", system.create))?;
        volume.while_mounted(|work| Ok(std::fs::create_dir(work)?))?;
        Ok(volume)
    }

    fn sh(&self, script: &str) -> Result<()> {
        let path = std::env::join_paths([self.programs.into()].into_iter().chain(crate::shell::search_path()))?;
        let mut command = Command::new("sh");
        command
            .args(["-ec", script])
            .current_dir(&self.home)
            .env("PATH", path)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        ensure!(command.status()?.success(), "`{script}` failed");
        Ok(())
    }

    pub fn mount(&self) -> Result<()> {
        self.sh(self.system.mount)
    }

    pub fn unmount(&self) -> Result<()> {
        match self.system.role {
            Role::Baseline => Ok(()),
            Role::Peer => self.sh("fusermount3 -u mnt"),
            Role::Cryptfs => self.sh(&format!("cryptfs unmount {}", self.system.mount_point())),
        }
    }

    fn work_dir(&self) -> PathBuf {
        self.home.path().join(self.system.mount_point()).join("work")
    }

    pub fn while_mounted<T>(&self, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        self.mount()?;
        let result = work(&self.work_dir());
        self.unmount().and(result)
    }

    /// Writes out what earlier steps left dirty and, if `cold`, drops the store's contents from the cache.
    pub fn settle(&self, cold: bool) -> Result<()> {
        self.sh("sync -f store")?;
        fn evict(path: &Path) -> Result<()> {
            if path.is_dir() {
                return path.read_dir()?.try_for_each(|entry| evict(&entry?.path()));
            }
            Ok(rustix::fs::fadvise(std::fs::File::open(path)?, 0, None, rustix::fs::Advice::DontNeed)?)
        }
        if cold { evict(&self.home.path().join("store")) } else { Ok(()) }
    }
}

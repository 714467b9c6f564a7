//! A real file system on a loop device, with the vault `v` on it. Needs root.

use std::fs;

use crate::harness::{Scene, as_root, eventually, has_programs};

pub struct Disk<'a> {
    pub scene: &'a Scene,
    pub kind: &'a str,
}

/// Makes a module that runs a function of a [`Disk`] on each file system.
macro_rules! on_every_file_system {
    ($test:ident) => {
        crate::disk::on_every_file_system!($test: ext4 xfs btrfs);
    };
    ($test:ident: $($kind:ident)*) => {
        mod $test {$(
            #[test]
            fn $kind() {
                crate::disk::with_disk(stringify!($kind), super::$test);
            }
        )*}
    };
}
pub(crate) use on_every_file_system;

pub fn with_disk(kind: &str, test: impl FnOnce(&Disk) + Send) {
    if !has_programs(&[&format!("mkfs.{kind}")]) {
        return;
    }
    let (megabytes, options) = match kind {
        "ext4" => (32, "-b 4096 -E lazy_itable_init=0,lazy_journal_init=0"),
        "xfs" => (300, ""),
        _ => (128, ""),
    };
    as_root(|scene| {
        scene.ok(format!(
            "mkdir images disk under m; mount -t tmpfs images images
             truncate -s {megabytes}M images/live; mkfs.{kind} -q {options} images/live"
        ));
        let disk = Disk { scene, kind };
        disk.attach();
        scene.ok("mkdir disk/v; ln -s disk/v v");
        scene.init("");
        test(&disk);
    });
}

impl Disk<'_> {
    /// `under` shows the same file system without any overlay.
    fn attach(&self) {
        self.scene.ok("mount -o loop images/live disk; mount --bind disk under");
    }

    /// What the device has written so far, or `None` while it is at work.
    fn writes(&self) -> Option<String> {
        let stat = self.scene.ok("cat /sys/block/$(basename $(findmnt -no SOURCE disk))/stat");
        let fields: Vec<_> = stat.split_whitespace().collect();
        (fields[8] == "0").then(|| fields[4].into())
    }

    /// Commits the journal, as the kernel does every few seconds. That stores lengths, but not file data.
    pub fn commit_journal(&self) {
        let file = fs::File::create_new(self.scene.path("disk/commit")).unwrap();
        file.sync_all().unwrap();
        fs::remove_file(self.scene.path("disk/commit")).unwrap();
    }

    /// Drops all that has not reached the device, and starts the machine again without mounting the vault.
    pub fn cut_power(&self) {
        eventually("the image is copied between two writes", || {
            let before = self.writes();
            self.scene.ok("cp --sparse=always images/live images/persisted");
            before.is_some() && before == self.writes()
        });
        self.scene.kill_daemon();
        self.scene.unmount().ok("umount -l under disk; mv images/persisted images/live");
        // XFS and btrfs refuse a second device with the same UUID until the first has gone.
        eventually("the old device is released", || {
            self.scene.ok("losetup -l | grep -c $PWD/images/live || true") == "0"
        });
        self.attach();
    }
}

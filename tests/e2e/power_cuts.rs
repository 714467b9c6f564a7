//! No synced byte is lost when the power fails, and nobody has to do anything afterwards.

use std::fs::{self, File};
use std::io::Write;
use std::num::NonZero;
use std::os::unix::fs::OpenOptionsExt;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::disk::{Disk, on_every_file_system};
use crate::harness::{Mapping, eventually, noise};
use crate::workload::{Change, backing, check, edgy, long_name, markers, snapshot};

on_every_file_system!(unsynced_changes_cost_no_synced_byte);
fn unsynced_changes_cost_no_synced_byte(disk: &Disk) {
    let (scene, rng) = (disk.scene, &mut SmallRng::seed_from_u64(1));
    let path = |number: usize| scene.path(format!("v/{number}"));
    scene.mount("");
    let synced: Vec<_> = (0..12 * Change::KINDS as u64).map(|seed| noise(seed, edgy(rng, 40_000))).collect();
    synced.iter().enumerate().for_each(|(number, bytes)| fs::write(path(number), bytes).unwrap());
    scene.ok("sync -f disk");
    let changes: Vec<_> =
        synced.iter().enumerate().map(|(kind, bytes)| Change::of_kind(kind, rng, bytes.len(), 30_000)).collect();
    for (number, change) in changes.iter().enumerate() {
        change.apply(&path(number)).unwrap();
        // The kernel has got round to some pages of some files. This advice starts their write-back.
        let stored = File::open(backing(scene, "under/v", &format!("v/{number}"))).unwrap();
        for page in (0..25).filter(|_| number / Change::KINDS % 2 == 1 && rng.random()) {
            rustix::fs::fadvise(&stored, page * 4096, NonZero::new(4096), rustix::fs::Advice::DontNeed).unwrap();
        }
    }
    disk.commit_journal();
    disk.cut_power();

    let interrupted = check(scene, "v", 0)["interrupted"].as_array().unwrap().clone();
    println!("{}: {} files to mend", disk.kind, interrupted.len());
    assert!(disk.kind != "ext4" || !interrupted.is_empty(), "the cut did nothing");
    let store = snapshot(&scene.path("under/v"));
    scene.mount("--read-only");
    let found: Vec<_> = (0..synced.len()).map(|number| fs::read(path(number)).unwrap()).collect();
    (0..synced.len()).for_each(|number| changes[number].assert_interrupted(&synced[number], &found[number]));
    let shown = snapshot(&scene.path("v"));
    scene.unmount();
    assert_eq!(snapshot(&scene.path("under/v")), store);

    eventually("the disk is read-only", || scene.sh("mount -o remount,ro disk").code == 0);
    assert_eq!(snapshot(&scene.mount("m").path("m")), shown);
    scene.unmount().ok("mount -o remount,rw disk");

    // The appends race the scan.
    scene.mount("");
    let append = |number| File::options().append(true).open(path(number)).unwrap().write_all(b"more").unwrap();
    (0..found.len()).step_by(3).for_each(append);
    eventually("the scan ends", || scene.status()["recovering"] == false);
    assert_eq!(markers(scene, "under/v"), 1, "only this mount's own is left");
    let status = scene.status();
    assert!(interrupted.iter().all(|name| status["mended"].as_array().unwrap().contains(name)), "{status}");
    (0..found.len()).filter(|number| number % 3 != 0).for_each(append);
    scene.unmount();
    assert_eq!(markers(scene, "v"), 0);
    check(scene, "v", 0);
    scene.mount("");
    for (number, found) in found.iter().enumerate() {
        assert!(fs::read(path(number)).unwrap() == [found, &b"more"[..]].concat(), "{:?}", changes[number]);
    }
}

on_every_file_system!(every_way_to_sync_reaches_the_disk);
fn every_way_to_sync_reaches_the_disk(disk: &Disk) {
    let (scene, bytes) = (disk.scene, noise(2, 10_000));
    for (dir, options) in [("through", ""), ("back", "--write-back")] {
        let dir = scene.mount(options).path("v").join(dir);
        fs::create_dir(&dir).unwrap();
        let create = |name: &str, reads, flags| {
            let mut file =
                File::options().read(reads).write(true).create(true).custom_flags(flags).open(dir.join(name));
            bytes.chunks(3000).for_each(|piece| file.as_mut().unwrap().write_all(piece).unwrap());
            file.unwrap()
        };
        for (flags, reads) in
            [(libc::O_SYNC, false), (libc::O_SYNC, true), (libc::O_DSYNC, false), (libc::O_DSYNC, true)]
        {
            create(&format!("{flags}-{reads}"), reads, flags);
        }
        create("fdatasync", false, 0).sync_data().unwrap();
        create(&long_name("draft"), false, 0).sync_all().unwrap();
        let mapped = File::options().read(true).write(true).create_new(true).open(dir.join("mapped")).unwrap();
        mapped.set_len(bytes.len() as u64).unwrap();
        Mapping::new(&mapped, bytes.len()).write(0, &bytes);
        mapped.sync_all().unwrap();
        drop(mapped);
        // Nothing but the directory's own fsync stores these.
        fs::rename(dir.join(long_name("draft")), dir.join(long_name("final"))).unwrap();
        fs::create_dir(dir.join("empty")).unwrap();
        File::open(&dir).unwrap().sync_all().unwrap();
        let expected = snapshot(&dir);
        disk.cut_power();
        scene.mount("");
        assert_eq!(snapshot(&dir), expected, "{options}");
        scene.unmount();
    }
}

on_every_file_system!(an_unmount_stores_everything);
fn an_unmount_stores_everything(disk: &Disk) {
    let scene = disk.scene;
    for script in ["seq 9999 > v/draft", "mv v/draft v/final"] {
        scene.ok("sync -f disk");
        scene.mount("").ok(script);
        let expected = snapshot(&scene.path("v"));
        scene.unmount().mount("--read-only m");
        disk.cut_power();
        assert_eq!(snapshot(&scene.mount("").path("v")), expected, "{script}");
        scene.unmount();
    }
}

on_every_file_system!(a_copied_marker_excuses_nothing);
fn a_copied_marker_excuses_nothing(disk: &Disk) {
    let scene = disk.scene;
    scene.mount("m").ok("seq 9999 > m/report");
    let stored = backing(scene, "v", "m/report");
    scene.kill_daemon();
    scene.unmount().ok(format!("truncate -s 8192 {}; cp -a disk/v copy", stored.display()));
    assert_eq!(check(scene, "v", 0)["interrupted"][0], "report");
    assert_eq!(check(scene, "copy", 26)["findings"][0]["end_lost"], true);
    // ext4 gives the restored directory the old one's inode number.
    scene.ok("rm -r disk/v; sync -f disk; cp -a copy disk/v");
    assert_eq!(check(scene, "v", 26)["findings"][0]["end_lost"], true);
    scene.mount("").sh("cat v/report").fails_with("Input/output error");
}

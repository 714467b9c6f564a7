//! What the kernel has cached agrees with the store, whichever way programs interleave.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use crate::harness::{Mapping, as_root, rootless};
use crate::posix::in_every_configuration;

#[test]
fn a_slow_lister_does_not_hide_changes_from_later_ones() {
    in_every_configuration(|volume| {
        volume.ok("mkdir d; cd d; touch old{1..1000}");
        let list = || fs::read_dir(volume.path("d")).unwrap().map(|entry| entry.unwrap().file_name());
        let mut slow = list();
        let first = slow.next();
        volume
            .ok("cd d; touch new{1..20}; mkdir dir{1..9}; rm old{1..20}; for n in {21..40}; do mv old$n moved$n; done");
        let expected: BTreeSet<_> = list().collect();
        assert_eq!(expected.len(), 1009);
        let mut later = list();
        let mut seen = BTreeSet::from_iter(later.next());
        let slowly_seen: Vec<_> = first.into_iter().chain(slow).collect();
        seen.extend(later);
        assert!(seen == expected && list().collect::<BTreeSet<_>>() == expected);
        // What did not change meanwhile is listed exactly once.
        assert!((41..=1000).all(|n| slowly_seen.iter().filter(|name| **name == *format!("old{n}")).count() == 1));
    });
}

#[test]
fn deleting_while_listing_reaches_every_entry() {
    rootless(|scene| {
        scene.init("").mount("").ok("mkdir v/d; cd v/d; touch {1..5000}");
        let entries = fs::read_dir(scene.path("v/d")).unwrap();
        assert_eq!(entries.map(|entry| fs::remove_file(entry.unwrap().path()).unwrap()).count(), 5000);
    });
}

#[test]
fn emptying_a_log_that_is_being_appended_to_leaves_whole_records() {
    in_every_configuration(|volume| {
        let (path, record) = (volume.path("log"), |number: usize| format!("{number:09}\n"));
        for _ in 0..10 {
            File::create(&path).unwrap();
            thread::scope(|scope| {
                let mut log = File::options().append(true).open(&path).unwrap();
                scope.spawn(move || (0..300).for_each(|number| log.write_all(record(number).as_bytes()).unwrap()));
                while fs::metadata(&path).unwrap().len() < 1000 {}
                File::create(&path).unwrap();
            });
            let found = fs::read_to_string(&path).unwrap();
            assert_eq!(found, (300 - found.len() / 10..300).map(record).collect::<String>());
        }
    });
}

#[test]
fn sparse_copies_include_what_is_still_in_the_kernels_cache() {
    in_every_configuration(|volume| {
        let (mapped, written) = (volume.create("mapped"), volume.create("written"));
        mapped.set_len(1 << 20).unwrap();
        let mapping = Mapping::new(&mapped, 1 << 20);
        for copy in ["cp --sparse=always mapped written ../copy", "tar -cS mapped written | tar -xC ../copy"] {
            let at = if copy.starts_with("cp") { 500_000 } else { 10_000 };
            mapping.write(at, &[b'x'; 100_000]);
            written.set_len(0).unwrap();
            written.write_all_at(&[b'x'; 100_000], 0).unwrap();
            volume.ok(&format!("mkdir -p ../copy; {copy}; cmp mapped ../copy/mapped; cmp written ../copy/written"));
        }
        let fresh = volume.create("fresh");
        fresh.write_all_at(b"x", 0).unwrap();
        assert_ne!(fresh.metadata().unwrap().blocks(), 0, "tar takes a file without blocks for one hole");
    });
}

/// As root, since this process has changed its ids and only root may see its mappings.
#[test]
fn a_writer_sees_its_files_holes_unless_it_has_mapped_it() {
    as_root(|scene| {
        let path = scene.init("").mount("").path("v/file");
        let file = File::options().read(true).write(true).create_new(true).open(path).unwrap();
        file.set_len(1 << 20).unwrap();
        let first_data = || rustix::fs::seek(&file, rustix::fs::SeekFrom::Data(0)).unwrap();
        assert!(first_data() > 1_000_000);
        let mapping = Mapping::new(&file, 1 << 20);
        mapping.write(500_000, b"x");
        assert!(first_data() <= 500_000);
    });
}

#[test]
fn a_mapping_does_not_undo_a_write_only_handles_writes() {
    in_every_configuration(|volume| {
        let path = volume.path("shared");
        let writer = File::create(&path).unwrap();
        writer.set_len(4096).unwrap();
        let (file, is_done) = (File::options().read(true).write(true).open(&path).unwrap(), AtomicBool::new(false));
        let count = thread::scope(|scope| {
            let counter = scope.spawn(|| {
                let mapping = Mapping::new(&file, 4096);
                let counts = (1u64..).inspect(|count| mapping.write(0, &count.to_le_bytes()));
                counts.take_while(|_| !is_done.load(Ordering::Relaxed)).count() as u64 + 1
            });
            let written = (8..4096).try_for_each(|at| writer.write_all_at(b"w", at));
            is_done.store(true, Ordering::Relaxed);
            written.map(|()| counter.join().unwrap()).unwrap()
        });
        drop((writer, file));
        volume.remount();
        let found = fs::read(&path).unwrap();
        assert_eq!(found[8..].iter().filter(|&&byte| byte != b'w').count(), 0);
        assert_eq!(found[..8], count.to_le_bytes());
    });
}

#[test]
fn a_store_to_a_mapping_outlasts_the_write_that_it_answers() {
    in_every_configuration(|volume| {
        let writer = File::create(volume.path("shared")).unwrap();
        writer.set_len(4096).unwrap();
        let file = File::options().read(true).write(true).open(volume.path("shared")).unwrap();
        thread::scope(|scope| {
            let answerer = scope.spawn(|| {
                let mapping = Mapping::new(&file, 4096);
                for at in 0..500 {
                    while mapping.read(at, 1).unwrap() != b"?" {}
                    mapping.write(at, b"!");
                }
            });
            (0..500).for_each(|at| writer.write_all_at(b"?", at).unwrap());
            answerer.join().unwrap();
        });
        drop((writer, file));
        volume.remount();
        assert_eq!(volume.ok("head -c 500 shared"), "!".repeat(500));
    });
}

#[test]
fn a_lock_under_write_back_waits_for_the_write_in_progress() {
    rootless(|scene| {
        let file = File::create(scene.init("").mount("--write-back").path("v/file")).unwrap();
        scene.ok("head -c 32M /dev/zero | tr '\\0' x > source; sync source; dd if=source iflag=nocache count=0");
        let source = File::options().read(true).write(true).open(scene.path("source")).unwrap();
        let written = thread::scope(|scope| {
            let writer = scope.spawn(|| Mapping::new(&source, 32 << 20).trickle_into(&file));
            while fs::metadata(scene.path("v/file")).unwrap().len() == 0 {
                thread::sleep(Duration::from_millis(1));
            }
            scene.ok("cryptfs lock v");
            writer.join().unwrap()
        });
        drop(file);
        assert_eq!(scene.unmount().mount("").ok("tr -d '\\0' < v/file | wc -c"), written.to_string());
    });
}

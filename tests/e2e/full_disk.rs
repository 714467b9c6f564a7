//! A full disk refuses new data, and takes nothing away.

use std::fs::{self, File};
use std::io::Write;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rustix::io::Errno;

use crate::disk::{Disk, on_every_file_system};
use crate::harness::{errno, noise};
use crate::workload::{Change, check, long_name};

/// Takes the last blocks, which the file system keeps back from large writes.
const TOP_UP: &str = "for size in 1M 64k 4k 1k; do
    dd if=/dev/zero of=$(mktemp -u disk/ballast.XXXXXX) bs=$size status=none 2>/dev/null || true; sync -f disk
done";

on_every_file_system!(earlier_data_stays_and_deleting_works);
fn earlier_data_stays_and_deleting_works(disk: &Disk) {
    let (scene, rng) = (disk.scene, &mut SmallRng::seed_from_u64(3));
    let path = |number: usize| scene.path(format!("v/{number}"));
    let mut files: Vec<_> = (0..3 * Change::KINDS).map(|number| noise(number as u64, 5000 + 997 * number)).collect();
    scene.mount("");
    files.iter().enumerate().for_each(|(number, bytes)| fs::write(path(number), bytes).unwrap());
    scene.ok("sync -f disk; fallocate -l $(($(df --output=avail disk | tail -1) - 12000))K disk/ballast");

    let (mut big, piece, mut written) = (File::create(scene.path("v/big")).unwrap(), noise(0, 100_001), Vec::new());
    let refusal = loop {
        match big.write(&piece) {
            Ok(len) => written.extend_from_slice(&piece[..len]),
            refusal => break errno(refusal),
        }
    };
    drop(big);
    assert_eq!(refusal, Errno::NOSPC);
    let assert_intact = |files: &[Vec<u8>]| {
        assert!(fs::read(scene.path("v/big")).unwrap().starts_with(&written));
        files
            .iter()
            .enumerate()
            .for_each(|(number, bytes)| assert!(fs::read(path(number)).unwrap() == *bytes, "{number}"));
    };
    assert_intact(&files);

    for (number, bytes) in files.iter_mut().enumerate() {
        if number % Change::KINDS == 0 {
            scene.ok(TOP_UP);
        }
        let change = Change::of_kind(number, rng, bytes.len(), 60_000);
        *bytes = match change.apply(&path(number)) {
            Ok(()) => change.outcome(bytes),
            refusal => {
                assert_eq!(errno(refusal), Errno::NOSPC, "{change:?}");
                // The kernel may still cache what the store has since replaced.
                let file = File::open(path(number)).unwrap();
                rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
                let found = fs::read(path(number)).unwrap();
                change.assert_interrupted(bytes, &found);
                found
            }
        };
    }
    scene.ok(TOP_UP);
    let long = scene.path("v").join(long_name("new"));
    let made = File::create(&long).map(drop).map_err(|error| assert_eq!(errno(Err::<(), _>(error)), Errno::NOSPC));
    scene.unmount().ok(TOP_UP);
    check(scene, "v", 0);

    let changed = scene
        .sh("echo 'another long passphrase' > new; cryptfs passwd --passfile pw --new-passfile new v && mv new pw");
    assert!(changed.code == 0 || changed.text.contains("unchanged"), "{changed:?}");
    assert_eq!(scene.ok("ls v/cryptfs.meta | grep -vc marker"), "1");
    scene.mount("");
    assert_intact(&files);
    assert_eq!(scene.ok("ls v | grep -c ^new || true"), if made.is_ok() { "1" } else { "0" });

    scene.ok(": > v/0; rm v/big; sync -f disk; seq 9999 >> v/1");
    assert!(fs::read(path(1)).unwrap().starts_with(&files[1]));
    check(scene.unmount(), "v", 0);
}

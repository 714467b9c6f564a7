//! Damage gives an error for the damaged part alone. `cryptfs check` names it, and repair saves the rest.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustix::io::Errno;
use serde_json::{Value, json};

use crate::harness::{Scene, errno, noise, rootless};
use crate::workload::{PAYLOAD, backing, check, long_name, mount_logging};

const SIZE: usize = 5 * PAYLOAD + 100;

/// Mounts a new vault at `m`, runs `script` there, and returns the backing entries of `names`, unmounted.
fn prepare<const N: usize>(scene: &Scene, script: &str, names: [&str; N]) -> [PathBuf; N] {
    fs::write(scene.path("original"), noise(1, SIZE)).unwrap();
    scene.init("").ok("mkdir m");
    scene.mount("m").ok(format!("cd m\n{script}"));
    let stored = names.map(|name| backing(scene, "v", &format!("m/{name}")));
    scene.unmount();
    stored
}

fn edit(path: &PathBuf, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn page(number: usize) -> std::ops::Range<usize> {
    number * 4096..(number + 1) * 4096
}

fn findings(report: &Value, field: &str) -> Vec<Value> {
    report["findings"].as_array().unwrap().iter().map(|finding| finding[field].clone()).collect()
}

/// The pages whose middle cannot be read. The rest must be right.
fn unreadable_pages(scene: &Scene, name: &str) -> Vec<usize> {
    let (file, original) = (File::open(scene.path(name)).unwrap(), noise(1, SIZE));
    let is_unreadable = |page: &usize| {
        let (at, mut bytes) = (page * PAYLOAD + 2000, [0; 8]);
        match file.read_at(&mut bytes, at as u64) {
            Ok(len) => assert_eq!(bytes[..len], original[at.min(SIZE)..][..len]),
            failure => return errno(failure) == Errno::IO,
        }
        false
    };
    (0..5).filter(is_unreadable).collect()
}

#[test]
fn each_kind_of_damage_is_confined_named_and_repaired() {
    rootless(|scene| {
        let names =
            ["secret/cut", "secret/flipped", "secret/spliced", "secret/swapped", "secret/zeroed", "secret/whole"];
        let script = format!("mkdir secret; tee {} < ../original > /dev/null", names.join(" "));
        let [cut, flipped, spliced, swapped, zeroed, whole] = prepare(scene, &script, names);
        edit(&cut, |bytes| bytes.truncate(page(3).start));
        edit(&flipped, |bytes| bytes[page(0).start + 3] ^= 1);
        edit(&spliced, |bytes| bytes[page(2)].copy_from_slice(&fs::read(whole).unwrap()[page(2)]));
        edit(&swapped, |bytes| bytes[page(1).start..page(2).end].rotate_left(4096));
        edit(&zeroed, |bytes| bytes[page(3)].fill(0));

        mount_logging(scene, "");
        for name in &names[..5] {
            scene.sh(format!("cat v/{name}")).fails_with("Input/output error");
        }
        // The kernel reads in pages of its own, each of which overlaps two of ours.
        let unreadable = names.map(|name| unreadable_pages(scene, &format!("v/{name}")));
        assert_eq!(unreadable, [&[1, 2][..], &[0], &[1, 2], &[0, 1, 2], &[2, 3], &[]]);
        let log = scene.unmount().ok("cat log");
        assert!(log.contains("page 3 is damaged") && log.contains("cryptfs check --repair"), "{log}");
        assert!(names.iter().flat_map(|name| name.split('/')).all(|name| !log.contains(name)), "{log}");

        let report = check(scene, "v", 26);
        let lost = |pages: std::ops::Range<usize>| json!([[pages.start * PAYLOAD, pages.end * PAYLOAD]]);
        assert_eq!(findings(&report, "path"), names[..5]);
        assert_eq!(findings(&report, "lost"), [json!([]), lost(0..1), lost(2..3), lost(1..3), lost(3..4)]);
        assert_eq!(findings(&report, "end_lost"), [true, false, false, false, false]);
        let code =
            scene.sh("cryptfs check --passfile pw v").fails_with("secret/flipped: damaged file: bytes 0 to 4047");
        assert_eq!(code, 26);
        assert_eq!(findings(&check(scene, "--repair v", 26), "repaired"), [true; 5]);
        check(scene, "v", 0);

        scene.mount("");
        let without = |pages: std::ops::Range<usize>| {
            let mut bytes = noise(1, SIZE);
            bytes[pages.start * PAYLOAD..pages.end * PAYLOAD].fill(0);
            bytes
        };
        let kept = noise(1, SIZE)[..3 * PAYLOAD].to_vec();
        for (name, expected) in names.iter().zip([kept, without(0..1), without(2..3), without(1..3), without(3..4)]) {
            assert!(fs::read(scene.path("v").join(name)).unwrap() == expected, "{name}");
        }
        let rescued = scene.ok("ls v/secret/spliced?\\(conflict*");
        assert!(fs::read(scene.path(rescued)).unwrap() == without(0..2)[..3 * PAYLOAD]);
    });
}

#[test]
fn pages_of_several_other_files_are_all_rescued_in_one_repair() {
    rootless(|scene| {
        let [mixed, others @ ..] = prepare(scene, "tee mixed a b c < ../original >/dev/null", ["mixed", "a", "b", "c"]);
        for (number, other) in (1..).zip(others) {
            edit(&mixed, |bytes| bytes[page(number)].copy_from_slice(&fs::read(other).unwrap()[page(number)]));
        }
        check(scene, "--repair v", 26);
        check(scene, "v", 0);
        let copies = scene.mount("").ok("ls v/mixed?*");
        let copies: Vec<_> = copies.lines().map(|copy| fs::read(scene.path(copy)).unwrap()).collect();
        for page in [1, 2, 3].map(|page| page * PAYLOAD..(page + 1) * PAYLOAD) {
            assert!(copies.iter().any(|copy| copy.get(page.clone()) == noise(1, SIZE).get(page.clone())), "{page:?}");
        }
    });
}

#[test]
fn a_cut_at_any_length_never_passes_for_a_shorter_file() {
    rootless(|scene| {
        let [stored] = prepare(scene, "cp ../original file", ["file"]);
        let (whole, path) = (fs::read(&stored).unwrap(), scene.mount("m").path("m/file"));
        let edges = (0..=6).flat_map(|pages| [0, 1, 99, 100, 4047, 4048, 4095].map(|more| pages * 4096 + more));
        for len in edges.filter(|len| (1..whole.len()).contains(len)) {
            fs::write(&stored, &whole[..len]).unwrap();
            assert_eq!(errno(fs::read(&path)), Errno::IO, "cut at {len}");
        }
    });
}

#[test]
fn a_damaged_file_can_be_deleted_truncated_and_replaced() {
    rootless(|scene| {
        let names = ["deleted", "emptied", "shortened", "rewritten", "replaced", "appended"];
        for stored in prepare(scene, &format!("tee {} < ../original >/dev/null", names.join(" ")), names) {
            edit(&stored, |bytes| bytes[page(5).start + 50] ^= 1);
        }
        scene.mount("").sh("echo more >> v/appended").fails_with("Input/output error");
        scene.ok("cd v; rm deleted appended; truncate -s 0 emptied; truncate -s 5000 shortened
                  echo new > rewritten; echo newer > draft; mv draft replaced");
        check(scene.unmount(), "v", 0);
        scene.mount("").ok("head -c 5000 original | cmp - v/shortened");
        assert_eq!(scene.ok("cat v/emptied v/rewritten v/replaced"), "new\nnewer");
    });
}

#[test]
fn what_does_not_decrypt_is_hidden_counted_named_and_never_deleted() {
    rootless(|scene| {
        let long = format!("dir/{}", long_name("orphan"));
        let [dir, orphan] = prepare(scene, &format!("mkdir dir; echo kept > {long}"), ["dir", &long]);
        fs::remove_file(orphan.with_extension("name")).unwrap();
        // The second has the shape of a side file's name.
        for name in ["tax-return.pdf", "minutes-of-the-meeting.name"] {
            fs::write(dir.join(name), noise(2, 1000)).unwrap();
        }
        scene.ok("echo plain > v/saved-by-mistake");

        mount_logging(scene, "");
        assert_eq!(scene.ok("ls -A v/dir"), "");
        assert_eq!(scene.status()["undecryptable_names"], 3);
        scene.sh("rm -r v/dir").fails_with("not empty");
        assert!(!scene.unmount().ok("cat log").contains("tax-return"));
        let report = check(scene, "--repair v", 26);
        assert_eq!(findings(&report, "path"), ["dir", "dir", "dir", "saved-by-mistake"]);
        assert_eq!(findings(&report, "kind")[2..], ["undecryptable-name", "stray"]);
        assert!(findings(&report, "name").contains(&json!("tax-return.pdf")));
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 3);

        // Whoever still knows the name gets the file, and from then on it is listed again.
        assert_eq!(scene.mount("").ok(format!("cat v/{long}")), "kept");
        assert_eq!(scene.unmount().mount("").ok("cd v; ls dir/*"), long);
    });
}

#[test]
fn damaged_symlinks_and_attributes_cost_only_themselves() {
    rootless(|scene| {
        let script = "ln -s target short; ln -s $(printf %02000d 7) long; echo text > file
                      setfattr -n user.kept -v 1 file; setfattr -n user.spoilt -v $(printf %0100d 7) file";
        let [short, file] = prepare(scene, script, ["short", "file"]);
        scene.ok(format!(
            "ln -sfn $(readlink {0} | rev) {0}; truncate -s -1 v/cryptfs.data/*.targets/*
             setfattr -n $(getfattr -d -e hex {1} 2>/dev/null | grep -E '=.{{200}}' | cut -d= -f1) -v spoilt {1}",
            short.display(),
            file.display()
        ));
        scene.mount("");
        for command in ["readlink -v v/short", "readlink -v v/long", "getfattr -n user.spoilt v/file"] {
            scene.sh(command).fails_with("Input/output error");
        }
        assert_eq!(scene.ok("cat v/file; getfattr --only-values -n user.kept v/file"), "text\n1");
        let report = check(scene.unmount(), "--repair v", 26);
        assert_eq!(findings(&report, "kind"), ["damaged-attributes", "damaged-symlink", "damaged-symlink"]);
        assert_eq!(findings(&report, "repaired"), [true, false, false]);
        assert_eq!(scene.mount("").ok("rm v/short v/long; getfattr -d v/file | tail -n +2"), "user.kept=\"1\"");
        check(scene.unmount(), "v", 0);
    });
}

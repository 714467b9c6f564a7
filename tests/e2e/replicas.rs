//! Stores that something else writes or copies: sync clients, rsync and backups.

use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use crate::harness::{Scene, eventually, has_programs, rootless};
use crate::workload::{backing, check, long_name, snapshot};

/// What Dropbox, Syncthing and Nextcloud add to a name.
const CONFLICTS: [&str; 3] = [
    " (Ann's conflicted copy 2025-03-01)",
    ".sync-conflict-20250301-101500-ABCDEFG",
    " (conflicted copy 2025-03-01 101500)",
];

fn copy_beside(scene: &Scene, stored: &Path, text: &str) {
    let extension = stored.extension().map_or(String::new(), |extension| format!(".{}", extension.display()));
    scene.ok(format!("cp -a {} \"{}{text}{extension}\"", stored.display(), stored.with_extension("").display()));
}

fn two_path(scene: &Scene) -> &Scene {
    scene.init("").ok("mkdir m");
    scene.mount("m")
}

#[test]
fn conflict_copies_can_be_read_renamed_and_deleted() {
    for (text, options) in CONFLICTS.into_iter().zip(["", "m", ""]) {
        rootless(|scene| {
            let long = format!("m/top/{}", long_name("long"));
            two_path(scene)
                .ok(format!("mkdir -p m/top/dir; echo theirs | tee m/top/report.odt m/top/dir/inner {long}"));
            for path in ["m/top/report.odt", "m/top/dir", &long] {
                copy_beside(scene, &backing(scene, "v", path), text);
            }
            copy_beside(scene, &backing(scene, "v", &long).with_extension("name"), text);
            scene.ok(format!("echo ours | tee m/top/report.odt m/top/dir/inner {long}"));
            check(scene.unmount(), "v", 0);

            let at = if options.is_empty() { "v" } else { options };
            let inside = |script: &str| scene.ok(format!("cd {at}/top; {script}"));
            scene.mount(options);
            let listing = inside("ls");
            let shapes = regex_lite::Regex::new("[0-9a-f]{6}\\)").unwrap().replace_all(&listing, ")").replace('-', "");
            assert_eq!(shapes, "dir\ndir (conflict )\nlong\nlong (conflict )\nreport (conflict ).odt\nreport.odt");
            assert_eq!(
                inside("cat dir/inner dir?*/inner long* report* | xargs"),
                "ours theirs ours theirs theirs ours"
            );
            inside("rm long*-; echo added > \"$(echo dir?*)/added\"");
            scene.unmount().mount(options);
            assert_eq!(inside("ls"), listing.replace(&format!("{}\n", long_name("long")), ""));
            inside("mv report?\\(* report.odt; mv dir?* other; mv long* short");
            scene.unmount().mount(options);
            assert_eq!(inside("cat report.odt other/* short | xargs"), "theirs added theirs theirs");
            scene.ok(format!("rm -r {at}/top"));
            assert_eq!(fs::read_dir(scene.unmount().store()).unwrap().count(), 0);
        });
    }
}

#[test]
fn replicas_merged_with_rsync_show_the_files_of_both() {
    if !has_programs(&["rsync"]) {
        return;
    }
    rootless(|scene| {
        scene.init("").mount("").ok("cd v; mkdir old; echo 0 > old/base; ln -s $(printf %02000d 7) link");
        scene.unmount().ok("cp -a v replica");
        let long = long_name("long");
        scene.mount("").ok(format!(
            "cd v; mv old new; mv link moved; mkdir both; echo 1 > new/ours; echo 2 > new/twin; echo 3 > both/{long}"
        ));
        scene.unmount().ok("cryptfs-mount --passfile pw replica
             (cd replica; mkdir new both; echo 4 > new/theirs; echo 5 > new/twin; echo 6 > both/theirs; echo 7 > old/late)");
        eventually("the replica unmounts", || scene.sh("cryptfs unmount replica").code == 0);
        check(scene, "replica", 0);
        scene.ok("rsync -a replica/ v/");
        check(scene, "v", 0);
        // By name first, before any listing has been asked for.
        let by_name =
            format!("cd v; cat new/base new/ours both/{long} new/theirs both/theirs old/late old/base | xargs");
        assert_eq!(scene.mount("").ok(by_name), "0 1 3 4 6 7 0");
        assert_eq!(scene.ok("cat v/new/twin* | sort | xargs"), "2 5");
        // The merge has brought back the symlink's old name, and the two share a side file.
        scene.ok("rm v/link; rm -r v/new v/both v/old");
        assert_eq!(scene.unmount().mount("").ok("readlink v/moved"), format!("{:02000}", 7));
        scene.ok("rm v/moved");
        check(scene.unmount(), "--repair v", 0);
        assert_eq!(scene.ok("find v/cryptfs.data -mindepth 2"), "");
    });
}

#[test]
fn an_outside_change_shows_at_every_open() {
    rootless(|scene| {
        two_path(scene).ok("seq 3 > m/short; seq 5000 > m/long; echo first > m/file");
        let [short, long, file] = ["m/short", "m/long", "m/file"].map(|path| backing(scene, "v", path));
        let (short, long, file) = (short.display(), long.display(), file.display());
        for arrive in [format!("cp $new {file}"), format!("cp $new {file}.part; mv {file}.part {file}")] {
            for (new, lines) in [(&long, 5000), (&short, 3)] {
                scene.ok(format!("new={new}; cat m/file; {arrive}; cat m/file | cmp - <(seq {lines})"));
            }
        }
    });
}

#[test]
fn an_append_does_not_overwrite_what_arrived_from_outside() {
    rootless(|scene| {
        two_path(scene).ok("seq 3 > m/log; seq 5000 > m/longer");
        let [log, longer] = ["m/log", "m/longer"].map(|path| backing(scene, "v", path));
        let mut held = fs::File::options().append(true).open(scene.path("m/log")).unwrap();
        fs::copy(longer, log).unwrap();
        std::thread::sleep(Duration::from_secs(1));
        held.write_all(b"5001\n").unwrap();
        scene.ok("seq 5001 | cmp - m/log");
    });
}

#[test]
fn an_outside_change_shows_within_a_second() {
    rootless(|scene| {
        two_path(scene).ok("mkdir m/dir m/elsewhere; echo old > m/held; echo newer > m/newer
                            touch m/dir/leaves m/elsewhere/arrives");
        let [dir, held, newer, leaves, arrives] =
            ["m/dir", "m/held", "m/newer", "m/dir/leaves", "m/elsewhere/arrives"].map(|path| backing(scene, "v", path));
        let (open, mut bytes) = (fs::File::open(scene.path("m/held")).unwrap(), [0; 20]);
        assert_eq!(open.read_at(&mut bytes, 0).unwrap(), 4);
        scene.ok("ls -l m/dir; test ! -e m/dir/arrives");
        fs::copy(newer, held).unwrap();
        fs::remove_file(leaves).unwrap();
        fs::rename(&arrives, dir.join(arrives.file_name().unwrap())).unwrap();
        std::thread::sleep(Duration::from_secs(1));
        let len = open.read_at(&mut bytes, 0).unwrap();
        assert_eq!(&bytes[..len], b"newer\n");
        assert_eq!(scene.ok("test -e m/dir/arrives; test ! -e m/dir/leaves; ls m/dir"), "arrives");
    });
}

#[test]
fn a_tar_of_the_ciphertext_view_restores() {
    rootless(|scene| {
        scene.init("").ok("mkdir view restored");
        scene.mount("--ciphertext-at view").ok(format!(
            "cd v; mkdir dir; seq 99999 > dir/{}; ln dir/* linked; truncate -s 9M holes; ln -s $(printf %02000d 7) link
             setfattr -n user.colour -v red holes; mv dir renamed",
            long_name("long")
        ));
        let expected = snapshot(&scene.path("v"));
        scene.sh("touch view/new").fails_with("Read-only");
        // As cron would run it: in a session that has no key.
        scene.ok("setsid -w tar --xattrs --sparse -cf backup.tar -C view .");
        scene.unmount().ok("mv v lost; tar --xattrs -xf backup.tar -C restored; mv restored v");
        check(scene, "v", 0);
        assert_eq!(snapshot(&scene.mount("").path("v")), expected);
        assert_eq!(scene.ok("stat -c %h v/linked; getfattr --only-values -n user.colour v/holes"), "2\nred");
    });
}

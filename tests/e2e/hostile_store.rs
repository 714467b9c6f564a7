//! Whatever stands in the store in place of what cryptfs wrote, nothing hangs or panics, and nothing outside is touched.

use crate::harness::{Scene, rootless};
use crate::workload::{backing, long_name, mount_logging};

/// Commands that take the path to put something at.
const IMPOSTORS: [&str; 6] =
    ["mkfifo", "ln -s $PWD/outside", "ln -s $PWD/outside/file", "mkdir", "truncate -s 4T", "install -m 0 /dev/null"];

/// Runs a command that may fail, but must come to an end by itself.
#[track_caller]
fn survives(scene: &Scene, command: &str) -> bool {
    let outcome = scene.sh(format!("timeout --foreground 60 {command}"));
    assert!(outcome.code < 100 && !outcome.text.contains("panicked"), "{command}: {outcome:?}");
    outcome.code == 0
}

/// Calls `test` once for each impostor in place of each victim, which is a pattern for the shell.
fn with_impostors(victims: impl Fn(&Scene) -> Vec<String> + Sync, test: impl Fn(&Scene) + Sync) {
    rootless(|scene| {
        scene.init("").ok("mkdir m outside; echo private > outside/file");
        scene.mount("m").ok(format!(
            "cd m; mkdir dir; echo safe > bystander; seq 9999 | tee file dir/file > {}; ln -s $(printf %02000d 7) link",
            long_name("long")
        ));
        let victims = victims(scene);
        scene.unmount().ok("mv v pristine");
        for (victim, impostor) in victims.iter().flat_map(|victim| IMPOSTORS.map(|impostor| (victim, impostor))) {
            println!("{impostor} {victim}");
            scene.ok(format!("rm -rf v; cp -a pristine v; at=$(echo {victim}); rm -r $at; {impostor} $at"));
            test(scene);
            assert_eq!(scene.ok("ls outside; cat outside/file"), "file\nprivate");
        }
    });
}

#[test]
fn in_place_of_entries_and_side_files() {
    let victims = |scene: &Scene| {
        let entries = ["m/file", "m/dir"].map(|path| backing(scene, "v", path).display().to_string());
        [entries, ["v/cryptfs.data/*/*.name".into(), "v/cryptfs.data/*.targets/*".into()]].concat()
    };
    with_impostors(victims, |scene| {
        survives(scene, "cryptfs check --passfile pw v");
        mount_logging(scene, "m");
        assert_eq!(scene.ok("ls m | grep bystander; cat m/bystander"), "bystander\nsafe");
        survives(scene, "ls -lR m");
        survives(scene, "find m -type f -exec tail -c 9 {} + -exec head -c 9 {} +");
        assert!(!scene.unmount().ok("cat log").contains("panicked"));
        survives(scene, "cryptfs check --repair --passfile pw v");
    });
}

#[test]
fn in_place_of_slots_and_trees() {
    let victims =
        ["v/cryptfs.meta/*.slot", "v/cryptfs.meta", "v/cryptfs.data/*[!s]", "v/cryptfs.data/*s", "v/cryptfs.data"];
    with_impostors(
        |_| victims.map(String::from).into(),
        |scene| {
            survives(scene, "cryptfs check --repair --passfile pw v");
            if survives(scene, "cryptfs-mount --passfile pw v m") {
                survives(scene, "ls -lR m");
                survives(scene, "ln -s $(printf %02000d 8) m/new");
                scene.unmount();
            }
        },
    );
}

#[test]
fn in_place_of_a_file_that_the_kernel_knows() {
    rootless(|scene| {
        scene.init("").ok("mkdir m outside; echo private > outside/file");
        mount_logging(scene, "m");
        for (number, impostor) in IMPOSTORS.iter().enumerate() {
            scene.ok(format!("seq 9999 > m/{number}"));
            let stored = backing(scene, "v", &format!("m/{number}"));
            let swap = format!("rm {0}; {impostor} {0}", stored.display());
            survives(scene, &format!("bash -c '{swap}; dd if=m/{number} iflag=nonblock,nofollow count=1 >> read'"));
        }
        assert_eq!(scene.ok("cat read"), "");
        assert!(!scene.unmount().ok("cat log").contains("panicked"));
    });
}

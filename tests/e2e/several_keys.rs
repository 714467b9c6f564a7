//! Several keys on one mount.

use crate::harness::{Scene, Shell, rootless};
use crate::sessions::NO_KEY;

/// Adds a key to `v` for each name, whose passphrase is in the file of that name.
pub fn add_keys(scene: &Scene, names: &[&str]) {
    for name in names {
        scene.ok(format!(
            "echo 'the passphrase of {name}' > {name}; cryptfs key add --new-passfile {name} --kdf-cost minimal v"
        ));
    }
}

/// Makes, renames, reads and lists the same names as everyone else, and fails on any sign of another's.
pub fn churn(name: &str) -> String {
    format!(
        "(set -e; mkdir -p v/same; echo {name} > v/only-{name}
        for round in $(seq 40); do
            printf {name} > v/same/new; mv v/same/new v/file; cp v/file v/same/file
            test $(cat v/file) = {name}; test $(cat v/same/file) = {name}; test $(stat -c %s v/file) = {}
            test \"$(echo v/*)\" = 'v/file v/only-{name} v/same'
        done)",
        name.len()
    )
}

fn assert_separate(scene: &Scene, unlock: impl Fn(&str) -> String) {
    let names = ["ann", "benjamin", "carla"];
    let mut shells = names.map(|_| Shell::new(scene));
    // The first fills the kernel's caches while its key is the only one.
    shells[0].ok(format!("{}; {}; ls -lR v", unlock("ann"), churn("ann")));
    shells[1].ok(format!("{}; test ! -e v/file -a ! -e v/same/file", unlock("benjamin")));
    shells[2].ok(unlock("carla"));
    shells.iter_mut().zip(names).for_each(|(shell, name)| shell.start(churn(name)));
    shells.iter_mut().for_each(|shell| _ = shell.finish().ok());

    assert_eq!(shells[0].ok(format!("{} 2>/dev/null; cat v/same/file", unlock("carla"))), "carla");
    shells[1].ok("cryptfs lock --this-session v");
    shells[1].sh("cat v/file").fails_with(NO_KEY);
    assert_eq!(shells[2].ok("cat v/file"), "carla");
}

#[test]
fn each_session_sees_only_its_own_keys_files() {
    rootless(|scene| {
        add_keys(scene.init(""), &["ann", "benjamin", "carla"]);
        scene.ok("cryptfs-mount --locked v");
        assert_separate(scene, |name| format!("cryptfs unlock --passfile {name} v"));
    });
}

#[test]
fn in_the_1998_suite_each_passphrase_is_a_key_in_one_directory() {
    rootless(|scene| {
        let warning = scene.ok("mkdir v; cryptfs-mount --suite cryptfs-1998 --locked v");
        assert!(warning.contains("detects no tampering"), "{warning}");
        assert_separate(scene, |name| format!("echo 'the passphrase of {name}' | cryptfs unlock v"));
        // Sizes are unchanged, and nothing is stored beside the files.
        assert_eq!(scene.unmount().ok("find v -type f -printf '%s\\n' | sort -n | xargs"), "3 3 4 5 5 6 8 8 9");
    });
}

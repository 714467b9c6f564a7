//! `encrypt`, `rekey` and `decrypt`.

use std::process::Stdio;
use std::time::Duration;

use crate::harness::{ALICE, Mapping, Scene, as_root, as_user, noise, rootless};
use crate::sample;

const ENCRYPT: &str = "cryptfs encrypt --passfile pw --kdf-cost minimal v";
const REKEY: &str = "cryptfs rekey --passfile pw v";
const DECRYPT: &str = "cryptfs decrypt --passfile pw v";

/// Kills `command` up to `times` times, each a seeded while after its journal is there. True if it is unfinished.
pub fn interrupt(scene: &Scene, command: &str, seed: u64, times: usize) -> bool {
    let words: Vec<_> = command.split(' ').collect();
    let journal = scene.path(format!("v/cryptfs.meta/{}.journal", words[1]));
    let is_moving = || std::fs::read_to_string(&journal).is_ok_and(|text| text.contains("\"moving\""));
    for (round, luck) in noise(seed, times).into_iter().enumerate() {
        let mut child = scene.command(words[0]).args(&words[1..]).stderr(Stdio::null()).spawn().unwrap();
        while !is_moving() && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_micros(200));
        }
        std::thread::sleep(Duration::from_micros(u64::from(luck) * 60 * round as u64));
        child.kill().unwrap();
        child.wait().unwrap();
        if !journal.exists() {
            return false;
        }
    }
    true
}

fn finish_despite_kills(scene: &Scene, command: &str, seed: u64) {
    assert!(interrupt(scene, command, seed, 1), "`{command}` ended before it could be killed");
    let again = format!("run `cryptfs {}` on this directory again", command.split(' ').nth(1).unwrap());
    for other in ["cryptfs-mount --passfile pw v", "cryptfs ls --passfile pw v", ENCRYPT, REKEY, DECRYPT] {
        if other != command {
            scene.sh(other).fails_with(&again);
        }
    }
    assert_eq!(scene.ok("grep -rl plain v/cryptfs.meta || true"), "");
    if interrupt(scene, command, seed, 8) || (command == DECRYPT && scene.path("v/cryptfs.meta").exists()) {
        scene.ok(command);
    }
}

fn survives_everything(scene: &Scene) {
    let before = sample::describe(scene, "v");
    finish_despite_kills(scene, ENCRYPT, 1);
    assert_eq!(scene.ok("ls -A v"), "README.txt\ncryptfs.data\ncryptfs.meta");
    assert_eq!(scene.ok("find v -name '*plain*' -o -lname '*plain*'; grep -rl -D skip 'own plain' v || true"), "");
    sample::assert_same(scene.mount(""), "v", &before);
    scene.unmount().ok("cryptfs recovery-code --passfile pw v > code");

    finish_despite_kills(scene, REKEY, 2);
    assert_eq!(scene.sh("cryptfs ls --recovery --passfile code v").code, 12);
    scene.ok("cryptfs check --passfile pw v");
    sample::assert_same(scene.mount(""), "v", &before);

    finish_despite_kills(scene.unmount(), DECRYPT, 3);
    sample::assert_same(scene, "v", &before);
}

#[test]
fn a_tree_survives_kills_a_mount_rekey_and_decrypt() {
    if sample::has_tools() {
        rootless(|scene| {
            sample::make(scene, "v");
            survives_everything(scene);
        });
    }
}

#[test]
fn root_keeps_owners_and_devices() {
    if sample::has_tools() {
        as_root(|scene| {
            sample::make(scene, "v");
            scene.ok("cd v; mknod plain-null c 1 3; chown -hR 2:3 plain-1 plain-link; chmod 4755 plain-1/plain-b");
            survives_everything(scene);
        });
    }
}

#[test]
fn a_full_disk_loses_nothing_and_the_next_run_finishes() {
    if !sample::has_tools() {
        return;
    }
    as_root(|scene| {
        scene.ok("mkdir v; mount -t tmpfs -o size=8M,uid=1,gid=1,mode=755 small v; chmod 777 .");
        let before = as_user(ALICE, || {
            sample::make(scene, "v");
            // Small files grow when they are encrypted, so the disk fills half way.
            scene.ok("cd v/plain-empty; for name in {1..400}; do echo $name > $name; done");
            sample::describe(scene, "v")
        });
        let leave_free = |kib: u32| {
            scene.ok(format!("mount -o remount,size=$(( $(df --output=used v | tail -1) + {kib} ))k v"));
        };
        leave_free(100);
        as_user(ALICE, || scene.sh(ENCRYPT).fails_with("nothing was changed"));
        sample::assert_same(scene, "v", &before);
        leave_free(800);
        as_user(ALICE, || scene.sh(ENCRYPT).fails_with("no space left"));
        assert_ne!(scene.ok("find v/cryptfs.data -type f"), "");
        leave_free(3000);
        as_user(ALICE, || scene.ok(ENCRYPT));
        // Far less than a second copy of the tree.
        leave_free(800);
        as_user(ALICE, || scene.ok(format!("{REKEY}; {DECRYPT}")));
        sample::assert_same(scene, "v", &before);
    });
}

#[test]
fn entries_that_their_owner_cannot_read_keep_their_modes() {
    rootless(|scene| {
        scene.ok(
            "mkdir -p v/shut/in; echo secret > v/shut/in/file; chmod 0 v/shut/in/file v/shut/in v/shut; chmod 500 v",
        );
        scene.ok(format!("{ENCRYPT}; {REKEY}; cryptfs export --passfile pw v out; {DECRYPT}"));
        for top in ["v", "out"] {
            let open =
                format!("cd {top}; for at in . shut shut/in shut/in/file; do stat -c %a $at; chmod 700 $at; done");
            assert_eq!(scene.ok(format!("{open}; cat shut/in/file")), "500\n0\n0\n0\nsecret");
        }
    });
}

#[test]
fn depth_takes_no_descriptors() {
    rootless(|scene| {
        let descend = "for step in {1..300}; do cd twenty-letters-long-;";
        scene.ok(format!(
            "mkdir v; cd v; {} done; echo bottom > file",
            descend.replace("do cd", "do mkdir twenty-letters-long-; cd")
        ));
        scene.ok(format!("ulimit -n 64; {ENCRYPT}; {REKEY}; {DECRYPT}"));
        assert_eq!(scene.ok(format!("cd v; {descend} done; cat file")), "bottom");
    });
}

#[test]
fn what_would_get_stuck_or_lost_is_refused_at_the_start() {
    if !sample::has_tools() {
        return;
    }
    as_root(|scene| {
        scene.ok("mkdir -p v/other; echo text | tee v/file v/log; cp pw v/pw");
        for source in ["--passfile v/pw", "< v/pw", "--extpass 'cat v/pw'"] {
            scene.sh(format!("cryptfs encrypt v {source}")).fails_with("would be locked in");
        }
        scene.sh(format!("{ENCRYPT} 3>> v/log")).fails_with("open for writing");
        scene.sh(format!("setfattr -n trusted.note -v 1 v/file; {ENCRYPT}")).fails_with("attribute trusted.note");
        scene.sh(format!("rm v/file; mount -t tmpfs other v/other; {ENCRYPT}")).fails_with("another file system");
        assert_eq!(scene.ok("umount v/other; ls -A v"), "log\nother\npw");
        scene.sh(format!("mkdir v/cryptfs.meta; touch v/cryptfs.meta/mine; {ENCRYPT}")).fails_with("reserved");
        assert!(scene.ok(format!("rm -r v/cryptfs.meta; {ENCRYPT}")).contains("may linger"));

        scene.ok(format!("touch {}/stranger", scene.store().display()));
        for command in [REKEY, DECRYPT] {
            assert_eq!(scene.sh(command).fails_with("stored as stranger"), 26);
        }
        assert_eq!(scene.ok("cryptfs cat --passfile pw v log"), "text");
    });
}

#[test]
fn a_file_that_is_only_mapped_is_not_taken_from_its_writer() {
    rootless(|scene| {
        scene.ok("mkdir v; echo old > v/db");
        let mapping =
            Mapping::new(&std::fs::File::options().read(true).write(true).open(scene.path("v/db")).unwrap(), 4);
        scene.sh(ENCRYPT).fails_with("for writing");
        mapping.write(0, b"new");
        drop(mapping);
        crate::harness::eventually("no child has the mapping", || scene.sh(ENCRYPT).code == 0);
        assert_eq!(scene.ok("cryptfs cat --passfile pw v db"), "new");
    });
}

#[test]
fn a_rekey_that_could_not_end_does_not_begin() {
    as_root(|scene| {
        scene.ok(format!("mkdir v; truncate -s 1T v/sparse; mknod v/null c 1 3; {ENCRYPT}; chown -R 1:1 ."));
        scene
            .sh(format!("mount -t tmpfs -o size=8M small m -m; cp -a v m; cd m; cp ../pw .; {REKEY} --suite aes-cbc"))
            .fails_with("sparse: has holes");
        as_user(ALICE, || scene.sh(REKEY).fails_with("null: is a device"));
        assert_eq!(scene.ok("cryptfs ls --passfile pw v; cryptfs ls --passfile pw m/v"), "null\nsparse\nnull\nsparse");
    });
}

#[test]
fn nothing_is_decrypted_by_surprise() {
    rootless(|scene| {
        scene.ok(format!("mkdir v; echo secret > v/file; {ENCRYPT}; mkdir .stfolder"));
        scene.sh(DECRYPT).fails_with("would upload your files");
        let planted = format!(
            r#"{{"phase":"preparing","old":"{}","new":null,"proof":"","top":[448,[0,0],[0,0]],"folders":{{}}}}"#,
            "0".repeat(32)
        );
        std::fs::write(scene.path("v/cryptfs.meta/decrypt.journal"), planted).unwrap();
        scene.sh(format!("{DECRYPT} --yes")).fails_with("taken back");
        assert_eq!(scene.ok("cryptfs cat --passfile pw v file"), "secret");
        // What a killed `key add` leaves is no obstacle.
        assert!(
            scene.ok(format!("mkdir v/cryptfs.data/{}; {DECRYPT} --yes; ls v", "0".repeat(32))).ends_with("\nfile")
        );
    });
}

#[test]
fn nothing_can_be_saved_to_the_old_paths_after_encrypt() {
    rootless(|scene| {
        scene.ok(format!("mkdir -m 751 v m; echo text > v/file; {ENCRYPT}"));
        scene.sh("echo secret > v/new").fails_with("Permission denied");
        assert_eq!(scene.ok(format!("{REKEY} 2> log; stat -c %a v")), "500");
        assert_eq!(scene.mount("m").ok("touch m/new; stat -c %a m"), "751");
        assert_eq!(scene.unmount().ok(format!("{DECRYPT} 2> log; stat -c %a v; ls v")), "751\nfile\nnew");
    });
}

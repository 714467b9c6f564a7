//! Keys that expire.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;

use crate::harness::{Mapping, Scene, Shell, errno, eventually, noise, rootless};
use crate::sessions::{FILL, NO_KEY, UNLOCK};

fn until_locked(scene: &Scene) {
    eventually("the key expires", || scene.status()["state"] == "locked");
}

fn until_waiting(scene: &Scene, calls: u64) {
    eventually("the calls wait", || scene.status()["waiting_calls"] == calls);
}

#[test]
fn a_timeout_locks_open_files_too() {
    rootless(|scene| {
        scene.init("").mount("").ok(FILL);
        let file = File::open(scene.path("v/dir/file")).unwrap();
        file.read_exact_at(&mut [0; 6], 0).unwrap();
        scene.ok(format!("{UNLOCK} --timeout 1h"));
        assert!((3500..=3600).contains(&scene.status()["holders"][0]["expires_in_seconds"].as_u64().unwrap()));
        scene.ok(format!("{UNLOCK} --timeout 300ms"));
        until_locked(scene);
        assert_eq!(errno(file.read_at(&mut [0; 6], 0)), Errno::NOKEY);
    });
}

#[test]
fn use_puts_off_the_idle_lock() {
    rootless(|scene| {
        scene.init("").mount("--idle 3s").ok("for tick in $(seq 20); do echo $tick >> v/log; sleep 0.2; done");
        until_locked(scene);
        scene.sh("cat v/log").fails_with(NO_KEY);
    });
}

#[test]
fn one_sessions_expiry_ends_its_open_files_and_nobody_elses() {
    rootless(|scene| {
        scene.init("").mount("").ok(FILL);
        let mut other = Shell::new(scene);
        other.ok(format!("{UNLOCK}; exec 7< v/dir/file; {UNLOCK} --timeout 300ms"));
        eventually("the other key expires", || scene.status()["holders"].as_array().unwrap().len() == 1);
        other.sh("sh -c 'head -c1 <&7'").fails_with(NO_KEY);
        assert_eq!(scene.ok("cat v/dir/file"), "secret");
    });
}

#[test]
fn waiting_calls_hold_no_thread_can_be_interrupted_and_go_on_after_an_unlock() {
    rootless(|scene| {
        scene.init("").ok("cryptfs-mount --locked v");
        let mut editor = Shell::new(scene);
        editor.ok(format!("{UNLOCK}; {FILL}; exec 7>> v/dir/draft; {UNLOCK} --timeout 200ms --on-expiry wait"));
        until_locked(scene);
        assert_eq!(editor.sh("timeout 0.3 cat v/dir/file").code, 124);
        assert_eq!(editor.sh("timeout -s KILL 0.3 cat v/dir/file").code, 137);
        editor.ok("for n in $(seq 40); do cat v/dir/file >> seen & done");
        until_waiting(scene, 40);
        editor.start("trap 'true' WINCH; echo saved >&7; wait; wait");
        until_waiting(scene, 41);
        scene.ok(format!("kill -WINCH {}; sleep 0.2", editor.pid()));
        scene.sh("ls v").fails_with(NO_KEY);
        // From another terminal, since the editor's is stuck.
        scene.ok(UNLOCK);
        editor.finish().ok();
        assert_eq!(scene.ok("cat v/dir/draft; grep -c secret seen"), "saved\n40");
    });
}

#[test]
fn a_reader_in_full_flow_waits_through_expiries_and_reads_every_byte() {
    rootless(|scene| {
        let contents = noise(1, 3 << 20);
        std::fs::write(scene.init("").mount("").path("v/file"), &contents).unwrap();
        let file = File::options().read(true).write(true).open(scene.path("v/file")).unwrap();
        std::thread::scope(|scope| {
            let unlocker = scope.spawn(|| {
                for _ in 0..4 {
                    scene.ok(format!("{UNLOCK} --timeout 100ms --on-expiry wait"));
                    until_locked(scene);
                }
                scene.ok(UNLOCK);
            });
            let (mapping, mut piece) = (Mapping::new(&file, contents.len()), [0; 5000]);
            for at in (0..contents.len() - 5000).step_by(70_001).cycle().take_while(|_| !unlocker.is_finished()) {
                file.read_exact_at(&mut piece, at as u64).unwrap();
                file.write_all_at(&piece[..100], at as u64).unwrap();
                assert!(
                    piece == contents[at..][..5000] && mapping.read(at / 2, 100).unwrap() == contents[at / 2..][..100]
                );
                rustix::fs::fadvise(&file, at as u64, None, rustix::fs::Advice::DontNeed).unwrap();
            }
        });
    });
}

#[test]
fn lock_fails_the_calls_that_wait() {
    rootless(|scene| {
        scene.init("").ok("cryptfs-mount --locked v");
        let mut shell = Shell::new(scene);
        shell.ok(format!("{UNLOCK} --timeout 100ms --on-expiry wait"));
        until_locked(scene);
        shell.start("ls v");
        until_waiting(scene, 1);
        scene.ok("cryptfs lock v");
        shell.finish().fails_with(NO_KEY);
    });
}

#[test]
fn the_expiry_helper_can_unlock_again() {
    rootless(|scene| {
        scene.init("").mount("").ok(FILL);
        let helper = r#"mkdir ~/asked && cryptfs unlock --passfile ~/pw "$CRYPTFS_VAULT""#;
        let mut shell = Shell::new(scene);
        scene.ok("cryptfs lock v");
        shell.ok(format!("{UNLOCK} --idle 2s --on-expiry wait --on-expiry-run '{helper}'"));
        eventually("the helper runs", || scene.path("asked").exists());
        assert_eq!(shell.ok("cat v/dir/file"), "secret");
    });
}

#[test]
fn a_failing_expiry_helper_is_logged_without_its_output() {
    rootless(|scene| {
        let mut daemon = Shell::new(scene.init(""));
        daemon.ok(
            "touch log; cryptfs-mount -f --passfile pw --timeout 1s --on-expiry-run 'echo private; exit 3' v &> log &",
        );
        eventually("the failure is logged", || scene.ok("cat log").contains("command failed (exit status: 3)"));
        scene.unmount().ok("! grep private log");
    });
}

#[test]
fn a_program_that_maps_and_truncates_waits_through_expiries() {
    for options in ["", "--write-back"] {
        rootless(|scene| {
            scene.init("").mount(&format!("--on-expiry wait {options}"));
            let file = File::options().read(true).write(true).create_new(true).open(scene.path("v/file")).unwrap();
            file.set_len(4096).unwrap();
            let is_done = AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let mapping = Mapping::new(&file, 4096);
                    while !is_done.load(Ordering::Relaxed) {
                        mapping.write(0, b"x");
                        file.set_len(4096).unwrap();
                    }
                });
                let unlock = |terms: &str| scene.sh(format!("timeout --foreground 20 {UNLOCK} {terms}")).code;
                let comes_back = (0..3).all(|_| {
                    let is_unlocked = unlock("--timeout 1s") == 0;
                    until_waiting(scene, 1);
                    is_unlocked
                });
                is_done.store(true, Ordering::Relaxed);
                if !comes_back || unlock("") != 0 {
                    scene.kill_daemon();
                    panic!("the expiry never ended");
                }
            });
        });
    }
}

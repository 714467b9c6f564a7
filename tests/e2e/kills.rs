//! No acknowledged byte is lost when the daemon is killed, and the next mount needs no help.

use std::fs;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::harness::{Scene, eventually, rootless};
use crate::workload::{Change, backing, check, long_name, markers};

/// Changes files at `at` until the daemon dies under them, `rounds` times over.
pub fn kill_during_a_workload(scene: &Scene, at: &str, options: &str, rounds: u64) {
    let (rng, mut files) = (&mut SmallRng::seed_from_u64(rounds), vec![Vec::new(); 6]);
    let name = |number: usize, renamed: bool| scene.path(at).join(long_name(&format!("{number}{renamed}")));
    let mut renamed = [false; 6];
    scene.mount(options);
    (0..files.len()).for_each(|number| fs::write(name(number, false), "").unwrap());
    for _ in 0..rounds {
        let pid = rustix::process::Pid::from_raw(scene.status()["pid"].as_i64().unwrap() as i32).unwrap();
        let delay = Duration::from_micros(rng.random_range(0..150_000));
        let killer = std::thread::spawn(move || {
            std::thread::sleep(delay);
            rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
        });
        let (last, change) = loop {
            let number = rng.random_range(0..files.len());
            let change = Change::random(rng, files[number].len(), 200_000);
            let (old, new) = (name(number, renamed[number]), name(number, !renamed[number]));
            if change.apply(&old).is_err() {
                break (number, Some(change));
            }
            files[number] = change.outcome(&files[number]);
            if rng.random_ratio(1, 8) {
                if fs::rename(old, new).is_err() {
                    break (number, None);
                }
                renamed[number] ^= true;
            }
        };
        killer.join().unwrap();
        eventually("the daemon has gone", || scene.sh("cryptfs status --json v").text.contains("\"dead\""));
        scene.mount(options);
        match change {
            Some(change) => {
                let found = fs::read(name(last, renamed[last])).unwrap();
                change.assert_interrupted(&files[last], &found);
                files[last] = found;
            }
            None => renamed[last] = name(last, true).exists(),
        }
        assert_eq!(fs::read_dir(scene.path(at)).unwrap().count(), files.len());
        for (number, bytes) in files.iter().enumerate() {
            assert!(fs::read(name(number, renamed[number])).unwrap() == *bytes, "file {number} after {change:?}");
        }
    }
    eventually("the scan ends", || scene.status()["recovering"] == false);
    assert_eq!(markers(scene.unmount(), "v"), 0);
    check(scene, "v", 0);
}

#[test]
fn an_overlay_loses_no_acknowledged_byte() {
    rootless(|scene| kill_during_a_workload(scene.init(""), "v", "", 20));
}

#[test]
fn a_two_path_mount_loses_no_acknowledged_byte() {
    rootless(|scene| {
        scene.init("--suite xchacha20-poly1305").ok("mkdir m");
        kill_during_a_workload(scene, "m", "m", 10);
    });
}

#[test]
fn the_scan_reaches_files_that_their_owner_may_not_read() {
    rootless(|scene| {
        scene.init("").ok("mkdir m");
        scene.mount("m").ok("mkdir -p m/shut/inner; seq 9999 > m/shut/inner/report");
        scene.ok(format!("truncate -s +5 {}", backing(scene, "v", "m/shut/inner/report").display()));
        scene.ok("chmod 0 m/shut/inner/report m/shut/inner m/shut");
        scene.kill_daemon();
        scene.mount("m");
        eventually("the scan ends", || scene.status()["recovering"] == false);
        assert_eq!(scene.status()["mended"][0], "shut/inner/report");
        scene.unmount().mount("m");
        let modes =
            scene.ok("for path in m/shut m/shut/inner m/shut/inner/report; do stat -c %a $path; chmod 700 $path; done");
        assert_eq!(modes, "0\n0\n0");
        scene.ok("seq 9999 | cmp - m/shut/inner/report");
    });
}

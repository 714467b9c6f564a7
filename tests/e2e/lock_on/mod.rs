//! `--lock-on`, against a stand-in for logind.

mod logind;

use std::io::PipeReader;

use logind::{Bus, Logind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::harness::{Outcome, Scene, eventually, has_programs, rootless};

fn with_bus(test: impl FnOnce(&Scene, Bus) + Send) {
    if has_programs(&["dbus-daemon"]) {
        rootless(|scene| test(scene.init(""), Bus::start(scene)));
    }
}

fn mount(scene: &Scene, address: &str, events: &str) -> Outcome {
    scene.sh(format!("DBUS_SYSTEM_BUS_ADDRESS={address} cryptfs-mount --passfile pw --scope user --lock-on {events} v"))
}

fn is_locked(scene: &Scene) -> bool {
    scene.status()["locked"] == true
}

fn is_released_within(seconds: i64, inhibitor: &PipeReader) -> bool {
    poll(&mut [PollFd::new(inhibitor, PollFlags::IN)], Some(&Timespec { tv_sec: seconds, tv_nsec: 0 })).unwrap() == 1
}

fn own_id() -> u32 {
    rustix::process::getuid().as_raw()
}

#[test]
fn sleep_waits_until_the_keys_are_wiped_every_time() {
    with_bus(|scene, bus| {
        let logind = Logind::start(&bus);
        mount(scene, &bus.address, "sleep").ok();
        scene.ok("echo secret > v/note");
        for _ in 0..3 {
            let (inhibitor, open) = (logind.inhibitor(), std::fs::File::open(scene.path("v/note")).unwrap());
            assert!(!is_released_within(0, &inhibitor) && !is_locked(scene));
            logind.prepare_for_sleep(true);
            assert!(is_released_within(30, &inhibitor));
            assert!(is_locked(scene) && std::io::read_to_string(open).is_err());
            logind.prepare_for_sleep(false);
            assert_eq!(scene.ok("cryptfs unlock --passfile pw v 2>/dev/null; cat v/note"), "secret");
        }
        logind.inhibitor();
        logind.lock_session(own_id());
        logind.settle();
        assert!(!is_locked(scene), "the screen was not asked for");
    });
}

#[test]
fn only_the_users_own_screen_locks() {
    with_bus(|scene, bus| {
        let logind = Logind::start(&bus);
        mount(scene, &bus.address, "sleep,screen").ok();
        logind.inhibitor();
        let locks = |announce: &dyn Fn()| {
            scene.ok("cryptfs unlock --passfile pw v");
            announce();
            logind.settle();
            is_locked(scene)
        };
        assert!(locks(&|| logind.lock_session(own_id())));
        assert!(locks(&|| logind.set_locked_hint(own_id(), true)));
        assert!(!locks(&|| logind.set_locked_hint(own_id(), false)));
        assert!(!locks(&|| logind.lock_session_as_a_stranger(&bus, own_id())));
        assert!(!locks(&|| logind.lock_session(own_id() + 1)));
        assert!(!locks(&|| logind.set_locked_hint(own_id() + 1, true)));
    });
}

#[test]
fn without_logind_nothing_is_mounted() {
    with_bus(|scene, bus| {
        for address in [bus.address.clone(), format!("{}-missing", bus.address)] {
            mount(scene, &address, "screen").fails_with("--lock-on needs logind");
            assert_eq!(scene.status()["state"], "unmounted");
        }
    });
}

#[test]
fn losing_the_bus_locks() {
    with_bus(|scene, bus| {
        let _logind = Logind::start(&bus);
        mount(scene, &bus.address, "screen").ok();
        drop(bus);
        eventually("the vault locks", || is_locked(scene));
    });
}

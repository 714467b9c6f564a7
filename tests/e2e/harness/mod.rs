//! Each test gets a scratch directory, a mount namespace of its own and, if it asks, an unprivileged user.
//!
//! Namespaces and user ids belong to threads, so tests run side by side in one process.

#[allow(unsafe_code)]
mod mapping;
mod scene;
mod shell;

use std::io::Write;
use std::time::{Duration, Instant};

pub use mapping::Mapping;
use rustix::process::{Gid, Uid};
pub use scene::{Outcome, PASSPHRASE, Scene};
pub use shell::Shell;

/// Accounts that every Linux has.
pub const ROOT: u32 = 0;
pub const ALICE: u32 = 1;
pub const BOB: u32 = 2;
pub const CAROL: u32 = 3;

/// Says so loudly if a test cannot run here. In CI that is a failure.
pub fn can_run(available: bool, needs: &str) -> bool {
    if !available {
        assert!(std::env::var_os("CI").is_none(), "this test needs {needs}");
        // Not `eprintln!`, which the test runner would swallow.
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        let _ = writeln!(std::io::stderr(), "SKIPPED {test}: it needs {needs}. `cargo xtask test` provides that");
    }
    available
}

pub fn has_programs(programs: &[&str]) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    programs.iter().all(|program| can_run(std::env::split_paths(&path).any(|dir| dir.join(program).is_file()), program))
}

fn is_root() -> bool {
    rustix::process::getuid().is_root()
}

/// Runs `work` on a new thread that has become `user`, as have the programs that it starts.
pub fn as_user<T: Send>(user: u32, work: impl FnOnce() -> T + Send) -> T {
    on_thread(|| {
        if is_root() && user != ROOT {
            let (uid, gid) = (Uid::from_raw(user), Gid::from_raw(user));
            rustix::thread::set_thread_groups(&[]).unwrap();
            rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
            rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
        }
        work()
    })
}

fn on_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let builder = std::thread::Builder::new().name(std::thread::current().name().unwrap_or_default().into());
    let joined = std::thread::scope(|scope| builder.spawn_scoped(scope, work).unwrap().join());
    joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Runs `test` as root, in a directory that every user can enter.
pub fn as_root(test: impl FnOnce(&Scene) + Send) {
    if can_run(is_root(), "root") {
        on_thread(|| test(&Scene::new(ROOT)));
    }
}

/// Runs `test` as an unprivileged user.
pub fn rootless(test: impl FnOnce(&Scene) + Send) {
    if is_root() || can_run(cryptfs::daemon::check_fuse().is_ok(), "FUSE") {
        on_thread(|| {
            let scene = Scene::new(ALICE);
            as_user(ALICE, || test(&scene));
        });
    }
}

/// Waits for something that happens in the background.
#[track_caller]
pub fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !happened() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The errno of a call that must fail.
#[track_caller]
pub fn errno<T>(result: Result<T, impl Into<std::io::Error>>) -> rustix::io::Errno {
    rustix::io::Errno::from_io_error(&result.err().expect("the call succeeded").into()).unwrap()
}

/// Bytes that depend only on `seed`.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    use rand::{Rng, SeedableRng};
    let mut bytes = vec![0; len];
    rand::rngs::SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

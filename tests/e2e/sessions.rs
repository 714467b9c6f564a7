//! Who has the key: sessions, scopes, commands, and locking.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

use crate::harness::{Mapping, PASSPHRASE, Scene, Shell, as_root, errno, eventually, rootless};

pub const NO_KEY: &str = "Required key not available";
pub const UNLOCK: &str = "cryptfs unlock --passfile pw v";

/// Every way to learn something about `v/dir/file` fails.
pub fn assert_shut_out(shell: &mut Shell) {
    for command in [
        "cat v/dir/file",
        "stat v/dir/file",
        "stat v/dir",
        "stat v/dir/absent",
        "ls v",
        "ls v/dir",
        "cd v/dir",
        "touch v/new",
    ] {
        shell.sh(command).fails_with(NO_KEY);
    }
}

/// Fills the kernel's caches too.
pub const FILL: &str =
    "mkdir -p v/dir && echo secret > v/dir/file && cat v/dir/file && ls -lR v && test ! -e v/dir/absent";

#[test]
fn another_session_gets_nothing_until_it_unlocks() {
    rootless(|scene| {
        scene.init("").mount("").ok(FILL);
        let mut other = Shell::new(scene);
        assert_shut_out(&mut other);
        assert_eq!(
            scene.ok("cd v/dir; setsid -w ls .. 2>/dev/null || /bin/pwd; cat file"),
            format!("{}\nsecret", scene.path("v/dir").display())
        );
        assert!(scene.status()["refused"].as_array().unwrap().iter().any(|refusal| refusal["program"] == "cat"));
        other.ok(UNLOCK);
        assert_eq!(other.ok("cat v/dir/file"), "secret");
        other.ok("cryptfs lock --this-session v");
        assert_shut_out(&mut other);
        assert_eq!(scene.ok("cat v/dir/file"), "secret");
    });
}

#[test]
fn what_was_cached_for_the_user_is_not_left_for_other_sessions() {
    for options in ["--scope user", "--scope session"] {
        rootless(|scene| {
            scene.init("").mount(options).ok(format!("{UNLOCK} --scope user"));
            let mut other = Shell::new(scene);
            other.ok(FILL);
            scene.ok("cryptfs lock v");
            assert_shut_out(&mut other);
            scene.ok(format!("stat v; {UNLOCK} --scope session; {FILL}"));
            assert_shut_out(&mut other);
        });
    }
}

/// In a container, as after `docker exec`, the ids of a session and a process group that began outside are 0.
#[test]
fn sessions_from_outside_a_pid_namespace_are_told_apart_and_expire() {
    as_root(|scene| {
        let mut container = Shell::new(scene);
        container.ok("unshare --pid --fork --kill-child --mount-proc sh -c 'touch up; exec sleep 300' >&- 2>&- &");
        eventually("the namespace is up", || scene.path("up").exists());
        let enter = format!("nsenter --target {} --pid --mount --wd", container.ok("pgrep -P $!"));
        let (mut one, mut other) = (Shell::new(scene.init("")), Shell::new(scene));
        let is_locked = || scene.ok(format!("{enter} cryptfs status v")).contains(", locked");
        let stayer = one.ok(format!("{enter} sh -c 'sleep 300 >&- 2>&- & echo $!'"));
        one.ok(format!("{enter} sh -ec 'cryptfs-mount --passfile pw v; {FILL}'"));
        other.sh(format!("{enter} cat v/dir/file")).fails_with(NO_KEY);
        other.ok(format!("{enter} sh -ec '{UNLOCK}; cat v/dir/file'"));
        one.ok(format!("{enter} sh -ec 'cat v/dir/file; {UNLOCK} --timeout 200ms'"));
        eventually("the key expires", is_locked);
        one.ok(format!("{enter} sh -ec '{UNLOCK}; cat v/dir/file; kill {stayer}'"));
        eventually("the key goes with the session's last process", is_locked);
    });
}

#[test]
fn a_key_goes_with_its_sessions_last_process() {
    rootless(|scene| {
        scene.init("").ok("cryptfs-mount --locked v; mkfifo go");
        // The leader exits at once. The job that it leaves keeps the session alive.
        scene.ok(format!("setsid -w bash -c '{UNLOCK}; {FILL}; (read < go; cat v/dir/file > seen) &'"));
        assert_eq!(scene.status()["state"], "unlocked");
        scene.ok("echo > go");
        eventually("the key has gone", || scene.status()["state"] == "locked");
        assert_eq!(scene.ok("cat seen"), "secret");
    });
}

#[test]
fn lock_works_while_files_are_open_and_mapped() {
    for options in ["", "--scope user", "--write-back"] {
        rootless(|scene| {
            scene.init("").mount(options).ok(format!("{FILL}; head -c 50000 /dev/zero > v/mapped"));
            let mut inside = Shell::new(scene);
            inside.ok(format!("{UNLOCK}; cd v/dir; exec 7< file"));
            let (file, mapped) = (
                File::open(scene.path("v/dir/file")).unwrap(),
                File::options().read(true).write(true).open(scene.path("v/mapped")).unwrap(),
            );
            let (mapping, mut listing) = (Mapping::new(&mapped, 50_000), fs::read_dir(scene.path("v/dir")).unwrap());
            file.read_exact_at(&mut [0; 6], 0).unwrap();
            mapping.write(20_000, b"dirty");
            mapped.write_all_at(b"pending", 30_000).unwrap();

            scene.ok("cryptfs lock v");
            assert_eq!(errno(file.read_at(&mut [0; 6], 0)), Errno::NOKEY);
            assert_eq!(errno(file.metadata()), Errno::NOKEY);
            assert_eq!(errno(mapped.write_at(b"x", 0)), Errno::NOKEY);
            assert_eq!(errno(listing.next().unwrap()), Errno::NOKEY);
            assert!(mapping.read(20_000, 5).is_err() && mapping.read(0, 1).is_err());
            inside.sh("cat file").fails_with(NO_KEY);
            inside.sh("stat absent").fails_with(NO_KEY);

            scene.ok(UNLOCK);
            assert_eq!(mapping.read(20_000, 5).unwrap(), b"dirty");
            assert_eq!(mapping.read(30_000, 7).unwrap(), b"pending");
            let back = inside.ok("cryptfs unlock --passfile ~/pw ~/v 2>/dev/null; cat <&7; basename $(/bin/pwd)");
            assert_eq!(back, "secret\ndir");
        });
    }
}

#[test]
fn lock_and_unlock_work_under_load_and_lose_nothing() {
    rootless(|scene| {
        scene.init("").mount("--scope user").ok("mkdir v/d");
        let mut writer = Shell::new(scene);
        writer.start("n=0; until test -e stop; do n=$((n+1)); echo $n > v/d/$n && echo $n >> acknowledged; cat v/d/1; done &>/dev/null; true");
        scene.ok(format!(
            "for round in $(seq 15); do sleep 0.03; cryptfs lock v; ! cat v/d/1; {UNLOCK}; done; touch stop"
        ));
        writer.finish().ok();
        scene.ok("test -s acknowledged; for n in $(cat acknowledged); do test $(< v/d/$n) = $n; done");
    });
}

#[test]
fn run_gives_the_key_to_descendants_across_setsid_and_to_nobody_else() {
    rootless(|scene| {
        scene.init("").ok("mkfifo go");
        let script = format!("{FILL}; setsid -f sh -c \"read x < go; cat v/dir/file > seen\"; exit 7");
        let mut shell = Shell::new(scene);
        assert_eq!(shell.sh(format!("cryptfs run --passfile pw v -- sh -c '{script}'")).code, 7);
        assert_shut_out(&mut shell);
        assert_eq!(scene.status()["holders"][0]["scope"], "command");
        scene.ok("echo > go");
        eventually("the last descendant has gone", || scene.status()["state"] == "locked");
        assert_eq!(scene.ok("cat seen"), "secret");
        assert_eq!(shell.sh("cryptfs run --passfile pw v -- ./no-such-program").fails_with("cannot run"), 127);
        // A session that has the key passes it on without a passphrase.
        assert_eq!(shell.ok(format!("{UNLOCK} 2>/dev/null; cryptfs run v -- setsid -w cat v/dir/file")), "secret");
    });
}

#[test]
fn unlock_pid_lets_in_a_running_programs_session() {
    rootless(|scene| {
        scene.init("").mount("").ok(FILL);
        let (mut program, mut bystander) = (Shell::new(scene), Shell::new(scene));
        scene.ok(format!("cryptfs unlock --pid {} v", program.pid()));
        assert_eq!(program.ok("cat v/dir/file"), "secret");
        assert_shut_out(&mut bystander);
        bystander.sh("cryptfs unlock --pid $$ v").fails_with("first line is empty");
        scene.sh("cryptfs unlock --pid 1 v").fails_with("belongs to root");
    });
}

#[test]
fn the_daemon_cannot_be_inspected_and_keeps_keys_in_locked_memory() {
    rootless(|scene| {
        let pid = &scene.init("").mount("").status()["pid"];
        scene.sh(format!("head -c1 /proc/{pid}/mem")).fails_with("Permission denied");
        scene.sh(format!("ls /proc/{pid}/fd")).fails_with("Permission denied");
        let locked = || scene.ok(format!("awk '/VmLck/ {{ print $2 }}' /proc/{pid}/status"));
        assert_ne!(locked(), "0");
        scene.ok("cryptfs lock v");
        assert_eq!(locked(), "0");
    });
}

/// How often each secret occurs in the writable memory of `v`'s daemon.
fn occurrences<const N: usize>(scene: &Scene, secrets: [&[u8]; N]) -> [usize; N] {
    let pid = &scene.status()["pid"];
    let (memory, mut counts) = (File::open(format!("/proc/{pid}/mem")).unwrap(), [0; N]);
    for line in fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines().filter(|line| line.contains(" rw")) {
        let range: Vec<_> = line.split(['-', ' ']).take(2).map(|hex| u64::from_str_radix(hex, 16).unwrap()).collect();
        let mut bytes = vec![0; (range[1] - range[0]) as usize];
        if memory.read_exact_at(&mut bytes, range[0]).is_ok() {
            counts
                .iter_mut()
                .zip(secrets)
                .for_each(|(count, secret)| *count += memchr::memmem::find_iter(&bytes, secret).count());
        }
    }
    counts
}

#[test]
fn lock_wipes_the_keys_and_the_plaintext_that_was_read() {
    as_root(|scene| {
        scene
            .init("")
            .mount("")
            .ok("yes 'plaintext to wipe' | head -c 300000 > v/large; echo 'plaintext to wipe' > v/small");
        let key = cipher::RecoveryCode::parse(&scene.ok("cryptfs recovery-code --passfile pw v")).unwrap();
        let cipher::ContentKey::Aes256Gcm(content) = key.content() else { unreachable!() };
        let secrets = [&key.master().expose_secret()[..], &content[..], b"plaintext to wipe", PASSPHRASE.as_bytes()];
        scene.unmount().mount("").ok("cat v/large v/small > /dev/null");
        let _open = File::open(scene.path("v/small")).unwrap();
        let [master, content, plaintext, passphrase] = occurrences(scene, secrets);
        assert_eq!((master, content, plaintext > 0, passphrase), (1, 1, true, 0));
        scene.ok("cryptfs lock v");
        assert_eq!(occurrences(scene, secrets), [0; 4]);
    });
}

#[test]
fn the_control_socket_ignores_other_users_and_survives_nonsense() {
    use std::io::{Read, Write};
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
    as_root(|scene| {
        scene.init("").mount("");
        let pid = &scene.status()["pid"];
        let name = scene.ok(format!("readlink /proc/{pid}/fd/* | grep ^socket | tr -dc '0-9\\n' | grep -wFf - /proc/net/unix | grep -om1 'cryptfs/.*'"));
        let exchange = |message: &[u8]| {
            let (mut stream, mut reply) =
                (UnixStream::connect_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap(), Vec::new());
            let _ = stream.write_all(message).and_then(|()| stream.read_to_end(&mut reply));
            String::from_utf8_lossy(&reply).into_owned()
        };
        assert!(exchange(b"\x08\0\0\0\"Status\"").contains("holders"));
        assert_eq!(crate::harness::as_user(crate::harness::BOB, || exchange(b"\x08\0\0\0\"Status\"")), "");
        assert!(exchange(b"\xff\xff\xff\xff").contains("longer than"));
        assert!(exchange(b"\x02\0\0\0{]").contains("does not know"));

        let address = SocketAddr::from_abstract_name(format!("{name}0")).unwrap();
        let impostor = crate::harness::as_user(crate::harness::BOB, || UnixListener::bind_addr(&address).unwrap());
        scene.ok(UNLOCK);
        assert_eq!(impostor.accept().unwrap().0.read(&mut [0; 1]).unwrap(), 0);
    });
}

#[test]
fn a_mounted_vault_is_found_wherever_it_is_moved() {
    rootless(|scene| {
        scene.init("").ok("mkdir m; cp -a v copy; echo 'the second passphrase' > pw2");
        scene.mount("m").ok("echo secret > m/file; mv v moved; mv copy v");
        assert_eq!(scene.status()["state"], "unmounted");
        assert!(scene.ok("cryptfs status m").contains("/moved: mounted at"));
        scene.ok("cryptfs passwd --passfile pw --new-passfile pw2 v; cryptfs ls --passfile pw2 v");
        scene.sh("cryptfs lock moved; cat m/file").fails_with(NO_KEY);
        assert_eq!(scene.ok("cryptfs unmount moved; ls m; cryptfs ls --passfile pw moved"), "file");
    });
}

#[test]
fn a_daemon_whose_mount_is_out_of_sight_is_not_denied() {
    rootless(|scene| {
        let mut user = Shell::new(scene.init("").mount("--scope user"));
        user.ok("cd v; fusermount3 -uz ~/v");
        for command in ["cryptfs lock v", "cryptfs unmount v"] {
            scene.sh(command).fails_with("its key may be in memory");
        }
        drop(user);
        eventually("the daemon has gone", || scene.sh("cryptfs lock v").text.contains("no key is in memory"));
    });
}

#[test]
fn relative_paths_work_from_inside_a_locked_vault() {
    rootless(|scene| {
        let mut shell = Shell::new(scene.init(""));
        shell.ok("cryptfs-mount --passfile pw v; mkdir -p v/dir/below");
        let enclosing = format!("lies inside the vault {}.", scene.path("v").display());
        for (dir, top) in [("dir", ".."), ("dir/below", "../../../v")] {
            shell.sh(format!("cd ~/v/{dir}; cryptfs lock .")).fails_with(&enclosing);
            assert!(shell.ok(format!("cryptfs lock {top} && cryptfs status {top}")).contains("mounted, locked"));
            shell.sh("cryptfs unlock --passfile ~/pw .").fails_with(&enclosing);
            shell.ok(format!("cryptfs unlock --passfile ~/pw {top} && ls"));
        }
    });
}

#[test]
fn a_working_directory_has_its_path_again_under_run_and_after_unlock_pid() {
    for options in ["--scope session", "--scope user"] {
        rootless(|scene| {
            let (mut shell, dir) = (Shell::new(scene.init("")), scene.path("v/dir").display().to_string());
            shell.ok(format!("cryptfs-mount --passfile pw {options} v; {FILL}; cd v/dir; cryptfs lock .."));
            assert_eq!(shell.ok("cryptfs run --passfile ~/pw ~/v -- /bin/pwd"), dir);
            scene.ok(format!("cryptfs lock v; {UNLOCK} --pid {}", shell.pid()));
            assert_eq!(scene.status()["holders"].as_array().unwrap().len(), 1);
            assert_eq!(shell.ok("/bin/pwd"), dir);
        });
    }
}

#[test]
fn an_unlock_says_only_when_nobody_else_has_the_key() {
    rootless(|scene| {
        assert!(scene.init("").mount("").ok(UNLOCK).contains("this terminal session only"));
        assert!(Shell::new(scene).ok(UNLOCK).contains("this terminal session too"));
        assert!(scene.ok(format!("{UNLOCK} --scope user; {UNLOCK}")).contains("other programs still have the key"));
    });
}

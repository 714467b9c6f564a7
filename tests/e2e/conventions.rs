//! Being started and stopped by other programs: shells, mount(8), pam_mount and systemd.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use crate::harness::{ALICE, PASSPHRASE, Scene, Shell, as_root, as_user, has_programs, rootless};

/// Makes the vault `v` with the script `tool` in it, and the mount point `m`.
fn prepare(scene: &Scene) {
    scene.init("").mount("").ok("mkdir m; printf '#!/bin/sh\\necho ran\\n' > v/tool; chmod +x v/tool");
    scene.unmount();
}

#[track_caller]
fn assert_read_only_and_noexec(scene: &Scene) {
    assert_eq!(scene.ok("sh m/tool"), "ran");
    scene.sh("m/tool").fails_with("Permission denied");
    scene.sh("touch m/new").fails_with("Read-only file system");
    let options = scene.ok("findmnt -no OPTIONS m");
    assert!(options.contains("nosuid,nodev"), "{options}");
}

/// mount(8) ignores PATH, so `program` appears as /sbin/`name`, in the scene's own namespace only.
fn install(scene: &Scene, program: &str, name: &str) {
    scene.ok(format!(
        r#"mkdir helpers; ln -s "$(command -v {program})" helpers/{name}
        mount -t overlay overlay -o "lowerdir=$PWD/helpers:$(realpath /sbin)" /sbin"#
    ));
}

#[test]
fn mount_finds_cryptfs_through_mount_fuse() {
    as_root(|scene| {
        if has_programs(&["mount.fuse3"]) {
            prepare(scene);
            install(scene, "cryptfs", "cryptfs");
            scene.ok("mount -t fuse.cryptfs $PWD/v m -o ro,noexec,nofail,passfile=$PWD/pw");
            assert_read_only_and_noexec(scene);
            scene.ok("umount m");
        }
    });
}

#[test]
fn an_fstab_line_mounts_through_the_packaged_helper() {
    as_root(|scene| {
        prepare(scene);
        install(scene, "cryptfs-mount", "mount.fuse.cryptfs");
        scene.ok(r#"mv v 'my vault'; echo wrong-wrong-wrong > wrong
            line() { echo "$PWD/my\\040vault $PWD/m fuse.cryptfs ro,noexec,nofail,scope=user,passfile=$PWD/$1 0 0"; }
            line pw > fstab; line wrong > fstab.wrong"#);
        scene.sh("mount -T fstab.wrong $PWD/m").fails_with("wrong passphrase");
        scene.ok("env -i setsid -w mount -T fstab -a; mount -T fstab -a");
        assert_read_only_and_noexec(scene);
        assert_eq!(scene.ok("grep -c \" $PWD/m \" /proc/mounts; umount m"), "1");
    });
}

#[test]
fn root_mounts_for_a_user_with_setuid() {
    as_root(|scene| {
        scene.ok(format!("chown -R {ALICE}:{ALICE} ."));
        as_user(ALICE, || prepare(scene));
        install(scene, "cryptfs-mount", "mount.fuse.cryptfs");
        let mount = |user: &str| {
            scene.sh(format!(
                "env -i mount -t fuse.cryptfs v m -o setuid={user},scope=user,extpass='echo $HOME > home; cat pw'"
            ))
        };
        mount("no-such-user").fails_with("there is no user no-such-user");
        mount(&format!("$(id -un {ALICE})")).ok();
        assert_eq!(as_user(ALICE, || scene.ok("m/tool; touch m/new; stat -c %u m/new")), format!("ran\n{ALICE}"));
        assert_eq!(scene.ok("cat home"), scene.ok(format!("getent passwd {ALICE} | cut -d: -f6")));
    });
}

/// pam_mount runs `mount.fuse` as the user in a new session, and pipes in the login password without a line ending.
#[test]
fn pam_mount_pipes_in_the_passphrase() {
    rootless(|scene| {
        if has_programs(&["mount.fuse"]) {
            prepare(scene);
            let mount = "setsid -w mount.fuse cryptfs-mount#$PWD/v $PWD/m -o ro,noexec,nodev,nosuid,scope=user";
            scene.ok(format!("printf %s '{PASSPHRASE}' | {mount}"));
            assert_read_only_and_noexec(scene);
            scene.ok("fusermount3 -u m");
        }
    });
}

#[test]
fn systemd_hears_when_the_mount_is_ready_and_sigterm_unmounts_it_cleanly() {
    rootless(|scene| {
        let clean = scene.init("").ok("ls v/cryptfs.meta");
        let path = scene.path("notify");
        let sockets = [
            (SocketAddr::from_pathname(&path), path.display().to_string()),
            (SocketAddr::from_abstract_name(path.to_str().unwrap()), format!("@{}", path.display())),
        ];
        for (address, name) in sockets {
            let (socket, mut message) = (UnixDatagram::bind_addr(&address.unwrap()).unwrap(), [0; 64]);
            socket.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
            let (mut service, mut user) = (Shell::new(scene), Shell::new(scene));
            service.start(format!("NOTIFY_SOCKET={name} cryptfs-mount --foreground --scope user --passfile pw v"));
            let len = socket.recv(&mut message).unwrap();
            assert_eq!(&message[..len], b"READY=1");

            user.ok("cd v; exec 3>>note; echo kept >&3");
            scene.ok(format!("kill -TERM {}", scene.status()["pid"]));
            service.finish().ok();
            assert_eq!(scene.status()["state"], "unmounted");
            assert_eq!(scene.ok("ls v/cryptfs.meta"), clean, "a marker was left");
            assert_ne!(user.sh("echo late >&3").code, 0);
        }
        assert_eq!(scene.mount("").ok("cat v/note"), "kept\nkept");
    });
}

#[test]
fn an_unusable_fuse_device_is_explained() {
    as_root(|scene| {
        scene.ok(format!("chown -R {ALICE}:{ALICE} ."));
        as_user(ALICE, || _ = scene.init(""));
        // Both change only the scene's own view of /dev.
        let cases = [
            ("touch closed; chmod 600 closed; mount --bind closed /dev/fuse", "chmod 666 /dev/fuse"),
            ("mkdir bare; cp -a /dev/null bare; mount --bind bare /dev", "modprobe fuse"),
        ];
        for (spoil, advice) in cases {
            scene.ok(spoil);
            for command in ["cryptfs-mount --passfile pw v", "cryptfs doctor"] {
                assert_eq!(as_user(ALICE, || scene.sh(command)).fails_with(advice), 1);
            }
        }
        assert_eq!(scene.status()["state"], "unmounted");
    });
}

#[test]
fn nobody_is_left_under_a_mount_where_they_could_save_plain_files() {
    rootless(|scene| {
        scene.init("").ok("mkdir m old");
        for (dir, arguments) in [
            ("m", "~/v ."),
            ("m", "--ciphertext-at . ~/v"),
            ("old", "--suite cryptfs-1998 ."),
            ("v/cryptfs.data", ".."),
        ] {
            assert_eq!(
                scene.sh(format!("cd {dir}; cryptfs-mount --passfile ~/pw {arguments}")).fails_with("you are in"),
                10
            );
        }
        let mut shell = Shell::new(scene);
        shell.ok("cd m");
        scene.sh("cryptfs-mount --passfile pw v m").fails_with(&format!("bash (process {}) is in", shell.pid()));
        scene.sh("cryptfs-mount --passfile pw --suite cryptfs-1998 m").fails_with("Make it leave");

        assert!(shell.ok("cd ~/v; cryptfs-mount --passfile ~/pw .").contains(r#"cd "$PWD""#));
        shell.sh("echo secret > file").fails_with("Permission denied");
        shell.ok(r#"cd "$PWD" && echo secret > file; cd"#);
        assert_eq!(scene.unmount().ok("cd v; cryptfs run --passfile ~/pw . -- cat file"), "secret");
    });
    as_root(|scene| _ = scene.init("").sh("cd v; cryptfs-mount --passfile ~/pw .").fails_with("you are in"));
}

/// It looks at the source of every mount on the machine.
#[test]
fn a_locked_vault_does_not_stop_mkfs_btrfs() {
    if has_programs(&["mkfs.btrfs"]) {
        as_root(|scene| {
            scene.init("").ok("cryptfs-mount --locked --ciphertext-at $(mktemp -dp .) v");
            scene.ok("truncate -s 128M image; mkfs.btrfs -q image");
            assert_eq!(scene.status()["vault"], scene.path("v").to_str().unwrap());
        });
    }
}

//! One mount for all users.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::io::Errno;

use crate::harness::{ALICE, BOB, CAROL, Mapping, Scene, Shell, as_root, as_user, errno, eventually, has_programs};
use crate::sessions::{FILL, NO_KEY, UNLOCK, assert_shut_out};
use crate::several_keys::{add_keys, churn};

const DENIED: &str = "Permission denied";

fn mount_shared(scene: &Scene, options: &str) {
    scene.ok("mkdir -m 1777 v");
    scene.init("").ok(format!("cryptfs-mount --shared --locked {options} v"));
}

fn unlocked(user: u32, scene: &Scene) -> Shell {
    let mut shell = Shell::of(user, scene);
    shell.ok(UNLOCK);
    shell
}

#[test]
fn three_users_and_a_keyless_root_work_at_once() {
    as_root(|scene| {
        mount_shared(scene, "");
        let users = [(ALICE, "alice"), (BOB, "bob"), (CAROL, "caroline")];
        add_keys(scene, &users.map(|(_, name)| name));
        let mut shells = users.map(|(user, _)| Shell::of(user, scene));
        for (shell, (_, name)) in shells.iter_mut().zip(users) {
            shell.sh("ls v").fails_with(NO_KEY);
            shell.start(format!("cryptfs unlock --passfile {name} v && {}", churn(name)));
        }
        scene.ok("for round in $(seq 40); do test \"$(echo v/*)\" = 'v/README.txt v/cryptfs.data v/cryptfs.meta'; test ! -e v/file; done");
        shells.iter_mut().for_each(|shell| _ = shell.finish().ok());
        assert_eq!(shells[1].ok("stat -c %u:%g v/file v/same"), "2:2\n2:2");

        scene.sh("touch v/new").fails_with("Read-only");
        scene.sh("rm -r v/cryptfs.meta").fails_with("Read-only");
        scene.ok("! grep -rq caroline v; mkdir restored; tar c -C v . | tar x -C restored; cryptfs check --passfile bob restored");
        assert_eq!(scene.ok("cryptfs-mount --passfile bob restored 2>/dev/null; cat restored/same/file"), "bob");

        // A user locks only their own keys, and cannot stop the mount.
        shells[0].ok("cryptfs lock v");
        shells[0].sh("cryptfs unmount --force v").fails_with("only root");
        shells[0].sh("cryptfs unmount v").fails_with("needs root");
        assert_eq!(shells[1].ok("cat v/file"), "bob");
    });
}

#[test]
fn another_users_private_mount_is_named_as_theirs() {
    as_root(|scene| {
        scene.ok(format!("mkdir m; chown -R {ALICE} ."));
        as_user(ALICE, || _ = scene.init("").mount("m"));
        for path in ["v", "m"] {
            as_user(BOB, || scene.sh(format!("cryptfs status {path}")).fails_with("serves nobody else"));
        }
    });
}

#[test]
fn permissions_acls_and_ownership_apply_on_top_of_the_key() {
    as_root(|scene| {
        mount_shared(scene, "");
        let (mut alice, mut bob) = (unlocked(ALICE, scene), unlocked(BOB, scene));
        alice
            .ok(format!("{FILL}; chmod 600 v/dir/file; mkdir -m 700 v/own; touch v/own/x v/top; mkfifo -m 644 v/pipe"));
        for command in
            ["cat v/dir/file", "stat v/own/x", "ls v/own", "touch v/dir/new", "rm -f v/dir/file", "echo x > v/pipe"]
        {
            bob.sh(command).fails_with(DENIED);
        }
        alice.ok("ln -s top v/planted; cat v/planted");
        assert_eq!(bob.ok("readlink v/planted"), "top");
        bob.sh("cat v/planted").fails_with(DENIED);
        bob.sh(format!("{UNLOCK} --idle 1h --on-expiry wait")).fails_with("would block everyone");
        bob.sh("cryptfs grant --user root v").fails_with("root cannot borrow");
        bob.sh("rm -f v/top").fails_with("not permitted");
        bob.sh("chmod 666 v/top").fails_with("not permitted");
        alice.ok("setfacl -m u:2:w v/dir/file");
        bob.ok("echo more >> v/dir/file; stat v/pipe");
        bob.sh("cat v/dir/file").fails_with(DENIED);
        assert_eq!(alice.ok("cat v/dir/file"), "secret\nmore");
        assert_shut_out(&mut Shell::of(ALICE, scene));

        // A setuid program has its owner's permissions and its runner's key.
        scene.ok("cp /bin/cat setuid-cat; chown 1 setuid-cat; chmod 4755 setuid-cat");
        assert_eq!(bob.ok("./setuid-cat v/dir/file"), "secret\nmore");
        Shell::of(CAROL, scene).sh("./setuid-cat v/dir/file").fails_with(NO_KEY);
    });
}

#[test]
fn a_lent_key_works_until_it_is_revoked() {
    as_root(|scene| {
        mount_shared(scene, "");
        let (mut alice, mut bob) = (unlocked(ALICE, scene), Shell::of(BOB, scene));
        alice.ok(format!(
            "{FILL}; chmod 666 v/dir/file; (umask 077; echo mine > v/dir/private); cryptfs grant --user 2 --read-only v"
        ));
        assert_eq!(bob.ok("exec 7< v/dir/file; cat v/dir/file"), "secret");
        bob.sh("echo x >> v/dir/file").fails_with("Read-only");
        bob.sh("cat v/dir/private").fails_with(DENIED);
        bob.sh("cryptfs grant --user 3 v").fails_with("cannot be passed on");
        Shell::of(CAROL, scene).sh("cryptfs revoke --user 2 v").fails_with("lent no key");

        // Even with the file in the kernel's cache again.
        alice.ok("cryptfs revoke --user 2 v; cat v/dir/file");
        bob.sh("sh -c 'head -c1 <&7'").fails_with(NO_KEY);
        assert_shut_out(&mut bob);

        alice.ok("cryptfs grant --user 2 --bypass-permissions v");
        assert_eq!(bob.ok("cat v/dir/private; touch v/dir/made; stat -c %u v/dir/made"), "mine\n1");
        alice.ok("cryptfs grant --user 2 --timeout 200ms v");
        eventually("the loan expires", || bob.sh("ls v").text.contains(NO_KEY));
        alice.ok("cryptfs grant --user 2 v; cryptfs lock v");
        assert_shut_out(&mut bob);
    });
}

#[test]
fn a_former_borrower_cannot_use_a_mapping() {
    as_root(|scene| {
        mount_shared(scene, "");
        // The kernel sends dirty pages in root's name.
        let (_root, mut alice) = (scene.ok(format!("{UNLOCK} --scope user")), unlocked(ALICE, scene));
        alice.ok(format!("{FILL}; chmod 666 v/dir/file; cryptfs grant --user 2 v"));
        as_user(BOB, || {
            let file = File::options().read(true).write(true).open(scene.path("v/dir/file")).unwrap();
            let mapping = Mapping::new(&file, 7);
            mapping.write(0, b"S");
            assert_eq!(alice.ok("cryptfs revoke --user 2 v 2>/dev/null; cat v/dir/file"), "Secret");
            assert!(mapping.read(0, 6).is_err() && file.sync_all().is_err());
            assert_eq!(errno(file.write_at(b"x", 0)), Errno::NOKEY);
        });
    });
}

#[test]
fn a_set_id_program_lends_its_group_to_no_helper() {
    as_root(|scene| {
        mount_shared(scene, "");
        scene.ok("mkdir -m 777 out; cp /bin/sleep setgid-sleep; chgrp 4242 setgid-sleep; chmod 2755 setgid-sleep");
        let mut alice = Shell::of(ALICE, scene);
        alice.ok("./setgid-sleep 60 & until grep -q '^Gid.*4242' /proc/$!/status; do sleep 0.01; done");
        alice.ok(format!(
            "{UNLOCK} --pid $! --timeout 50ms --on-expiry-run 'id -G > ~/out/new; mv ~/out/new ~/out/groups'"
        ));
        eventually("the helper has run", || scene.path("out/groups").exists());
        assert_eq!(scene.ok("cat out/groups; stat -c %u out/groups"), "1\n1");
    });
}

#[test]
fn ids_map_in_both_directions() {
    as_root(|scene| {
        mount_shared(scene, "--range-map 'uid 1 map 5001 uid 2 3 squash 6000 gid 1 3 map 7001'");
        let (mut alice, mut bob, mut carol) = (unlocked(ALICE, scene), unlocked(BOB, scene), unlocked(CAROL, scene));
        alice.ok("umask 077; echo a > v/a");
        carol.ok("umask 077; echo c > v/c");
        assert_eq!(alice.ok("stat -c %u:%g v/a v/c"), "1:1\n2:3");
        assert_eq!(bob.ok("cat v/c"), "c");
        bob.sh("cat v/a").fails_with(DENIED);
        assert_eq!(alice.ok("setfacl -m u:3:r v/a; getfacl -n v/a | grep ^user:[0-9]"), "user:2:r--");
        assert_eq!(bob.ok("cat v/a"), "a");
        assert_eq!(scene.ok("find v/cryptfs.data -type f -printf '%U:%G\\n' | sort"), "5001:7001\n6000:7003");
    });
}

#[test]
fn a_cloaked_file_is_absent_from_listings_and_lookups() {
    as_root(|scene| {
        mount_shared(scene, "--cloak 'uid +007 1 1'");
        let (mut alice, mut bob) = (unlocked(ALICE, scene), unlocked(BOB, scene));
        alice.ok("mkdir -m 777 v/d; echo x > v/d/public; (umask 077; echo x > v/d/hidden); ls -l v/d");
        assert_eq!(bob.ok("ls v/d"), "public");
        bob.sh("stat v/d/hidden").fails_with("No such file");
        bob.sh("echo y > v/d/mine; mv v/d/mine v/d/hidden").fails_with(DENIED);
        bob.sh("echo y > v/d/hidden").fails_with(DENIED);
        assert_eq!(alice.ok("cat v/d/hidden; chmod o+r v/d/hidden"), "x");
        assert_eq!(bob.ok("cat v/d/hidden"), "x");
    });
}

#[test]
fn pjdfstest_passes() {
    if !has_programs(&["pjdfstest"]) {
        return;
    }
    as_root(|scene| {
        mount_shared(scene, "");
        std::fs::write(scene.path("pjdfstest.toml"), include_str!("pjdfstest.toml")).unwrap();
        // It changes only its effective user, so root's key serves throughout.
        scene.ok(UNLOCK);
        let report = scene.ok("mkdir -m 777 v/t elsewhere; pjdfstest -c pjdfstest.toml -p $PWD/v/t -s $PWD/elsewhere");
        assert!(report.contains("Summary: 0 failed, 14 skipped, 384 passed"), "{report}");
    });
}

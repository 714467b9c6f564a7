//! `import`, `export`, `ls` and `cat`.

use crate::harness::{as_root, has_programs, noise, rootless};
use crate::sample;

#[test]
fn every_suite_keeps_a_tree_through_import_a_mount_and_export() {
    if !sample::has_tools() {
        return;
    }
    for suite in ["aes-256-gcm", "xchacha20-poly1305", "aes-cbc"] {
        rootless(|scene| {
            sample::make(scene, "plain");
            // This suite has no holes.
            scene.ok(if suite == "aes-cbc" { "truncate -s 1M plain/plain-holes" } else { "true" });
            let (before, changes) = (sample::describe(scene, "plain"), "find plain -printf '%C@\\n'");
            let unchanged = scene.ok(changes);
            scene.init(&format!("--suite {suite}")).ok("cryptfs import --passfile pw plain v deep/down");
            assert_eq!(scene.ok(changes), unchanged);
            sample::assert_same(scene.mount(""), "v/deep/down", &before);
            // What is exported must not pick this up.
            scene
                .unmount()
                .ok("mkdir out; setfacl -m d:u:9:rwx out; cryptfs export --passfile pw v out/tree /deep/down");
            sample::assert_same(scene, "out/tree", &before);
        });
    }
}

#[test]
fn nothing_is_overwritten_or_skipped_in_silence() {
    rootless(|scene| {
        scene.init("").ok("mkdir in; echo one > in/a; echo two > in/b; cryptfs import --passfile pw in v");
        assert!(scene.ok("cryptfs import --passfile pw in v").contains("same contents: 2 files"));
        scene.sh("echo new | tee in/a in/c; cryptfs import --passfile pw in v").fails_with("a: something different");
        assert_eq!(scene.ok("cryptfs cat --passfile pw v a; cryptfs cat --passfile pw v c"), "one\nnew");
        scene.sh("cryptfs export --passfile pw v in").fails_with("a: something different");
        assert_eq!(scene.ok("cat in/a"), "new");
        scene.sh("mkdir odd odd/cryptfs.meta; cryptfs import --passfile pw odd v").fails_with("reserved");
        scene
            .sh("echo x > in/shut; chmod 0 in/shut; cryptfs import --passfile pw in v sub")
            .fails_with("shut: Permission");
        scene.ok("cryptfs import --passfile pw in/b v sub/renamed; cryptfs export --passfile pw v single sub/renamed");
        assert_eq!(scene.ok("cat single"), "two");
        rustix::fs::setxattr(scene.path("single"), "user.tag", b"1", rustix::fs::XattrFlags::empty()).unwrap();
        scene.sh("cryptfs import --passfile pw single v b").fails_with("without its attribute user.tag");
    });
}

#[test]
fn export_stays_inside_its_destination() {
    rootless(|scene| {
        scene
            .init("")
            .ok("mkdir -p outside in/dir in/v; echo x | tee in/dir/file in/file in/v/file; ln -s ../outside in/link");
        scene.ok(
            "cryptfs import --passfile pw in v; mkdir out; ln -s ../outside out/dir; ln -s ../outside/new out/file",
        );
        let text = scene.sh("cryptfs export --passfile pw v out").text;
        assert!(text.contains("dir: something different") && text.contains("\nfile: something different"), "{text}");
        // The first export left the vault's own symlink in the destination.
        scene.sh("cryptfs export --passfile pw v out/file file").fails_with("something different");
        scene.sh("cryptfs export --passfile pw v elsewhere link/file").fails_with("symlinks are not followed");
        scene.sh("cryptfs export --passfile pw v elsewhere ../pw").fails_with("cannot hold `..`");
        scene.sh("cryptfs import --passfile pw in v link/in").fails_with("symlinks are not followed");
        assert_eq!(scene.ok("ls -A outside"), "");

        scene.sh("cryptfs export --passfile pw v .").fails_with("v: is the vault itself");
        for nested in ["import . v", "import v/cryptfs.data v", "import v v"] {
            scene.sh(format!("cryptfs {nested} --passfile pw")).fails_with("one inside the other");
        }
        assert_eq!(scene.ok("ls -A v"), "README.txt\ncryptfs.data\ncryptfs.meta");
    });
}

#[test]
fn damage_is_named_and_never_exported_as_data() {
    rootless(|scene| {
        std::fs::write(scene.path("big"), noise(1, 1 << 20)).unwrap();
        scene.init("").ok("cryptfs import --passfile pw big v; cryptfs import --passfile pw pw v");
        scene.ok("printf 'sixteen bytes...' | dd of=$(find v/cryptfs.data -size +1M) bs=1 seek=600000 conv=notrunc");
        assert_eq!(scene.sh("cryptfs export --passfile pw v out").fails_with("big: page 146 is damaged"), 26);
        assert_eq!(scene.ok("ls out"), "pw");
        assert_eq!(scene.sh("cryptfs cat --passfile pw v big > part").code, 26);
        scene.ok("cmp -n $(stat -c %s part) part big");
    });
}

#[test]
fn ls_shows_names_that_cannot_steer_a_terminal() {
    rootless(|scene| {
        scene
            .init("")
            .ok(r"mkdir -p in/dir; echo 12345 > in/dir/$'a\e[2J\n'; ln -s $'\r' in/link; chmod 4750 in/dir/*");
        scene.ok("touch -d @1000000000 in/dir/*; cryptfs import --passfile pw in v");
        assert_eq!(scene.ok("cryptfs ls --passfile pw v"), "dir\nlink");
        assert_eq!(scene.ok("cryptfs ls -R --passfile pw v"), "dir\ndir/a\\u{1b}[2J\\n\nlink");
        let long = scene.ok("cryptfs ls -lR --passfile pw v | tr -s ' ' | cut -d ' ' -f 1,4-");
        assert!(long.contains("-rwsr-x--- 6 2001-09-09T01:46:40Z dir/a") && long.ends_with("link -> \\r"), "{long}");
    });
}

#[test]
fn stock_age_opens_what_is_exported_to_a_recipient() {
    if !has_programs(&["age", "age-keygen", "ssh-keygen"]) {
        return;
    }
    rootless(|scene| {
        std::fs::write(scene.path("file"), noise(2, 700_000)).unwrap();
        scene.init("").ok("cryptfs import --passfile pw file v; age-keygen -o id; age-keygen -y id > id.pub");
        scene.ok("ssh-keygen -q -N '' -t ed25519 -f ed; ssh-keygen -q -N '' -t rsa -b 2048 -f rsa");
        for key in ["id", "ed", "rsa"] {
            scene.ok(format!(r#"cryptfs export --passfile pw --to "$(cat {key}.pub)" v {key}.age file"#));
            scene.ok(format!("age -d -i {key} {key}.age | cmp - file"));
        }
        scene.ok("cryptfs export --passfile pw --to id.pub --to ed.pub v - file | age -d -i ed | cmp - file");
        scene.sh("cryptfs export --passfile pw --to id.pub v id.age file").fails_with("exists already");
        scene.sh("cryptfs export --passfile pw --to id.pub v all.age /").fails_with("not a regular file");
        assert!(!scene.path("all.age").exists());
    });
}

#[test]
fn a_mounted_gocryptfs_or_encfs_view_can_be_imported() {
    let gocryptfs = "[ -e old/gocryptfs.conf ] || gocryptfs -q -init -scryptn 10 -passfile pw old
        gocryptfs -q -acl -nosyslog -passfile pw old view";
    let peers = [("gocryptfs", gocryptfs), ("encfs", "encfs --standard --stdinpass $PWD/old $PWD/view < pw")];
    for (_, mount) in peers.into_iter().filter(|(peer, _)| has_programs(&[peer]) && sample::has_tools()) {
        as_root(|scene| {
            sample::make(scene, "plain");
            // EncFS has shorter names, and does not tell where holes are.
            scene.ok("rm -r plain/plainplain* plain/plain-holes; mkdir old view");
            // Mounted afresh, since EncFS goes on showing old link counts.
            scene.ok(format!("{mount}; cp -a plain/. view; umount -l view; {mount}"));
            scene.init("").ok("cryptfs import --passfile pw view v; cryptfs export --passfile pw v out");
            sample::assert_same(scene, "out", &sample::describe(scene, "view"));
        });
    }
}

#[test]
fn a_vaults_store_takes_no_plain_file_and_no_other_vault() {
    if !has_programs(&["age-keygen"]) {
        return;
    }
    rootless(|scene| {
        scene.init("").ok("cp -a v w; ln -s w link; age-keygen | age-keygen -y > id.pub");
        scene.ok("mkdir -p in/w; echo x > in/w/file; cryptfs import --passfile pw in v; cryptfs import --passfile pw w v kept");
        let before = scene.ok("find v w");
        let exports = ["v v", "v v/out", "v w", "v w/sub", "v link/cryptfs.data/new w/file", "--to id.pub v w w/file"];
        let others = ["init w/new", "init w/cryptfs.data/new", "encrypt w/cryptfs.data"].map(String::from);
        for command in exports.map(|arguments| format!("export {arguments}")).into_iter().chain(others) {
            scene.sh(format!("cryptfs {command} --passfile pw")).fails_with("lies in the store of the vault");
        }
        scene.sh("cryptfs export --passfile pw v .").fails_with("w: is another vault");
        scene.sh("cryptfs import --passfile pw w v").fails_with("import from its mount point");
        assert_eq!(scene.ok("find v w"), before);
        // A mounted vault encrypts what it is given, and a copy of a vault can be finished.
        scene.ok("cryptfs-mount --passfile pw w; for run in 1 2; do cryptfs export --passfile pw v w/out; done");
    });
}

#[test]
fn a_trailing_slash_names_a_directory() {
    if !has_programs(&["age-keygen"]) {
        return;
    }
    rootless(|scene| {
        scene
            .init("")
            .ok("echo x > file; age-keygen | age-keygen -y > id.pub; cryptfs import --passfile pw file v new/");
        scene.ok(
            "cryptfs export --passfile pw v out/ new/file; cryptfs export --passfile pw --to id.pub v sealed/ new/file",
        );
        assert_eq!(scene.ok("cat out/file; ls sealed"), "x\nfile.age");
        scene.sh("cryptfs export --passfile pw v file/ new/file").fails_with("Not a directory");
    });
}

//! `cryptfs doctor`.

use crate::harness::{Scene, as_root, eventually, has_programs, rootless};

/// The report's line about `topic`.
#[track_caller]
fn line<'a>(report: &'a str, topic: &str) -> &'a str {
    report.lines().map(str::trim).find(|line| line.get(6..).is_some_and(|rest| rest.starts_with(topic))).expect(report)
}

#[test]
fn a_sound_machine_passes_and_nothing_is_left_behind() {
    rootless(|scene| {
        let listing = || scene.ok("find . | sort");
        let examine = |path: &str| {
            let report = scene.ok(format!("TMPDIR=$PWD cryptfs doctor {path}"));
            for topic in ["FUSE", "lockable memory", "writes at any offset", "modes", "hard links", "long names"] {
                assert_eq!(line(&report, topic), format!("ok    {topic}"));
            }
        };
        scene.init("");
        let before = listing();
        ["v", "not-yet", "."].into_iter().for_each(examine);
        scene.mount("");
        examine("v");
        scene.unmount();
        examine("v");
        assert_eq!(listing(), before);
    });
}

#[test]
fn limits_and_sandboxes_are_explained() {
    rootless(|scene| {
        scene.sh("ulimit -l 0; cryptfs doctor").fails_with("FAIL  lockable memory");
        scene.sh("setpriv --no-new-privs cryptfs doctor").fails_with("NoNewPrivileges");
        scene.sh("cryptfs doctor /usr").fails_with("FAIL  writing");
        let tight = scene.init("").ok("ulimit -l 32; cryptfs doctor; cryptfs-mount --passfile pw v; echo x > v/file");
        assert!(line(&tight, "lockable memory").starts_with("warn"), "{tight}");
    });
}

#[test]
fn only_swap_that_reaches_a_disk_in_the_clear_is_named() {
    as_root(|scene| {
        // Made-up devices, in the scene's own view of /sys and /proc.
        let report = scene.ok(r#"mkdir -p sys/block; echo Filename > swaps; minor=0
            for name in plain zram0 luks lvm-on-luks lvm-on-both; do
                mknod $name b 240 $((minor += 1)); mkdir -p sys/$name/{dm,slaves}; ln -s ../$name sys/block/240:$minor
                echo "$PWD/$name partition 1 0 -2" >> swaps
            done
            echo CRYPT-LUKS2-1234 > sys/luks/dm/uuid
            ln -s ../../luks sys/lvm-on-luks/slaves; ln -s ../../{luks,plain} sys/lvm-on-both/slaves
            mount --bind sys /sys/dev; mount --bind swaps /proc/swaps; cryptfs doctor"#);
        let named = format!("warn  swap: {0}/plain, {0}/lvm-on-both is not encrypted", scene.dir.display());
        assert!(line(&report, "swap").starts_with(&named), "{report}");
    });
}

fn on_rclone(scene: &Scene, cache_mode: &str) -> crate::harness::Outcome {
    let mount = format!("rclone mount --config /dev/null --vfs-cache-mode {cache_mode} remote {cache_mode}");
    scene.ok(format!("mkdir -p remote {cache_mode}; {mount} &"));
    eventually("rclone has mounted", || scene.sh(format!("mountpoint -q {cache_mode}")).code == 0);
    scene.sh(format!("trap 'ls -A {cache_mode}; fusermount3 -uz {cache_mode}' EXIT; cryptfs doctor {cache_mode}"))
}

#[test]
fn rclone_needs_its_write_cache() {
    if has_programs(&["rclone"]) {
        rootless(|scene| {
            on_rclone(scene, "off").fails_with("--vfs-cache-mode writes");
            let report = on_rclone(scene, "writes").ok();
            assert!(line(&report, "writes at any offset").starts_with("ok") && !report.contains("doctor-"), "{report}");
            for topic in ["modes", "hard links", "extended attributes", "inode numbers"] {
                assert!(line(&report, topic).starts_with("warn"), "{report}");
            }
        });
    }
}

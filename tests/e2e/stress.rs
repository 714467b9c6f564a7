//! Short runs of other people's file system exercisers.

use crate::harness::{Scene, as_root, eventually, has_programs};
use crate::posix::in_every_configuration;
use crate::workload::{check, mount_logging};

#[test]
fn fsx_finds_no_wrong_byte() {
    if has_programs(&["fsx"]) {
        in_every_configuration(|volume| {
            // `msync` waits for the disk each time.
            let settings = concat!("nomsyncafterwrite = true\n", include_str!("fsx.toml"));
            std::fs::write(volume.scene.path("fsx.toml"), settings).unwrap();
            let said = volume.scene.ok(format!("fsx -f fsx.toml -S 1 -N 3000 -P . {}/file", volume.root.display()));
            assert!(said.contains("A-OK"), "{said}");
        });
    }
}

fn descriptors(scene: &Scene) -> usize {
    std::fs::read_dir(format!("/proc/{}/fd", scene.status()["pid"])).unwrap().count()
}

/// As root, since nobody else may look into the daemon.
#[test]
fn stress_ng_causes_no_panic_and_leaks_no_descriptor() {
    if !has_programs(&["stress-ng"]) {
        return;
    }
    as_root(|scene| {
        mount_logging(scene.init(""), "");
        let before = descriptors(scene);
        scene.ok("stress-ng --temp-path v --timeout 3 --verify --dentry 1 --dentries 200 --dir 1 --dir-dirs 200 \
                  --rename 2 --hdd 1 --hdd-bytes 4M --fallocate 1 --fallocate-bytes 4M --utime 1 --chmod 1");
        scene.ok("find v -mindepth 1 -delete");
        eventually("the descriptors are closed", || descriptors(scene) <= before);
        assert!(!scene.unmount().ok("cat log").contains("panicked"));
        check(scene, "v", 0);
    });
}

//! A vault on an rclone mount, which has no modes, holes, links, attributes or stable inode numbers.

use crate::harness::{Scene, Shell, eventually, has_programs, rootless};
use crate::kills::kill_during_a_workload;
use crate::model::Model;
use crate::workload::{check, snapshot};

/// Runs `test` with the vault `v` on an rclone mount of the directory `cloud`.
fn on_rclone(test: impl FnOnce(&Scene) + Send) {
    if !has_programs(&["rclone"]) {
        return;
    }
    rootless(|scene| {
        let mut shell = Shell::new(scene);
        shell.ok("mkdir cloud remote m; ln -s remote/v v");
        shell.ok(
            "rclone mount --vfs-cache-mode writes --vfs-write-back 1s --cache-dir cache cloud remote 2>rclone.log &",
        );
        eventually("rclone has mounted", || scene.sh("mountpoint remote").code == 0);
        scene.ok("mkdir remote/v");
        test(scene.init(""));
        scene.ok("fusermount3 -uz remote");
    });
}

#[test]
fn a_workload_matches_a_plain_directory_and_can_be_downloaded() {
    on_rclone(|scene| {
        let mut model = Model::new(scene, &scene.mount("m").path("m"), 5);
        model.is_on_rclone = true;
        model.run(400, || _ = scene.unmount().mount("m"));
        scene.ok("mkdir m/source m/empty; mv -T m/source m/empty; test ! -e m/source");
        scene.sh("touch m/file; setfattr -n user.a -v 1 m/file").fails_with("not supported");
        for unsupported in ["ln -s target m/symlink", "touch m/a; ln m/a m/b"] {
            assert_ne!(scene.sh(unsupported).code, 0, "{unsupported}");
        }
        let expected = snapshot(&scene.path("m"));
        check(scene.unmount(), "v", 0);
        scene.ok("cp -r remote/v downloaded; ln -sfn downloaded v");
        assert_eq!(snapshot(&scene.mount("m").path("m")), expected);
    });
}

#[test]
fn a_killed_daemon_loses_no_acknowledged_byte() {
    on_rclone(|scene| kill_during_a_workload(scene, "m", "m", 6));
}

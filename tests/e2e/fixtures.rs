//! Every version must open the vaults in tests/fixtures.

use crate::harness::{Scene, rootless};
use crate::workload::{check, snapshot};

fn opens(archive: &[u8], options: &str, more: impl FnOnce(&Scene) + Send) {
    rootless(|scene| {
        std::fs::write(scene.path("fixture.tar"), archive).unwrap();
        scene.ok("mkdir v m plain; tar --xattrs -xf fixture.tar -C v");
        scene.ok(format!("cd plain\n{}", include_str!("../fixtures/contents.sh")));
        scene.mount(&format!("{options} m"));
        more(scene);
        assert_eq!(snapshot(&scene.path("m")), snapshot(&scene.path("plain")));
        assert_eq!(scene.ok("stat -c %h m/linked; getfattr --only-values -n user.colour m/short"), "2\nvermilion");
        if !options.contains("1998") {
            check(scene.unmount(), "v", 0);
        }
    });
}

/// The sealed suites have one more file, which ends far enough out for a second page key.
fn has_far_page(scene: &Scene) {
    assert_eq!(scene.ok("stat -c %s m/far; tail -c 4 m/far; rm m/far"), "300000004\nfar");
}

#[test]
fn aes_256_gcm() {
    opens(include_bytes!("../fixtures/aes-256-gcm.tar"), "", has_far_page);
}

#[test]
fn xchacha20_poly1305() {
    opens(include_bytes!("../fixtures/xchacha20-poly1305.tar"), "", has_far_page);
}

#[test]
fn aes_cbc() {
    opens(include_bytes!("../fixtures/aes-cbc.tar"), "--suite aes-cbc", |_| ());
}

#[test]
fn cryptfs_1998() {
    opens(include_bytes!("../fixtures/cryptfs-1998.tar"), "--suite cryptfs-1998 --iv 0123456789abcdef", |_| ());
}

#[test]
fn a_recovery_code_opens_a_vault_that_has_lost_its_slots() {
    opens(include_bytes!("../fixtures/aes-256-gcm.tar"), "", |scene| {
        scene.unmount().ok("rm -r v/cryptfs.meta");
        scene.ok(format!("echo {RECOVERY_CODE} > code; cryptfs-mount --recovery --passfile code v m"));
        has_far_page(scene);
        scene.ok("cryptfs passwd --recovery --passfile code --new-passfile pw --kdf-cost minimal v");
    });
}

const RECOVERY_CODE: &str = "0405NZ6Y-B408QRM1-NFFP2WSM-M7ZBM2MP-4FM3R0DY-JBRHH2Z9-6NKRSTFN-DZ41FFGW";

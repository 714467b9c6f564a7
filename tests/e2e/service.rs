//! `cryptfs service`. systemd itself reads the units, and a script stands in for a running manager.

use crate::harness::{Scene, has_programs, rootless};

const UNITS: &str = ".config/systemd/user";

/// Runs `script` with a `systemctl` that logs its calls to `calls` and exits with `code`.
fn with_systemctl(scene: &Scene, code: u8, script: &str) -> crate::harness::Outcome {
    scene.sh(format!(
        r#"mkdir -p stand-in; printf '#!/bin/sh\necho "$2" >> ~/calls; exit {code}\n' > stand-in/systemctl
        chmod +x stand-in/systemctl; PATH=$PWD/stand-in:$PATH; {script}"#
    ))
}

/// Everything that systemd says about a unit, with a dump of what it understood if `level` is debug.
fn verify(scene: &Scene, level: &str, unit: &str) -> String {
    scene.ok(format!("XDG_RUNTIME_DIR=$PWD SYSTEMD_LOG_LEVEL={level} systemd-analyze --user --man=no verify {unit}"))
}

#[test]
fn install_enables_and_starts_and_remove_undoes_it() {
    rootless(|scene| {
        with_systemctl(scene, 0, "cryptfs service install v").fails_with("not a vault");
        scene.init("");
        with_systemctl(scene, 0, "cryptfs service install v missing").fails_with("does not exist");
        assert!(!scene.path(UNITS).exists());

        with_systemctl(scene, 0, "cryptfs service install --idle 15m --lock-on sleep,screen v").ok();
        let unit = scene.ok(format!("cat {UNITS}/default.target.wants/*"));
        let options = r#""--foreground" "--locked" "--scope=user" "--idle=15m" "--lock-on=sleep" "--lock-on=screen""#;
        assert!(unit.contains(&format!("{options} \"{}\"\n", scene.path("v").display())), "{unit}");
        assert_eq!(scene.ok("cat calls; rm calls"), "daemon-reload\nreset-failed\nrestart");

        with_systemctl(scene, 0, "cryptfs service remove v").ok();
        assert_eq!(scene.ok(format!("head -1 calls; find {UNITS} ! -type d")), "stop");
        with_systemctl(scene, 0, "cryptfs service remove v").fails_with("has no unit");
    });
}

#[test]
fn without_a_manager_the_unit_waits_for_the_next_login() {
    rootless(|scene| {
        let said = with_systemctl(scene.init(""), 1, "cryptfs service install v").ok();
        assert!(said.contains("not started now"), "{said}");
        scene.ok(format!("test -f {UNITS}/default.target.wants/*"));
    });
}

#[test]
fn systemd_reads_the_users_text_as_text() {
    rootless(|scene| {
        if !has_programs(&["systemd-analyze"]) {
            return;
        }
        let script = r#"vault=$'a %h $HOME "b\'\\\nExecStop=;\xff\\'; mv v "$vault"; mkdir ';'
            cryptfs service install --extpass $'cat "$HOME"/pw # 100%\nUser=root' "$vault" ';'
            systemd-escape --path --template cryptfs@.service "$PWD/$vault" > name"#;
        with_systemctl(scene.init(""), 1, script).ok();
        let unit = format!("\"{UNITS}/$(cat name)\"");
        assert_eq!(verify(scene, "info", &unit), "");
        let dump = verify(scene, "debug", &unit);
        let commands: Vec<_> = dump.lines().filter_map(|line| line.trim().strip_prefix("Command Line: ")).collect();
        assert_eq!(commands.len(), 1, "{dump}");
        assert!(dump.contains("Type: notify") && !dump.contains("User: root"), "{dump}");
        // As systemd quotes each argument again.
        let arguments = r#" --foreground "--extpass=cat \"\$HOME\"/pw # 100%\nUser=root" --scope=user "~/a %h \$HOME \"b'\\\nExecStop=;\377\\" "~/;""#;
        assert!(commands[0].replace(scene.dir.to_str().unwrap(), "~").ends_with(arguments), "{}", commands[0]);
    });
}

#[test]
fn the_packaged_template_is_valid() {
    let template = include_str!("../../packaging/cryptfs@.service");
    rootless(|scene| {
        if has_programs(&["systemd-analyze"]) {
            // systemd looks for a bare name only where packages install.
            let program = scene.ok("command -v cryptfs-mount");
            std::fs::write(scene.path("cryptfs@.service"), template.replace(":cryptfs-mount", &format!(":{program}")))
                .unwrap();
            assert_eq!(verify(scene, "info", "./cryptfs@home-ann-Private.service"), "");
        }
    });
}

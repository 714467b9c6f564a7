//! Slots, keys, and who is left with access after `rekey`.

use serde_json::Value;

use crate::harness::{Scene, has_programs, rootless};
use crate::in_place::interrupt;

const NEW: &str = "--kdf-cost minimal --new-passfile";

/// A vault with the file `note`, two more passphrases in `pw2` and `pw3`, the age key `ann` and the SSH key `ben`.
fn with_people(test: impl FnOnce(&Scene) + Send) {
    if has_programs(&["age-keygen", "ssh-keygen"]) {
        rootless(|scene| {
            scene.init("").ok("echo hello > note; cryptfs import --passfile pw note v");
            scene.ok("echo 'the second passphrase' > pw2; echo 'the third passphrase' > pw3");
            scene.ok(
                "age-keygen -o ann; age-keygen -y ann > ann.pub; ssh-keygen -q -N '' -t ed25519 -C ben@work -f ben",
            );
            test(scene);
        });
    }
}

fn slots(scene: &Scene) -> Vec<Value> {
    serde_json::from_str(&scene.ok("cryptfs slot list --json v")).unwrap()
}

fn fingerprint(scene: &Scene, vault: &str) -> String {
    scene.ok(format!("cryptfs key list {vault} | cut -d ' ' -f 1"))
}

/// The exit code of reading `note`.
fn reads(scene: &Scene, secret: &str) -> i32 {
    let outcome = scene.sh(format!("cryptfs cat {secret} v note"));
    assert_eq!(outcome.code == 0, outcome.text == "hello\n", "{outcome:?}");
    outcome.code
}

#[test]
fn each_slot_opens_the_files_and_the_last_one_stays() {
    with_people(|scene| {
        scene.ok(format!("cryptfs slot add --passfile pw {NEW} pw2 --label spare v"));
        scene.sh(format!("cryptfs slot add --passfile pw {NEW} pw2 v")).fails_with("already");
        assert_eq!(scene.sh("cryptfs slot add --passfile pw3 --recipient ann.pub v").code, 12);
        let added = scene.ok("cryptfs slot add --passfile pw2 --recipient ann.pub --recipient ben.pub v");
        assert!(added.contains(&fingerprint(scene, "v")));
        assert_eq!(reads(scene, "--identity ann"), 12);
        assert_eq!(reads(scene, &format!("--identity ann --accept-key {}", fingerprint(scene, "v"))), 0);
        assert_eq!(scene.ok("cryptfs-mount --identity ben v 2> /dev/null; cat v/note"), "hello");

        assert!(scene.ok("cryptfs slot remove --passfile pw v spare").contains("cryptfs rekey"));
        scene.unmount().ok(
            "cryptfs slot remove --passfile pw --recipient ann.pub v; cryptfs slot remove --passfile pw v ben@work",
        );
        assert_eq!(["--passfile pw2", "--identity ann", "--identity ben"].map(|secret| reads(scene, secret)), [12; 3]);
        scene.sh(format!("cryptfs slot remove --passfile pw v {}", slots(scene)[0]["id"])).fails_with("last slot");
    });
}

#[test]
fn public_keys_are_read_as_people_save_them() {
    with_people(|scene| {
        let forms = [
            r"printf '\xef\xbb\xbf# Ann\r\n\r\n  %s \r\n' $(cat ann.pub)",
            r"printf '\xff\xfe'; iconv -t UTF-16LE ann.pub",
            "printf 'Public key: %s' $(cat ann.pub)",
            r#"echo 'no-pty,command="a b"' $(cat ben.pub); cat ann.pub"#,
        ];
        for form in forms {
            scene.ok(format!("({form}) > keys; cryptfs slot add --passfile pw --recipient keys v"));
        }
        assert_eq!(slots(scene).len(), 3);
        for private in ["ann", "ben", "$(tail -1 ann)", "pw"] {
            let refused = scene.sh(format!("cryptfs slot add --passfile pw --recipient {private} v"));
            assert!(!refused.text.contains("SECRET-KEY") && !refused.text.contains("horse"), "{refused:?}");
            refused.fails_with("public");
        }
    });
}

/// Speaks both halves of age's plugin protocol, and wraps a file key by leaving it as it is.
const PLUGIN: &str = r#"#!/bin/bash
while read -r line; do
    case $line in
    '-> wrap-file-key') read -r key; reply='recipient-stanza 0 mock' ;;
    '-> recipient-stanza 0 mock') read -r key; reply='file-key 0' ;;
    '-> done') read -r; break ;;
    esac
done
[ -z "$reply" ] || { printf -- '-> %s\n%s\n' "$reply" "$key"; read -r; read -r; }
printf -- '-> done\n\n'
"#;

#[test]
fn a_plugin_wraps_and_opens_a_slot() {
    with_people(|scene| {
        let add = "cryptfs slot add --passfile pw --recipient age1mock1qqqqqqqqn0d0e8 v";
        scene.sh(add).fails_with("age-plugin-mock");
        std::fs::write(scene.path("plugin"), PLUGIN).unwrap();
        scene.ok("install -D plugin bin/age-plugin-mock; echo AGE-PLUGIN-MOCK-1QQQQQQQQG24CW7 > token");
        scene.ok(format!("PATH=$PWD/bin:$PATH; {add}"));
        scene.sh("cryptfs rekey --passfile pw v").fails_with("cannot be kept");
        let read = "cryptfs cat --identity token --accept-key v note";
        assert_eq!(scene.ok(format!("PATH=$PWD/bin:$PATH; cryptfs rekey --passfile pw v 2> log; {read}")), "hello");
    });
}

#[test]
fn rekey_keeps_public_keys_and_shuts_out_the_removed() {
    with_people(|scene| {
        scene.ok(format!("cryptfs slot add --passfile pw {NEW} pw2 v"));
        scene
            .ok("cryptfs slot add --passfile pw --recipient ann.pub --recipient ben.pub v; cp -r v/cryptfs.meta saved");
        assert_eq!(reads(scene, "--identity ann --accept-key"), 0);
        scene.ok("cryptfs slot remove --passfile pw v ben@work");
        scene.sh("cryptfs rekey --passfile pw v").fails_with("--yes");
        assert_eq!(reads(scene, "--passfile pw2"), 0);

        scene.ok(format!("cryptfs rekey --passfile pw --yes {NEW} pw3 --suite xchacha20-poly1305 v"));
        assert_eq!(["pw", "pw2", "pw3"].map(|file| reads(scene, &format!("--passfile {file}"))), [12, 12, 0]);
        assert_eq!(reads(scene, "--identity ann"), 12);
        assert_eq!(reads(scene, &format!("--identity ann --accept-key {}", fingerprint(scene, "v"))), 0);
        scene.ok("cp saved/* v/cryptfs.meta");
        assert_eq!(reads(scene, "--identity ben"), 12);
    });
}

#[test]
fn an_interrupted_rekey_goes_on_with_the_secrets_that_began_it() {
    with_people(|scene| {
        scene.ok("mkdir many; (cd many; touch {1..500}); cryptfs import --passfile pw many v");
        scene.ok("cryptfs slot add --passfile pw --recipient ann.pub v; cryptfs recovery-code --passfile pw v > code");
        let runs = [
            (format!("--recovery --passfile code {NEW} pw2"), "--passfile pw2"),
            (format!("--passfile pw2 {NEW} pw3"), "--passfile pw3"),
            ("--identity ann --accept-key".into(), "--identity ann"),
        ];
        for (secrets, afterwards) in runs {
            let command = format!("cryptfs rekey --yes {secrets} v");
            assert!(interrupt(scene, &command, 1, 1));
            // The second run gets as far as both keys, and is then stopped by a name that does not decrypt.
            scene.ok("touch v/cryptfs.data/$(grep -oP '\"old\":\"\\K\\w+' v/cryptfs.meta/rekey.journal)/stranger");
            scene.sh(&command).fails_with("stored as stranger");
            scene.ok("rm v/cryptfs.data/*/stranger");
            assert_eq!(scene.sh("echo 'not the right passphrase' | cryptfs rekey v").code, 12);
            scene.ok(command);
            assert_eq!(reads(scene, afterwards), 0);
        }
        assert_eq!(slots(scene).len(), 1);
    });
}

#[test]
fn a_planted_slot_gets_neither_new_files_nor_the_new_key() {
    with_people(|scene| {
        scene.ok("cryptfs slot add --passfile pw --recipient ann.pub v");
        assert_eq!(reads(scene, "--identity ann --accept-key"), 0);
        // Someone who can write the store wraps a key of their own to Ann, and takes away her slot.
        scene.ok("cryptfs init --passfile pw2 --kdf-cost minimal theirs");
        scene.ok("cryptfs slot add --passfile pw2 --recipient ann.pub --recipient ben.pub theirs");
        let (ours, theirs) = (fingerprint(scene, "v"), fingerprint(scene, "theirs"));
        scene
            .ok("cp -r v before; cp $(grep -l age1 theirs/cryptfs.meta/*) v/cryptfs.meta; cp -r theirs/cryptfs.data v");
        assert_eq!(reads(scene, "--identity ann"), 0);
        scene.ok("cryptfs slot remove --passfile pw --recipient ann.pub v");
        for command in ["import note v", "import --accept-key note v", "rekey v"] {
            assert_eq!(scene.sh(format!("cryptfs {command} --identity ann")).fails_with("not confirmed"), 12);
        }
        assert_eq!(scene.sh("cryptfs-mount --identity ann v").code, 12);
        assert_eq!(scene.ok(format!("ls v/cryptfs.data/{theirs}")), "");

        // Or they make Ben's slot claim our key, and wait for a rekey.
        scene.ok(format!(
            "rm -r v; mv before v; head -3 $(grep -l ssh- theirs/cryptfs.meta/*) | sed s/{theirs}/{ours}/ > lines"
        ));
        let checksum = "printf $(head -c -1 lines | sha256sum | head -c 18 | sed 's/../\\\\x&/g') | base64";
        scene.ok(format!("(cat lines; {checksum}) > v/cryptfs.meta/planted.slot"));
        assert!(scene.ok("cryptfs slot list --passfile pw v | grep ben@work").contains("PLANTED"));
        assert!(scene.ok("cryptfs rekey --passfile pw v").contains("Dropping  planted"));
        assert_eq!(reads(scene, &format!("--identity ben --accept-key {}", fingerprint(scene, "v"))), 12);
        assert_eq!(slots(scene).len(), 2);
    });
}

#[test]
fn each_key_has_files_of_its_own() {
    with_people(|scene| {
        scene.sh(format!("cryptfs key add {NEW} pw v")).fails_with("already");
        let second = scene.ok(format!("cryptfs key add {NEW} pw2 v 2> /dev/null"));
        scene.ok("mkdir -p in/shut; echo other | tee in/note in/shut/file; chmod 500 in/shut; cryptfs import --passfile pw2 in v");
        scene.sh(format!("cryptfs rekey --passfile pw {NEW} pw2 v")).fails_with("already");
        scene.ok("cryptfs rekey --passfile pw v");
        assert!(scene.ok("cryptfs key list --passfile pw2 v | grep yours").starts_with(&second));
        assert_eq!(scene.ok("cryptfs cat --passfile pw2 v note"), "other");
        scene.sh("cryptfs decrypt --passfile pw v").fails_with("other keys");

        scene.sh("cryptfs key remove --passfile pw2 v").fails_with("--yes");
        assert_eq!(
            scene.sh(format!("cryptfs key remove --passfile pw --yes v {second}")).fails_with("does not open key"),
            12
        );
        scene.ok("cryptfs key remove --passfile pw2 --yes v; cryptfs check --passfile pw v");
        assert_eq!((reads(scene, "--passfile pw"), reads(scene, "--passfile pw2")), (0, 12));
        scene.sh("cryptfs key remove --passfile pw --yes v").fails_with("only key");
    });
}

#[test]
fn a_rekey_that_someone_else_began_is_not_trusted_unseen() {
    with_people(|scene| {
        scene.ok("mkdir many; (cd many; touch {1..500}); cryptfs import --passfile pw many v");
        scene.ok("cryptfs slot add --passfile pw --recipient ann.pub v");
        assert_eq!(reads(scene, "--identity ann --accept-key"), 0);
        assert!(interrupt(scene, "cryptfs rekey --passfile pw v", 1, 1));
        scene.sh("cryptfs rekey --identity ann --accept-key v").fails_with("not confirmed");
        scene.sh(format!("cryptfs rekey --passfile pw {NEW} pw2 v")).fails_with("--new-passfile");
        scene.ok(
            "cryptfs rekey --identity ann --accept-key=$(grep -oP '\"new\":\"\\K\\w+' v/cryptfs.meta/rekey.journal) v",
        );
        assert_eq!(reads(scene, "--identity ann"), 0);
    });
}

#[test]
fn slots_do_not_change_under_another_command_or_swallow_each_other() {
    with_people(|scene| {
        scene.ok(format!("cryptfs slot add --passfile pw {NEW} pw2 --label spare v"));
        scene.sh(format!("cryptfs passwd --passfile pw {NEW} pw2 v")).fails_with("already");
        let new = format!("{NEW} pw3 v");
        for command in [
            format!("passwd --passfile pw {new}"),
            format!("slot add --passfile pw {new}"),
            format!("key add {new}"),
            "slot remove --passfile pw v spare".into(),
        ] {
            scene.sh(format!("flock v cryptfs {command}")).fails_with("in use");
        }
        scene.sh(format!("cryptfs key remove --passfile pw v {}", "0".repeat(32))).fails_with("has no key");
        assert_eq!(slots(scene).len(), 2);
    });
}

#[test]
fn a_protected_ssh_key_asks_for_a_terminal() {
    with_people(|scene| {
        scene.ok("ssh-keygen -q -p -N 'a passphrase' -f ben; cryptfs slot add --passfile pw --recipient ben.pub v");
        scene.sh("setsid -w cryptfs ls --identity ben v").fails_with("no terminal to ask");
    });
}

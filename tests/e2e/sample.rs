//! A tree with every kind of entry, and a description of a tree that shows any change.

use crate::harness::{Scene, has_programs, noise};

pub fn has_tools() -> bool {
    has_programs(&["setfattr", "getfattr", "setfacl"])
}

/// Makes the directory `top`. Every name in it that is not `README.txt` holds the word `plain`.
pub fn make(scene: &Scene, top: &str) {
    for number in 0..120 {
        let path = scene.path(format!("{top}/plain-{}/plain-{}/plain-{number}", number % 3, number % 7));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let len = [0, 1, 4047, 4048, 4049, 4096, 8096, 30_000][number % 8] + if number == 7 { 600_000 } else { 0 };
        std::fs::write(path, noise(number as u64, len)).unwrap();
    }
    std::os::unix::net::UnixListener::bind(scene.path(top).join("plain-socket")).unwrap();
    scene.ok(format!(
        r#"cd {top}
        echo 'my own plain words' > README.txt
        mkdir plain-empty plain-locked plain-acl
        echo linked > plain-0/plain-a; ln plain-0/plain-a plain-1/plain-b; ln plain-0/plain-a plain-locked/plain-c
        ln -s plain-0/plain-a plain-link; ln -s /plain/nowhere plain-dangling; ln -s $(printf 'plain%.0s' {{1..190}}) plain-far
        ln -P plain-far plain-2/plain-far
        mkfifo plain-fifo
        long=$(printf 'plain%.0s' {{1..51}}); mkdir $long; echo long > $long/$long
        echo odd > $'plain\n\e[31m\xff'
        truncate -s 64M plain-holes; echo middle | dd of=plain-holes bs=1M seek=20 conv=notrunc status=none
        echo kept > plain-locked/plain-read-only; echo run > plain-setuid; echo acl > plain-acl/plain-file
        setfattr -n user.plain -v plain plain-locked/plain-read-only plain-locked plain-0/plain-a
        setfacl -m u:7:r plain-acl/plain-file; setfacl -m u:7:rx,d:u:8:rwx plain-acl
        chmod 400 plain-locked/plain-read-only; chmod 555 plain-locked; chmod 4755 plain-setuid; chmod 1777 plain-empty
        find . -depth -exec touch -h -d '2001-02-03 04:05:06.123456789' {{}} +
        touch -d '1969-01-01 00:00:00.5' plain-0"#
    ));
}

/// All that must survive about what is below `top`.
pub fn describe(scene: &Scene, top: &str) -> String {
    scene.ok(format!(
        r#"cd {top}; set -o pipefail
        find . -mindepth 1 \( -type d -printf '%p %M %U:%G %T@\n' -o -printf '%p %M %U:%G %T@ %n %s %l\n' \) | sort
        find . -type f -size -9M -print0 | sort -z | xargs -0 cksum
        find . -type f -size +9M -print0 | sort -z | xargs -0r -I FILE bash -c 'cksum FILE; echo sparse $(( $(stat -c %b FILE) < 999 ))'
        find . -mindepth 1 -print0 | sort -z | xargs -0 getfattr -h -d -m '^(user|system.posix)'"#
    ))
}

#[track_caller]
pub fn assert_same(scene: &Scene, top: &str, expected: &str) {
    let found = describe(scene, top);
    let difference = found.lines().zip(expected.lines()).find(|(found, expected)| found != expected);
    assert!(found == expected, "{top} differs, first in (found, expected): {difference:#?}");
}

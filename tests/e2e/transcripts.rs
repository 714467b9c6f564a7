//! What the command lines say, word for word. `UPDATE_TRANSCRIPTS=1` records them again.
//!
//! In `tests/transcripts`, a line that starts with `$ ` is a command, `# ` a comment, and the rest is output.

use crate::harness::{Scene, Shell, rootless};

/// Hides what differs from run to run.
fn steady(scene: &Scene, text: &str) -> String {
    let text = text.replace(scene.dir.to_str().unwrap(), "/home/ann");
    let user = scene.ok("id -un");
    let text = text.replace(&format!(": {user}, "), ": ann, ").replace(&format!(" of {user})"), " of ann)");
    let rules = [
        (r"\b[0-9a-f]{32}\b|\b[0-9a-f]{12}\b", "ID"),
        (r"Key [0-9a-f]{8}", "Key ID"),
        (r"(session|process) \d{2,}", "$1 N"),
        (r"\d+s ago", "Ns ago"),
    ];
    rules.iter().fold(text, |text, (pattern, stand_in)| {
        regex_lite::Regex::new(pattern).unwrap().replace_all(&text, *stand_in).into()
    })
}

fn replay(name: &str) {
    let path = format!("{}/tests/transcripts/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    let (recorded, mut seen) = (std::fs::read_to_string(&path).unwrap(), None);
    rootless(|scene| {
        let (mut shell, mut text) = (Shell::new(scene), String::new());
        for line in recorded.lines().filter(|line| line.starts_with("$ ") || line.starts_with("# ")) {
            text += &format!("{line}\n");
            if let Some(command) = line.strip_prefix("$ ") {
                let outcome = shell.sh(command);
                text += &steady(scene, &outcome.text);
                text.extend((outcome.code != 0).then(|| format!("[exit {}]\n", outcome.code)));
            }
        }
        seen = Some(text);
    });
    match seen {
        Some(seen) if std::env::var_os("UPDATE_TRANSCRIPTS").is_some() => std::fs::write(path, seen).unwrap(),
        Some(seen) => assert!(seen == recorded, "{path} differs from:\n{seen}"),
        None => {}
    }
}

#[test]
fn everyday() {
    replay("everyday");
}

#[test]
fn bad_input() {
    replay("bad-input");
}

#[test]
fn recovery() {
    replay("recovery");
}

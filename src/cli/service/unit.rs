//! The name and the text of one vault's systemd unit.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sha2::{Digest, Sha256};

use crate::cli::terminal::shown;

const TEMPLATE: &str = include_str!("../../../packaging/cryptfs@.service");
const MAX_INSTANCE_LEN: usize = 255 - "cryptfs@.service".len();

/// The instance is what `systemd-escape --path` gives, or a hash where that would be too long.
pub fn name(vault: &Path) -> String {
    let path = vault.strip_prefix("/").unwrap_or(vault).as_os_str().as_bytes();
    let escape = |(index, &byte): (usize, &u8)| match byte {
        b'/' => "-".into(),
        b'.' if index > 0 => ".".into(),
        _ if byte.is_ascii_alphanumeric() || b":_".contains(&byte) => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    let mut instance: String = path.iter().enumerate().map(escape).collect();
    if instance.len() > MAX_INSTANCE_LEN {
        instance = Sha256::digest(path)[..16].iter().map(|byte| format!("{byte:02x}")).collect();
    }
    format!("cryptfs@{instance}.service")
}

/// The packaged unit, running `program` with `arguments`.
pub fn text(vault: &Path, program: &Path, arguments: &[OsString]) -> String {
    // systemd refuses these in a program's path, however they are escaped, but not in an argument.
    let is_refused =
        program.as_os_str().as_bytes().iter().any(|byte| byte.is_ascii_control() || b"\"'\\".contains(byte));
    let launcher = is_refused.then(|| "/usr/bin/env".into());
    let words = launcher.into_iter().chain([program.into()]).chain(arguments.iter().cloned());
    let command = words.map(|word: OsString| format!("\"{}\"", word.as_bytes().escape_ascii())).collect::<Vec<_>>();
    let literal = |text: String| text.replace('%', "%%");
    let lines = TEMPLATE.lines().skip_while(|line| *line != "[Unit]").map(|line| match line.split_once('=') {
        // The colon turns off the expansion of $VARIABLES.
        Some(("ExecStart", _)) => format!("ExecStart=:{}\n", literal(command.join(" "))),
        _ => line.replace("%f", &literal(shown(vault))) + "\n",
    });
    format!("# Written by `cryptfs service install`, which replaces it when run again.\n\n{}", String::from_iter(lines))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_follow_systemd_escape_and_always_fit() {
        assert_eq!(name(Path::new("/.a/My Vault-1.x")), r"cryptfs@\x2ea-My\x20Vault\x2d1.x.service");
        let long = |end| name(Path::new(&format!("/{}{end}", "é".repeat(100))));
        assert!(long('a').len() <= 255 && long('a') != long('b'));
    }
}

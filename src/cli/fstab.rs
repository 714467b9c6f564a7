//! `-o a,b=c`, as /etc/fstab, mount(8) and pam_mount give options.

use std::ffi::{CString, OsString};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use fuser::MountOption;
use names::Escaped;
use nix::unistd::{self, User};

use super::{MountArgs, exit};

/// For mount(8) or systemd, or what cryptfs does anyway. `dev` and `suid` are among them because mount.fuse3 adds
/// them unasked, and a vault is always mounted without.
const IGNORED: &[&str] = &[
    "",
    "_netdev",
    "async",
    "atime",
    "auto",
    "comment",
    "default_permissions",
    "defaults",
    "dev",
    "group",
    "lazytime",
    "noatime",
    "noauto",
    "nodev",
    "nodiratime",
    "nofail",
    "nonempty",
    "nosuid",
    "nouser",
    "owner",
    "relatime",
    "strictatime",
    "suid",
    "user",
    "users",
];

/// Parses the command line, with each `-o` option turned into the long option that it stands for.
pub fn parse(mut arguments: Vec<OsString>) -> Result<MountArgs> {
    let command = MountArgs::command();
    let lenient = command.clone().ignore_errors(true).try_get_matches_from(&arguments).ok();
    let lists = lenient.iter().flat_map(|matches| matches.get_many::<OsString>("options")).flatten();
    let (mut long_options, mut kernel_options, mut read_only, mut user) = (Vec::new(), Vec::new(), false, None);
    for option in lists.flat_map(|list| split(list.as_encoded_bytes())) {
        let (name, value) = option.split_at(option.iter().position(|&byte| byte == b'=').unwrap_or(option.len()));
        let name = Escaped(name.trim_ascii()).to_string().to_lowercase();
        let long = name.replace('_', "-");
        match name.as_str() {
            "ro" | "rw" => read_only = name == "ro",
            "exec" => kernel_options.retain(|option| *option != MountOption::NoExec),
            "noexec" => kernel_options.push(MountOption::NoExec),
            "sync" => kernel_options.push(MountOption::Sync),
            "setuid" => user = Some(String::from_utf8_lossy(value.get(1..).unwrap_or_default()).into()),
            _ if IGNORED.contains(&name.as_str()) || name.starts_with("x-") => {}
            _ if command.get_arguments().any(|known| known.get_long() == Some(&long) && !known.is_hide_set()) => {
                long_options.push(OsString::from_vec([b"--", long.as_bytes(), value].concat()));
            }
            "allow_other" | "allow_root" => {
                return Err(exit::with(
                    exit::USAGE,
                    format!("-o {name}: to let in other users, mount as root with -o shared"),
                ));
            }
            _ => {
                return Err(exit::with(exit::USAGE, format!("-o {name} is not an option; see `cryptfs-mount --help`")));
            }
        }
    }
    long_options.extend(read_only.then(|| "--read-only".into()));
    let start = arguments.len().min(1);
    arguments.splice(start..start, long_options);
    let mut parsed = MountArgs::parse_from(arguments);
    (parsed.kernel_options, parsed.user) = (kernel_options, user);
    Ok(parsed)
}

/// What mount.fuse3 does for `setuid=`. It is not run where `mount.fuse.cryptfs` is installed.
pub fn become_user(name: &str) -> Result<()> {
    let user =
        User::from_name(name)?.ok_or_else(|| exit::with(exit::USAGE, format!("-o setuid: there is no user {name}")))?;
    if user.uid == unistd::getuid() {
        return Ok(());
    }
    unistd::initgroups(&CString::new(name)?, user.gid)
        .and_then(|()| unistd::setgid(user.gid))
        .and_then(|()| unistd::setuid(user.uid))
        .context("-o setuid needs root")?;
    // Starts again with the user's home, where confirmed keys and the settings of an --extpass command are.
    let mut again = Command::new(std::env::current_exe()?);
    again.args(std::env::args_os().skip(1)).env("HOME", user.dir).env("USER", name).env("LOGNAME", name);
    for (variable, _) in std::env::vars_os().filter(|(variable, _)| variable.as_encoded_bytes().starts_with(b"XDG_")) {
        again.env_remove(variable);
    }
    Err(again.exec()).context("-o setuid")
}

/// Splits at commas, but not after a backslash or inside double quotes.
fn split(list: &[u8]) -> Vec<Vec<u8>> {
    let (mut options, mut current, mut in_quotes) = (Vec::new(), Vec::new(), false);
    let mut bytes = list.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => current.push(bytes.next_if(|next| b",\"\\".contains(next)).unwrap_or(byte)),
            b'"' => in_quotes = !in_quotes,
            b',' if !in_quotes => options.push(std::mem::take(&mut current)),
            _ => current.push(byte),
        }
    }
    options.push(current);
    options
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fstab_options_become_long_options() {
        let options =
            r#"rw,RO,noexec,nofail,x-systemd.automount,user=ann,passfile=/a\,b c,lock_on="sleep,screen",lock-on=sleep"#;
        let args = parse(["cryptfs-mount", "/v", "/m", "-n", "-o", options].map(Into::into).into()).unwrap();
        assert_eq!(args.secret.source.passfile.unwrap().to_str(), Some("/a,b c"));
        assert_eq!((args.read_only, args.kernel_options, args.lock_on.len()), (true, vec![MountOption::NoExec], 3));
    }

    #[test]
    fn an_unknown_option_is_named() {
        let error = parse(["cryptfs-mount", "/v", "-o", "ro,pasfile=x"].map(Into::into).into()).unwrap_err();
        assert_eq!(error.to_string(), "-o pasfile is not an option; see `cryptfs-mount --help`");
    }
}

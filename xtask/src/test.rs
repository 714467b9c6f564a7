//! `cargo xtask test`.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;
use tempfile::TempDir;

use crate::packages::{self, Package};
use crate::shell;

const PACKAGES: &[Package] = &[
    packages::FUSE,
    ("acl", "setfacl"),
    ("age", "age-keygen"),
    ("attr", "setfattr"),
    ("btrfs-progs", "mkfs.btrfs"),
    ("dbus", "dbus-daemon"),
    ("e2fsprogs", "mkfs.ext4"),
    ("encfs", "encfs"),
    ("git", "git"),
    ("gocryptfs", "gocryptfs"),
    ("man-db", "mandb"),
    ("openssh-client", "ssh-keygen"),
    ("procps", "pgrep"),
    ("psmisc", "fuser"),
    ("rclone", "rclone"),
    ("rsync", "rsync"),
    ("sqlite3", "sqlite3"),
    ("stress-ng", "stress-ng"),
    ("systemd", "systemd-analyze"),
    ("xfsprogs", "mkfs.xfs"),
];

/// File system exercisers from crates.io.
const TOOLS: [(&str, &str); 2] = [("fsx", "0.3.2"), ("pjdfstest", "0.2.2")];

/// How the variables that tests read begin. sudo would drop them.
const VARIABLES: [&str; 6] = ["CI", "CRYPTFS_", "PROPTEST_", "RUST_", "TMPDIR", "UPDATE_"];

/// Install what the tests need, and run them as root
#[derive(clap::Args)]
pub struct Test {
    /// Part of a test's name, and whatever else `cargo test` takes
    #[arg(value_name = "FILTER", trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Test {
    pub fn run(self) -> Result<()> {
        if let Err(error) = packages::install(PACKAGES) {
            eprintln!("Some tests will be skipped: {error:#}");
        }
        let tools = install_tools()?;
        let mut cargo = shell::cargo();
        cargo.current_dir(shell::workspace()).args(["test", "--locked", "--workspace", "--no-fail-fast", "--config"]);
        cargo.arg(format!("target.'cfg(unix)'.runner = {:?}", runner(tools.path())?));
        shell::run(cargo.args(self.arguments))
    }
}

/// Returns a directory of copies, since the tests' users may be unable to enter the one that holds the checkout.
fn install_tools() -> Result<TempDir> {
    let root = shell::target_dir()?.join("tools");
    let copies = tempfile::Builder::new().prefix("cryptfs-tools-").tempdir()?;
    fs::set_permissions(&copies, Permissions::from_mode(0o755))?;
    // Or cargo would advise adding it.
    let path = std::env::join_paths(shell::search_path().into_iter().chain([root.join("bin")]))?;
    for (name, version) in TOOLS {
        let mut cargo = shell::cargo();
        // Cargo skips a version that is installed already.
        shell::run(
            cargo.args(["install", "--locked", name, "--version", version, "--root"]).arg(&root).env("PATH", &path),
        )?;
        fs::copy(root.join("bin").join(name), copies.path().join(name))?;
        fs::set_permissions(copies.path().join(name), Permissions::from_mode(0o755))?;
    }
    Ok(copies)
}

/// Only the test programs run as root, so the build directory stays the user's.
fn runner(tools: &Path) -> Result<Vec<String>> {
    let root =
        shell::as_root().inspect_err(|error| eprintln!("Some tests will be skipped: {error}")).unwrap_or(&["env"]);
    let path = std::env::join_paths([tools.into()].into_iter().chain(shell::search_path()))?;
    let variables = std::env::vars_os()
        .filter(|(name, _)| VARIABLES.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes())))
        .chain([("PATH".into(), path)])
        .map(|(name, value)| format!("{}={}", name.display(), value.display()));
    Ok(root.iter().map(ToString::to_string).chain(variables).collect())
}

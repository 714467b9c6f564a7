//! Installing the distribution's packages.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::shell;

/// A Debian package, and a program that shows that it is there.
pub type Package = (&'static str, &'static str);

pub const FUSE: Package = ("fuse3", "fusermount3");

/// Installs those that are missing. Without apt, the error names them.
pub fn install(packages: &[Package]) -> Result<()> {
    let missing = packages.iter().filter(|(_, program)| !shell::is_installed(program));
    let names: Vec<_> = missing.map(|(name, _)| *name).collect();
    if names.is_empty() {
        return Ok(());
    }
    let list = names.join(" ");
    ensure!(shell::is_installed("apt-get"), "install your distribution's equivalent of these Debian packages: {list}");
    eprintln!("Installing {list}");
    let apt = |arguments: &[&str]| {
        let root = shell::as_root()?;
        let mut command = Command::new(root[0]);
        command.args(&root[1..]).args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet", "--yes"]);
        shell::run(command.args(arguments))
    };
    // One unreachable source fails the update, and the others may still have the packages.
    let _ = apt(&["update"]);
    apt(&[&["install", "--no-install-recommends"], &names[..]].concat())
        .with_context(|| format!("run `apt-get install {list}` as root"))
}

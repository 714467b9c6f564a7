//! `cargo xtask mount`.

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::{packages, shell};

/// Build and install cryptfs, then mount a vault, or offer to create it
#[derive(clap::Args)]
pub struct Mount {
    /// The vault, and whatever else cryptfs-mount takes
    #[arg(value_name = "DIR", required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Mount {
    pub fn run(self) -> Result<()> {
        packages::install(&[packages::FUSE])?;
        let root = install_root().context("there is no home directory to install into; set CARGO_INSTALL_ROOT")?;
        let mut cargo = shell::cargo();
        cargo.args(["install", "--locked", "--force", "--path"]).arg(shell::workspace());
        shell::run(cargo.arg("--root").arg(&root))?;
        Err(Command::new(root.join("bin/cryptfs-mount")).args(self.arguments).exec())
            .context("cannot run cryptfs-mount")
    }
}

fn install_root() -> Option<PathBuf> {
    let chosen = env::var_os("CARGO_INSTALL_ROOT").or_else(|| env::var_os("CARGO_HOME"));
    chosen.map(Into::into).or_else(|| Some(env::home_dir()?.join(".cargo")))
}

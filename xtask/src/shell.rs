//! Finding and running other programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies in the workspace")
}

/// Cargo's build directory, wherever it is configured to be: this program runs from its `debug` or `release`.
pub fn target_dir() -> Result<PathBuf> {
    Ok(env::current_exe()?.ancestors().nth(2).context("run this with `cargo xtask`")?.into())
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // These describe xtask. Build scripts watch them, and would run again whenever cargo is next called directly.
    let is_own = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_own)) {
        cargo.env_remove(name);
    }
    cargo
}

/// `PATH`, and the directories that Debian leaves out of an ordinary user's.
pub fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(Into::into)).collect()
}

pub fn is_installed(program: &str) -> bool {
    search_path().iter().any(|dir| dir.join(program).is_file())
}

/// The words to put before a command so that root runs it. `NAME=value` may follow them.
pub fn as_root() -> Result<&'static [&'static str]> {
    if output(Command::new("id").arg("-u"))? == "0" {
        return Ok(&["env"]);
    }
    ensure!(is_installed("sudo"), "this needs root, and sudo is not installed");
    Ok(&["sudo", "env"])
}

pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// What a command prints, trimmed.
pub fn output(command: &mut Command) -> Result<String> {
    let program = Path::new(command.get_program()).file_name().unwrap_or_default().display().to_string();
    let output = command.stdin(Stdio::inherit()).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    ensure!(output.status.success(), "{program} failed ({})", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

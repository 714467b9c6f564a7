//! `cargo xtask dist`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::{packages, shell};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const PROGRAMS: [&str; 2] = ["cryptfs", "cryptfs-mount"];

/// Build a tarball and, where dpkg is installed, a .deb, into target/dist
#[derive(clap::Args)]
pub struct Dist;

impl Dist {
    pub fn run(self) -> Result<()> {
        let mut cargo = shell::cargo();
        shell::run(cargo.current_dir(shell::workspace()).args([
            "build",
            "--locked",
            "--release",
            "-pcryptfs",
            "-pmanuals",
        ]))?;
        let (staging, out) = (tempfile::tempdir()?, shell::target_dir()?.join("dist"));
        let root = staging.path().join("debian/cryptfs");
        fs::create_dir_all(&out)?;
        lay_out(&root.join("usr"))?;
        shell::run(Command::new("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root))?;
        println!("{}", tarball(&root.join("usr"), &out)?.display());
        if shell::is_installed("dpkg-deb") {
            println!("{}", deb(staging.path(), &root, &out)?.display());
        }
        Ok(())
    }
}

/// Fills a directory that stands for /usr or /usr/local.
fn lay_out(prefix: &Path) -> Result<()> {
    let (built, source) = (shell::target_dir()?.join("release"), shell::workspace());
    let made = |dir| fs::create_dir_all(prefix.join(dir)).map(|()| prefix.join(dir));
    shell::run(Command::new("install").arg("--strip").args(PROGRAMS.map(|name| built.join(name))).arg(made("bin")?))?;
    symlink("../bin/cryptfs-mount", made("sbin")?.join("mount.fuse.cryptfs"))?;
    fs::copy(source.join("packaging/cryptfs@.service"), made("lib/systemd/user")?.join("cryptfs@.service"))?;
    shell::run(
        Command::new("cp").current_dir(source).args(["-R", "README.md", "docs"]).arg(made("share/doc/cryptfs")?),
    )?;
    shell::run(Command::new(built.join("manuals")).arg(prefix.join("share")))?;
    shell::run(Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(prefix.join("share/man")))
}

fn tarball(prefix: &Path, out: &Path) -> Result<PathBuf> {
    let name = format!("cryptfs-{VERSION}-{}-linux", std::env::consts::ARCH);
    let path = out.join(format!("{name}.tar.gz"));
    let mut tar = Command::new("tar");
    tar.current_dir(prefix).args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0", "--numeric-owner"]);
    // Under /usr/local, zsh looks in another directory than under /usr.
    tar.args(["--transform=s,vendor-completions,site-functions,", &format!("--transform=s,^,{name}/,S")]);
    shell::run(tar.arg("--file").arg(&path).args(["bin", "lib", "sbin", "share"]))?;
    Ok(path)
}

/// `root` holds the files, and lies in `staging` where dpkg's tools expect it.
fn deb(staging: &Path, root: &Path, out: &Path) -> Result<PathBuf> {
    packages::install(&[("dpkg-dev", "dpkg-shlibdeps")])?;
    shell::run(Command::new("install").args(["-d", "-m755"]).arg(root.join("DEBIAN")))?;
    // dpkg-shlibdeps wants this file, but needs nothing from it.
    fs::write(staging.join("debian/control"), "")?;
    let programs = PROGRAMS.map(|name| root.join("usr/bin").join(name));
    let libraries = shell::output(Command::new("dpkg-shlibdeps").current_dir(staging).arg("-O").args(programs))?;
    let architecture = shell::output(Command::new("dpkg").arg("--print-architecture"))?;
    let size = shell::output(Command::new("du").current_dir(root).args(["-sk", "usr"]))?;
    let control = format!(
        include_str!("../../packaging/control"),
        version = VERSION,
        architecture = architecture,
        libraries = libraries.trim_start_matches("shlibs:Depends="),
        kibibytes = size.trim_end_matches("\tusr"),
    );
    fs::write(root.join("DEBIAN/control"), control)?;
    let path = out.join(format!("cryptfs_{VERSION}_{architecture}.deb"));
    shell::output(Command::new("dpkg-deb").args(["--root-owner-group", "--build"]).arg(root).arg(&path))?;
    Ok(path)
}

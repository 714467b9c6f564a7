use std::fs::{self, Permissions};
use std::io::{Read, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use tempfile::TempDir;

pub const PASSPHRASE: &str = "correct horse battery staple";
/// Seconds after which a script has hung.
const PATIENCE: &str = "300";

/// A scratch directory that holds the passphrase file `pw`. By convention the vault is `v`, and a mount point `m`.
pub struct Scene {
    pub dir: PathBuf,
    programs: PathBuf,
    scratch: TempDir,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: i32,
    /// Standard output and standard error, as a terminal would show them.
    pub text: String,
}

impl Outcome {
    /// The output of a command that must succeed, trimmed.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{}", self.text);
        self.text.trim_end().into()
    }

    /// For a command that must fail and say `words`.
    #[track_caller]
    pub fn fails_with(self, words: &str) -> i32 {
        assert!(self.code != 0 && self.text.contains(words), "expected a failure with {words:?}: {self:?}");
        self.code
    }
}

impl Scene {
    pub(super) fn new(owner: u32) -> Self {
        let scratch = tempfile::Builder::new()
            .prefix("cryptfs-test-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()
            .unwrap();
        let top = scratch.path().canonicalize().unwrap();
        let (dir, built) = (top.join("home"), Path::new(env!("CARGO_BIN_EXE_cryptfs")).parent().unwrap());
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("pw"), format!("{PASSPHRASE}\n")).unwrap();
        if !super::is_root() {
            return Self { dir, programs: built.into(), scratch };
        }
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS).unwrap();
        mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        // Other users may be unable to reach the build directory, or to open this machine's /dev/fuse.
        let (programs, devices) = (top.join("bin"), top.join("dev"));
        [&programs, &devices].iter().for_each(|dir| fs::create_dir(dir).unwrap());
        mount::mount_bind(built, &programs).unwrap();
        mount::mount("tmpfs", &devices, "tmpfs", MountFlags::empty(), None).unwrap();
        let (fuse, number) = (devices.join("fuse"), fs::metadata("/dev/fuse").unwrap().rdev());
        rustix::fs::mknodat(CWD, &fuse, FileType::CharacterDevice, Mode::empty(), number).unwrap();
        fs::set_permissions(&fuse, Permissions::from_mode(0o666)).unwrap();
        mount::mount_bind(&fuse, "/dev/fuse").unwrap();
        [dir.join("pw"), dir.clone()].iter().for_each(|path| chown(path, Some(owner), Some(owner)).unwrap());
        Self { dir, programs, scratch }
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.dir.join(relative)
    }

    /// `program`, to be run in the scratch directory with cryptfs on its path.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("PATH", format!("{}:{}", self.programs.display(), std::env::var("PATH").unwrap()));
        command.current_dir(&self.dir).env("HOME", &self.dir).env("LC_ALL", "C").stdin(Stdio::null());
        ["XDG_STATE_HOME", "XDG_CONFIG_HOME", "NOTIFY_SOCKET"].iter().for_each(|name| _ = command.env_remove(name));
        command
    }

    /// Runs a bash script that stops at its first failure, in this process's session.
    pub fn sh(&self, script: impl AsRef<str>) -> Outcome {
        // A file, since a program left in the background would keep a pipe open.
        let mut output = tempfile::tempfile().unwrap();
        let mut command = self.command("timeout");
        command.args(["--foreground", "-k5", PATIENCE, "bash", "-ec", script.as_ref()]);
        let status = command.stdout(output.try_clone().unwrap()).stderr(output.try_clone().unwrap()).status().unwrap();
        let mut bytes = Vec::new();
        output.rewind().and_then(|()| output.read_to_end(&mut bytes)).unwrap();
        Outcome { code: status.code().unwrap_or(-1), text: String::from_utf8_lossy(&bytes).into() }
    }

    #[track_caller]
    pub fn ok(&self, script: impl AsRef<str>) -> String {
        self.sh(script).ok()
    }

    /// Creates the vault `v`.
    #[track_caller]
    pub fn init(&self, options: &str) -> &Self {
        self.ok(format!("cryptfs init --passfile pw --kdf-cost minimal {options} v"));
        self
    }

    /// Mounts `v`, as an overlay unless `options` ends in a mount point.
    #[track_caller]
    pub fn mount(&self, options: &str) -> &Self {
        self.ok(format!("cryptfs-mount --passfile pw v {options}"));
        self
    }

    /// Another test's child may hold our descriptors for a moment, between its fork and its exec.
    #[track_caller]
    pub fn unmount(&self) -> &Self {
        super::eventually("the vault unmounts", || self.sh("cryptfs unmount v").code == 0);
        self
    }

    #[track_caller]
    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.ok("cryptfs status --json v")).unwrap()
    }

    /// Kills the daemon of `v` outright, and waits until it has gone.
    #[track_caller]
    pub fn kill_daemon(&self) {
        self.ok(format!("kill -9 {}", self.status()["pid"]));
        super::eventually("the mount is dead", || self.sh("cryptfs status --json v").text.contains("\"dead\""));
    }

    /// The tree of `v`'s only key. An overlay hides it.
    pub fn store(&self) -> PathBuf {
        let mut trees = fs::read_dir(self.path("v/cryptfs.data")).unwrap().map(|entry| entry.unwrap().path());
        trees.find(|path| path.extension().is_none()).unwrap()
    }

    /// Newest first.
    fn mounts(&self) -> Vec<(String, bool)> {
        let table = fs::read_to_string("/proc/thread-self/mounts").unwrap();
        let top = self.dir.parent().unwrap();
        let mounts = table.lines().rev().map(|line| line.split(' ').collect::<Vec<_>>());
        let mounts =
            mounts.map(|fields| (fields[1].replace("\\040", " ").replace("\\134", "\\"), fields[2] == "fuse.cryptfs"));
        mounts.filter(|(at, _)| Path::new(at).starts_with(top)).collect()
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        for (at, _) in self.mounts().iter().filter(|(_, is_vault)| *is_vault) {
            let _ = self.command("timeout").args(["20", "cryptfs", "unmount", "--force", at]).output();
        }
        self.mounts().iter().for_each(|(at, _)| _ = mount::unmount(at, UnmountFlags::DETACH));
        // What is still mounted, such as the build directory, must not be deleted with the rest.
        let is_clear = self.mounts().is_empty();
        self.scratch.disable_cleanup(!is_clear);
        if is_clear {
            let _ = Command::new("chmod").args(["-R", "u+rwx"]).arg(&self.dir).output();
        }
    }
}

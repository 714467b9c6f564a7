//! Finding cryptfs mounts without touching them: a caller without a key cannot even `stat` one.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::process::Command;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxFlags};
use rustix::mount::UnmountFlags;

/// Leads the source of a mount that covers its vault. Some tools, such as `mkfs.btrfs`, look at every source that is a
/// path, and give up if they may not.
pub const NO_PATH: &str = "cryptfs@";
pub const SUBTYPE: &str = "cryptfs";
pub const CIPHERTEXT_SUBTYPE: &str = "cryptfs-ciphertext";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct MountInfo {
    /// `major:minor`, which names the FUSE connection.
    pub device: String,
    pub mount_point: PathBuf,
    /// Where the vault was when it was mounted, as [`source_text`] gives it.
    pub source: String,
    pub owner: u32,
    pub is_ciphertext: bool,
    pub is_shared: bool,
}

/// A mount's source must be text, which a path need not be.
pub fn source_text(vault: &Path) -> String {
    vault.to_str().map_or_else(|| names::Escaped::path(vault).to_string(), str::to_owned)
}

impl MountInfo {
    /// Oldest first.
    pub fn all() -> io::Result<Vec<Self>> {
        Ok(std::fs::read("/proc/self/mountinfo")?.split(|&byte| byte == b'\n').filter_map(Self::parse).collect())
    }

    /// The mounts that show plain files, newest first.
    pub fn plain() -> io::Result<impl Iterator<Item = Self>> {
        Ok(Self::all()?.into_iter().rev().filter(|mount| !mount.is_ciphertext))
    }

    /// The mount at the real path `mount_point`.
    pub fn find(mount_point: &Path) -> io::Result<Option<Self>> {
        Ok(Self::plain()?.find(|mount| mount.mount_point == mount_point))
    }

    /// The mount that the real path `path` lies in.
    pub fn around(path: &Path) -> Option<Self> {
        Self::plain().ok()?.find(|mount| path.starts_with(&mount.mount_point))
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        let separator = fields.iter().skip(6).position(|&field| field == b"-")? + 6;
        let [kind, source, options] = fields.get(separator + 1..separator + 4)? else { return None };
        let subtype = kind
            .strip_prefix(b"fuse.")
            .filter(|kind| [SUBTYPE, CIPHERTEXT_SUBTYPE].map(str::as_bytes).contains(kind))?;
        let mut options = std::str::from_utf8(options).ok()?.split(',');
        let owner = options.clone().find_map(|option| option.strip_prefix("user_id="))?;
        Some(Self {
            device: String::from_utf8(fields[2].into()).ok()?,
            mount_point: OsString::from_vec(unescape(fields[4])).into(),
            source: String::from_utf8(unescape(source.strip_prefix(NO_PATH.as_bytes()).unwrap_or(source))).ok()?,
            owner: owner.parse().ok()?,
            is_ciphertext: subtype != SUBTYPE.as_bytes(),
            is_shared: options.any(|option| option == "allow_other"),
        })
    }

    /// Whether the daemon has died and left the mount behind.
    pub fn is_dead(&self) -> bool {
        matches!(
            rustix::fs::statfs(&self.mount_point),
            Err(rustix::io::Errno::NOTCONN | rustix::io::Errno::CONNABORTED)
        )
    }

    /// With `lazy` it succeeds even while programs use the mount.
    pub fn unmount(&self, lazy: bool) -> io::Result<()> {
        let flags = if lazy { UnmountFlags::NOFOLLOW | UnmountFlags::DETACH } else { UnmountFlags::NOFOLLOW };
        match rustix::mount::unmount(&self.mount_point, flags) {
            Err(rustix::io::Errno::PERM) => {}
            result => return Ok(result?),
        }
        let mut command = Command::new("fusermount3");
        let output =
            command.env("LC_ALL", "C").arg(if lazy { "-uz" } else { "-u" }).arg("--").arg(&self.mount_point).output();
        let output =
            output.map_err(|error| io::Error::other(format!("cannot run fusermount3 ({error}); install fuse3")))?;
        let complaint = names::Escaped(output.stderr.trim_ascii()).to_string();
        match output.status.success() {
            true => Ok(()),
            false if complaint.ends_with("busy") => Err(io::ErrorKind::ResourceBusy.into()),
            false if self.owner != rustix::process::getuid().as_raw() => Err(io::Error::other(format!(
                "that needs root, since {} mounted it. `cryptfs lock` wipes your own keys",
                crate::process::user_name(self.owner)
            ))),
            false => Err(io::Error::other(complaint)),
        }
    }
}

/// What tells a directory from every other, wherever it is moved.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DirectoryId {
    device: (u32, u32),
    inode: u64,
}

impl DirectoryId {
    pub fn at(path: impl AsRef<Path>) -> Option<Self> {
        Self::read(CWD, path.as_ref())
    }

    pub fn of(dir: impl AsFd) -> Option<Self> {
        Self::read(dir, Path::new(""))
    }

    /// From the kernel's cache, so that a locked vault or a server that is down does not matter.
    fn read(dir: impl AsFd, path: &Path) -> Option<Self> {
        let stat =
            rustix::fs::statx(dir, path, AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?;
        Some(Self { device: (stat.stx_dev_major, stat.stx_dev_minor), inode: stat.stx_ino })
    }
}

/// Where an open directory is now.
pub fn path_of(dir: impl AsFd) -> io::Result<PathBuf> {
    std::fs::read_link(format!("/proc/self/fd/{}", dir.as_fd().as_raw_fd()))
}

/// Works in a locked vault too, where the kernel has dropped the directory's name and takes it for deleted.
pub fn working_directory() -> io::Result<PathBuf> {
    std::env::current_dir().or_else(|error| {
        let link = std::fs::read_link("/proc/self/cwd")?.into_os_string().into_vec();
        let path = link.strip_suffix(b" (deleted)").map(|path| PathBuf::from(OsString::from_vec(path.into())));
        path.filter(|path| MountInfo::around(path).is_some()).ok_or(error)
    })
}

/// The absolute path without symlinks. Unlike `canonicalize`, it asks nothing of the last component.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    let mut tidy = if path.is_absolute() { PathBuf::new() } else { working_directory()? };
    // Components drop a trailing slash or dot, which would make the kernel look inside.
    let mut steps = path.components().filter(|&step| step != Component::CurDir).peekable();
    // The working directory's path holds no symlink, and the kernel would not climb out of a locked vault.
    while steps.next_if_eq(&Component::ParentDir).is_some() {
        tidy.pop();
    }
    if steps.peek().is_none() {
        return Ok(tidy);
    }
    tidy.extend(steps);
    match rustix::fs::open(&tidy, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
        Ok(fd) => path_of(fd),
        Err(_) => match (tidy.parent(), tidy.file_name()) {
            (Some(parent), Some(name)) => Ok(real_path(parent)?.join(name)),
            _ => Ok(tidy),
        },
    }
}

/// The kernel writes spaces, newlines and backslashes as `\ooo`.
fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some((&first, rest)) = field.split_first() {
        let octal = || u8::from_str_radix(std::str::from_utf8(rest.get(..3)?).ok()?, 8).ok();
        let escaped = (first == b'\\').then(octal).flatten();
        bytes.push(escaped.unwrap_or(first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_with_spaces_and_commas_parse() {
        let line =
            br"77 1 0:52 / /home/a/My\040Vault,2 rw,nosuid shared:9 - fuse.cryptfs /a\134b rw,user_id=1000,group_id=5";
        let mount = MountInfo::parse(line).unwrap();
        assert_eq!((mount.mount_point.to_str(), &*mount.source), (Some("/home/a/My Vault,2"), r"/a\b"));
        assert_eq!((&*mount.device, mount.owner), ("0:52", 1000));
        assert_eq!(MountInfo::parse(b"77 1 0:52 / /mnt rw - fuse.sshfs host: rw,user_id=0"), None);
    }
}

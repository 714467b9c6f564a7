//! Which files are open for writing. What a program writes to a file after its removal is lost.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;

use rustix::fs::{self, AtFlags, StatxFlags};
use rustix::io::Errno;
use vault::Medium;

use crate::end::is_plain;
use crate::scan::{Node, Scan};
use crate::{Cause, lease};

pub(crate) struct Writers<'a> {
    scan: &'a Scan<'a>,
    /// Process ids by device and inode, for the processes that this user may inspect.
    pids: HashMap<(u64, u64), u32>,
    /// A network file system refuses a lease for reasons of its own.
    has_leases: bool,
}

impl<'a> Writers<'a> {
    /// The vault's lock keeps all writers from an encrypted source.
    pub fn of(scan: &'a Scan<'a>) -> Self {
        let mut writers = Self { scan, pids: HashMap::new(), has_leases: false };
        if !is_plain(scan.end.tree) {
            return writers;
        }
        writers.has_leases = Medium::of(scan.end.dir().fd).is_ok_and(|medium| !medium.remote);
        for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = process.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            for link in std::fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten() {
                // The link's own mode tells how the file was opened. A dead server must not hang the `statx`.
                if link.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0)
                    && let Ok(file) = fs::statx(fs::CWD, link.path(), AtFlags::STATX_DONT_SYNC, StatxFlags::INO)
                {
                    writers.pids.insert((fs::makedev(file.stx_dev_major, file.stx_dev_minor), file.stx_ino), pid);
                }
            }
        }
        writers
    }

    /// A lease also finds mappings, and programs that forbid inspection, but only the file's owner or root gets one.
    pub fn ensure_none(&self, node: &Node) -> Result<(), Cause> {
        let (attr, name) = (&node.attr, &node.names[0]);
        if !attr.kind.is_file() {
            return Ok(());
        }
        if let Some(&pid) = self.pids.get(&(attr.dev, attr.ino)) {
            return Err(Cause::OpenForWriting(pid));
        }
        if !self.has_leases {
            return Ok(());
        }
        let file = self.scan.in_folder(name.folder, |dir| Ok(dir.entry(&name.backing).open_file(false)?))?;
        if lease::take(file.as_fd()) == Err(Errno::AGAIN) { Err(Cause::InUse) } else { Ok(()) }
    }
}

//! Which files are open for writing. What a program writes to a file after its removal is lost.

use std::collections::HashMap;
use std::os::unix::fs::PermissionsExt;

use rustix::fs::{self, AtFlags, StatxFlags};
use vault::Attr;

use crate::Cause;

/// Process ids by device and inode, for the processes that this user may inspect.
#[derive(Default)]
pub(crate) struct Writers(HashMap<(u64, u64), u32>);

impl Writers {
    pub fn now() -> Self {
        let mut writers = Self::default();
        for process in std::fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Some(pid) = process.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
            for link in std::fs::read_dir(process.path().join("fd")).into_iter().flatten().flatten() {
                // The link's own mode tells how the file was opened. A dead server must not hang the `statx`.
                if link.metadata().is_ok_and(|link| link.permissions().mode() & 0o200 != 0)
                    && let Ok(file) = fs::statx(fs::CWD, link.path(), AtFlags::STATX_DONT_SYNC, StatxFlags::INO)
                {
                    writers.0.insert((fs::makedev(file.stx_dev_major, file.stx_dev_minor), file.stx_ino), pid);
                }
            }
        }
        writers
    }

    pub fn ensure_none(&self, attr: &Attr) -> Result<(), Cause> {
        let writer = self.0.get(&(attr.dev, attr.ino)).filter(|_| attr.kind.is_file());
        writer.map_or(Ok(()), |&pid| Err(Cause::OpenForWriting(pid)))
    }
}

use std::os::fd::AsFd;

/// What the file system under a vault can be relied on for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Medium {
    /// Another machine or process can change the store, even under an overlay.
    pub remote: bool,
    /// An inode number names one file for as long as it exists.
    pub stable_inodes: bool,
    /// A new directory often gets the number of one just deleted, and only its time of birth tells them apart.
    pub reuses_inodes: bool,
}

impl Medium {
    pub fn of(fd: impl AsFd) -> rustix::io::Result<Self> {
        const EXT4: u32 = 0xef53;
        const XFS: u32 = 0x5846_5342;
        const FUSE: u32 = 0x6573_5546;
        const NFS: u32 = 0x6969;
        const CEPH: u32 = 0x00c3_6400;
        const PLAN9: u32 = 0x0102_1997;
        const CIFS: u32 = 0xff53_4d42;
        const SMB2: u32 = 0xfe53_4d42;
        const FAT: u32 = 0x4d44;
        const EXFAT: u32 = 0x2011_bab0;
        let magic = rustix::io::retry_on_intr(|| rustix::fs::fstatfs(&fd))?.f_type as u32;
        Ok(Self {
            remote: matches!(magic, FUSE | NFS | CEPH | PLAN9 | CIFS | SMB2),
            stable_inodes: !matches!(magic, FUSE | CIFS | SMB2 | FAT | EXFAT),
            reuses_inodes: matches!(magic, EXT4 | XFS),
        })
    }
}

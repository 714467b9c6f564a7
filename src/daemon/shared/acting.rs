//! A thread takes on the caller's ids, so that the store itself checks permissions, ACLs, ownership and quota.
//!
//! The kernel's own check cannot serve: it knows one owner per inode, while a borrowed key or a squashed id makes
//! several users the owner at once.

use rustix::io::Result;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::process::Credentials;

/// The thread is root again when this is dropped.
pub struct Acting(());

impl Acting {
    pub fn new(user: &Credentials) -> Result<Self> {
        // To these calls -1 means "no change", which would leave the thread root.
        if user.uid == u32::MAX || user.gid == u32::MAX || user.groups.contains(&u32::MAX) {
            return Err(rustix::io::Errno::ACCESS);
        }
        let acting = Self(());
        set_thread_groups(&user.groups.iter().map(|&gid| Gid::from_raw(gid)).collect::<Vec<_>>())?;
        set_thread_res_gid(None, Gid::from_raw(user.gid), None)?;
        set_thread_res_uid(None, Uid::from_raw(user.uid), None)?;
        Ok(acting)
    }
}

impl Drop for Acting {
    fn drop(&mut self) {
        let restored = set_thread_res_uid(None, Uid::ROOT, None)
            .and_then(|()| set_thread_res_gid(None, Gid::ROOT, None))
            .and_then(|()| set_thread_groups(&[]));
        restored.expect("the real user is root");
    }
}

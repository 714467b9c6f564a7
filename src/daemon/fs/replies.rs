//! How each kind of result goes back to the kernel, and for how long it may be kept.

use std::time::Duration;

use fuser::*;
use page_cache::Offset;

use super::Mount;
use super::call::{Answer, Call, Target, errno};
use super::entries::Registered;
use super::files::Open;

pub trait Deliver<T> {
    fn deliver(self, call: &Call, value: T);
}

macro_rules! answers {
    ($($reply:ty),*) => {$(
        impl Answer for $reply {
            fn fail(self, errno: Errno) {
                self.error(errno);
            }
        }
    )*};
}

answers!(
    ReplyCreate,
    ReplyData,
    ReplyDirectoryPlus,
    ReplyEmpty,
    ReplyEntry,
    ReplyLseek,
    ReplyOpen,
    ReplyWrite,
    ReplyXattr
);

impl Answer for ReplyAttr {
    fn fail(self, errno: Errno) {
        self.error(errno);
    }

    fn refuse(self, mount: &Mount, target: Target) -> Option<Self> {
        if !matches!(target, Target::Attributes(INodeNo::ROOT)) || !mount.shows_root() {
            return Some(self);
        }
        match mount.bare_root() {
            Ok(attr) => self.attr(&Duration::ZERO, &attr),
            Err(fault) => self.error(errno(fault)),
        }
        None
    }
}

impl Deliver<FileAttr> for ReplyAttr {
    fn deliver(self, call: &Call, attr: FileAttr) {
        self.attr(&call.mount.attribute_lifetime(attr.ino), &attr);
    }
}

impl Deliver<Registered> for ReplyEntry {
    fn deliver(self, call: &Call, entry: Registered) {
        let attributes = call.mount.attribute_lifetime(entry.attr.ino);
        self.entry_with_ttls(&attributes, &call.mount.entry_lifetime(), &entry.attr, entry.generation);
    }
}

impl Deliver<Option<Registered>> for ReplyEntry {
    fn deliver(self, call: &Call, entry: Option<Registered>) {
        match entry {
            Some(entry) => self.deliver(call, entry),
            // An absence in the root is not cached: nothing records it, so it could not be withdrawn for the next key.
            None if call.node.is_root() => self.error(Errno::ENOENT),
            None => self.entry(&call.mount.entry_lifetime(), &ABSENT, Generation(0)),
        }
    }
}

/// Node 0 tells the kernel to remember that a name does not exist.
const ABSENT: FileAttr = FileAttr {
    ino: INodeNo(0),
    size: 0,
    blocks: 0,
    atime: std::time::UNIX_EPOCH,
    mtime: std::time::UNIX_EPOCH,
    ctime: std::time::UNIX_EPOCH,
    crtime: std::time::UNIX_EPOCH,
    kind: FileType::RegularFile,
    perm: 0,
    nlink: 0,
    uid: 0,
    gid: 0,
    rdev: 0,
    blksize: 0,
    flags: 0,
};

impl Deliver<(Registered, Open)> for ReplyCreate {
    fn deliver(self, call: &Call, (entry, (handle, flags)): (Registered, Open)) {
        let attributes = call.mount.attribute_lifetime(entry.attr.ino);
        self.created_with_ttls(&attributes, &call.mount.entry_lifetime(), &entry.attr, entry.generation, handle, flags);
    }
}

impl Deliver<Open> for ReplyOpen {
    fn deliver(self, _: &Call, (handle, flags): Open) {
        self.opened(handle, flags);
    }
}

impl Deliver<()> for ReplyEmpty {
    fn deliver(self, _: &Call, (): ()) {
        self.ok();
    }
}

impl Deliver<Vec<u8>> for ReplyData {
    fn deliver(self, _: &Call, data: Vec<u8>) {
        self.data(&data);
    }
}

impl Deliver<u32> for ReplyWrite {
    fn deliver(self, _: &Call, len: u32) {
        self.written(len);
    }
}

impl Deliver<Offset> for ReplyLseek {
    fn deliver(self, _: &Call, offset: Offset) {
        self.offset(offset.0);
    }
}

/// A value, and the room that the caller has for it. With none, it asks for the size.
impl Deliver<(Vec<u8>, u32)> for ReplyXattr {
    fn deliver(self, _: &Call, (value, room): (Vec<u8>, u32)) {
        match room as usize {
            0 => self.size(value.len() as u32),
            room if room < value.len() => self.error(Errno::ERANGE),
            _ => self.data(&value),
        }
    }
}

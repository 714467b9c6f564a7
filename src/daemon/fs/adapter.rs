//! fuser's interface. Each handler unpacks a request, has it authorised, and replies.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use fuser::*;
use page_cache::{Offset, Seek};
use vault::Result;

use super::attributes::store_kind;
use super::call::{Answer, Call, Target, Ticket, errno};
use super::entries::creation_mode;
use super::kernel::{Features, negotiate};
use super::{Mount, Pages};
use crate::daemon::pacer::Source;
use crate::process::Pid;

const PAGE: u32 = 4096;

pub struct Adapter {
    pub mount: Arc<Mount>,
    pub default_permissions: bool,
    pub features: Arc<OnceLock<Features>>,
}

impl Adapter {
    /// After a panic the dropped reply answers `EIO`, and the thread goes on.
    fn paced(&self, source: Source, handler: impl FnOnce() -> bool) {
        self.mount.pacer.run(source, || catch_unwind(AssertUnwindSafe(handler)).unwrap_or(true));
    }

    fn serve_with<A, R>(
        &self,
        request: &Request,
        target: Target,
        argument: &A,
        reply: R,
        work: impl FnOnce(&Call, &A, R) + Send + 'static,
    ) where
        A: ToOwned<Owned: Send + 'static> + ?Sized + 'static,
        R: Answer,
    {
        let source = match target {
            _ if request.pid() == 0 => Source::Background,
            Target::ReadAhead(_) => Source::Pipeline(Pid(request.pid())),
            _ => Source::Caller(Pid(request.pid())),
        };
        // A thread that has set a call aside must return to fuser, which may have an interrupt to deliver for it.
        self.paced(source, || self.mount.serve(Ticket::new(request, target), false, argument, reply, work));
    }

    /// Replies with the result of `work`.
    fn serve<A, R, T>(
        &self,
        request: &Request,
        target: Target,
        argument: &A,
        reply: R,
        work: impl FnOnce(&Call, &A) -> Result<T> + Send + 'static,
    ) where
        A: ToOwned<Owned: Send + 'static> + ?Sized + 'static,
        R: Answer + super::replies::Deliver<T>,
    {
        self.serve_with(request, target, argument, reply, |call, argument, reply| match work(call, argument) {
            Ok(value) => reply.deliver(call, value),
            Err(fault) => reply.fail(errno(fault)),
        });
    }

    fn forget_node(&self, node: INodeNo, lookups: u64) {
        if let Some(view) = self.mount.views.of_node(node) {
            view.nodes.forget(node, lookups);
        }
    }

    fn keyless(&self, work: impl FnOnce()) {
        self.paced(Source::Background, || {
            work();
            true
        });
    }
}

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let _ = self.features.set(negotiate(config, &self.mount.policy, self.default_permissions)?);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        self.mount.waiting.interrupt(request)
    }

    fn lookup(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.serve(req, Target::Node(parent), name, reply, |call, name| call.lookup(name));
    }

    fn forget(&self, _: &Request, node: INodeNo, lookups: u64) {
        self.keyless(|| self.forget_node(node, lookups));
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        self.keyless(|| nodes.iter().for_each(|node| self.forget_node(node.ino(), node.nlookup())));
    }

    fn getattr(&self, req: &Request, node: INodeNo, handle: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(req, handle.map_or(Target::Attributes(node), Target::Handle), &(), reply, |call, ()| {
            call.attr(&call.node, None)
        });
    }

    fn setattr(
        &self,
        req: &Request,
        node: INodeNo,
        changes: SetAttr,
        handle: Option<FileHandle>,
        drop_set_id: bool,
        reply: ReplyAttr,
    ) {
        // With a handle and without a size, it is the kernel storing the times that it has kept.
        let target = match handle {
            _ if changes.size.is_some() => Target::Size(node, handle),
            Some(handle) if self.mount.policy.write_back => Target::WriteBack(handle),
            handle => handle.map_or(Target::Node(node), Target::Handle),
        };
        self.serve(req, target, &(), reply, move |call, ()| call.set_attr(changes, drop_set_id));
    }

    fn access(&self, req: &Request, node: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let access = rustix::fs::Access::from_bits_truncate(mask.bits() as _);
        self.serve(req, Target::Node(node), &(), reply, move |call, ()| call.ensure_permitted(&call.node, access));
    }

    fn readlink(&self, req: &Request, node: INodeNo, reply: ReplyData) {
        self.serve(req, Target::Node(node), &(), reply, |call, ()| call.read_link());
    }

    fn mknod(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        umask: Mode,
        rdev: u32,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.serve(req, Target::Node(parent), name, reply, move |call, name| {
            call.add(name, |dir, name| dir.make_node(name, store_kind(kind), creation_mode(mode, umask), rdev.into()))
        });
    }

    fn mkdir(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        umask: Mode,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.serve(req, Target::Node(parent), name, reply, move |call, name| {
            call.add(name, |dir, name| dir.make_dir(name, creation_mode(mode, umask)))
        });
    }

    fn symlink(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let target = target.as_os_str().to_owned();
        self.serve(req, Target::Node(parent), name, reply, move |call, name| {
            call.add(name, |dir, name| dir.make_symlink(name, target.as_bytes()))
        });
    }

    fn link(&self, req: &Request, node: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.serve(req, Target::Node(parent), name, reply, move |call, name| call.link(node, name));
    }

    fn unlink(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.serve(req, Target::Node(parent), name, reply, |call, name| call.remove(name, false));
    }

    fn rmdir(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.serve(req, Target::Node(parent), name, reply, |call, name| call.remove(name, true));
    }

    fn rename(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (new_name, flags) = (new_name.to_owned(), rustix::fs::RenameFlags::from_bits_retain(flags.bits()));
        self.serve(req, Target::Node(parent), name, reply, move |call, name| {
            call.rename(name, new_parent, &new_name, flags)
        });
    }

    fn open(&self, req: &Request, node: INodeNo, flags: OpenFlags, drop_set_id: bool, reply: ReplyOpen) {
        self.serve(req, Target::Node(node), &(), reply, move |call, ()| call.open(&call.node, flags, drop_set_id));
    }

    fn create(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        umask: Mode,
        flags: OpenFlags,
        drop_set_id: bool,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        self.serve(req, Target::Node(parent), name, reply, move |call, name| {
            call.create(Some(name), creation_mode(mode, umask), flags, drop_set_id)
        });
    }

    fn tmpfile(
        &self,
        req: &Request,
        parent: INodeNo,
        mode: Mode,
        umask: Mode,
        flags: OpenFlags,
        _: bool,
        _: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        self.serve(req, Target::Node(parent), &(), reply, move |call, ()| {
            call.create(None, creation_mode(mode, umask), flags, false)
        });
    }

    fn read(
        &self,
        req: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        // Only a read that bypasses the page cache names an owner.
        let target = match owner {
            Some(_) => Target::Handle(handle),
            None if len > PAGE => Target::ReadAhead(handle),
            None => Target::Cached(handle, Pages { node, offset, len: len.into() }),
        };
        self.serve_with(req, target, &(), reply, move |call, (), reply| {
            let mut reply = Some(reply);
            let read = call.read(Offset(offset), len as usize, |pieces| {
                reply.take().into_iter().for_each(|reply| reply.data_vectored(pieces))
            });
            if let (Err(fault), Some(reply)) = (read, reply) {
                reply.error(errno(fault));
            }
        });
    }

    fn write(
        &self,
        req: &Request,
        node: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let target = match owner {
            _ if how.contains(WriteFlags::FUSE_WRITE_CACHE) => Target::WriteBack(handle),
            Some(_) => Target::Handle(handle),
            None => Target::Cached(handle, Pages { node, offset, len: data.len() as u64 }),
        };
        let drop_set_id = how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID);
        self.serve(req, target, data, reply, move |call, data| {
            call.write(Offset(offset), data, flags, drop_set_id).map(|()| data.len() as u32)
        });
    }

    /// Writes have reached the store already. `ENOSYS` tells the kernel to stop asking.
    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(Errno::ENOSYS);
    }

    fn release(
        &self,
        req: &Request,
        node: INodeNo,
        handle: FileHandle,
        flags: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.releasedir(req, node, handle, flags, reply);
    }

    fn fsync(&self, req: &Request, _: INodeNo, handle: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.serve(req, Target::WriteBack(handle), &(), reply, move |call, ()| call.sync(data_only));
    }

    fn fallocate(
        &self,
        req: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        self.serve(req, Target::Handle(handle), &(), reply, move |call, ()| call.allocate(Offset(offset), len, mode));
    }

    fn lseek(&self, req: &Request, _: INodeNo, handle: FileHandle, offset: u64, whence: Whence, reply: ReplyLseek) {
        // The kernel may hold data anywhere, even past the store's end. After `ENOSYS` it reports no holes.
        if self.mount.policy.write_back {
            return self.keyless(|| reply.error(Errno::ENOSYS));
        }
        let to = if whence == Whence::Data { Seek::Data } else { Seek::Hole };
        self.serve(req, Target::Handle(handle), &(), reply, move |call, ()| call.seek(Offset(offset), to));
    }

    fn opendir(&self, req: &Request, node: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        self.serve(req, Target::Node(node), &(), reply, |call, ()| call.open_dir());
    }

    fn readdirplus(&self, req: &Request, _: INodeNo, handle: FileHandle, offset: u64, reply: ReplyDirectoryPlus) {
        self.serve_with(req, Target::Handle(handle), &(), reply, move |call, (), mut reply| {
            match call.read_dir(offset, &mut reply) {
                Ok(()) => reply.ok(),
                Err(fault) => reply.error(errno(fault)),
            }
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.keyless(|| {
            drop(self.mount.handles.remove(handle));
            reply.ok();
        });
    }

    fn fsyncdir(&self, req: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        self.serve(req, Target::Handle(handle), &(), reply, |call, ()| {
            call.with_dir(&call.node, |dir| dir.itself().sync_directory())
        });
    }

    fn syncfs(&self, _: &Request, _: INodeNo, reply: ReplyEmpty) {
        self.keyless(|| match rustix::fs::syncfs(&self.mount.vault) {
            Ok(()) => reply.ok(),
            Err(failure) => reply.error(errno(failure.into())),
        });
    }

    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.keyless(|| match rustix::io::retry_on_intr(|| rustix::fs::fstatvfs(&self.mount.vault)) {
            Ok(store) => {
                let (block, fragment, name_len) =
                    (store.f_bsize as u32, store.f_frsize as u32, self.mount.policy.max_name_len as u32);
                reply.statfs(
                    store.f_blocks,
                    store.f_bfree,
                    store.f_bavail,
                    store.f_files,
                    store.f_ffree,
                    block,
                    name_len,
                    fragment,
                );
            }
            Err(failure) => reply.error(errno(failure.into())),
        });
    }

    fn getxattr(&self, req: &Request, node: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        // The kernel asks for security.capability before writes, whoever makes them.
        if !vault::is_stored_attribute(name.as_bytes()) {
            return self.keyless(|| reply.error(Errno::EOPNOTSUPP));
        }
        self.serve(req, Target::Node(node), name, reply, move |call, name| {
            Ok((call.extended_attribute(name.as_bytes())?, room))
        });
    }

    fn listxattr(&self, req: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        self.serve(req, Target::Node(node), &(), reply, move |call, ()| Ok((call.extended_attribute_names()?, room)));
    }

    fn setxattr(
        &self,
        req: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let (value, flags) = (value.to_vec(), rustix::fs::XattrFlags::from_bits_retain(flags.bits() as _));
        self.serve(req, Target::Node(node), name, reply, move |call, name| {
            call.set_extended_attribute(name.as_bytes(), Some(value), flags)
        });
    }

    fn removexattr(&self, req: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let flags = rustix::fs::XattrFlags::empty();
        self.serve(req, Target::Node(node), name, reply, move |call, name| {
            call.set_extended_attribute(name.as_bytes(), None, flags)
        });
    }
}

//! Deciding whose call a request is, and with which key it runs, waits or is refused.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use fuser::{Errno, FileHandle, INodeNo, Request, RequestId};
use vault::{Fault, Result, Tree};

use super::handles::Handle;
use super::node::Node;
use super::{Gate, Mount, Pages, View};
use crate::daemon::keys::{Caller, Grant, Parked, Resume};
use crate::daemon::shared::{Acting, Sharing};
use crate::process::{Credentials, Pid};

/// What a request is about, and so how it is authorised.
#[derive(Debug, Clone, Copy)]
pub enum Target {
    /// By the caller's key.
    Node(INodeNo),
    /// By the caller's key, or else by that of a handle on the node: `fstat` does not say which handle it is on.
    Attributes(INodeNo),
    /// By the key that the handle was opened with.
    Handle(FileHandle),
    /// The same, while the kernel keeps some pages locked.
    Cached(FileHandle, Pages),
    /// By the handle's key or else the caller's, while the kernel writes back none of the node's pages.
    Size(INodeNo, Option<FileHandle>),
    /// Reading ahead never waits: the kernel cannot interrupt it, and asks again for the page that it really needs.
    ReadAhead(FileHandle),
    /// The kernel stores what was written earlier. That is accepted for as long as the key is in memory.
    WriteBack(FileHandle),
}

#[derive(Debug, Clone, Copy)]
pub struct Ticket {
    request: RequestId,
    thread: Pid,
    fsuid: u32,
    fsgid: u32,
    target: Target,
}

impl Ticket {
    pub fn new(request: &Request, target: Target) -> Self {
        let (fsuid, fsgid) = (request.uid().unwrap_or(u32::MAX), request.gid().unwrap_or(u32::MAX));
        Self { request: request.request_id(), thread: Pid(request.pid()), fsuid, fsgid, target }
    }
}

/// One authorised request.
pub struct Call<'a> {
    pub mount: &'a Mount,
    pub view: &'a Arc<View>,
    pub tree: &'a Tree,
    pub node: Arc<Node>,
    pub handle: Option<Arc<Handle>>,
    /// `None` for the daemon's own work.
    pub grant: Option<&'a Arc<Grant>>,
    pub thread: Pid,
    /// The kernel is filling its page cache or writing it back.
    pub is_for_cache: bool,
    /// On a shared mount, the ids in the store that this thread has taken on.
    pub acting_as: Option<Credentials>,
}

impl<'a> Call<'a> {
    pub fn internal(mount: &'a Mount, view: &'a Arc<View>, tree: &'a Tree) -> Self {
        Self {
            mount,
            view,
            tree,
            node: view.root.clone(),
            handle: None,
            grant: None,
            thread: Pid(0),
            is_for_cache: false,
            acting_as: None,
        }
    }

    /// The id mapping and cloaking in force. Backups see the store as it is.
    pub fn sharing(&self) -> Option<&'a Sharing> {
        self.mount.policy.sharing.as_ref().filter(|_| !self.view.is_backup)
    }

    pub fn ensure_writable(&self) -> Result<()> {
        let refused = !self.tree.options().writable || self.grant.is_some_and(|grant| grant.is_read_only());
        if refused { Err(rustix::io::Errno::ROFS.into()) } else { Ok(()) }
    }

    /// Another node that the same request names.
    pub fn other_node(&self, id: INodeNo) -> Result<Arc<Node>> {
        node_in(self.view, id).ok_or(rustix::io::Errno::STALE.into())
    }
}

fn node_in(view: &View, id: INodeNo) -> Option<Arc<Node>> {
    if id == INodeNo::ROOT { Some(view.root.clone()) } else { view.nodes.get(id) }
}

/// A reply that can carry an error.
pub trait Answer: Send + 'static {
    fn fail(self, errno: Errno);

    /// The answer to a caller without a key.
    fn refuse(self, _mount: &Mount, _target: Target) -> Option<Self>
    where
        Self: Sized,
    {
        Some(self)
    }
}

/// The one place where a fault becomes an errno.
pub fn errno(fault: Fault) -> Errno {
    match fault {
        // ENOSYS would make the kernel stop sending that kind of request for good.
        Fault::Os(rustix::io::Errno::NOSYS) => Errno::EOPNOTSUPP,
        Fault::Os(errno) => Errno::from_i32(errno.raw_os_error()),
        Fault::DamagedPage(_) | Fault::DamagedTarget | Fault::DamagedAttribute => Errno::EIO,
    }
}

pub fn log_damage(node: INodeNo, fault: &Fault) {
    log::warn!("inode {}: {fault}; unmount and run `cryptfs check --repair` to save the rest", node.0);
}

impl Mount {
    /// Runs `work` with the caller's key. Returns false if the request was set aside to wait for one.
    ///
    /// `argument` is what `work` borrows from the request, and is copied only then.
    pub(super) fn serve<A, R, W>(
        self: &Arc<Self>,
        ticket: Ticket,
        forced: bool,
        argument: &A,
        reply: R,
        work: W,
    ) -> bool
    where
        A: ToOwned<Owned: Send + 'static> + ?Sized + 'static,
        R: Answer,
        W: FnOnce(&Call, &A, R) + Send + 'static,
    {
        let (caller, credentials) = self.identify(ticket);
        let (grant, handle) = self.authorise(ticket.target, caller);
        if let Some(grant) = &grant {
            let is_write_back = matches!(ticket.target, Target::WriteBack(_));
            // The grant is checked under the tree's lock, so that a lock either waits for this call or refuses it.
            if let Some(tree) = grant.view.tree().filter(|_| {
                grant.is_live() || forced || (is_write_back && self.takes_late_write_back(handle.as_deref()))
            }) {
                grant.note_use();
                let node = match (ticket.target, &handle) {
                    (Target::Node(id) | Target::Attributes(id) | Target::Size(id, None), _) => node_in(&grant.view, id),
                    (_, handle) => handle.as_ref().map(|handle| handle.node.clone()),
                };
                // Another key's node. The kernel looks the path up again, and finds this key's or none.
                let Some(node) = node else { return fail(reply, Errno::ESTALE) };
                let mut call = Call { node, handle, thread: ticket.thread, ..Call::internal(self, &grant.view, &tree) };
                call.is_for_cache = match ticket.target {
                    Target::WriteBack(_) | Target::ReadAhead(_) | Target::Cached(..) => true,
                    Target::Node(_) | Target::Attributes(_) | Target::Handle(_) | Target::Size(..) => false,
                };
                if is_write_back {
                    grant.view.write_backs.fetch_add(1, Ordering::Relaxed);
                } else {
                    call.grant = Some(grant);
                    let ids = grant.loan.as_ref().and_then(|loan| loan.acts_as.as_ref()).or(credentials.as_ref());
                    call.acting_as =
                        call.sharing().zip(ids).map(|(sharing, ids)| sharing.range_map.store_credentials(ids));
                }
                match call.acting_as.as_ref().map(Acting::new).transpose() {
                    Ok(_acting) => work(&call, argument, reply),
                    Err(refused) => reply.fail(errno(refused.into())),
                }
                return true;
            }
        }
        match grant {
            Some(grant) if grant.is_waiting() && !matches!(ticket.target, Target::ReadAhead(_)) => {
                let (mount, argument) = (self.clone(), argument.to_owned());
                let resume = Box::new(move |resume| match resume {
                    Resume::Fail(errno) => reply.fail(errno),
                    _ => {
                        _ = mount.serve(
                            ticket,
                            matches!(resume, Resume::Force),
                            std::borrow::Borrow::borrow(&argument),
                            reply,
                            work,
                        )
                    }
                });
                let holds = match ticket.target {
                    Target::Cached(_, pages) => Some(pages),
                    Target::Size(node, _) => Some(Pages::all(node)),
                    _ => None,
                };
                self.waiting.park(Parked { request: ticket.request, thread: ticket.thread, grant, holds, resume });
                false
            }
            _ => {
                let Some(reply) = reply.refuse(self, ticket.target) else { return true };
                self.keys.note_refusal(caller);
                fail(reply, Errno::from_i32(libc::ENOKEY))
            }
        }
    }

    /// The kernel sends dirty pages through any writable handle of a file, so one whose grant has ended may carry
    /// another's. On a shared mount it could also carry what a former holder goes on writing through a mapping.
    fn takes_late_write_back(&self, handle: Option<&Handle>) -> bool {
        self.policy.sharing.is_none()
            || self.changing_keys.is_locked()
            || handle.is_some_and(|handle| self.handles.grant_on(handle.node.id, true).is_some())
    }

    /// On a private mount the kernel lets in only the owner, so the request's user is the real one.
    fn identify(&self, ticket: Ticket) -> (Caller, Option<Credentials>) {
        let Ticket { thread, fsuid, fsgid, target, .. } = ticket;
        if self.policy.sharing.is_none() || matches!(target, Target::WriteBack(_)) {
            return (Caller { thread, uid: fsuid }, None);
        }
        // A thread that cannot be found gets no key by name, and no group.
        let (uid, groups) = thread.ids().map_or((u32::MAX, Vec::new()), |(real, ids)| (real, ids.groups));
        (Caller { thread, uid }, Some(Credentials { uid: fsuid, gid: fsgid, groups }))
    }

    fn authorise(&self, target: Target, caller: Caller) -> (Option<Arc<Grant>>, Option<Arc<Handle>>) {
        let by_caller = || self.keys.resolve(caller).or_else(|| self.backup.get().filter(|_| caller.uid == 0).cloned());
        match target {
            Target::Attributes(id) if id != INodeNo::ROOT && self.policy.sharing.is_none() => {
                (by_caller().or_else(|| self.handles.grant_on(id, false)), None)
            }
            Target::Node(_) | Target::Attributes(_) | Target::Size(_, None) => (by_caller(), None),
            Target::Handle(id)
            | Target::Size(_, Some(id))
            | Target::Cached(id, _)
            | Target::ReadAhead(id)
            | Target::WriteBack(id) => {
                let Some(handle) = self.handles.get(id) else { return (None, None) };
                let mut grant = handle.grant.lock().clone();
                // After a lock, an open file works again for a caller that has unlocked the same key.
                if !grant.is_live()
                    && let Some(successor) = by_caller()
                        .filter(|successor| successor.uid == grant.uid && Arc::ptr_eq(&successor.view, &grant.view))
                {
                    grant = successor;
                    *handle.grant.lock() = grant.clone();
                }
                (Some(grant), Some(handle))
            }
        }
    }

    /// Whether anyone may `stat` the root. `df` and a listing of the parent directory need that.
    pub(super) fn shows_root(&self) -> bool {
        self.gate() != Gate::RootAttributes
    }
}

fn fail(reply: impl Answer, errno: Errno) -> bool {
    reply.fail(errno);
    true
}

//! What each control request does, and who may ask for it.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cipher::{Key, Suite};
use serde_json::{Value, to_value};

use super::Daemon;
use super::keys::{Caller, Ending, Grant, Holder, Loan, supervise};
use crate::control::{Audience, Lifetime, OnExpiry, Request, Scope, Status, Unlocked};
use crate::process::{Credentials, Pid, user_name};

#[derive(Debug)]
pub struct Peer {
    pub uid: u32,
    pub pid: Pid,
    /// The mount's owner, or root.
    pub is_admin: bool,
    pub ids: Credentials,
}

impl Peer {
    /// Whether this peer may see the grant in `status` and end it with `lock`.
    fn oversees(&self, grant: &Grant) -> bool {
        self.is_admin || grant.uid == self.uid || grant.lender() == Some(self.uid)
    }
}

impl Daemon {
    pub(super) async fn answer(
        self: &Arc<Self>,
        peer: Peer,
        request: Request,
        key: Option<Key>,
    ) -> Result<(Value, Option<OwnedFd>)> {
        let daemon = self.clone();
        tokio::task::spawn_blocking(move || {
            let sends_store = request == Request::Store;
            let reply = daemon.carry_out(&peer, request, key)?;
            let store = sends_store.then(|| anyhow::Ok(daemon.mount.vault.reopen()?.as_fd().try_clone_to_owned()?));
            Ok((reply, store.transpose()?))
        })
        .await?
    }

    fn carry_out(&self, peer: &Peer, request: Request, key: Option<Key>) -> Result<Value> {
        Ok(match request {
            Request::Status => to_value(self.status(peer))?,
            Request::Keyring => to_value(self.mount.vault.keyring()?)?,
            Request::Store | Request::Finish if !peer.is_admin => bail!("only root can do that on a shared mount"),
            Request::Store => Value::Null,
            Request::Finish => {
                self.finish.notify_one();
                Value::Null
            }
            Request::Unlock { audience, lifetime, .. } => to_value(self.unlock(peer, key, audience, lifetime)?)?,
            Request::Lock { this_session } => to_value(self.lock(peer, this_session))?,
            Request::Grant { uid, read_only, bypass_permissions, timeout } => {
                ensure!(
                    self.mount.policy.sharing.is_some(),
                    "only a mount made with `cryptfs-mount --shared` lets in other users"
                );
                ensure!(uid != peer.uid, "that is you; use `cryptfs unlock --scope user` for your other sessions");
                ensure!(
                    uid != 0,
                    "root cannot borrow a key, or its backups would take plaintext. It can unlock by itself"
                );
                let own = self.own_grant(peer)?;
                let acts_as = bypass_permissions.then(|| peer.ids.clone());
                let lifetime =
                    Lifetime { timeout: [timeout, own.time_left()].into_iter().flatten().min(), ..Lifetime::default() };
                let loan = Grant::new(uid, Holder::User, own.view.clone(), lifetime).lent(Loan {
                    lender: peer.uid,
                    read_only,
                    acts_as,
                });
                to_value(self.watch(self.mount.pass_on(&own, loan)?).status())?
            }
            Request::Revoke { uid } => {
                let is_lent = |grant: &Arc<Grant>| {
                    grant.uid == uid && grant.lender().is_some_and(|lender| lender == peer.uid || peer.is_admin)
                };
                let revoked = self.mount.end_grants(Ending::Final, is_lent, || ());
                ensure!(
                    !revoked.is_empty(),
                    "you have lent no key to {}; `cryptfs status` shows who holds one",
                    user_name(uid)
                );
                Value::Null
            }
        })
    }

    fn watch(&self, grant: Arc<Grant>) -> Arc<Grant> {
        supervise(self.mount.clone(), grant.clone());
        grant
    }

    fn grant_of(&self, peer: &Peer) -> Option<Arc<Grant>> {
        self.mount.keys.resolve(Caller { thread: peer.pid, uid: peer.uid }).filter(|grant| grant.is_live())
    }

    fn own_grant(&self, peer: &Peer) -> Result<Arc<Grant>> {
        let grant = self.grant_of(peer).context("this session has no key; run `cryptfs unlock` first")?;
        ensure!(grant.loan.is_none(), "a borrowed key cannot be passed on");
        Ok(grant)
    }

    fn unlock(&self, peer: &Peer, key: Option<Key>, audience: Audience, asked: Lifetime) -> Result<Unlocked> {
        let (process, holder) = match audience {
            Audience::Caller(scope) if scope.unwrap_or(self.settings.scope) == Scope::User => {
                (peer.pid, Some(Holder::User))
            }
            Audience::Caller(_) => (peer.pid, Holder::session_of(peer.pid)),
            Audience::SessionOf(pid) => (pid, Holder::session_of(pid)),
            Audience::DescendantsOf(pid) => (pid, Holder::descendants_of(pid)),
        };
        let (uid, _) = process.ids().with_context(|| format!("there is no process {}", process.0))?;
        let is_shared = self.mount.policy.sharing.is_some();
        let holder = holder.with_context(|| format!("process {} has exited", process.0))?;
        ensure!(uid == peer.uid || peer.uid == 0, "process {} belongs to {}, not to you", process.0, user_name(uid));
        let owner = rustix::process::getuid().as_raw();
        ensure!(
            is_shared || uid == owner,
            "this mount serves only {}; a mount made with --shared serves all",
            user_name(owner)
        );
        let standard = &self.settings.lifetime;
        let mut lifetime = Lifetime {
            timeout: asked.timeout.or(standard.timeout),
            idle: asked.idle.or(standard.idle),
            on_expiry: asked.on_expiry.or(standard.on_expiry),
            helper: asked.helper.or_else(|| standard.helper.clone().filter(|_| uid == owner)),
        };
        // A call that waits holds its directory's lock in the kernel.
        ensure!(
            !is_shared || lifetime.on_expiry != Some(OnExpiry::Wait),
            "on a shared mount, one user's waiting calls would block everyone. Use --on-expiry fail"
        );
        let make = |view, lifetime| {
            let mut grant = Grant::new(uid, holder, view, lifetime);
            grant.user = is_shared.then(|| peer.ids.clone());
            grant
        };
        let grant = match key {
            Some(key) => {
                ensure!(
                    (key.suite() == Suite::Cryptfs1998) == self.settings.iv.is_some(),
                    "this mount does not use that suite"
                );
                self.mount.unlock(key, |view| make(view, lifetime))?
            }
            None => {
                // Passing a key on must not be a way round its timeout.
                let own = self.own_grant(peer)?;
                lifetime.timeout = [lifetime.timeout, own.time_left()].into_iter().flatten().min();
                lifetime.idle = [lifetime.idle, own.lifetime.idle].into_iter().flatten().min();
                self.mount.pass_on(&own, make(own.view.clone(), lifetime))?
            }
        };
        let directories = grant.view.top_entries().into_iter().filter(|listed| listed.kind.is_dir()).take(1000);
        Ok(Unlocked {
            recovering: grant.view.was_interrupted(),
            directories: directories.map(|listed| listed.name.as_bytes().into()).collect(),
            holder: self.watch(grant).status(),
        })
    }

    /// Returns how many holders lost their key.
    fn lock(&self, peer: &Peer, this_session: bool) -> usize {
        let own = self.grant_of(peer).filter(|grant| !matches!(grant.holder, Holder::User));
        let chosen = |grant: &Arc<Grant>| match this_session {
            true => own.as_ref().is_some_and(|own| Arc::ptr_eq(own, grant)),
            false => peer.oversees(grant),
        };
        self.mount.end_grants(Ending::Final, chosen, || ()).len()
    }

    fn status(&self, peer: &Peer) -> Status {
        let (mount, own) = (&self.mount, self.grant_of(peer));
        let unlocked = mount.views.unlocked();
        Status {
            pid: Pid::own(),
            read_only: mount.policy.read_only,
            shared: mount.policy.sharing.is_some(),
            write_back: mount.policy.write_back,
            iv: self.settings.iv,
            locked: unlocked.is_empty(),
            caller_has_key: own.is_some(),
            holders: mount.keys.all().iter().filter(|grant| peer.oversees(grant)).map(|grant| grant.status()).collect(),
            refused: mount
                .keys
                .refusals()
                .into_iter()
                .filter(|refusal| peer.is_admin || refusal.uid == peer.uid)
                .collect(),
            waiting_calls: mount.waiting.count(),
            undecryptable_names: unlocked.iter().filter_map(|view| Some(view.tree()?.foreign_names())).sum(),
            recovering: unlocked.iter().any(|view| view.tree().is_some_and(|tree| tree.is_recovering())),
            // Paths may lie in directories that another holder of the key is not allowed to list.
            mended: own.filter(|_| peer.is_admin).map_or_else(Vec::new, |grant| grant.view.mended.lock().clone()),
        }
    }
}

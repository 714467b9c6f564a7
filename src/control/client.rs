//! The command line's end of the control socket.

use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cipher::Key;
use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use serde::de::DeserializeOwned;
use vault::Vault;

use super::{Audience, Lifetime, MAX_REPLY_LEN, Request, Status, Unlocked, frame, socket_prefix};
use crate::mounts::MountInfo;
use crate::process::Pid;

const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Client {
    pub mount: MountInfo,
    name: String,
    pub daemon: Pid,
    /// How long to wait for a reply.
    patience: Option<Duration>,
}

impl Client {
    /// `None` if no daemon of the mount's owner listens.
    pub fn find(mount: &MountInfo) -> Result<Option<Self>> {
        let sockets = std::fs::read("/proc/net/unix").context("cannot list sockets")?;
        let prefix = socket_prefix(mount);
        let text = String::from_utf8_lossy(&sockets);
        let names = text.lines().filter_map(|line| line.rsplit_once(" @")).map(|(_, name)| name);
        let names: std::collections::BTreeSet<_> = names.filter(|name| name.starts_with(&prefix)).collect();
        let reach = |name: &str| {
            Some(Self {
                mount: mount.clone(),
                name: name.into(),
                daemon: connect(name, mount.owner).ok()?.1,
                patience: None,
            })
        };
        let mut clients: Vec<_> = names.into_iter().filter_map(reach).collect();
        ensure!(
            clients.len() < 2,
            "several programs claim to be this mount's daemon; find them with `ss -xlp | grep cryptfs/`"
        );
        Ok(clients.pop())
    }

    pub fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        Ok(self.exchange(request, None)?.0)
    }

    pub fn status(&self) -> Result<Status> {
        self.call(&Request::Status)
    }

    /// Without `key`, passes on the one that this process holds.
    pub fn unlock(&self, key: Option<&Key>, audience: Audience, lifetime: Lifetime) -> Result<Unlocked> {
        Ok(self.exchange(&Request::Unlock { suite: key.map(Key::suite), audience, lifetime }, key)?.0)
    }

    /// The vault's directory, which an overlay hides.
    pub fn vault(&self) -> Result<Vault> {
        Ok(Vault::from_fd(self.exchange::<()>(&Request::Store, None)?.1.context("the daemon sent no directory")?)?)
    }

    /// The same directory, to see which it is. A stopped daemon must not hang the commands for other vaults.
    pub fn glance_at_store(&self) -> Option<OwnedFd> {
        Self { patience: Some(PATIENCE), ..self.clone() }.exchange::<()>(&Request::Store, None).ok()?.1
    }

    fn exchange<T: DeserializeOwned>(&self, request: &Request, key: Option<&Key>) -> Result<(T, Option<OwnedFd>)> {
        let talk = || -> Result<_> {
            let (mut stream, _) = connect(&self.name, self.mount.owner)?;
            stream.set_read_timeout(self.patience)?;
            stream.write_all(&frame(request))?;
            if let Some(key) = key {
                stream.write_all(key.master().expose_secret())?;
            }
            let (mut len, mut space) = ([0; 4], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
            let mut extra = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::WAITALL | RecvFlags::CMSG_CLOEXEC;
            let received = rustix::io::retry_on_intr(|| {
                net::recvmsg(&stream, &mut [IoSliceMut::new(&mut len)], &mut extra, flags)
            })?;
            let fd = extra.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
                _ => None,
            });
            let len = u32::from_le_bytes(len) as usize;
            ensure!(received.bytes == 4 && len <= MAX_REPLY_LEN, "it closed the connection");
            let mut json = vec![0; len];
            stream.read_exact(&mut json)?;
            Ok((serde_json::from_slice::<Result<T, String>>(&json)?, fd))
        };
        match talk() {
            Ok((Ok(reply), fd)) => Ok((reply, fd)),
            Ok((Err(refusal), _)) => Err(anyhow!(refusal)),
            Err(error) => {
                bail!("cannot talk to the daemon ({error}). If cryptfs was upgraded, unmount and mount again")
            }
        }
    }
}

/// Nothing is sent to a listener that is not the mount's owner: anyone can take an abstract name.
fn connect(name: &str, owner: u32) -> Result<(UnixStream, Pid)> {
    let flags = net::SocketFlags::CLOEXEC;
    let stream = UnixStream::from(net::socket_with(net::AddressFamily::UNIX, net::SocketType::STREAM, flags, None)?);
    // A listener that never accepts must not hang the command.
    stream.set_write_timeout(Some(PATIENCE))?;
    net::connect(&stream, &net::SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    let peer = nix::sys::socket::getsockopt(&stream, nix::sys::socket::sockopt::PeerCredentials)?;
    ensure!(peer.uid() == owner, "the socket belongs to user {}", peer.uid());
    Ok((stream, Pid(peer.pid() as u32)))
}

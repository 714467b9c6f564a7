//! The daemon's end of the control socket.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cipher::{Key, MasterKey};
use foldhash::HashMap;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Daemon;
use super::requests::Peer;
use crate::control::{MAX_REQUEST_LEN, Request, frame, socket_prefix};
use crate::mounts::MountInfo;
use crate::process::{Credentials, Pid};

const MAX_CONNECTIONS_PER_USER: usize = 32;
/// A client sends its request at once, and reads the reply at once.
const PATIENCE: Duration = Duration::from_secs(10);

/// Binds the socket, and returns the task that serves it.
pub fn listen(daemon: Arc<Daemon>, mount: &MountInfo) -> Result<impl Future<Output = ()> + use<>> {
    let name = format!("{}{:016x}", socket_prefix(mount), rand::random::<u64>());
    let listener =
        std::os::unix::net::UnixListener::bind_addr(&std::os::unix::net::SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    Ok(async move {
        let mut rations = HashMap::<u32, Arc<Semaphore>>::default();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Some(peer) = daemon.admit(&stream) else { continue };
            let ration = rations.entry(peer.uid).or_insert_with(|| Arc::new(Semaphore::new(MAX_CONNECTIONS_PER_USER)));
            if let Ok(permit) = ration.clone().try_acquire_owned() {
                let daemon = daemon.clone();
                tokio::spawn(async move { (converse(&daemon, peer, stream).await, permit).0.ok() });
            }
        }
    })
}

impl Daemon {
    /// The socket has no permissions of its own. A private mount talks only to its owner and root.
    fn admit(&self, stream: &UnixStream) -> Option<Peer> {
        let credentials = stream.peer_cred().ok()?;
        let (uid, pid) = (credentials.uid(), Pid(credentials.pid()? as u32));
        let is_admin = uid == 0 || uid == rustix::process::getuid().as_raw();
        // From the socket and not from /proc: by now the process may have become a set-id program.
        let ids =
            || Some(Credentials { uid, gid: credentials.gid(), groups: crate::sys::peer_groups(stream.as_fd()).ok()? });
        (is_admin || self.mount.policy.sharing.is_some()).then(|| Some(Peer { uid, pid, is_admin, ids: ids()? }))?
    }
}

async fn converse(daemon: &Arc<Daemon>, peer: Peer, mut stream: UnixStream) -> Result<()> {
    let answer = match timeout(PATIENCE, receive(&mut stream)).await? {
        Ok((request, key)) => daemon.answer(peer, request, key).await,
        Err(error) => Err(error),
    };
    let (reply, fd) = match answer {
        Ok((reply, fd)) => (Ok(reply), fd),
        Err(error) => (Err(format!("{error:#}")), None),
    };
    timeout(PATIENCE, send(&mut stream, &frame(&reply), fd)).await?
}

async fn receive(stream: &mut UnixStream) -> Result<(Request, Option<Key>)> {
    let len = stream.read_u32_le().await? as usize;
    ensure!(len <= MAX_REQUEST_LEN, "the request is longer than {MAX_REQUEST_LEN} bytes");
    let mut json = vec![0; len];
    stream.read_exact(&mut json).await?;
    let request = Request::parse(&json).context("the daemon does not know this request; unmount and mount again")?;
    let Request::Unlock { suite: Some(suite), .. } = request else { return Ok((request, None)) };
    let mut master = MasterKey::zeroed()?;
    stream.read_exact(master.expose_secret_mut()).await?;
    Ok((request, Some(Key::new(suite, master)?)))
}

async fn send(stream: &mut UnixStream, reply: &[u8], fd: Option<OwnedFd>) -> Result<()> {
    let send_start = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (fds, mut extra) = (fd.as_ref().map(AsFd::as_fd), SendAncillaryBuffer::new(&mut space));
        if fds.is_some() {
            extra.push(SendAncillaryMessage::ScmRights(fds.as_slice()));
        }
        Ok(rustix::net::sendmsg(&*stream, &[IoSlice::new(reply)], &mut extra, SendFlags::NOSIGNAL)?)
    };
    let sent = stream.async_io(Interest::WRITABLE, send_start).await?;
    Ok(stream.write_all(&reply[sent..]).await?)
}

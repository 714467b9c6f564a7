//! Mounting, and the threads that serve the mount.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, bail};
use fuser::{MountOption, SessionACL, SessionUnmounter};
use tokio::sync::oneshot;

use super::fs::{Adapter, Kernel, Mount};

/// For sockets, watched processes and the calls in progress.
const SPARE_DESCRIPTORS: u64 = 256;

/// Unmounts when it is dropped, lazily if programs still use the mount.
pub struct Session {
    unmounter: SessionUnmounter,
    ended: oneshot::Receiver<()>,
}

impl Session {
    pub(super) fn start(
        mount: &Arc<Mount>,
        source: String,
        subtype: &str,
        options: &[MountOption],
        default_permissions: bool,
    ) -> Result<Self> {
        let mut config = fuser::Config::default();
        // Modes are not authenticated, so whoever can write the store must not get a set-id program or a device from them.
        config.mount_options = vec![MountOption::NoSuid, MountOption::NoDev, MountOption::NoAtime];
        config.mount_options.extend([MountOption::FSName(source), MountOption::Subtype(subtype.into())]);
        config.mount_options.extend(options.iter().cloned());
        config.mount_options.extend(mount.policy.read_only.then_some(MountOption::RO));
        config.mount_options.extend(default_permissions.then_some(MountOption::DefaultPermissions));
        config.acl = if mount.policy.sharing.is_some() { SessionACL::All } else { SessionACL::Owner };
        let threads = (2 * std::thread::available_parallelism().map_or(1, usize::from)).clamp(8, 16);
        config.n_threads = Some(threads);

        let features = Arc::new(OnceLock::new());
        let adapter = Adapter { mount: mount.clone(), default_permissions, features: features.clone() };
        let mut session = fuser::Session::new(adapter, &mount.mount_point, &config).map_err(|error| {
            anyhow::anyhow!(
                "cannot mount ({}). `cryptfs doctor` checks this machine",
                names::Escaped(error.to_string().trim().as_bytes())
            )
        })?;
        let _ =
            mount.kernel.set(Kernel::new(session.notifier(), *features.get().context("the kernel did not answer")?));
        mount.pacer.start(session.as_fd().try_clone_to_owned()?, threads)?;
        let (unmounter, (running, ended)) = (session.unmount_callable(), oneshot::channel());
        std::thread::Builder::new().name("session".into()).spawn(move || {
            if let Err(error) = session.run() {
                log::error!("the connection to the kernel failed: {error}");
            }
            drop(running);
        })?;
        Ok(Self { unmounter, ended })
    }

    pub(super) async fn ended(&mut self) {
        let _ = (&mut self.ended).await;
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if let Err(error) = self.unmounter.unmount() {
            log::warn!("could not unmount ({error}); run `cryptfs unmount`");
        }
    }
}

/// Returns how many backing descriptors may be kept open.
pub(super) fn reserve_descriptors() -> usize {
    let limit = crate::sys::raise_descriptor_limit().min(1 << 20);
    // Once there are threads, each doubling of the kernel's table stalls for milliseconds.
    let _ = rustix::io::fcntl_dupfd_cloexec(std::io::stderr(), (limit - 1).min(8191) as i32);
    (limit - SPARE_DESCRIPTORS.min(limit / 2)) as usize
}

/// Whether this user can mount at all, and if not, what to do.
pub fn check_fuse() -> Result<()> {
    match std::fs::File::options().read(true).write(true).open("/dev/fuse") {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
            bail!("this user may not open /dev/fuse. As root, run `chmod 666 /dev/fuse`, which is its usual mode")
        }
        Err(error) => bail!(
            "cannot open /dev/fuse ({error}). As root, run `modprobe fuse`; a container needs `--device /dev/fuse`"
        ),
        Ok(_) => {}
    }
    // mount(8) gives its helpers no PATH.
    let path = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    let has_helper = std::env::split_paths(&path).any(|dir| dir.join("fusermount3").is_file());
    if !has_helper && !rustix::process::geteuid().is_root() {
        bail!("fusermount3 is not installed, or not on PATH. Install the fuse3 package");
    }
    Ok(())
}

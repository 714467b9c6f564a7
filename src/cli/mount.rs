//! `cryptfs-mount`: check everything, get the key, start the daemon, and unlock as any later caller would.

use std::ffi::OsString;
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use cipher::{Key, Suite};
use vault::Vault;

use super::init::{self, NewVault};
use super::target::{State, Target};
use super::terminal::{self, quoted, shown, tell};
use super::unlock::{announce, give_key, key_for};
use super::{MountArgs, exit, mount_point};
use crate::control::{Audience, Request, Scope};
use crate::daemon::{self, Policy, Settings, Sharing};
use crate::mounts::real_path;

pub fn run(args: MountArgs) -> Result<()> {
    if let Some(user) = &args.user {
        super::fstab::become_user(user)?;
    }
    let path = real_path(&args.vault).with_context(|| shown(&args.vault))?;
    let mut places = Places::of(&args, path)?;
    if args.as_daemon {
        crate::logging::start(true)?;
        return serve(&args, places, || {
            std::io::stdout().write_all(b"\n")?;
            Ok(crate::sys::release_standard_streams()?)
        });
    }
    let mut target = Target::find(&places.vault)?;
    match &target.state {
        State::Mounted(client) => return unlock_again(&args, &target, &client.mount.mount_point, &places),
        State::Dead(mount) => {
            super::unmount::clear_dead_mounts(&target.path)?;
            // As it was: a vault that had a mount point of its own may lie in a synced folder.
            if args.mountpoint.is_none() && mount.mount_point != target.path {
                let (vault, at) = (quoted(&target.path), quoted(&mount.mount_point));
                bail!("cleared the dead mount at {at}. Mount it there again with `cryptfs-mount {vault} {at}`");
            }
            places = Places::of(&args, target.path.clone())?;
            target.state = State::Unmounted;
        }
        State::Unmounted => {}
    }
    ensure!(
        !args.shared || rustix::process::getuid().is_root(),
        "--shared needs root. Without it, the mount serves you alone"
    );
    ensure!(
        args.iv.is_none() || args.is_1998(),
        "--iv belongs to --suite cryptfs-1998; the other suites choose their own"
    );
    places.check(&args)?;
    daemon::check_fuse()?;
    let key = obtain_key(&args, &target)?;
    let (vault, audience, lifetime) = (places.vault.clone(), Audience::Caller(args.scope), args.lifetime.lifetime());
    let finish = move || {
        let target = Target::find(&vault)?;
        let client = target.client()?;
        match key {
            Some(key) => announce(client, &give_key(&target, Some(key), audience, lifetime)?, audience),
            None => {
                let at = &client.mount.mount_point;
                tell(format_args!(
                    "{} is mounted and locked. Open it with `cryptfs unlock {}`.",
                    shown(at),
                    quoted(at)
                ));
            }
        }
        mount_point::point_out_if_covered(&client.mount.mount_point);
        Ok(())
    };
    if args.foreground {
        crate::logging::start(false)?;
        return serve(&args, places, || finish().and_then(|()| notify_systemd()));
    }
    start_daemon(std::env::current_exe()?, std::env::args_os().skip(1))?;
    finish().inspect_err(|_| {
        _ = Target::find(&places.vault).and_then(|target| target.client()?.call::<()>(&Request::Finish))
    })
}

/// Mounts an overlay without a key, for another command.
pub fn locked(target: &Target) -> Result<Target> {
    mount_point::ensure_not_synced(&target.path, &target.path)?;
    mount_point::ensure_guarded_or_outside(&target.path, true)?;
    daemon::check_fuse()?;
    start_daemon(program()?, ["--locked".into(), target.path.clone().into()])?;
    Target::find(&target.path)
}

/// The `cryptfs-mount` that was installed with this program.
pub fn program() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("cryptfs-mount"))
}

impl MountArgs {
    fn is_1998(&self) -> bool {
        self.suite == Some(Suite::Cryptfs1998)
    }
}

struct Places {
    vault: PathBuf,
    mount_point: PathBuf,
    ciphertext_at: Option<PathBuf>,
}

impl Places {
    fn of(args: &MountArgs, vault: PathBuf) -> Result<Self> {
        let real = |path: &Option<PathBuf>| path.as_deref().map(real_path).transpose();
        Ok(Self {
            mount_point: real(&args.mountpoint)?.unwrap_or(vault.clone()),
            ciphertext_at: real(&args.ciphertext_at)?,
            vault,
        })
    }

    fn check(&self, args: &MountArgs) -> Result<()> {
        super::unmount::clear_dead_mounts(&self.vault)?;
        mount_point::ensure_not_synced(&self.vault, &self.mount_point)?;
        if self.ciphertext_at.as_ref() == Some(&self.mount_point) {
            return Err(exit::with(exit::BAD_MOUNT_POINT, "--ciphertext-at needs a directory of its own"));
        }
        if self.mount_point == self.vault {
            mount_point::ensure_guarded_or_outside(&self.vault, !args.is_1998())?;
        }
        let separate = Some(&self.mount_point).filter(|&at| *at != self.vault);
        separate.into_iter().chain(&self.ciphertext_at).try_for_each(|at| mount_point::ensure_free(&self.vault, at))
    }
}

fn unlock_again(args: &MountArgs, target: &Target, at: &Path, places: &Places) -> Result<()> {
    let (path, client) = (shown(&target.path), target.client()?);
    let again = format!("Run `cryptfs unmount {}` first", quoted(&target.path));
    if args.mountpoint.is_some() && places.mount_point != at {
        return Err(exit::with(exit::BAD_MOUNT_POINT, format!("{path} is mounted at {} already. {again}", shown(at))));
    }
    let status = target.explain(client.status())?;
    let differs = (args.read_only && !status.read_only)
        || (args.shared && !status.shared)
        || (args.write_back && !status.write_back);
    let adds = args.foreground
        || args.ciphertext_at.is_some()
        || !args.lock_on.is_empty()
        || args.cloak.is_some()
        || args.range_map.is_some();
    ensure!(!differs && !adds, "{path} is mounted already, so those options cannot apply. {again}");
    if args.locked {
        tell(format_args!("{path} is mounted already."));
        return Ok(());
    }
    let audience = Audience::Caller(args.scope);
    announce(
        client,
        &give_key(target, key_for(target, &args.secret, audience)?, audience, args.lifetime.lifetime())?,
        audience,
    );
    Ok(())
}

/// `None` for a locked mount. Nothing is mounted until the secret has proved right.
fn obtain_key(args: &MountArgs, target: &Target) -> Result<Option<Key>> {
    if args.is_1998() {
        let directory = target.explain(Vault::any_directory(&target.path))?;
        ensure!(
            !directory.exists()?,
            "{} is a vault, which names its own suite. Leave out --suite",
            shown(&target.path)
        );
        return if args.locked {
            Ok(warn_locked([Suite::Cryptfs1998]))
        } else {
            args.secret.source.key_1998(args.iv.unwrap_or_default()).map(Some)
        };
    }
    let vault = match target.vault() {
        Err(error) if matches!(Vault::open(&target.path), Err(vault::Error::NotAVault)) => {
            return offer_to_create(args, target, error);
        }
        vault => vault?,
    };
    target.explain(vault.lock())?;
    let strays = target.explain(vault.strays())?;
    if !strays.is_empty() {
        let names: Vec<_> =
            strays.iter().take(5).map(ToString::to_string).chain((strays.len() > 5).then(|| "...".into())).collect();
        let advice = format!(
            "Unmount it, run `chmod u+w {}` and move them out; then mount it and move them in",
            quoted(&target.path)
        );
        tell(format_args!(
            "Warning: stray files in {} are NOT encrypted: {}. {advice}.",
            shown(&target.path),
            names.join(", ")
        ));
    }
    if args.locked {
        return Ok(warn_locked(target.keyring()?.readable().map(|(_, slot)| slot.suite())));
    }
    let key = args.secret.open(target)?.key;
    ensure!(
        args.suite.is_none_or(|suite| suite == key.suite()),
        "the vault uses the suite {}. Leave out --suite",
        key.suite()
    );
    Ok(Some(key))
}

fn warn_locked(suites: impl IntoIterator<Item = Suite>) -> Option<Key> {
    suites
        .into_iter()
        .find(|suite| !suite.layout().is_sealed())
        .into_iter()
        .for_each(super::unlock::warn_of_weak_suite);
    None
}

fn offer_to_create(args: &MountArgs, target: &Target, not_a_vault: anyhow::Error) -> Result<Option<Key>> {
    match init::ensure_blank(target) {
        Err(error) if matches!(error.downcast_ref(), Some(vault::Error::NotEmpty)) && target.path.is_dir() => {
            let advice = format!("`cryptfs encrypt {}` turns it into one, files and all", quoted(&target.path));
            return Err(exit::with(exit::NOT_A_VAULT, format!("{}: not a vault. {advice}", shown(&target.path))));
        }
        Err(_) => return Err(not_a_vault),
        Ok(()) => {}
    }
    if args.read_only
        || !terminal::confirm(format_args!("{} is not a vault yet. Create one there?", shown(&target.path)))?
    {
        return Err(not_a_vault);
    }
    let key = NewVault { suite: args.suite, source: args.secret.source.clone(), ..NewVault::default() }
        .create(&target.path)?;
    Ok(Some(key).filter(|_| !args.locked))
}

/// The daemon is a fresh process, so it never held the passphrase. It writes one byte when the mount answers.
fn start_daemon(program: PathBuf, arguments: impl IntoIterator<Item = OsString>) -> Result<()> {
    let mut command = Command::new(&program);
    crate::sys::detach(command.arg("--as-daemon").args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()), None);
    let mut daemon = command.spawn().with_context(|| format!("cannot start {}", shown(&program)))?;
    let mut answer = Vec::new();
    daemon.stdout.take().expect("piped").read_to_end(&mut answer)?;
    if !answer.is_empty() {
        return Ok(());
    }
    let status = daemon.wait()?;
    Err(status
        .code()
        .map_or_else(|| anyhow::anyhow!("the daemon died ({status})"), |code| exit::with(code.max(1) as u8, "")))
}

fn serve(args: &MountArgs, places: Places, ready: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
    let name = shown(&places.vault);
    let vault = if args.is_1998() { Vault::any_directory(&places.vault) } else { Vault::open(&places.vault) }
        .context(name.clone())?;
    let is_read_only = rustix::fs::fstatvfs(&vault)?.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY);
    if is_read_only && !args.read_only {
        tell(format_args!("{name} is on a read-only file system, so it is mounted read-only."));
    }
    // Any other directory could not be unmounted, and this vault's own would hang the daemon.
    std::env::set_current_dir("/")?;
    let sharing = Sharing {
        range_map: args.range_map.clone().unwrap_or_default(),
        cloak: args.cloak.clone().unwrap_or_default(),
    };
    let policy = Policy {
        read_only: args.read_only || is_read_only,
        write_back: args.write_back,
        outside_changes: places.mount_point != places.vault || vault.medium().remote,
        stable_inodes: vault.medium().stable_inodes,
        max_name_len: if args.is_1998() { names::MAX_1998_NAME_LEN } else { names::MAX_NAME_LEN },
        sharing: args.shared.then_some(sharing),
    };
    let scope = args.scope.unwrap_or_default();
    // mount(8) gives both paths, and knows its mounts again by them.
    let mark = if args.mountpoint.is_some() { "" } else { crate::mounts::NO_PATH };
    let settings = Settings {
        source: format!("{mark}{}", crate::mounts::source_text(&places.vault)),
        vault: places.vault,
        mount_point: places.mount_point,
        ciphertext_at: places.ciphertext_at,
        policy,
        mount_options: args.kernel_options.clone(),
        scope,
        lifetime: args.lifetime.lifetime(),
        lock_on: args.lock_on.clone(),
        expects_sessions: scope == Scope::Session || args.locked,
        iv: args.is_1998().then(|| args.iv.unwrap_or_default()),
    };
    daemon::run(vault, settings, ready).context(name)
}

/// For `Type=notify`.
fn notify_systemd() -> Result<()> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = name
        .as_encoded_bytes()
        .strip_prefix(b"@")
        .map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name)?;
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop).context("cannot notify systemd")
}

//! The options of `cryptfs-mount`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};
use cipher::{Iv1998, Suite};
use fuser::MountOption;

use super::init::suite_parser;
use super::secret::Secret;
use super::unlock::LifetimeArgs;
use crate::control::Scope;
use crate::daemon::{Cloak, LockOn, RangeMap};

const SUITES: [Suite; 4] = [Suite::Aes256Gcm, Suite::XChaCha20Poly1305, Suite::AesCbc, Suite::Cryptfs1998];

/// Mount an encrypted directory. Programs see ordinary files, and the disk holds only ciphertext.
///
/// On a terminal, a missing or empty directory can be made a vault on the spot.
/// A vault that is mounted already is unlocked for the caller.
#[derive(Debug, clap::Parser)]
#[command(name = "cryptfs-mount", version, args_override_self = true, after_long_help = super::exit::HELP)]
pub struct MountArgs {
    /// The directory that holds the ciphertext
    pub vault: PathBuf,
    /// Where the files appear [default: VAULT itself]
    pub mountpoint: Option<PathBuf>,
    /// Whom the key serves [default: session]
    #[arg(long)]
    pub scope: Option<Scope>,
    /// Mount without a key; `cryptfs unlock` gives one later
    #[arg(long, conflicts_with_all = ["passfile", "extpass", "identity", "recovery"])]
    pub locked: bool,
    /// Change nothing in the store, which may be on read-only media
    #[arg(long)]
    pub read_only: bool,
    /// Let the kernel gather writes until close or fsync. Faster for small writes, but lost if the daemon is killed
    #[arg(long, conflicts_with = "shared")]
    pub write_back: bool,
    /// Also show the ciphertext at DIR, read-only, for backups
    #[arg(long, value_name = "DIR")]
    pub ciphertext_at: Option<PathBuf>,
    /// Stay in the foreground, and log to standard error
    #[arg(long, short)]
    pub foreground: bool,
    /// Options as in /etc/fstab: ro, noexec, nofail, setuid=USER and the like, and any long option here without its dashes
    #[arg(short = 'o', value_name = "OPTIONS")]
    pub options: Vec<OsString>,
    /// cryptfs-1998 mounts any directory with the original cipher. A vault names its own suite, which must then match
    #[arg(long, value_parser = suite_parser(&SUITES))]
    pub suite: Option<Suite>,
    /// The IV of cryptfs-1998, as 16 hexadecimal digits [default: zeros]
    #[arg(long, requires = "suite")]
    pub iv: Option<Iv1998>,
    /// Serve all users, each with a key of their own. Needs root
    #[arg(long, help_heading = "Shared mount")]
    pub shared: bool,
    /// Map callers' ids to the store's, such as "uid 100 250 map 12314 gid 100 200 squash 6000"
    #[arg(long, value_name = "RULES", requires = "shared", help_heading = "Shared mount")]
    pub range_map: Option<RangeMap>,
    /// Hide other people's files, such as "uid +000 500 1000 gid +077 100 200"
    #[arg(long, value_name = "RULES", requires = "shared", help_heading = "Shared mount")]
    pub cloak: Option<Cloak>,
    #[command(flatten)]
    pub lifetime: LifetimeArgs,
    /// Lock on these events, as logind announces them
    #[arg(long, value_name = "EVENTS", value_delimiter = ',', help_heading = "Key lifetime")]
    pub lock_on: Vec<LockOn>,
    #[command(flatten)]
    pub secret: Secret,
    /// This process is the daemon that an earlier one has started.
    #[arg(long, hide = true)]
    pub as_daemon: bool,
    /// mount(8) passes these on to its helpers.
    #[arg(short = 'n', short_aliases = ['s', 'v'], hide = true, action = clap::ArgAction::Count)]
    _for_mount: u8,
    #[arg(short = 't', hide = true)]
    _type: Option<String>,
    #[arg(skip)]
    pub kernel_options: Vec<MountOption>,
    /// From `-o setuid=USER`.
    #[arg(skip)]
    pub user: Option<String>,
}

/// Mount a vault. The same as `cryptfs-mount`
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Forwarded {
    /// The vault, and whatever else cryptfs-mount takes
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

impl Forwarded {
    pub fn run(self) -> Result<()> {
        Err(Command::new(super::mount::program()?).args(self.arguments).exec()).context("cannot run cryptfs-mount")
    }
}

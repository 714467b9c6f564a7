//! The control socket's protocol: one request and one reply per connection, each a length and then JSON.
//!
//! A key follows its request as raw bytes, so that it moves from locked memory to locked memory.

mod client;

use std::time::{Duration, SystemTime};

use cipher::{KeyId, Suite};
pub use client::Client;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::mounts::MountInfo;
pub use crate::process::Pid;

pub const MAX_REQUEST_LEN: usize = 64 * 1024;
const MAX_REPLY_LEN: usize = 16 * 1024 * 1024;

/// The start of the abstract socket's name. A random end keeps other users from taking the name first.
///
/// The device alone is not enough: the kernel gives it to the next mount while the last one's daemon still syncs.
pub(crate) fn socket_prefix(mount: &MountInfo) -> String {
    let hash = Sha256::digest(&mount.source);
    format!("cryptfs/{}/{:016x}/", mount.device, u64::from_be_bytes(*hash.first_chunk().expect("32 bytes")))
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    /// This user's programs in this session, which is usually this terminal
    #[default]
    Session,
    /// All of this user's programs
    User,
}

/// Whom a key is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    /// The caller, in the given scope or else the mount's.
    Caller(Option<Scope>),
    SessionOf(Pid),
    DescendantsOf(Pid),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum OnExpiry {
    /// Calls fail with "Required key not available"
    #[default]
    Fail,
    /// Calls wait for the next unlock
    Wait,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifetime {
    pub timeout: Option<Duration>,
    pub idle: Option<Duration>,
    pub on_expiry: Option<OnExpiry>,
    pub helper: Option<Helper>,
}

/// A shell command to run when a key expires, with the variables that it needs to reach the user's desktop.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Helper {
    pub command: String,
    pub environment: Vec<(String, String)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    Status,
    Keyring,
    /// The reply carries a descriptor of the vault's directory.
    Store,
    /// With a suite, a master key follows. Without, the caller passes on the key that it holds.
    Unlock {
        suite: Option<Suite>,
        audience: Audience,
        lifetime: Lifetime,
    },
    Lock {
        this_session: bool,
    },
    Grant {
        uid: u32,
        read_only: bool,
        bypass_permissions: bool,
        timeout: Option<Duration>,
    },
    Revoke {
        uid: u32,
    },
    /// Lock, detach the mount and exit.
    Finish,
}

impl Request {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|_| bytes.len() <= MAX_REQUEST_LEN)
    }
}

pub(crate) fn frame(message: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_vec(message).expect("plain data");
    [&(json.len() as u32).to_le_bytes()[..], &json].concat()
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Unlocked {
    pub holder: HolderStatus,
    pub recovering: bool,
    /// Directories at the top that programs may stand in. Looking them up makes `getcwd` work there again.
    pub directories: Vec<Vec<u8>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub pid: Pid,
    pub read_only: bool,
    pub shared: bool,
    pub write_back: bool,
    /// Set if the mount has no slots and takes any passphrase.
    pub iv: Option<cipher::Iv1998>,
    /// No key is in memory.
    pub locked: bool,
    pub caller_has_key: bool,
    pub holders: Vec<HolderStatus>,
    pub refused: Vec<Refusal>,
    pub waiting_calls: usize,
    pub undecryptable_names: usize,
    pub recovering: bool,
    /// Plain paths, for a caller that holds their key.
    pub mended: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HolderStatus {
    pub uid: u32,
    pub key: KeyId,
    pub suite: String,
    #[serde(flatten)]
    pub reach: Reach,
    pub read_only: bool,
    pub lent_by: Option<u32>,
    /// The key has expired, and comes back with the user's next unlock.
    pub expired: bool,
    pub expires_in_seconds: Option<u64>,
    pub idle_seconds: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "scope", rename_all = "lowercase")]
pub enum Reach {
    User,
    Session { session: u32, program: String },
    Command { pid: Pid },
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Refusal {
    pub uid: u32,
    pub pid: Pid,
    pub program: String,
    /// Seconds since 1970.
    pub time: u64,
}

pub(crate) fn unix_time() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

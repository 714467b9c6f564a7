//! What /proc says of other processes.

use std::io::Read;

use serde::{Deserialize, Serialize};

/// A process or thread id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pid(pub u32);

/// A session is named by its first process.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SessionId(pub u32);

impl SessionId {
    /// Any session whose first process lies outside this PID namespace, and the one that the kernel starts in.
    pub const OUTSIDE: Self = Self(0);
}

pub struct Stat {
    pub is_zombie: bool,
    pub parent: Pid,
    pub session: SessionId,
    /// In clock ticks since boot.
    pub started: u64,
    /// Where it last ran.
    pub processor: usize,
}

/// The ids that file permissions are checked against.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Credentials {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Pid {
    pub const INIT: Self = Self(1);

    pub fn own() -> Self {
        Self(std::process::id())
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Self))
    }

    /// A process chooses its own name, so the text may hold anything.
    pub fn read(self, file: &str) -> Option<String> {
        // Room for all of it, since a file in /proc reports no size.
        let mut bytes = Vec::with_capacity(4096);
        std::fs::File::open(format!("/proc/{}/{file}", self.0)).ok()?.take(u64::MAX).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into())
    }

    /// To a system call 0 would mean this process. The kernel sends it for a caller that has no id here.
    fn positive(self) -> Option<i32> {
        i32::try_from(self.0).ok().filter(|&pid| pid != 0)
    }

    /// Through nix, like `leads_group`: the answer can be 0, which rustix's type for it cannot hold.
    pub fn session(self) -> Option<SessionId> {
        let session = nix::unistd::getsid(Some(nix::unistd::Pid::from_raw(self.positive()?))).ok()?;
        Some(SessionId(session.as_raw() as u32))
    }

    pub fn leads_group(self) -> bool {
        self.positive().map(nix::unistd::Pid::from_raw).is_some_and(|pid| nix::unistd::getpgid(Some(pid)) == Ok(pid))
    }

    /// The scheduler makes a new group for each new session, and never reuses its number.
    pub fn autogroup(self) -> Option<String> {
        Some(self.read("autogroup")?.split_once(' ')?.0.into())
    }

    /// False only if it is sure to have no shared mapping of a file with that inode number.
    pub fn may_map_shared(self, inode: u64) -> bool {
        let Some(maps) = self.read("maps") else { return true };
        maps.lines().any(|line| {
            let mut fields = line.split(' ');
            fields.nth(1).is_some_and(|rights| rights.ends_with('s'))
                && fields.nth(2).is_some_and(|number| number.parse() == Ok(inode))
        })
    }

    pub fn stat(self) -> Option<Stat> {
        let text = self.read("stat")?;
        let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').collect();
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Stat {
            // A first thread that has exited shows as a zombie while the others run.
            is_zombie: matches!(fields[0], "Z" | "X") && number(17)? <= 1,
            parent: Self(number(1)? as u32),
            session: SessionId(number(3)? as u32),
            started: number(19)?,
            processor: number(36)? as usize,
        })
    }

    /// The real user id, and the ids in force for file access.
    pub fn ids(self) -> Option<(u32, Credentials)> {
        let status = self.read("status")?;
        let numbers =
            |name| field(&status, name)?.split_whitespace().map(|id| id.parse().ok()).collect::<Option<Vec<u32>>>();
        let (uids, gids) = (numbers("Uid:")?, numbers("Gid:")?);
        Some((*uids.first()?, Credentials { uid: *uids.get(3)?, gid: *gids.get(3)?, groups: numbers("Groups:")? }))
    }

    /// The signals that wait for this thread and are not blocked, as bits from signal 1 up.
    pub fn pending_signals(self) -> Option<u64> {
        let status = self.read("status")?;
        let set = |name| u64::from_str_radix(field(&status, name)?.trim(), 16).ok();
        Some((set("SigPnd:")? | set("ShdPnd:")?) & !set("SigBlk:")?)
    }

    /// Escaped for a terminal.
    pub fn program(self) -> String {
        self.read("comm").map_or_else(|| "?".into(), |name| names::Escaped(name.trim_end().as_bytes()).to_string())
    }

    pub fn as_rustix(self) -> Option<rustix::process::Pid> {
        rustix::process::Pid::from_raw(self.positive()?)
    }

    /// A descriptor that becomes readable when the process exits.
    pub fn watch(self) -> rustix::io::Result<std::os::fd::OwnedFd> {
        rustix::process::pidfd_open(
            self.as_rustix().ok_or(rustix::io::Errno::SRCH)?,
            rustix::process::PidfdFlags::empty(),
        )
    }
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(name))
}

pub fn user_name(uid: u32) -> String {
    nix::unistd::User::from_uid(uid.into()).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

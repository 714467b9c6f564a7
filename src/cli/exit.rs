//! Exit codes. They follow gocryptfs, which front ends know.

use std::process::ExitCode;

pub const USAGE: u8 = 2;
pub const NOT_A_VAULT: u8 = 6;
pub const BAD_MOUNT_POINT: u8 = 10;
pub const WRONG_SECRET: u8 = 12;
pub const DAMAGE: u8 = 26;

pub const HELP: &str = "\
Exit codes: 0 done, 2 bad usage, 6 not a vault (or, for init, not empty), 10 bad mount point, \
12 wrong secret, 26 damage found, 1 anything else.";

/// An error with an exit code of its own. Without a message, all has been said already.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Exit {
    code: u8,
    message: String,
}

pub fn with(code: u8, message: impl ToString) -> anyhow::Error {
    Exit { code, message: message.to_string() }.into()
}

fn code_of(error: &(dyn std::error::Error + 'static)) -> Option<u8> {
    use vault::Error::*;
    if let Some(exit) = error.downcast_ref::<Exit>() {
        return Some(exit.code);
    }
    match error.downcast_ref()? {
        NotAVault | AlreadyAVault | NotEmpty => Some(NOT_A_VAULT),
        WrongPassphrase | WrongIdentity | NotForKey(_) | OtherKey(_) => Some(WRONG_SECRET),
        DamagedSlot { .. } | NoSlots => Some(DAMAGE),
        _ => None,
    }
}

pub fn report(program: &str, run: impl FnOnce() -> anyhow::Result<()>) -> ExitCode {
    // Every command may come to hold a key.
    let Err(error) = crate::sys::forbid_inspection().map_err(Into::into).and_then(|()| run()) else {
        return ExitCode::SUCCESS;
    };
    let reader_left =
        error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe);
    if !reader_left && !error.to_string().is_empty() {
        super::terminal::tell(format_args!("{program}: {error:#}"));
    }
    error.chain().find_map(code_of).unwrap_or(1).into()
}

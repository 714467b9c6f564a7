//! What cryptfs needs of the kernel, the processor and this user's limits.

use anyhow::{Result, bail};
use cipher::Locked;
use names::Escaped;

use super::{Finding, Verdict};

/// Enough to unlock one key, and enough for several.
const LEAST_LOCKED_MEMORY: usize = 32 * 1024;
const AMPLE_LOCKED_MEMORY: usize = 256 * 1024;

pub fn examine() -> Vec<Finding> {
    let no_aes = "this processor has none, so the default suite is slow. \
                  Create vaults with `cryptfs init --suite xchacha20-poly1305`";
    vec![
        ("FUSE", try_mounting().map_or_else(|error| Verdict::Fatal(format!("{error:#}")), |()| Verdict::Fine)),
        ("lockable memory", lockable_memory()),
        ("AES instructions", Verdict::warning_unless(has_aes(), no_aes)),
        ("swap", super::swap::examine()),
    ]
}

fn try_mounting() -> Result<()> {
    struct Empty;
    impl fuser::Filesystem for Empty {}

    crate::daemon::check_fuse()?;
    let at = tempfile::Builder::new().prefix("cryptfs-doctor-").tempdir()?;
    // Dropping the session unmounts.
    let Err(error) = fuser::Session::new(Empty, at.path(), &fuser::Config::default()) else { return Ok(()) };
    let advice = if rustix::thread::no_new_privs()? {
        "This process may not gain privileges, which fusermount3 needs. Leave the sandbox, or unset NoNewPrivileges="
    } else {
        "fusermount3 must be set-user-ID root, so reinstall fuse3; a container needs `--cap-add SYS_ADMIN`"
    };
    bail!("a trial mount failed ({}). {advice}", Escaped(error.to_string().trim().as_bytes()))
}

fn lockable_memory() -> Verdict {
    let least = Locked::<[u8; LEAST_LOCKED_MEMORY]>::zeroed().map(drop);
    match (least, Locked::<[u8; AMPLE_LOCKED_MEMORY]>::zeroed()) {
        (Err(error), _) => Verdict::Fatal(error.to_string()),
        (_, Err(error)) => Verdict::Warning(format!("with several keys, cryptfs may find that it {error}")),
        _ => Verdict::Fine,
    }
}

fn has_aes() -> bool {
    cfg_select! {
        any(target_arch = "x86", target_arch = "x86_64") => {
            is_x86_feature_detected!("aes") && is_x86_feature_detected!("pclmulqdq")
        }
        target_arch = "aarch64" => { std::arch::is_aarch64_feature_detected!("aes") }
        _ => { false }
    }
}

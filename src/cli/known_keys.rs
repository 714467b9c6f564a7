//! The keys that this user has confirmed for each vault.
//!
//! Anyone can wrap a key of their own to a public key and plant the slot. New files would then be theirs to read.

use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cipher::{Key, KeyId};
use vault::SlotId;

use super::exit;
use super::terminal::{confirm, shown, tell};

/// Lines of `FINGERPRINT VAULT`.
fn file() -> Result<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let state = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(state.context("there is no home directory to keep confirmed keys in; set HOME")?.join("cryptfs/known-keys"))
}

fn known(vault: &Path) -> Result<Vec<KeyId>> {
    let path = file()?;
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        text => text.with_context(|| format!("cannot read {}", shown(&path)))?,
    };
    let entries =
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.trim().split_once(char::is_whitespace));
    Ok(entries.filter(|(_, path)| path.trim() == shown(vault).trim()).filter_map(|(key, _)| key.parse().ok()).collect())
}

pub fn remember(vault: &Path, key: KeyId) -> Result<()> {
    if known(vault)?.contains(&key) {
        return Ok(());
    }
    let path = file()?;
    let append = || {
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path.parent().expect("has a parent"))?;
        let mut file = std::fs::File::options().append(true).create(true).mode(0o600).open(&path)?;
        // An editor may have left the last line without its ending.
        file.write_all(format!("\n{key} {}\n", shown(vault)).as_bytes())
    };
    append().with_context(|| format!("cannot write {}", shown(&path)))
}

/// Picks the confirmed key among those that an identity opens, or has one confirmed now.
pub fn choose(
    vault: &Path,
    mut candidates: Vec<(SlotId, Key)>,
    accept: Option<Option<KeyId>>,
) -> Result<(SlotId, Key)> {
    candidates.sort_by_key(|(_, key)| key.id());
    candidates.dedup_by_key(|(_, key)| key.id());
    let (ids, known): (Vec<_>, _) = (candidates.iter().map(|(_, key)| key.id()).collect(), known(vault)?);
    let listed = ids.iter().map(KeyId::to_string).collect::<Vec<_>>().join(" and ");
    let refuse = |why: String| exit::with(exit::WRONG_SECRET, why);
    let chosen = match (accept, known.iter().rev().find(|key| ids.contains(key)), &ids[..]) {
        (Some(Some(named)), ..) if ids.contains(&named) => named,
        (Some(Some(named)), ..) => {
            return Err(refuse(format!(
                "the identity opens key {listed}, not {named}. Someone may have planted that slot"
            )));
        }
        (_, Some(confirmed), _) => *confirmed,
        (Some(None), _, [only]) if known.is_empty() => *only,
        _ => {
            if !known.is_empty() {
                tell(
                    "The key is not the one that you confirmed before. Either the vault was rekeyed, or someone planted a slot.",
                );
            }
            let question = format!(
                "The identity opens key {listed}.\nDoes whoever gave you access see the same in `cryptfs key list`?"
            );
            if ids.len() > 1 || !confirm(question)? {
                let advice = "Check the fingerprint with whoever gave you access, then pass --accept-key=FINGERPRINT";
                return Err(refuse(format!("the identity opens key {listed}, which you have not confirmed. {advice}")));
            }
            ids[0]
        }
    };
    remember(vault, chosen)?;
    Ok(candidates.into_iter().find(|(_, key)| key.id() == chosen).expect("chosen among them"))
}

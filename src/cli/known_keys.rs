//! The key that this user has confirmed for each vault.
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

fn known(vault: &Path) -> Result<Option<KeyId>> {
    let path = file()?;
    let text = match std::fs::read_to_string(&path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        text => text.with_context(|| format!("cannot read {}", shown(&path)))?,
    };
    Ok(newest(&text, &shown(vault)))
}

/// Only the newest counts: whoever a rekey has shut out could plant the older key again.
fn newest(text: &str, vault: &str) -> Option<KeyId> {
    let entries =
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.trim().split_once(char::is_whitespace));
    entries.rev().filter(|(_, path)| path.trim() == vault.trim()).find_map(|(key, _)| key.parse().ok())
}

pub fn remember(vault: &Path, key: KeyId) -> Result<()> {
    if known(vault)? == Some(key) {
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
    let chosen = match (accept, known.filter(|key| ids.contains(key)), &ids[..]) {
        (Some(Some(named)), ..) if ids.contains(&named) => named,
        (Some(Some(named)), ..) => {
            return Err(refuse(format!(
                "the identity opens key {listed}, not {named}. Someone may have planted that slot"
            )));
        }
        (_, Some(confirmed), _) => confirmed,
        (Some(None), _, [only]) if known.is_none() => *only,
        _ => {
            if known.is_some() {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_key_of_a_vault_is_trusted() {
        let [old, new, other] = ["1", "a", "3"].map(|digit| digit.repeat(32));
        let text = format!("\u{feff}{old} /my vault\r\n\r\n{}  /my vault \r\n{other} /other", new.to_uppercase());
        assert_eq!(newest(&text, "/my vault"), new.parse().ok());
        assert_eq!(newest(&text, "/my"), None);
    }
}

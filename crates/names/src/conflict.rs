//! The names under which conflict copies are shown.

use sha2::{Digest, Sha256};

use crate::{BackingName, MAX_NAME_LEN, PlainName};

const MARK: &[u8] = b" (conflict ";
const MAX_EXTENSION_LEN: usize = 16;

/// `report (conflict 1a2b3c).odt`. The hash stands in for the untrusted text in the backing name.
///
/// `attempt` counts up from 0 while the result is taken by another entry.
pub fn conflict_name(name: &PlainName, backing: &BackingName, attempt: u32) -> PlainName {
    let name = name.as_bytes();
    let dot =
        name.iter().rposition(|&byte| byte == b'.').filter(|&dot| dot > 0 && name.len() - dot <= MAX_EXTENSION_LEN);
    let (stem, extension) = name.split_at(dot.unwrap_or(name.len()));
    let hash = Sha256::new().chain_update(backing.as_bytes()).chain_update(attempt.to_le_bytes()).finalize();
    let suffix = [MARK, data_encoding::HEXLOWER.encode(&hash[..3]).as_bytes(), b")", extension].concat();
    let room = stem.len().min(MAX_NAME_LEN - suffix.len());
    let kept = std::str::from_utf8(stem).map_or(room, |text| text.floor_char_boundary(room));
    PlainName::new(&[&stem[..kept], &suffix].concat()).expect("made of a valid name")
}

/// Whether `name` could be a result of [`conflict_name`].
pub fn looks_like_conflict(name: &PlainName) -> bool {
    name.as_bytes().windows(MARK.len()).any(|window| window == MARK)
}

//! The recovery code: `version | suite | master key | checksum` in Crockford's base 32.

use std::sync::LazyLock;

use data_encoding::{Encoding, Specification};
use sha2::{Digest, Sha256};
use zeroize::Zeroizing;

use crate::{FORMAT_VERSION, Key, LockError, MasterKey, Suite, scrubbed};

const BODY_LEN: usize = 2 + MasterKey::LEN;
const CODE_LEN: usize = BODY_LEN + 6;
const MAX_TEXT_LEN: usize = 512;

/// Forgives what people do when they copy by hand: letter case, spacing, O for 0, I or L for 1.
static BASE32: LazyLock<Encoding> = LazyLock::new(|| {
    let mut spec = Specification::new();
    spec.symbols.push_str("0123456789ABCDEFGHJKMNPQRSTVWXYZ");
    spec.translate.from.push_str("abcdefghjkmnpqrstvwxyzOoIiLl");
    spec.translate.to.push_str("ABCDEFGHJKMNPQRSTVWXYZ001111");
    spec.wrap.width = 8;
    spec.wrap.separator.push('-');
    spec.encoding().expect("a valid alphabet")
});

#[derive(Debug, thiserror::Error)]
pub enum RecoveryError {
    #[error("that is not a recovery code, which is one line of 8 groups of 8 letters and digits")]
    Malformed,
    #[error("the recovery code has a typing mistake; compare it with your copy")]
    Checksum,
    #[error("the recovery code is from a newer cryptfs; upgrade to use it")]
    Newer,
    #[error(transparent)]
    Lock(#[from] LockError),
}

pub struct RecoveryCode(Zeroizing<String>);

impl RecoveryCode {
    /// `None` for a suite without slots.
    pub fn of(key: &Key) -> Option<Self> {
        let suite = Suite::STORED.iter().position(|&suite| suite == key.suite())?;
        let mut bytes = Zeroizing::new([0; CODE_LEN]);
        bytes[..2].copy_from_slice(&[FORMAT_VERSION, suite as u8]);
        bytes[2..BODY_LEN].copy_from_slice(key.master().expose_secret());
        let checksum = scrubbed(|| Sha256::digest(&bytes[..BODY_LEN]));
        bytes[BODY_LEN..].copy_from_slice(&checksum[..CODE_LEN - BODY_LEN]);
        let mut text = Zeroizing::new(BASE32.encode(&*bytes));
        text.pop();
        Some(Self(text))
    }

    pub fn parse(text: &str) -> Result<Key, RecoveryError> {
        if text.len() > MAX_TEXT_LEN {
            return Err(RecoveryError::Malformed);
        }
        // Word processors turn hyphens and spaces into other characters.
        let mut symbols = Zeroizing::new(String::with_capacity(text.len()));
        symbols.extend(text.chars().filter(|letter| letter.is_alphanumeric()));
        let bytes = Zeroizing::new(BASE32.decode(symbols.as_bytes()).map_err(|_| RecoveryError::Malformed)?);
        if bytes.len() != CODE_LEN {
            return Err(RecoveryError::Malformed);
        }
        let (body, checksum) = bytes.split_at(BODY_LEN);
        if !scrubbed(|| Sha256::digest(body)).starts_with(checksum) {
            return Err(RecoveryError::Checksum);
        }
        let suite = Suite::STORED.get(usize::from(body[1])).filter(|_| body[0] == FORMAT_VERSION);
        let mut master = MasterKey::zeroed()?;
        master.expose_secret_mut().copy_from_slice(&body[2..]);
        Ok(Key::new(*suite.ok_or(RecoveryError::Newer)?, master)?)
    }

    pub fn expose_secret(&self) -> &str {
        &self.0
    }
}

//! Symlink targets: `base64url( AES-SIV( nonce | target ) )`, or a stand-in where that is too long for a symlink.

use cipher::{Domain, Inauthentic, SIV_LEN};

use crate::scheme::Scheme;
use crate::{BASE64, BackingName, Names, STAND_IN_LEN, legacy, stand_in};

pub const MAX_TARGET_LEN: usize = 4095;
/// The longest symlink that XFS stores.
const MAX_INLINE_LEN: usize = 1023;
const NONCE_LEN: usize = 8;
/// A stand-in, a dot and four digits of length. Every inline target is longer.
const POINTER_LEN: usize = STAND_IN_LEN + 5;

/// What the store keeps for one symlink.
pub struct StoredTarget {
    pub link: Vec<u8>,
    /// The contents of the side file that [`Names::target_side_file`] names.
    pub side: Option<Vec<u8>>,
}

impl StoredTarget {
    pub const MAX_SIDE_LEN: usize = SIV_LEN + NONCE_LEN + MAX_TARGET_LEN;
}

impl Names<'_> {
    pub fn seal_target(self, target: &[u8]) -> StoredTarget {
        let inline = |link| StoredTarget { link, side: None };
        match self.scheme() {
            Scheme::Identity => inline(target.into()),
            Scheme::Blowfish(key) => inline(legacy::encode(key, target)),
            Scheme::Siv => {
                let nonce: [u8; NONCE_LEN] = rand::random();
                let sealed = self.0.names().seal(Domain::Symlink, &[&nonce, target].concat());
                if BASE64.encode_len(sealed.len()) <= MAX_INLINE_LEN {
                    return inline(BASE64.encode(&sealed).into());
                }
                StoredTarget { link: format!("{}.{:04}", stand_in(&sealed), target.len()).into(), side: Some(sealed) }
            }
        }
    }

    pub fn open_target(self, stored: &StoredTarget) -> Result<Vec<u8>, Inauthentic> {
        match self.scheme() {
            Scheme::Identity => Ok(stored.link.clone()),
            Scheme::Blowfish(key) => legacy::decode(key, &stored.link).ok_or(Inauthentic),
            Scheme::Siv => {
                let sealed = match &stored.side {
                    Some(sealed) => sealed,
                    None => &BASE64.decode(&stored.link).map_err(|_| Inauthentic)?,
                };
                let plain = self.0.names().open(Domain::Symlink, sealed)?;
                if stored.side.is_some() && !stored.link.starts_with(stand_in(sealed).as_bytes()) {
                    return Err(Inauthentic);
                }
                plain.get(NONCE_LEN..).map(Vec::from).ok_or(Inauthentic)
            }
        }
    }

    pub fn target_side_file(self, link: &[u8]) -> Option<BackingName> {
        self.target_len(link.len()).is_none().then(|| BackingName::new(link).ok())?
    }

    /// The target's length, from the backing symlink's. `None` if the symlink must be read to tell.
    pub fn target_len(self, link_len: usize) -> Option<usize> {
        match self.scheme() {
            Scheme::Identity => Some(link_len),
            Scheme::Blowfish(_) => Some(legacy::plain_len(link_len)),
            Scheme::Siv if link_len == POINTER_LEN => None,
            Scheme::Siv => Some((link_len * 3 / 4).saturating_sub(SIV_LEN + NONCE_LEN)),
        }
    }

    /// The target's length where [`Names::target_len`] could not tell.
    pub fn long_target_len(self, link: &[u8]) -> Option<usize> {
        std::str::from_utf8(link.get(STAND_IN_LEN + 1..)?).ok()?.parse().ok()
    }
}

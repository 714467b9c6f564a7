//! From a passphrase to the key that wraps a master key.

use argon2::{Algorithm, Argon2, Params, Version};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::key::expand;
use crate::{Inauthentic, LockError, Locked, MasterKey, Passphrase, scrubbed, siv};

const MAX_MEMORY_KIB: u32 = 2 << 20;
const MAX_PASSES: u32 = 10;
const MAX_LANES: u32 = 16;
const MAX_ROUNDS: u32 = 50_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KdfCost {
    /// For tests. It does not slow a guesser down.
    Minimal,
    Default,
    High,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "name", rename_all = "lowercase")]
pub enum Kdf {
    Argon2id { memory_kib: u32, passes: u32, lanes: u32 },
    Pbkdf2 { rounds: u32 },
}

#[derive(Debug, thiserror::Error)]
pub enum KdfError {
    #[error("its key derivation cost is outside the limits")]
    Cost,
    #[error("not enough free memory to derive the key; close some programs and try again")]
    Memory,
    #[error(transparent)]
    Lock(#[from] LockError),
}

impl Kdf {
    pub fn argon2id(cost: KdfCost) -> Self {
        match cost {
            KdfCost::Minimal => Self::Argon2id { memory_kib: 64, passes: 1, lanes: 1 },
            KdfCost::Default => Self::Argon2id { memory_kib: 256 << 10, passes: 3, lanes: 4 },
            KdfCost::High => Self::Argon2id { memory_kib: 1 << 20, passes: 4, lanes: 4 },
        }
    }

    pub fn pbkdf2(cost: KdfCost) -> Self {
        let rounds = match cost {
            KdfCost::Minimal => 1000,
            KdfCost::Default => 2_000_000,
            KdfCost::High => 10_000_000,
        };
        Self::Pbkdf2 { rounds }
    }

    /// The cost comes from the untrusted store, so it is checked before it is paid.
    pub fn is_within_limits(self) -> bool {
        match self {
            Self::Argon2id { memory_kib, passes, lanes } => {
                (1..=MAX_LANES).contains(&lanes)
                    && (1..=MAX_PASSES).contains(&passes)
                    && (8 * lanes..=MAX_MEMORY_KIB).contains(&memory_kib)
            }
            Self::Pbkdf2 { rounds } => (1..=MAX_ROUNDS).contains(&rounds),
        }
    }

    pub fn derive(self, passphrase: &Passphrase, salt: &[u8]) -> Result<WrappingKey, KdfError> {
        let mut stretched = Locked::zeroed()?;
        scrubbed(|| self.stretch(passphrase.expose_secret().as_bytes(), salt, &mut stretched))?;
        let mut key = WrappingKey { siv: Locked::zeroed()?, commitment: [0; 32] };
        scrubbed(|| {
            expand(&stretched, &[b"cryptfs 1 wrap"], &mut *key.siv);
            expand(&stretched, &[b"cryptfs 1 commit"], &mut key.commitment);
        });
        Ok(key)
    }

    fn stretch(self, passphrase: &[u8], salt: &[u8], out: &mut [u8; 32]) -> Result<(), KdfError> {
        if !self.is_within_limits() {
            return Err(KdfError::Cost);
        }
        match self {
            Self::Argon2id { memory_kib, passes, lanes } => {
                let params = Params::new(memory_kib, passes, lanes, None).map_err(|_| KdfError::Cost)?;
                let argon2 = Argon2::new(Algorithm::Argon2id, Version::V0x13, params);
                argon2.hash_password_into(passphrase, salt, out).map_err(|error| match error {
                    argon2::Error::OutOfMemory => KdfError::Memory,
                    _ => KdfError::Cost,
                })
            }
            Self::Pbkdf2 { rounds } => {
                pbkdf2::pbkdf2_hmac::<Sha256>(passphrase, salt, rounds, out);
                Ok(())
            }
        }
    }
}

/// A wrapped key starts with a commitment, so that it opens under one passphrase only.
pub struct WrappingKey {
    siv: Locked<[u8; 64]>,
    commitment: [u8; 32],
}

impl WrappingKey {
    pub fn wrap(&self, associated: &[u8], master: &MasterKey) -> Vec<u8> {
        [&self.commitment[..], &siv::seal(&self.siv, associated, master.expose_secret())].concat()
    }

    pub fn unwrap_into(&self, associated: &[u8], wrapped: &[u8], master: &mut MasterKey) -> Result<(), Inauthentic> {
        let sealed = wrapped.strip_prefix(&self.commitment).ok_or(Inauthentic)?;
        let plain = Zeroizing::new(siv::open(&self.siv, associated, sealed)?);
        if plain.len() != MasterKey::LEN {
            return Err(Inauthentic);
        }
        master.expose_secret_mut().copy_from_slice(&plain);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use hex_literal::hex;

    use super::*;

    fn stretch(kdf: Kdf, passphrase: &[u8], salt: &[u8]) -> Result<[u8; 32], KdfError> {
        let mut out = [0; 32];
        kdf.stretch(passphrase, salt, &mut out).map(|()| out)
    }

    /// From the Argon2 reference implementation.
    #[test]
    fn argon2id_vector() {
        let out = stretch(Kdf::Argon2id { memory_kib: 256, passes: 2, lanes: 2 }, b"password", b"somesalt");
        assert_eq!(out.unwrap(), hex!("6d093c501fd5999645e0ea3bf620d7b8be7fd2db59c20d9fff9539da2bf57037"));
    }

    /// RFC 7914, section 11.
    #[test]
    fn pbkdf2_vector() {
        let out = stretch(Kdf::Pbkdf2 { rounds: 80_000 }, b"Password", b"NaCl");
        assert_eq!(out.unwrap(), hex!("4ddcd8f60b98be21830cee5ef22701f9641a4418d04c0414aeff08876b34ab56"));
    }

    #[test]
    fn a_ruinous_cost_is_refused_before_it_is_paid() {
        for kdf in [Kdf::Argon2id { memory_kib: u32::MAX, passes: 1, lanes: 1 }, Kdf::Pbkdf2 { rounds: u32::MAX }] {
            assert!(matches!(stretch(kdf, b"password", b"somesalt"), Err(KdfError::Cost)));
        }
    }
}

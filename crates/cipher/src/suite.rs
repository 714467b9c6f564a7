use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Layout;

/// How a key's contents and names are encrypted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Suite {
    #[serde(rename = "aes-256-gcm")]
    Aes256Gcm,
    #[serde(rename = "xchacha20-poly1305")]
    XChaCha20Poly1305,
    /// NCryptfs's size-preserving AES-CBC.
    #[serde(rename = "aes-cbc")]
    AesCbc,
    /// The original Blowfish-CBC. It has no slots.
    #[serde(rename = "cryptfs-1998")]
    Cryptfs1998,
    /// No encryption: the view of a store's ciphertext, and the benchmarks' baseline. No input can name it.
    #[serde(skip_deserializing, rename = "none")]
    Identity,
}

impl Suite {
    /// The suites that a slot or a recovery code may name. The position is the number in a recovery code.
    pub const STORED: [Suite; 3] = [Suite::Aes256Gcm, Suite::XChaCha20Poly1305, Suite::AesCbc];

    pub fn name(self) -> &'static str {
        match self {
            Suite::Aes256Gcm => "aes-256-gcm",
            Suite::XChaCha20Poly1305 => "xchacha20-poly1305",
            Suite::AesCbc => "aes-cbc",
            Suite::Cryptfs1998 => "cryptfs-1998",
            Suite::Identity => "none",
        }
    }

    pub fn layout(self) -> Layout {
        match self {
            Suite::Aes256Gcm => Layout::sealed(12),
            Suite::XChaCha20Poly1305 => Layout::sealed(24),
            Suite::AesCbc | Suite::Cryptfs1998 | Suite::Identity => Layout::BARE,
        }
    }
}

impl fmt::Display for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

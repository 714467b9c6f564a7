//! What the fuzz targets share. docs/format.md says how to run them.

use std::sync::LazyLock;

use cipher::{Key, MasterKey, Suite};

/// A fixed key of each suite, so that a finding can be replayed.
pub static KEYS: LazyLock<[Key; 4]> = LazyLock::new(|| {
    [Suite::Aes256Gcm, Suite::XChaCha20Poly1305, Suite::AesCbc, Suite::Cryptfs1998]
        .map(|suite| Key::new(suite, MasterKey::zeroed().unwrap()).unwrap())
});

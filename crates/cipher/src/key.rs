//! The master key and what is derived from it.

use std::fmt;
use std::str::FromStr;

use data_encoding::{HEXLOWER, HEXLOWER_PERMISSIVE};
use hkdf::Hkdf;
use md5::{Digest, Md5};
use rand::TryRng;
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::{ContentKey, Iv1998, Key1998, LockError, Locked, NameKey, Passphrase, Suite, scrubbed};

/// HKDF-Expand with SHA-256. Every key given to it is already uniform, so there is no extract step.
pub(crate) fn expand(key: &[u8; 32], info: &[&[u8]], out: &mut [u8]) {
    let hkdf = Hkdf::<Sha256>::from_prk(key).expect("32 bytes is a full key");
    hkdf.expand_multi_info(info, out).expect("every output here is short");
}

pub struct MasterKey(Locked<[u8; MasterKey::LEN]>);

impl MasterKey {
    pub const LEN: usize = 32;

    pub fn random() -> Result<Self, LockError> {
        let mut key = Self::zeroed()?;
        // Not the thread's generator, whose state would outlive the key.
        rand::rngs::SysRng.try_fill_bytes(key.expose_secret_mut()).expect("the kernel has randomness");
        Ok(key)
    }

    /// A key to be filled in place, so that its bytes never sit in ordinary memory.
    pub fn zeroed() -> Result<Self, LockError> {
        Locked::zeroed().map(Self)
    }

    /// The 1998 key: the MD5 of the passphrase, followed here by the mount's IV.
    pub fn from_1998(passphrase: &Passphrase, iv: Iv1998) -> Result<Self, LockError> {
        let mut key = Self::zeroed()?;
        scrubbed(|| key.0[..16].copy_from_slice(&Md5::digest(passphrase.expose_secret())));
        key.0[16..24].copy_from_slice(&iv.0);
        Ok(key)
    }

    pub fn try_clone(&self) -> Result<Self, LockError> {
        Locked::new(|| *self.0).map(Self)
    }

    pub fn expose_secret(&self) -> &[u8; Self::LEN] {
        &self.0
    }

    pub fn expose_secret_mut(&mut self) -> &mut [u8; Self::LEN] {
        &mut self.0
    }
}

/// A key's public name and fingerprint. It commits to the key and its suite.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct KeyId([u8; 16]);

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&HEXLOWER.encode(&self.0))
    }
}

impl FromStr for KeyId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = HEXLOWER_PERMISSIVE.decode(text.as_bytes()).ok().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or("a key id is 32 hexadecimal digits")
    }
}

impl TryFrom<String> for KeyId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<KeyId> for String {
    fn from(id: KeyId) -> Self {
        id.to_string()
    }
}

/// What a keyed hash is for. Each purpose is an independent function.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    KeyId,
    Slot,
    Marker,
}

/// An unlocked key with its subkeys.
pub struct Key {
    suite: Suite,
    master: MasterKey,
    content: ContentKey,
    names: NameKey,
}

impl Key {
    pub fn new(suite: Suite, master: MasterKey) -> Result<Self, LockError> {
        fn subkey<const N: usize>(master: &MasterKey, suite: Suite, label: &str) -> Result<Locked<[u8; N]>, LockError> {
            let mut key = Locked::zeroed()?;
            derive(master, suite, label, &[], &mut *key);
            Ok(key)
        }
        let content = match suite {
            Suite::Aes256Gcm => ContentKey::Aes256Gcm(subkey(&master, suite, "content")?),
            Suite::XChaCha20Poly1305 => ContentKey::XChaCha20Poly1305(subkey(&master, suite, "content")?),
            Suite::AesCbc => ContentKey::aes_cbc(&*subkey(&master, suite, "content")?)?,
            Suite::Cryptfs1998 => ContentKey::Blowfish(Key1998::new(&master)?),
            Suite::Identity => ContentKey::Identity,
        };
        let names = NameKey(subkey(&master, suite, "names")?);
        Ok(Self { suite, master, content, names })
    }

    pub fn random(suite: Suite) -> Result<Self, LockError> {
        Self::new(suite, MasterKey::random()?)
    }

    /// The key that encrypts nothing.
    pub fn identity() -> Result<Self, LockError> {
        Self::new(Suite::Identity, MasterKey::zeroed()?)
    }

    pub fn try_clone(&self) -> Result<Self, LockError> {
        Self::new(self.suite, self.master.try_clone()?)
    }

    pub fn suite(&self) -> Suite {
        self.suite
    }

    pub fn id(&self) -> KeyId {
        KeyId(self.hash(Purpose::KeyId, &[]))
    }

    pub fn master(&self) -> &MasterKey {
        &self.master
    }

    pub fn content(&self) -> &ContentKey {
        &self.content
    }

    pub fn names(&self) -> &NameKey {
        &self.names
    }

    pub fn hash(&self, purpose: Purpose, message: &[u8]) -> [u8; 16] {
        let label = match purpose {
            Purpose::KeyId => "key id",
            Purpose::Slot => "slot",
            Purpose::Marker => "marker",
        };
        let mut hash = [0; 16];
        derive(&self.master, self.suite, label, message, &mut hash);
        hash
    }

    /// Compares in constant time.
    pub fn verify(&self, purpose: Purpose, message: &[u8], hash: &[u8]) -> bool {
        subtle::ConstantTimeEq::ct_eq(&self.hash(purpose, message)[..], hash).into()
    }
}

fn derive(master: &MasterKey, suite: Suite, label: &str, message: &[u8], out: &mut [u8]) {
    let info = [b"cryptfs 1 ", suite.name().as_bytes(), b" ", label.as_bytes(), b"\0", message];
    scrubbed(|| expand(master.expose_secret(), &info, out));
}

#[cfg(test)]
mod tests {
    use hex_literal::hex;

    use super::*;

    /// RFC 5869, test case 1.
    #[test]
    fn hkdf_expand_vector() {
        let mut out = [0; 42];
        let key = hex!("077709362c2e32df0ddc3f0dc47bba6390b6c73bb50f9c3122ec844ad7c2b3e5");
        expand(&key, &[&hex!("f0f1f2f3f4"), &hex!("f5f6f7f8f9")], &mut out);
        assert_eq!(out, hex!("3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf34007208d5b887185865"));
    }

    /// RFC 1321, appendix A.5.
    #[test]
    fn the_1998_key_is_the_md5_of_the_passphrase() {
        let passphrase = Passphrase::new(b"abcdefghijklmnopqrstuvwxyz").unwrap();
        let key = MasterKey::from_1998(&passphrase, Iv1998::default()).unwrap();
        assert_eq!(key.expose_secret()[..16], hex!("c3fcd3d76192e4007dfb496cca67e13b"));
    }

    #[test]
    fn the_id_commits_to_the_suite() {
        let key = Key::random(Suite::Aes256Gcm).unwrap();
        assert_ne!(key.id(), Key::new(Suite::AesCbc, key.master().try_clone().unwrap()).unwrap().id());
        assert_eq!(key.id().to_string().to_uppercase().parse(), Ok(key.id()));
    }
}

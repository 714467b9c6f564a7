//! Deterministic authenticated encryption (AES-SIV) of names and other short strings.

use aes_siv::KeyInit;
use aes_siv::siv::Aes256Siv;

use crate::{Inauthentic, Locked, scrubbed};

/// The synthetic IV that leads every sealed string.
pub const SIV_LEN: usize = 16;

/// What a string is. It is the associated data, so one kind never opens as another.
#[derive(Debug, Clone, Copy)]
pub enum Domain {
    Name,
    DirectoryTag,
    Symlink,
    AttributeName,
    AttributeValue,
}

impl Domain {
    fn label(self) -> &'static [u8] {
        match self {
            Domain::Name => b"name",
            Domain::DirectoryTag => b"directory tag",
            Domain::Symlink => b"symlink",
            Domain::AttributeName => b"attribute name",
            Domain::AttributeValue => b"attribute value",
        }
    }
}

pub struct NameKey(pub(crate) Locked<[u8; 64]>);

impl NameKey {
    pub fn seal(&self, domain: Domain, plain: &[u8]) -> Vec<u8> {
        seal(&self.0, domain.label(), plain)
    }

    pub fn open(&self, domain: Domain, sealed: &[u8]) -> Result<Vec<u8>, Inauthentic> {
        open(&self.0, domain.label(), sealed)
    }

    /// A keyed hash: the synthetic IV alone.
    pub fn hash(&self, domain: Domain, plain: &[u8]) -> [u8; SIV_LEN] {
        *self.seal(domain, plain).first_chunk().expect("starts with the IV")
    }
}

pub(crate) fn seal(key: &[u8; 64], associated: &[u8], plain: &[u8]) -> Vec<u8> {
    scrubbed(|| Aes256Siv::new(key.into()).encrypt([associated], plain).expect("one header is within the limit"))
}

pub(crate) fn open(key: &[u8; 64], associated: &[u8], sealed: &[u8]) -> Result<Vec<u8>, Inauthentic> {
    scrubbed(|| Aes256Siv::new(key.into()).decrypt([associated], sealed).map_err(|_| Inauthentic))
}

#[cfg(test)]
mod tests {
    use hex_literal::hex;

    use super::*;

    /// RFC 5297, A.1. The RFC gives vectors for 128-bit AES only.
    #[test]
    fn aes_siv_vector() {
        let key = hex!("fffefdfcfbfaf9f8f7f6f5f4f3f2f1f0f0f1f2f3f4f5f6f7f8f9fafbfcfdfeff");
        let header = hex!("101112131415161718191a1b1c1d1e1f2021222324252627");
        let sealed = aes_siv::siv::Aes128Siv::new(&key.into()).encrypt([header], &hex!("112233445566778899aabbccddee"));
        assert_eq!(sealed.unwrap(), hex!("85632d07c6e8f37f950acd320a2ecc9340c02b9690c4dc04daef7f6afe5c"));
    }

    #[test]
    fn domains_do_not_mix() {
        let key = crate::Key::random(crate::Suite::Aes256Gcm).unwrap();
        let sealed = key.names().seal(Domain::Name, b"report");
        assert_eq!(key.names().open(Domain::Name, &sealed).unwrap(), b"report");
        assert_eq!(key.names().open(Domain::Symlink, &sealed), Err(Inauthentic));
    }
}

//! Sealing one page: `file id | nonce | sealed{ used, flags, payload } | tag`, or the bare payload in the old suites.

use std::ops::Range;

use aes::Aes256;
use aes::cipher::{Block, BlockCipherEncrypt, KeyInit};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use chacha20poly1305::{AeadInOut, XChaCha20Poly1305};
use rand::Rng;

use crate::key::expand;
use crate::{Inauthentic, Key1998, LockError, Locked, chained, scrubbed};

/// The unit that a disk is trusted to write whole.
pub const PAGE_LEN: usize = 4096;
const ID_LEN: usize = 16;
const HEADER_LEN: usize = 4;
const TAG_LEN: usize = 16;
const LAST: u16 = 1;
const SPARSE: u16 = 2;
/// Pages under one key, as a shift. It spreads GCM's budget of random nonces.
const SEGMENT_SHIFT: u32 = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageIndex(pub u64);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct FileId([u8; ID_LEN]);

impl FileId {
    pub fn random() -> Self {
        Self(rand::random())
    }

    /// The id that a stored page claims. Only opening the page proves it.
    pub fn claimed_by(page: &[u8]) -> Option<Self> {
        page.first_chunk().copied().map(Self)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PageHeader {
    /// Payload bytes in the file when the page was sealed. The rest are zeros.
    pub used: usize,
    pub last: bool,
    pub sparse: bool,
}

/// Where a suite keeps the payload in a page.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    payload_start: usize,
    payload_len: usize,
}

impl Layout {
    pub(crate) const BARE: Self = Self { payload_start: 0, payload_len: PAGE_LEN };

    pub(crate) const fn sealed(nonce_len: usize) -> Self {
        let payload_start = ID_LEN + nonce_len + HEADER_LEN;
        Self { payload_start, payload_len: PAGE_LEN - payload_start - TAG_LEN }
    }

    /// Whether pages are authenticated and full-size. Otherwise ciphertext is exactly as long as plaintext.
    pub fn is_sealed(self) -> bool {
        self != Self::BARE
    }

    pub fn payload_len(self) -> usize {
        self.payload_len
    }

    pub fn payload(self) -> Range<usize> {
        self.payload_start..self.payload_start + self.payload_len
    }
}

pub enum ContentKey {
    Aes256Gcm(Locked<[u8; 32]>),
    XChaCha20Poly1305(Locked<[u8; 32]>),
    /// The cipher for data, and the one that turns a page index into its IV.
    AesCbc(Locked<(Aes256, Aes256)>),
    Blowfish(Key1998),
    Identity,
}

impl ContentKey {
    pub(crate) fn aes_cbc(keys: &[u8; 64]) -> Result<Self, LockError> {
        let aes = |key| Aes256::new_from_slice(key).expect("32 bytes");
        Locked::new(|| (aes(&keys[..32]), aes(&keys[32..]))).map(Self::AesCbc)
    }

    pub fn layout(&self) -> Layout {
        match self {
            Self::Aes256Gcm(_) => crate::Suite::Aes256Gcm.layout(),
            Self::XChaCha20Poly1305(_) => crate::Suite::XChaCha20Poly1305.layout(),
            Self::AesCbc(_) | Self::Blowfish(_) | Self::Identity => Layout::BARE,
        }
    }

    /// The cipher of one file. It holds an expanded key outside locked memory, so keep it for one request only.
    pub fn for_file(&self, id: FileId) -> FileCipher<'_> {
        FileCipher { key: self, id, segment: None }
    }
}

pub struct FileCipher<'a> {
    key: &'a ContentKey,
    id: FileId,
    segment: Option<(u64, Box<Aead>)>,
}

impl FileCipher<'_> {
    /// Seals `page` in place, whose payload the caller has filled. Returns how many bytes of it to store.
    pub fn seal(&mut self, index: PageIndex, header: PageHeader, page: &mut [u8; PAGE_LEN]) -> usize {
        let data = &mut page[..header.used];
        match self.key {
            ContentKey::Identity => {}
            ContentKey::Blowfish(key) => key.encrypt(data),
            ContentKey::AesCbc(keys) => chained::encrypt(&keys.0, &page_iv(&keys.1, index), data),
            ContentKey::Aes256Gcm(key) | ContentKey::XChaCha20Poly1305(key) => {
                let Parts { id, nonce, body, tag } = Parts::of(self.key.layout(), page);
                id.copy_from_slice(&self.id.0);
                rand::rng().fill_bytes(nonce);
                let flags = u16::from(header.last) * LAST + u16::from(header.sparse) * SPARSE;
                body[..2].copy_from_slice(&(header.used as u16).to_le_bytes());
                body[2..4].copy_from_slice(&flags.to_le_bytes());
                self.aead(key, index).seal(nonce, &index.0.to_le_bytes(), body, tag);
                return PAGE_LEN;
            }
        }
        header.used
    }

    /// Opens the stored bytes of a page in place. On failure they are no longer the stored bytes.
    pub fn open(&mut self, index: PageIndex, page: &mut [u8]) -> Result<PageHeader, Inauthentic> {
        match self.key {
            ContentKey::Identity => {}
            ContentKey::Blowfish(key) => key.decrypt(page),
            ContentKey::AesCbc(keys) => chained::decrypt(&keys.0, &page_iv(&keys.1, index), page),
            ContentKey::Aes256Gcm(key) | ContentKey::XChaCha20Poly1305(key) => {
                let layout = self.key.layout();
                let Parts { id, nonce, body, tag } = Parts::of(layout, page.try_into().map_err(|_| Inauthentic)?);
                if *id != self.id.0 {
                    return Err(Inauthentic);
                }
                self.aead(key, index).open(nonce, &index.0.to_le_bytes(), body, tag)?;
                let used = usize::from(u16::from_le_bytes([body[0], body[1]]));
                let flags = u16::from_le_bytes([body[2], body[3]]);
                if flags & !(LAST | SPARSE) != 0 || !(1..=layout.payload_len).contains(&used) {
                    return Err(Inauthentic);
                }
                return Ok(PageHeader { used, last: flags & LAST != 0, sparse: flags & SPARSE != 0 });
            }
        }
        Ok(PageHeader { used: page.len(), last: false, sparse: false })
    }

    fn aead(&mut self, content_key: &[u8; 32], index: PageIndex) -> &Aead {
        let segment = index.0 >> SEGMENT_SHIFT;
        self.segment.take_if(|(current, _)| *current != segment);
        let derive = || {
            let mut key = [0; 32];
            expand(content_key, &[&self.id.0, &segment.to_le_bytes()], &mut key);
            Box::new(if matches!(self.key, ContentKey::Aes256Gcm(_)) { Aead::gcm(&key) } else { Aead::xchacha(&key) })
        };
        &self.segment.get_or_insert_with(|| (segment, scrubbed(derive))).1
    }
}

fn page_iv(cipher: &Aes256, index: PageIndex) -> Block<Aes256> {
    let mut iv = u128::from(index.0).to_le_bytes().into();
    cipher.encrypt_block(&mut iv);
    iv
}

struct Parts<'a> {
    id: &'a mut [u8],
    nonce: &'a mut [u8],
    body: &'a mut [u8],
    tag: &'a mut [u8],
}

impl<'a> Parts<'a> {
    fn of(layout: Layout, page: &'a mut [u8; PAGE_LEN]) -> Self {
        let (rest, tag) = page.split_at_mut(layout.payload().end);
        let (rest, body) = rest.split_at_mut(layout.payload_start - HEADER_LEN);
        let (id, nonce) = rest.split_at_mut(ID_LEN);
        Self { id, nonce, body, tag }
    }
}

enum Aead {
    Gcm(LessSafeKey),
    XChaCha(XChaCha20Poly1305),
}

impl Aead {
    fn gcm(key: &[u8; 32]) -> Self {
        Self::Gcm(LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("32 bytes")))
    }

    fn xchacha(key: &[u8; 32]) -> Self {
        Self::XChaCha(XChaCha20Poly1305::new(key.into()))
    }

    fn seal(&self, nonce: &[u8], associated: &[u8], body: &mut [u8], tag: &mut [u8]) {
        match self {
            Self::Gcm(key) => {
                let made = key.seal_in_place_separate_tag(gcm_nonce(nonce), Aad::from(associated), body);
                tag.copy_from_slice(made.expect("a page is within GCM's limits").as_ref());
            }
            Self::XChaCha(key) => {
                let made = key.encrypt_inout_detached(nonce.try_into().expect("24 bytes"), associated, body.into());
                tag.copy_from_slice(&made.expect("a page is within ChaCha's limits"));
            }
        }
    }

    fn open(&self, nonce: &[u8], associated: &[u8], body: &mut [u8], tag: &[u8]) -> Result<(), Inauthentic> {
        let opened = match self {
            Self::Gcm(key) => {
                key.open_in_place_separate_tag(gcm_nonce(nonce), Aad::from(associated), tag, body).is_ok()
            }
            Self::XChaCha(key) => {
                let (nonce, tag) = (nonce.try_into().expect("24 bytes"), tag.try_into().expect("16 bytes"));
                key.decrypt_inout_detached(nonce, associated, body.into(), tag).is_ok()
            }
        };
        opened.then_some(()).ok_or(Inauthentic)
    }
}

fn gcm_nonce(nonce: &[u8]) -> Nonce {
    Nonce::try_assume_unique_for_key(nonce).expect("12 bytes")
}

#[cfg(test)]
mod tests {
    use hex_literal::hex;

    use super::*;

    fn check(aead: &Aead, nonce: &[u8], associated: &[u8], plain: &[u8], sealed_start: &[u8], expected_tag: [u8; 16]) {
        let (mut body, mut tag) = (plain.to_vec(), [0; 16]);
        aead.seal(nonce, associated, &mut body, &mut tag);
        assert!(body.starts_with(sealed_start));
        assert_eq!(tag, expected_tag);
        aead.open(nonce, associated, &mut body, &tag).unwrap();
        assert_eq!(body, plain);
    }

    /// McGrew and Viega, "The Galois/Counter Mode of Operation", test case 14.
    #[test]
    fn aes_gcm_vector() {
        let (sealed, tag) = (hex!("cea7403d4d606b6e074ec5d3baf39d18"), hex!("d0d1c8a799996bf0265b98b5d48ab919"));
        check(&Aead::gcm(&[0; 32]), &[0; 12], &[], &[0; 16], &sealed, tag);
    }

    /// draft-irtf-cfrg-xchacha-03, A.3.1.
    #[test]
    fn xchacha_vector() {
        check(
            &Aead::xchacha(&std::array::from_fn(|i| 0x80 + i as u8)),
            &std::array::from_fn::<u8, 24, _>(|i| 0x40 + i as u8),
            &hex!("50515253c0c1c2c3c4c5c6c7"),
            b"Ladies and Gentlemen of the class of '99: If I could offer you only one tip for the future, sunscreen would be it.",
            &hex!("bd6d179d3e83d43b9576579493c0e939"),
            hex!("c0875924c1c7987947deafd8780acf49"),
        );
    }

    #[test]
    fn unknown_flags_are_refused() {
        let key = crate::Key::random(crate::Suite::Aes256Gcm).unwrap();
        let ContentKey::Aes256Gcm(content_key) = key.content() else { unreachable!() };
        for (flags, opens) in [(3, true), (4, false)] {
            let (mut cipher, mut page) = (key.content().for_file(FileId::default()), [0; PAGE_LEN]);
            let Parts { nonce, body, tag, .. } = Parts::of(key.content().layout(), &mut page);
            body[..4].copy_from_slice(&[1, 0, flags, 0]);
            cipher.aead(content_key, PageIndex(0)).seal(nonce, &[0; 8], body, tag);
            assert_eq!(cipher.open(PageIndex(0), &mut page).is_ok(), opens);
        }
    }
}

//! One slot: a master key wrapped under a passphrase or a public key.
//!
//! Four lines of text: a JSON header, the wrapped key, the key's own hash of the header, and a checksum.

use std::io::{Read, Write};

use cipher::{FORMAT_VERSION, Kdf, Key, KeyId, MasterKey, Passphrase, Purpose, Suite};
use data_encoding::BASE64;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{Error, Result};

#[derive(Debug, PartialEq, Eq)]
pub enum SlotError {
    Damaged(String),
    Newer(String),
}

/// What opens a slot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Opener {
    Passphrase { kdf: Kdf, salt: String },
    Recipient(String),
}

/// The part of a header that every version has.
#[derive(Deserialize)]
struct Requirements {
    format: u64,
    features: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Header {
    format: u8,
    features: Vec<String>,
    suite: Suite,
    key: KeyId,
    label: String,
    opener: Opener,
}

#[derive(Debug, Clone)]
pub struct Slot {
    header: Header,
    /// The header as stored. These bytes are what is authenticated.
    header_text: String,
    wrapped: Vec<u8>,
    header_hash: Vec<u8>,
}

impl Slot {
    pub const MAX_LEN: usize = 64 * 1024;

    fn new(
        key: &Key,
        label: &str,
        opener: Opener,
        wrap: impl FnOnce(&[u8]) -> Result<Vec<u8>, Error>,
    ) -> Result<Self, Error> {
        let (suite, label) = (key.suite(), label.chars().take(200).collect());
        let header = Header { format: FORMAT_VERSION, features: Vec::new(), suite, key: key.id(), label, opener };
        let header_text = serde_json::to_string(&header).expect("plain data");
        let header_hash = key.hash(Purpose::Slot, header_text.as_bytes()).into();
        Ok(Self { wrapped: wrap(header_text.as_bytes())?, header, header_text, header_hash })
    }

    pub fn for_passphrase(key: &Key, label: &str, passphrase: &Passphrase, kdf: Kdf) -> Result<Self, Error> {
        let salt = BASE64.encode(&rand::random::<[u8; 18]>());
        let wrapping = kdf.derive(passphrase, salt.as_bytes())?;
        Self::new(key, label, Opener::Passphrase { kdf, salt }, |header| Ok(wrapping.wrap(header, key.master())))
    }

    /// `text` is `recipient` as the user wrote it, which `rekey` needs to wrap a new key.
    pub fn for_recipient(key: &Key, label: &str, text: &str, recipient: &dyn age::Recipient) -> Result<Self, Error> {
        let wrap = || -> Result<_, Box<dyn std::error::Error>> {
            let mut writer = age::Encryptor::with_recipients(std::iter::once(recipient))?.wrap_output(Vec::new())?;
            writer.write_all(key.master().expose_secret())?;
            Ok(writer.finish()?)
        };
        Self::new(key, label, Opener::Recipient(text.into()), |_| wrap().map_err(|error| Error::Age(error.to_string())))
    }

    pub fn to_text(&self) -> String {
        let lines = [&self.header_text, &BASE64.encode(&self.wrapped), &BASE64.encode(&self.header_hash)];
        let lines = lines.map(String::as_str);
        format!("{}\n{}\n", lines.join("\n"), checksum(lines))
    }

    /// Line endings, a byte order mark and blank lines do not matter: slots pass through editors and git.
    pub fn parse(bytes: &[u8]) -> Result<Self, SlotError> {
        let damaged = |reason: &str| SlotError::Damaged(reason.into());
        let text = std::str::from_utf8(bytes).ok().filter(|text| text.len() <= Self::MAX_LEN);
        let text = text.ok_or_else(|| damaged("it is not a short text file"))?;
        let lines: Vec<_> =
            text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let first = lines.first().ok_or_else(|| damaged("it is empty"))?;
        let needs: Requirements = serde_json::from_str(first).map_err(|_| damaged("its header does not parse"))?;
        if needs.format > FORMAT_VERSION.into() {
            return Err(SlotError::Newer(format!("format {}", needs.format)));
        }
        if let Some(feature) = needs.features.first() {
            return Err(SlotError::Newer(format!("feature {feature:.40?}")));
        }
        let [header_text, wrapped, header_hash, sum] = lines[..] else {
            return Err(damaged("it does not have four lines"));
        };
        if sum != checksum([header_text, wrapped, header_hash]) {
            return Err(damaged("its checksum is wrong"));
        }
        let header: Header = serde_json::from_str(header_text)
            .map_err(|_| SlotError::Newer("an unknown suite or kind of slot".into()))?;
        if header.format != FORMAT_VERSION || !Suite::STORED.contains(&header.suite) {
            return Err(damaged("no vault has its format and suite"));
        }
        if matches!(&header.opener, Opener::Passphrase { kdf, salt } if !kdf.is_within_limits() || salt.len() < 16) {
            return Err(damaged("its key derivation settings are outside the limits"));
        }
        let decode = |line: &str| BASE64.decode(line.as_bytes()).map_err(|_| damaged("it is not base 64"));
        Ok(Self {
            header,
            header_text: header_text.into(),
            wrapped: decode(wrapped)?,
            header_hash: decode(header_hash)?,
        })
    }

    /// What the header claims. Only [`Slot::is_vouched_for_by`] or opening the slot proves it.
    pub fn key_id(&self) -> KeyId {
        self.header.key
    }

    pub fn suite(&self) -> Suite {
        self.header.suite
    }

    pub fn label(&self) -> &str {
        &self.header.label
    }

    pub fn opener(&self) -> &Opener {
        &self.header.opener
    }

    /// Whether a holder of `key` made this slot. Anyone who can write the store can plant others.
    pub fn is_vouched_for_by(&self, key: &Key) -> bool {
        key.id() == self.header.key && key.verify(Purpose::Slot, self.header_text.as_bytes(), &self.header_hash)
    }

    pub fn open_with_passphrase(&self, passphrase: &Passphrase) -> Result<Option<Key>, Error> {
        let Opener::Passphrase { kdf, salt } = &self.header.opener else { return Ok(None) };
        let mut master = MasterKey::zeroed()?;
        match kdf.derive(passphrase, salt.as_bytes())?.unwrap_into(
            self.header_text.as_bytes(),
            &self.wrapped,
            &mut master,
        ) {
            Ok(()) => self.key_from(master),
            Err(cipher::Inauthentic) => Ok(None),
        }
    }

    pub fn open_with_identities(&self, identities: &[Box<dyn age::Identity>]) -> Result<Option<Key>, Error> {
        let Opener::Recipient(_) = self.header.opener else { return Ok(None) };
        let Ok(decryptor) = age::Decryptor::new_buffered(&self.wrapped[..]) else { return Ok(None) };
        let mut reader = match decryptor.decrypt(identities.iter().map(AsRef::as_ref)) {
            Ok(reader) => reader,
            Err(error @ (age::DecryptError::KeyDecryptionFailed | age::DecryptError::Plugin(_))) => {
                return Err(Error::Age(error.to_string()));
            }
            Err(_) => return Ok(None),
        };
        let mut master = MasterKey::zeroed()?;
        if reader.read_exact(master.expose_secret_mut()).is_ok() { self.key_from(master) } else { Ok(None) }
    }

    fn key_from(&self, master: MasterKey) -> Result<Option<Key>, Error> {
        Ok(Some(Key::new(self.header.suite, master)?).filter(|key| self.is_vouched_for_by(key)))
    }
}

/// Tells a damaged slot from a wrong passphrase.
fn checksum(lines: [&str; 3]) -> String {
    BASE64.encode(&Sha256::digest(lines.join("\n"))[..9])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> (Key, Passphrase, Slot) {
        let (key, passphrase) = (Key::random(Suite::Aes256Gcm).unwrap(), Passphrase::new(b"a passphrase").unwrap());
        let slot = Slot::for_passphrase(&key, "", &passphrase, Kdf::pbkdf2(cipher::KdfCost::Minimal)).unwrap();
        (key, passphrase, slot)
    }

    #[test]
    fn a_slot_opens_after_a_trip_through_an_editor() {
        let (key, passphrase, slot) = example();
        let edited = format!("\u{feff}{}\r\n", slot.to_text().replace('\n', " \r\n"));
        let opened = Slot::parse(edited.as_bytes()).unwrap().open_with_passphrase(&passphrase).unwrap();
        assert_eq!(opened.unwrap().id(), key.id());
        assert!(slot.open_with_passphrase(&Passphrase::new(b"another").unwrap()).unwrap().is_none());
    }

    #[test]
    fn an_edited_header_never_opens() {
        let (_, passphrase, slot) = example();
        let forge = |from, to| {
            Slot::parse(Slot { header_text: slot.header_text.replace(from, to), ..slot.clone() }.to_text().as_bytes())
        };
        assert!(forge("aes-256-gcm", "aes-cbc").unwrap().open_with_passphrase(&passphrase).unwrap().is_none());
        assert!(matches!(forge("aes-256-gcm", "cryptfs-1998"), Err(SlotError::Damaged(_))));
        assert!(matches!(forge("aes-256-gcm", "none"), Err(SlotError::Newer(_))));
        assert!(matches!(forge("\"rounds\":1000", "\"rounds\":4000000000"), Err(SlotError::Damaged(_))));
        assert_eq!(forge("\"format\":1", "\"format\":2").err(), Some(SlotError::Newer("format 2".into())));
        assert_eq!(forge("[]", "[\"zip\"]").err(), Some(SlotError::Newer("feature \"zip\"".into())));
    }

    #[test]
    fn any_changed_byte_is_noticed() {
        let text = example().2.to_text().into_bytes();
        for at in 0..text.len() - 1 {
            let mut changed = text.clone();
            changed[at] ^= 0x10;
            assert!(Slot::parse(&changed).is_err(), "byte {at}");
        }
    }
}

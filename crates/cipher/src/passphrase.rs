use std::io::{self, Read};

use unicode_normalization::UnicodeNormalization;

use crate::{LockError, Locked, scrubbed};

#[derive(Debug, thiserror::Error)]
pub enum PassphraseError {
    #[error("the first line is empty; the passphrase or recovery code must be there")]
    Empty,
    #[error("the passphrase is longer than {} bytes; it must be one line of text", Passphrase::MAX_LEN)]
    TooLong,
    #[error("the passphrase is not UTF-8 text; save it as UTF-8, or encode random bytes with base64")]
    NotText,
    #[error(transparent)]
    Lock(#[from] LockError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// One line of text in NFC, without its line ending or a leading byte order mark.
pub struct Passphrase {
    bytes: Locked<[u8; Passphrase::MAX_LEN]>,
    len: usize,
}

impl Passphrase {
    pub const MAX_LEN: usize = 2048;

    pub fn new(mut input: &[u8]) -> Result<Self, PassphraseError> {
        Self::read_line(&mut input)
    }

    /// Reads byte by byte, so that no buffer keeps a copy and the next line is left for its reader.
    pub fn read_line(input: &mut impl Read) -> Result<Self, PassphraseError> {
        let mut line = Locked::<[u8; Self::MAX_LEN + 8]>::zeroed()?;
        let mut len = 0;
        while input.read(line.get_mut(len..=len).ok_or(PassphraseError::TooLong)?)? == 1 && line[len] != b'\n' {
            len += 1;
        }
        let text = std::str::from_utf8(&line[..len]).map_err(|_| PassphraseError::NotText)?;
        let text = text.strip_prefix('\u{feff}').unwrap_or(text);
        let text = text.strip_suffix('\r').unwrap_or(text);
        if text.is_empty() {
            return Err(PassphraseError::Empty);
        }
        // UTF-16 without a byte order mark is valid UTF-8 with NULs in it.
        if text.contains('\0') {
            return Err(PassphraseError::NotText);
        }
        let mut passphrase = Self { bytes: Locked::zeroed()?, len: 0 };
        scrubbed(|| text.nfc().try_for_each(|letter| passphrase.push(letter)))?;
        Ok(passphrase)
    }

    fn push(&mut self, letter: char) -> Result<(), PassphraseError> {
        let room = self.bytes.get_mut(self.len..self.len + letter.len_utf8()).ok_or(PassphraseError::TooLong)?;
        self.len += letter.encode_utf8(room).len();
        Ok(())
    }

    pub fn expose_secret(&self) -> &str {
        std::str::from_utf8(&self.bytes[..self.len]).expect("built from characters")
    }

    pub fn characters(&self) -> usize {
        self.expose_secret().chars().count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn however_it_was_saved_it_is_the_same_passphrase() {
        for saved in ["café ", "café \n", "café \r\n", "café \r", "\u{feff}café \r\nnotes", "cafe\u{301} \n\n"] {
            assert_eq!(Passphrase::new(saved.as_bytes()).unwrap().expose_secret(), "café ", "{saved:?}");
        }
    }

    #[test]
    fn what_is_no_passphrase_is_refused_by_name() {
        assert!(matches!(Passphrase::new(b"\nsecret"), Err(PassphraseError::Empty)));
        assert!(matches!(Passphrase::new(b"\xff\xfea\0"), Err(PassphraseError::NotText)));
        assert!(matches!(Passphrase::new(b"a\0b\0"), Err(PassphraseError::NotText)));
        assert!(matches!(Passphrase::read_line(&mut io::repeat(b'a')), Err(PassphraseError::TooLong)));
        assert!(Passphrase::new(&[b'a'; Passphrase::MAX_LEN]).is_ok());
    }
}

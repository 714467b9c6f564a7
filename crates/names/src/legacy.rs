//! Names and symlink targets of 1998: `length (1) | Blowfish( checksum (2) | name )` in the characters 48 to 111.

use cipher::Key1998;
use data_encoding::Encoding;
use md5::{Digest, Md5};

const ALPHABET: Encoding = data_encoding_macro::new_encoding! {
    symbols: "0123456789:;<=>?@ABCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmno",
};
const OVERHEAD: usize = 3;
pub const MAX_1998_NAME_LEN: usize = plain_len(crate::MAX_NAME_LEN);

pub(crate) const fn plain_len(encoded_len: usize) -> usize {
    (encoded_len * 3 / 4).saturating_sub(OVERHEAD)
}

pub(crate) fn encode(key: &Key1998, plain: &[u8]) -> Vec<u8> {
    // A symlink target may be longer than 255 bytes; its length byte wraps.
    let mut bytes = [&[plain.len() as u8], &Md5::digest(plain)[..2], plain].concat();
    key.encrypt(&mut bytes[1..]);
    ALPHABET.encode(&bytes).into()
}

pub(crate) fn decode(key: &Key1998, encoded: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = ALPHABET.decode(encoded).ok().filter(|bytes| bytes.len() > OVERHEAD)?;
    key.decrypt(&mut bytes[1..]);
    let plain = bytes.split_off(OVERHEAD);
    (bytes[0] == plain.len() as u8 && Md5::digest(&plain).starts_with(&bytes[1..])).then_some(plain)
}

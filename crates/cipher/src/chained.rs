//! The size-preserving mode of Cryptfs and NCryptfs: CBC, ciphertext stealing for a partial block, CFB below one block.

use std::str::FromStr;

use aes::cipher::block_padding::NoPadding;
use aes::cipher::{
    Block, BlockCipherDecrypt, BlockCipherEncrypt, BlockModeDecrypt, BlockModeEncrypt, InnerIvInit, KeyInit,
};
use blowfish::Blowfish;
use cts::{CbcCs3, Decrypt, Encrypt};
use serde::{Deserialize, Serialize};

use crate::{LockError, Locked, MasterKey};

pub(crate) fn encrypt<C: BlockCipherEncrypt>(cipher: &C, iv: &Block<C>, data: &mut [u8]) {
    let len = data.len();
    if len < iv.len() {
        cfb_mode::Encryptor::inner_iv_init(cipher, iv).encrypt(data);
    } else if len.is_multiple_of(iv.len()) {
        cbc::Encryptor::inner_iv_init(cipher, iv).encrypt_padded::<NoPadding>(data, len).expect("whole blocks");
    } else {
        CbcCs3::inner_iv_init(cipher, iv).encrypt(data).expect("more than one block");
    }
}

pub(crate) fn decrypt<C: BlockCipherEncrypt + BlockCipherDecrypt>(cipher: &C, iv: &Block<C>, data: &mut [u8]) {
    if data.len() < iv.len() {
        cfb_mode::Decryptor::inner_iv_init(cipher, iv).decrypt(data);
    } else if data.len().is_multiple_of(iv.len()) {
        cbc::Decryptor::inner_iv_init(cipher, iv).decrypt_padded::<NoPadding>(data).expect("whole blocks");
    } else {
        CbcCs3::inner_iv_init(cipher, iv).decrypt(data).expect("more than one block");
    }
}

/// The one IV of a `cryptfs-1998` mount.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Iv1998(pub(crate) [u8; 8]);

impl FromStr for Iv1998 {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = data_encoding::HEXLOWER_PERMISSIVE.decode(text.as_bytes()).ok();
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or("an IV is 16 hexadecimal digits")
    }
}

/// Blowfish with the mount's IV. In 1998 one key served contents and names.
pub struct Key1998 {
    blowfish: Locked<Blowfish>,
    iv: Block<Blowfish>,
}

impl Key1998 {
    pub(crate) fn new(master: &MasterKey) -> Result<Self, LockError> {
        let (key, rest) = master.expose_secret().split_at(16);
        let blowfish = Locked::new(|| Blowfish::new_from_slice(key).expect("Blowfish takes 128 bits"))?;
        Ok(Self { blowfish, iv: rest[..8].try_into().expect("one block") })
    }

    pub fn encrypt(&self, data: &mut [u8]) {
        encrypt(&*self.blowfish, &self.iv, data);
    }

    pub fn decrypt(&self, data: &mut [u8]) {
        decrypt(&*self.blowfish, &self.iv, data);
    }
}

#[cfg(test)]
mod tests {
    use hex_literal::hex;

    use super::*;

    fn check<C: BlockCipherEncrypt + BlockCipherDecrypt + KeyInit>(key: &[u8], iv: &[u8], plain: &[u8], sealed: &[u8]) {
        let (cipher, iv) = (C::new_from_slice(key).unwrap(), iv.try_into().unwrap());
        let mut data = plain.to_vec();
        encrypt(&cipher, &iv, &mut data);
        assert_eq!(data, sealed);
        decrypt(&cipher, &iv, &mut data);
        assert_eq!(data, plain);
    }

    /// Eric Young's chaining vectors for Blowfish.
    #[test]
    fn blowfish_cbc_and_cfb_vectors() {
        let (key, iv) = (hex!("0123456789ABCDEFF0E1D2C3B4A59687"), hex!("FEDCBA9876543210"));
        let cbc = hex!("6B77B4D63006DEE605B156E27403979358DEB9E7154616D959F1652BD5FF92CC");
        check::<Blowfish>(&key, &iv, b"7654321 Now is the time for \0\0\0\0", &cbc);
        check::<Blowfish>(&key, &iv, b"7654321", &hex!("E73214A2822139"));
    }

    /// NIST SP 800-38A, F.2.5.
    #[test]
    fn aes_cbc_vector() {
        check::<aes::Aes256>(
            &hex!("603deb1015ca71be2b73aef0857d77811f352c073b6108d72d9810a30914dff4"),
            &hex!("000102030405060708090a0b0c0d0e0f"),
            &hex!("6bc1bee22e409f96e93d7e117393172aae2d8a571e03ac9c9eb76fac45af8e51"),
            &hex!("f58c4c04d6e5f1ba779eabfb5f7bfbd69cfc4e967edb808d679f777bc6702c7d"),
        );
    }

    /// RFC 3962, appendix B.
    #[test]
    fn ciphertext_stealing_vector() {
        let sealed = hex!("c6353568f2bf8cb4d8a580362da7ff7f97");
        check::<aes::Aes128>(b"chicken teriyaki", &[0; 16], b"I would like the ", &sealed);
    }
}

#![no_main]

use sha2::{Digest, Sha256};
use vault::Slot;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Whoever can write a slot can also compute its checksum.
    let sum = data_encoding::BASE64.encode(&Sha256::digest(bytes)[..9]);
    for text in [bytes, &[bytes, b"\n", sum.as_bytes()].concat()] {
        let Ok(slot) = Slot::parse(text) else { continue };
        assert!(!slot.is_vouched_for_by(&cryptfs_fuzz::KEYS[0]));
        assert!(slot.open_with_identities(&[]).is_ok_and(|key| key.is_none()));
        assert_eq!(Slot::parse(slot.to_text().as_bytes()).unwrap().opener(), slot.opener());
    }
});

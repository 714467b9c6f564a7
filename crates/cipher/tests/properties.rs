use cryptfs_cipher::{FileId, Key, PAGE_LEN, PageHeader, PageIndex, RecoveryCode, RecoveryError, Suite};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const SEALED: &[Suite] = &[Suite::Aes256Gcm, Suite::XChaCha20Poly1305];
const BARE: &[Suite] = &[Suite::AesCbc, Suite::Cryptfs1998];

fn seal(key: &Key, id: FileId, index: u64, header: PageHeader) -> Vec<u8> {
    let mut page = [0; PAGE_LEN];
    page[key.suite().layout().payload()][..header.used].fill(0xAB);
    let stored = key.content().for_file(id).seal(PageIndex(index), header, &mut page);
    page[..stored].to_vec()
}

#[test]
fn payloads_have_their_documented_sizes() {
    assert_eq!(Suite::STORED.map(|suite| suite.layout().payload_len()), [4048, 4036, 4096]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_sealed_page_opens_only_as_it_was_sealed(
        suite in select(SEALED), index: u64, used in 1..=4036usize, last: bool, sparse: bool, bit in 0..PAGE_LEN * 8,
    ) {
        let (key, id, header) = (Key::random(suite).unwrap(), FileId::random(), PageHeader { used, last, sparse });
        let mut page = seal(&key, id, index, header);
        prop_assert_ne!(&page, &seal(&key, id, index, header));
        let open = |id, index, page: &[u8]| key.content().for_file(id).open(PageIndex(index), &mut page.to_vec());
        prop_assert_eq!(open(id, index, &page), Ok(header));
        prop_assert!(open(id, index ^ 1, &page).is_err());
        prop_assert!(open(FileId::random(), index, &page).is_err());
        prop_assert!(open(id, index, &page[..used]).is_err());
        page[bit / 8] ^= 1 << (bit % 8);
        prop_assert!(open(id, index, &page).is_err());
    }

    #[test]
    fn the_old_suites_keep_every_length(suite in select(BARE), index: u64, used in prop_oneof![1..40usize, 4080..=4096usize]) {
        let key = Key::random(suite).unwrap();
        let mut page = seal(&key, FileId::default(), index, PageHeader { used, last: true, sparse: false });
        prop_assert!(used < 8 || page != vec![0xAB; used]);
        key.content().for_file(FileId::default()).open(PageIndex(index), &mut page).unwrap();
        prop_assert_eq!(page, vec![0xAB; used]);
    }

    #[test]
    fn a_recovery_code_survives_copying_but_not_a_typo(suite in select(&Suite::STORED[..]), typo in 0..8usize) {
        let key = Key::random(suite).unwrap();
        let code = RecoveryCode::of(&key).unwrap().expose_secret().to_owned();
        let copied = code.to_lowercase().replace('-', " \u{2013} ").replace('0', "O").replace('1', "l");
        prop_assert_eq!(RecoveryCode::parse(&copied).unwrap().id(), key.id());
        let mut mistyped = code.into_bytes();
        mistyped[typo * 9] = if mistyped[typo * 9] == b'7' { b'8' } else { b'7' };
        let parsed = RecoveryCode::parse(std::str::from_utf8(&mistyped).unwrap());
        prop_assert!(matches!(parsed, Err(RecoveryError::Checksum)));
    }
}

use std::convert::Infallible;

use cipher::{Key, Suite};
use cryptfs_names::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

/// Dropbox, Syncthing, Nextcloud, and older Nextcloud clients.
const CONFLICT_TEXTS: &[&str] = &[
    " (laptop's conflicted copy 2026-03-01)",
    ".sync-conflict-20260301-101500-ABCDEFG",
    " (conflicted copy 2026-03-01 101500)",
    "_conflict-20260301-101500",
];

fn plain_name(max_len: usize) -> impl Strategy<Value = PlainName> {
    let byte = (1..=255u8).prop_map(|byte| if byte == b'/' { b'.' } else { byte });
    vec(byte, 1..=max_len).prop_filter_map("a dot name", |bytes| PlainName::new(&bytes).ok())
}

fn decode(key: &Key, backing: &[u8], encoded: &Encoded) -> Decoded {
    let side =
        |name: &BackingName| encoded.side.as_ref().filter(|side| side.name == *name).map(|side| side.contents.clone());
    let Ok(decoded) = Names(key).decode(&BackingName::new(backing).unwrap(), |name| Ok::<_, Infallible>(side(name)));
    decoded
}

#[test]
fn names_become_long_at_137_bytes() {
    let key = Key::random(Suite::Aes256Gcm).unwrap();
    for (len, backing_len) in [(1, 43), (8, 43), (9, 64), (136, 214), (137, 22), (255, 22)] {
        let encoded = Names(&key).encode(DirTag::default(), &PlainName::new(&vec![b'a'; len]).unwrap()).unwrap();
        assert_eq!(encoded.backing.as_bytes().len(), backing_len);
    }
}

#[test]
fn a_conflict_name_keeps_the_extension() {
    let shown = |name: &str| {
        let name = conflict_name(&PlainName::new(name.as_bytes()).unwrap(), &BackingName::new("x").unwrap(), 0);
        String::from_utf8(name.as_bytes().into()).unwrap()
    };
    let hash = &shown("a")[12..18];
    assert_eq!(shown("report.odt"), format!("report (conflict {hash}).odt"));
    assert_eq!(shown(".bashrc"), format!(".bashrc (conflict {hash})"));
    assert_eq!(shown(&"é".repeat(127)), format!("{} (conflict {hash})", "é".repeat(118)));
}

#[test]
fn escaped_names_cannot_steer_a_terminal() {
    assert_eq!(Escaped(b"caf\xc3\xa9\x1b[2J\n\xff\\\xe2\x80\xae").to_string(), r"café\u{1b}[2J\n\xff\\\u{202e}");
}

#[test]
fn the_1998_limit_is_188_bytes() {
    let key = Key::random(Suite::Cryptfs1998).unwrap();
    let encode = |len| Names(&key).encode(DirTag::default(), &PlainName::new(&vec![b'a'; len]).unwrap()).err();
    assert_eq!((MAX_1998_NAME_LEN, encode(188), encode(189)), (188, None, Some(BadName::TooLong)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn names_and_their_conflict_copies_decode(name in plain_name(255), text in select(CONFLICT_TEXTS)) {
        let (key, other) = (Key::random(Suite::Aes256Gcm).unwrap(), Key::random(Suite::Aes256Gcm).unwrap());
        let tag = Names(&key).derived_tag(None);
        let encoded = Names(&key).encode(tag, &name).unwrap();
        let backing = encoded.backing.as_bytes();
        prop_assert_eq!(decode(&key, backing, &encoded), Decoded::Entry { tag, name: name.clone(), copy: false });
        prop_assert_eq!(decode(&other, backing, &encoded), Decoded::Foreign);
        prop_assert_eq!(Names(&key).is_long(&name), encoded.side.is_some());
        let copy = [backing, text.as_bytes()].concat();
        prop_assert_eq!(decode(&key, &copy, &encoded), Decoded::Entry { tag, name: name.clone(), copy: true });
        prop_assert!(looks_like_conflict(&conflict_name(&name, &encoded.backing, 0)));
        if let Some(side) = &encoded.side {
            prop_assert_eq!(decode(&key, side.name.as_bytes(), &encoded), Decoded::SideFile);
        }
        let elsewhere = Names(&key).derived_tag(Some(&encoded.backing));
        prop_assert_ne!(Names(&key).encode(elsewhere, &name).unwrap().backing, encoded.backing);
    }

    #[test]
    fn names_of_1998_use_the_characters_48_to_111(name in plain_name(188)) {
        let key = Key::random(Suite::Cryptfs1998).unwrap();
        let encoded = Names(&key).encode(DirTag::default(), &name).unwrap();
        prop_assert!(encoded.backing.as_bytes().iter().all(|byte| (48..=111).contains(byte)));
        let decoded = decode(&key, encoded.backing.as_bytes(), &encoded);
        prop_assert_eq!(decoded, Decoded::Entry { tag: DirTag::default(), name, copy: false });
    }

    #[test]
    fn targets_open_and_tell_their_length(
        suite in select(&[Suite::Aes256Gcm, Suite::Cryptfs1998][..]),
        target in prop_oneof![vec(1..=255u8, 1..20), vec(1..=255u8, 735..750), vec(1..=255u8, 4090..=MAX_TARGET_LEN)],
    ) {
        let key = Key::random(suite).unwrap();
        let (names, stored) = (Names(&key), Names(&key).seal_target(&target));
        prop_assert_eq!(names.target_len(stored.link.len()).or(names.long_target_len(&stored.link)), Some(target.len()));
        prop_assert_eq!(names.target_side_file(&stored.link).is_some(), stored.side.is_some());
        prop_assert_eq!(names.open_target(&stored), Ok(target));
    }

    #[test]
    fn an_attribute_value_is_bound_to_its_name(name in vec(1..=255u8, 1..=255), value in vec(any::<u8>(), 0..100)) {
        let key = Key::random(Suite::Aes256Gcm).unwrap();
        let sealed = seal_attribute(&key, &name, &value).unwrap();
        let opened = open_attribute(&key, &sealed_attribute_name(&key, &name), &sealed);
        prop_assert_eq!(opened, Some(Ok((name, value))));
        prop_assert!(open_attribute(&key, &sealed_attribute_name(&key, b"user.other"), &sealed).unwrap().is_err());
    }
}

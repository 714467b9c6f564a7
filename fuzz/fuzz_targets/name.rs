#![no_main]

use names::{BackingName, Decoded, Escaped, Names, PlainName, StoredTarget};

libfuzzer_sys::fuzz_target!(|input: (&[u8], &[u8])| {
    let (first, second) = input;
    assert!(!Escaped(first).to_string().contains(char::is_control));
    for key in cryptfs_fuzz::KEYS.iter() {
        let names = Names(key);
        for side in [None, Some(second.to_vec())] {
            let _ = names.open_target(&StoredTarget { link: first.into(), side });
        }
        let _ = (names.long_target_len(first), names.target_side_file(first));
        assert!(!matches!(names::open_attribute(key, &[b"user.cryptfs.", first].concat(), second), Some(Ok(_))));

        let (Ok(backing), Ok(plain)) = (BackingName::new(first), PlainName::new(first)) else { continue };
        let forged = names.decode(&backing, |_| Ok::<_, ()>(Some(second.into()))).unwrap();
        assert!(!names.has_tags() || !matches!(forged, Decoded::Entry { .. }));
        assert!(names::looks_like_conflict(&names::conflict_name(&plain, &backing, 0)));

        // Whatever a sync client adds, the name is the same one or none.
        let Ok(encoded) = names.encode(names.derived_tag(None), &plain) else { continue };
        let Ok(copy) = BackingName::new([encoded.backing.as_bytes(), second].concat()) else { continue };
        match names.decode(&copy, |_| Ok::<_, ()>(encoded.side.map(|side| side.contents))).unwrap() {
            Decoded::Entry { name, .. } => assert!(name == plain || (!names.has_tags() && !second.is_empty())),
            Decoded::SideFile | Decoded::Foreign => assert!(!second.is_empty()),
        }
    }
});

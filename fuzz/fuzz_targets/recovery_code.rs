#![no_main]

use cipher::RecoveryCode;

libfuzzer_sys::fuzz_target!(|input: (&str, u8, u8)| {
    let (text, start, len) = input;
    let _ = RecoveryCode::parse(text);

    // A slip of the pen gives the same key or none.
    let key = &cryptfs_fuzz::KEYS[0];
    let mut code = RecoveryCode::of(key).unwrap().expose_secret().to_owned();
    let start = usize::from(start).min(code.len());
    code.replace_range(start..code.len().min(start + usize::from(len)), text);
    if let Ok(parsed) = RecoveryCode::parse(&code) {
        assert_eq!(parsed.id(), key.id());
    }
});

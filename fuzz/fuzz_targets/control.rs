#![no_main]

use cryptfs::control::Request;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(request) = Request::parse(bytes) {
        let again: Request = serde_json::from_slice(&serde_json::to_vec(&request).unwrap()).unwrap();
        assert_eq!(again, request);
    }
});

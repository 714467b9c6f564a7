//! Throughput of each layer, in every suite and with no encryption at all (the Cryptfs paper's Wrapfs).

mod layers;
mod mounted;

use cipher::Suite;

const SUITES: [Suite; 5] =
    [Suite::Identity, Suite::Aes256Gcm, Suite::XChaCha20Poly1305, Suite::AesCbc, Suite::Cryptfs1998];

criterion::criterion_group! {
    name = benches;
    config = criterion::Criterion::default()
        .sample_size(20)
        .warm_up_time(std::time::Duration::from_millis(200))
        .measurement_time(std::time::Duration::from_secs(1));
    targets = layers::pages, layers::names, layers::page_cache, mounted::files
}
criterion::criterion_main!(benches);

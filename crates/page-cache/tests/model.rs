//! Random changes in every suite, against a vector of bytes.

mod sim;

use cipher::{Key, Suite};
use cryptfs_page_cache::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sim::{Op, Sim};

const SUITES: &[Suite] = &[Suite::Aes256Gcm, Suite::XChaCha20Poly1305, Suite::AesCbc, Suite::Cryptfs1998];

fn near_an_edge() -> impl Strategy<Value = u64> {
    let edge = (0..5u64, prop::sample::select(&[4036u64, 4048, 4096][..]), 0..5u64);
    prop_oneof![edge.prop_map(|(pages, payload, off)| (pages * payload + off).saturating_sub(2)), 0..20_000u64]
}

fn op() -> impl Strategy<Value = Op> {
    prop_oneof![
        3 => (near_an_edge(), near_an_edge()).prop_map(|(offset, len)| Op::Write { offset, len: len.max(1) }),
        2 => near_an_edge().prop_map(Op::SetSize),
        1 => (near_an_edge(), near_an_edge()).prop_map(|(offset, len)| Op::Punch { offset, len }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_file_behaves_as_a_vector(
        suite in prop::sample::select(SUITES),
        has_no_holes: bool,
        steps in prop::collection::vec((op(), any::<bool>(), near_an_edge(), near_an_edge()), 1..20),
    ) {
        let (key, sim) = (Key::random(suite).unwrap(), Sim { has_no_holes, ..Sim::default() });
        let (io, mut file, mut model) = (sim.io(&key), PagedFile::empty(), Vec::new());
        for (fill, (op, reopen, offset, len)) in (1..).zip(steps) {
            op.apply(&mut file, io, fill).unwrap();
            model = op.model(&model, fill);
            sim.sync();
            if reopen {
                file = PagedFile::open(io, &mut Buffer::default()).unwrap();
            }
            let expected: Vec<u8> = model.iter().copied().skip(offset as usize).take(len as usize).collect();
            prop_assert_eq!(sim::read(&file, io, offset, len as usize).unwrap(), expected);
            prop_assert_eq!(io.geometry().size(sim.length().unwrap()), Offset(model.len() as u64));
            prop_assert!(!Survey::of(io, &mut Buffer::default()).unwrap().needs(Mend::Repair));
        }
        prop_assert_eq!(sim::reopen_and_read(io).unwrap(), model);
    }
}

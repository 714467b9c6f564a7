//! Damage gives an error for the damaged page alone, and repair keeps every other page.

mod sim;

use cipher::{Key, PAGE_LEN, Suite};
use cryptfs_page_cache::*;
use sim::{Op, PAYLOAD as P, Sim};

const SIZE: u64 = 3 * P + 100;

fn stored(key: &Key, fill: u8) -> Vec<u8> {
    let sim = Sim::default();
    Op::Write { offset: 0, len: SIZE }.apply(&mut PagedFile::empty(), sim.io(key), fill).unwrap();
    sim.bytes()
}

fn page(index: u64) -> std::ops::Range<usize> {
    index as usize * PAGE_LEN..(index as usize + 1) * PAGE_LEN
}

fn assert_only_these_are_lost(key: &Key, bytes: Vec<u8>, lost: &[u64]) {
    let sim = Sim::holding(bytes);
    let file = PagedFile::open(sim.io(key), &mut Buffer::default()).unwrap();
    let mut expected = vec![7; SIZE as usize];
    for (index, plain) in (0..).zip(expected.chunks_mut(P as usize)) {
        let read = sim::read(&file, sim.io(key), index * P, P as usize).ok();
        assert_eq!(read.as_deref(), (!lost.contains(&index)).then_some(&*plain), "page {index} of {lost:?}");
        if lost.contains(&index) {
            plain.fill(0);
        }
    }
    let reported = Survey::of(sim.io(key), &mut Buffer::default()).unwrap().lost();
    assert_eq!(reported, [Offset(lost[0] * P)..Offset(SIZE.min((lost[lost.len() - 1] + 1) * P))]);
    sim::mend(sim.io(key), Mend::Repair);
    assert_eq!(sim::reopen_and_read(sim.io(key)).unwrap(), expected);
}

#[test]
fn a_flipped_zeroed_or_spliced_page_costs_that_page() {
    let key = Key::random(Suite::Aes256Gcm).unwrap();
    let (original, other) = (stored(&key, 7), stored(&key, 9));
    for index in 0..4 {
        let damaged = |damage: &dyn Fn(&mut [u8])| {
            let mut bytes = original.clone();
            damage(&mut bytes[page(index)]);
            assert_only_these_are_lost(&key, bytes, &[index]);
        };
        [0, 20, 30, 2000, 4095].into_iter().for_each(|byte| damaged(&|page| page[byte] ^= 4));
        damaged(&|page| page.fill(0));
        damaged(&|bytes| bytes.copy_from_slice(&other[page(index)]));
    }
}

#[test]
fn swapped_pages_are_both_lost() {
    let key = Key::random(Suite::Aes256Gcm).unwrap();
    let mut bytes = stored(&key, 7);
    bytes[page(1).start..page(2).end].rotate_left(PAGE_LEN);
    assert_only_these_are_lost(&key, bytes, &[1, 2]);
}

#[test]
fn a_cut_at_any_length_is_never_a_silently_shorter_file() {
    let key = Key::random(Suite::Aes256Gcm).unwrap();
    let original = stored(&key, 7);
    for len in 1..original.len() {
        let sim = Sim::holding(original[..len].to_vec());
        assert!(sim::reopen_and_read(sim.io(&key)).is_err(), "cut at {len}");
        if len % 97 == 0 {
            sim::mend(sim.io(&key), Mend::Repair);
            let kept = SIZE.min((len / PAGE_LEN) as u64 * P);
            assert_eq!(sim::reopen_and_read(sim.io(&key)).unwrap(), vec![7; kept as usize], "cut at {len}");
        }
    }
}

#[test]
fn a_file_with_a_damaged_end_can_be_truncated_or_overwritten() {
    let key = Key::random(Suite::Aes256Gcm).unwrap();
    for (op, size) in [(Op::SetSize(0), 0), (Op::SetSize(P + 5), P + 5), (Op::Write { offset: 0, len: SIZE }, SIZE)] {
        let mut bytes = stored(&key, 7);
        bytes[page(3).start + 50] ^= 1;
        let sim = Sim::holding(bytes);
        let mut file = PagedFile::open(sim.io(&key), &mut Buffer::default()).unwrap();
        assert!(Op::Write { offset: SIZE, len: 1 }.apply(&mut file, sim.io(&key), 7).is_err());
        op.apply(&mut file, sim.io(&key), 7).unwrap();
        assert_eq!(sim::reopen_and_read(sim.io(&key)).unwrap(), vec![7; size as usize]);
    }
}

#[test]
fn mending_after_a_crash_leaves_damage_as_damage() {
    let key = Key::random(Suite::Aes256Gcm).unwrap();
    for index in [1, 3] {
        let mut bytes = stored(&key, 7);
        bytes[page(index).start + 50] ^= 1;
        let sim = Sim::holding(bytes.clone());
        sim::mend(sim.io(&key), Mend::Crash);
        assert_eq!(sim.bytes(), bytes);
    }
}

//! Every state that a power cut, a dead daemon or a failing store can leave, for every kind of change.

mod sim;

use cipher::{Key, Suite};
use cryptfs_page_cache::*;
use sim::{Fault, Op, PAYLOAD as P, Sim};

/// Files as they were last synced: empty, short, ending on a page edge, long, and with holes.
const STARTS: &[&[Op]] = &[
    &[],
    &[Op::Write { offset: 0, len: 100 }],
    &[Op::Write { offset: 0, len: 2 * P }],
    &[Op::Write { offset: 0, len: 3 * P + 7 }],
    &[Op::Write { offset: 0, len: 2 * P + 9 }, Op::SetSize(4 * P + 50)],
    &[Op::SetSize(3 * P + 1)],
];

fn changes(size: u64) -> Vec<Op> {
    let append = |len| Op::Write { offset: size, len };
    vec![
        append(10),
        append(P - size % P),
        append(P + 30),
        Op::Write { offset: size / 2, len: 200 },
        Op::Write { offset: size.saturating_sub(20), len: P },
        Op::Write { offset: size + P + P / 2, len: 5 },
        Op::SetSize(0),
        Op::SetSize(size.saturating_sub(3)),
        Op::SetSize(size / 2),
        Op::SetSize(size.saturating_sub(P) / P * P),
        Op::SetSize(size + 40),
        Op::SetSize(size + 2 * P),
        Op::Punch { offset: P - 5, len: P + 10 },
        Op::Punch { offset: 0, len: size },
    ]
}

struct Case {
    sim: Sim,
    file: PagedFile,
    /// What the file held at the sync and after each change since.
    versions: Vec<Vec<u8>>,
}

impl Case {
    fn synced(key: &Key, start: &[Op]) -> Self {
        let mut case = Self { sim: Sim::default(), file: PagedFile::empty(), versions: vec![Vec::new()] };
        start.iter().for_each(|&op| case.apply(key, op).unwrap());
        case.sim.sync();
        case.sim.calls.set(0);
        case.versions.drain(..start.len());
        case
    }

    fn now(&self) -> &[u8] {
        self.versions.last().unwrap()
    }

    fn apply(&mut self, key: &Key, op: Op) -> Result<()> {
        let fill = self.now().iter().max().unwrap_or(&0) + 1 + self.versions.len() as u8;
        self.versions.push(op.model(self.now(), fill));
        op.apply(&mut self.file, self.sim.io(key), fill)
    }

    /// No synced byte is lost, and no byte is one that was never there.
    fn assert_possible(&self, found: &[u8], context: &dyn std::fmt::Debug) {
        let shortest = self.versions.iter().map(Vec::len).min().unwrap();
        assert!(found.len() >= shortest, "{} of {shortest} bytes are left: {context:?}", found.len());
        let mut at = 0;
        while at < found.len() {
            let matching = |version: &Vec<u8>| {
                (at..found.len()).take_while(|&at| found[at] == *version.get(at).unwrap_or(&0)).count()
            };
            let whole = self.versions.iter().any(|version| version.starts_with(found));
            let run = if whole { found.len() } else { self.versions.iter().map(matching).max().unwrap() };
            assert!(run > 0, "byte {at} is {}: {context:?}", found[at]);
            at += run;
        }
    }

    fn assert_recovers(&self, key: &Key, state: Vec<u8>, context: &dyn std::fmt::Debug) {
        let disk = Sim::holding(state);
        sim::mend(disk.io(key), Mend::Crash);
        let found = sim::reopen_and_read(disk.io(key)).unwrap_or_else(|error| panic!("{error}: {context:?}"));
        self.assert_possible(&found, context);
        assert!(!Survey::of(disk.io(key), &mut Buffer::default()).unwrap().needs(Mend::Repair), "{context:?}");
    }
}

/// Calls `check` with every start and every change to it.
fn each_change(check: impl Fn(&Key, &[Op], Op)) {
    let key = Key::random(Suite::Aes256Gcm).unwrap();
    for start in STARTS {
        changes(Case::synced(&key, start).now().len() as u64).into_iter().for_each(|op| check(&key, start, op));
    }
}

#[test]
fn a_power_cut_after_any_two_changes_loses_no_synced_byte() {
    each_change(|key, start, first| {
        let size = first.model(Case::synced(key, start).now(), 1).len() as u64;
        for second in changes(size) {
            let mut case = Case::synced(key, start);
            case.apply(key, first).unwrap();
            case.apply(key, second).unwrap();
            for state in case.sim.crash_states() {
                case.assert_recovers(key, state, &(start, first, second));
            }
        }
    });
}

#[test]
fn a_second_power_cut_while_mending_loses_no_synced_byte() {
    each_change(|key, start, op| {
        let mut case = Case::synced(key, start);
        case.apply(key, op).unwrap();
        for state in case.sim.crash_states() {
            let disk = Sim::holding(state);
            sim::mend(disk.io(key), Mend::Crash);
            disk.crash_states().into_iter().for_each(|state| case.assert_recovers(key, state, &(start, op)));
        }
    });
}

#[test]
fn a_store_that_fails_at_any_call_keeps_the_earlier_bytes() {
    each_change(|key, start, op| {
        for fault in [Fault::Once, Fault::Full, Fault::Dead] {
            for call in 0.. {
                let context = (start, op, fault, call);
                let mut case = Case::synced(key, start);
                case.sim.fault.set(Some((fault, call)));
                let result = case.apply(key, op);
                case.sim.fault.set(None);
                let found = sim::read(&case.file, case.sim.io(key), 0, 1 << 20).unwrap();
                if result.is_ok() {
                    assert_eq!(found, case.now(), "{context:?}");
                    break;
                }
                case.assert_possible(&found, &context);
                case.assert_recovers(key, case.sim.bytes(), &context);
                if !case.file.is_unsettled() {
                    assert_eq!(sim::reopen_and_read(case.sim.io(key)).unwrap(), found, "{context:?}");
                }
                // With room again, the same handle carries on.
                case.versions.push(found);
                case.apply(key, op).unwrap();
                case.file.settle(case.sim.io(key), &mut Buffer::default()).unwrap();
                assert_eq!(sim::reopen_and_read(case.sim.io(key)).unwrap(), case.now(), "{context:?}");
            }
        }
    });
}

#[test]
fn short_and_interrupted_calls_change_nothing() {
    each_change(|key, start, op| {
        let mut case = Case::synced(key, start);
        case.sim.fault.set(Some((Fault::Stutter, 0)));
        case.apply(key, op).unwrap();
        assert_eq!(sim::reopen_and_read(case.sim.io(key)).unwrap(), case.now(), "{start:?} {op:?}");
    });
}

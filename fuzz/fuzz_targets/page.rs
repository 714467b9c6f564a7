//! Damages a real file, since random bytes would never get past authentication.
#![no_main]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use cipher::{Key, PAGE_LEN};
use page_cache::{Buffer, Io, Mend, Offset, PagedFile, Survey};
use rustix::fs::{MemfdFlags, memfd_create};

const FILL: u8 = 0x5a;

fn sealed(key: &Key, len: u16) -> (OwnedFd, File) {
    let store = memfd_create("store", MemfdFlags::CLOEXEC).unwrap();
    let io = Io { store: &store, key: key.content() };
    PagedFile::empty().write(io, &mut Buffer::default(), Offset(0), &vec![FILL; len.into()]).unwrap();
    (store.try_clone().unwrap(), store.into())
}

fn read(io: Io, offset: u64, len: usize) -> page_cache::Result<Vec<u8>> {
    let buffer = &mut Buffer::default();
    let file = PagedFile::open(io, buffer)?;
    Ok(file.read(io, buffer, Offset(offset), len)?.iter().map(|piece| &**piece).collect::<Vec<_>>().concat())
}

libfuzzer_sys::fuzz_target!(|input: (bool, u16, Vec<(u8, u16, &[u8])>)| {
    let (chacha, len, damage) = input;
    let key = &cryptfs_fuzz::KEYS[usize::from(chacha)];
    let ((store, raw), (_, other)) = (sealed(key, len), sealed(key, u16::MAX));
    for (kind, at, bytes) in damage {
        let (at, mut page) = (u64::from(at), [0; PAGE_LEN]);
        let start = at - at % PAGE_LEN as u64;
        match kind % 4 {
            0 => raw.write_all_at(bytes, at),
            1 => raw.set_len(at),
            2 => raw.write_all_at(&page, start),
            _ => other.read_exact_at(&mut page, start).and_then(|()| raw.write_all_at(&page, start)),
        }
        .unwrap();
    }
    let (io, buffer) = (Io { store: &store, key: key.content() }, &mut Buffer::default());
    for offset in (0..len.into()).step_by(3 * PAGE_LEN) {
        // Not past the true end: where junk was added, zeros lead up to it.
        let wanted = 100.min(usize::from(len) - offset as usize);
        assert!(read(io, offset, wanted).iter().all(|bytes| *bytes == [FILL; 100][..bytes.len()]));
    }
    let survey = Survey::of(io, buffer).unwrap();
    if survey.needs(Mend::Repair) {
        survey.mend(io, buffer, Mend::Repair, &mut survey.mended_view()).unwrap();
    }
    assert!(Survey::of(io, buffer).unwrap().is_sound());
    assert_eq!(read(io, 0, 1 << 20).unwrap().len() as u64, survey.size().0);
});

//! The core crates, without a mount.

use std::convert::Infallible;
use std::hint::black_box;
use std::os::fd::OwnedFd;

use cipher::{FileId, Key, PAGE_LEN, PageHeader, PageIndex};
use criterion::{BenchmarkId, Criterion, Throughput};
use names::{DirTag, Names, PlainName};
use page_cache::{Buffer, Io, Offset, PagedFile};

use crate::SUITES;

pub fn pages(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("page");
    for suite in SUITES {
        let (key, used) = (Key::random(suite).unwrap(), suite.layout().payload_len());
        let (mut cipher, mut page) = (key.content().for_file(FileId::random()), [7; PAGE_LEN]);
        let header = PageHeader { used, last: false, sparse: false };
        group.throughput(Throughput::Bytes(used as u64));
        group.bench_function(BenchmarkId::new("seal", suite), |bencher| {
            bencher.iter(|| cipher.seal(PageIndex(1), header, black_box(&mut page)));
        });
        cipher.seal(PageIndex(1), header, &mut page);
        group.bench_function(BenchmarkId::new("open", suite), |bencher| {
            bencher.iter(|| cipher.open(PageIndex(1), black_box(&mut page.clone())).unwrap());
        });
    }
}

pub fn names(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("name");
    group.throughput(Throughput::Elements(1));
    let name = PlainName::new(b"quarterly report.odt").unwrap();
    for suite in SUITES {
        let key = Key::random(suite).unwrap();
        let encode = || Names(&key).encode(DirTag::default(), black_box(&name)).unwrap().backing;
        group.bench_function(BenchmarkId::new("encode", suite), |bencher| bencher.iter(encode));
        let backing = encode();
        group.bench_function(BenchmarkId::new("decode", suite), |bencher| {
            bencher.iter(|| Names(&key).decode(black_box(&backing), |_| Ok::<_, Infallible>(None)));
        });
    }
}

pub fn page_cache(criterion: &mut Criterion) {
    const FILE_LEN: usize = 8 << 20;
    let mut group = criterion.benchmark_group("page-cache");
    for suite in SUITES {
        let (key, store) = (Key::random(suite).unwrap(), OwnedFd::from(tempfile::tempfile().unwrap()));
        let (io, mut file, mut buffer) =
            (Io { store: &store, key: key.content() }, PagedFile::empty(), Buffer::default());
        file.write(io, &mut buffer, Offset(0), &vec![7; FILE_LEN]).unwrap();
        for len in [100, 128 << 10] {
            let (data, mut offsets) =
                (vec![7; len], (0..FILE_LEN - len).step_by(len).map(|at| Offset(at as u64)).cycle());
            group.throughput(Throughput::Bytes(len as u64));
            group.bench_function(BenchmarkId::new(format!("write-{len}"), suite), |bencher| {
                bencher.iter(|| file.write(io, &mut buffer, offsets.next().unwrap(), &data).unwrap());
            });
            group.bench_function(BenchmarkId::new(format!("read-{len}"), suite), |bencher| {
                bencher.iter(|| file.read(io, &mut buffer, offsets.next().unwrap(), len).unwrap().len());
            });
        }
    }
}

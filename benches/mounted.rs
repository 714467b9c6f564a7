//! Through a real mount.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use cipher::Suite;
use criterion::{BenchmarkId, Criterion, Throughput};

use crate::SUITES;

const FILE_LEN: usize = 16 << 20;
const CHUNK: usize = 128 << 10;

fn run(dir: &Path, program: &str, arguments: &str) {
    let status = Command::new(program).args(arguments.split(' ')).current_dir(dir).stderr(Stdio::null()).status();
    assert!(status.unwrap().success(), "{program} {arguments} failed; `cryptfs doctor` checks this machine");
}

pub fn files(criterion: &mut Criterion) {
    let (cryptfs, mount) = (env!("CARGO_BIN_EXE_cryptfs"), env!("CARGO_BIN_EXE_cryptfs-mount"));
    for suite in SUITES {
        let scratch = tempfile::tempdir().unwrap();
        let (dir, root) = (scratch.path(), scratch.path().join("v"));
        fs::create_dir(&root).unwrap();
        if suite == Suite::Identity {
            let store = vault::Vault::any_directory(&root).unwrap();
            let _session = cryptfs::daemon::mount_unencrypted(store, "baseline".into(), &root, true, 512).unwrap();
            measure(criterion, suite, &root);
            continue;
        }
        fs::write(dir.join("pw"), "a benchmark's passphrase").unwrap();
        if Suite::STORED.contains(&suite) {
            run(dir, cryptfs, &format!("init --passfile pw --kdf-cost minimal --suite {suite} v"));
        }
        run(dir, mount, &format!("--passfile pw --scope user --suite {suite} v"));
        measure(criterion, suite, &root);
        run(dir, cryptfs, "unmount v");
    }
}

fn measure(criterion: &mut Criterion, suite: Suite, root: &Path) {
    let (mut group, large, mut chunk) = (criterion.benchmark_group("mount"), root.join("large"), vec![7; CHUNK]);
    let write = |chunk: &[u8]| {
        let mut file = File::create(&large).unwrap();
        (0..FILE_LEN / CHUNK).for_each(|_| file.write_all(chunk).unwrap());
    };
    write(&chunk);
    group.throughput(Throughput::Bytes(FILE_LEN as u64));
    group.bench_function(BenchmarkId::new("write", suite), |bencher| bencher.iter(|| write(&chunk)));
    group.bench_function(BenchmarkId::new("read", suite), |bencher| {
        bencher.iter(|| {
            let mut file = File::open(&large).unwrap();
            rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
            while file.read(&mut chunk).unwrap() > 0 {}
        });
    });
    group.throughput(Throughput::Elements(1));
    group.bench_function(BenchmarkId::new("create-delete", suite), |bencher| {
        bencher.iter(|| {
            fs::write(root.join("small"), &chunk[..8192]).and_then(|()| fs::remove_file(root.join("small"))).unwrap()
        });
    });
}

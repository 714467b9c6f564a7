//! What is timed.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const LARGE: usize = 256 * MIB;
const MEDIUM: usize = 32 * MIB;
const TREE_FILES: usize = 2000;
const WIDE_FILES: usize = 10_000;

#[derive(PartialEq, Eq)]
pub enum Start {
    /// The ciphertext is in the kernel's cache, so the time is the file system's own.
    Warm,
    Cold,
    /// Mounting itself is what is timed.
    Unmounted,
}

type Step = fn(&Path) -> Result<()>;

pub struct Workload {
    pub name: &'static str,
    pub needs: Option<&'static str>,
    pub prepare: Option<Step>,
    pub start: Start,
    /// Bytes of the kernel's cache that the timed part fills, where that is much.
    pub fills: usize,
    pub run: Step,
}

const fn timing(name: &'static str, run: Step) -> Workload {
    Workload { name, needs: None, prepare: None, start: Start::Warm, fills: 0, run }
}

impl Workload {
    const fn after(self, prepare: Step) -> Self {
        Self { prepare: Some(prepare), ..self }
    }

    const fn starting(self, start: Start) -> Self {
        Self { start, ..self }
    }

    const fn large(self) -> Self {
        Self { fills: 3 * LARGE, ..self }
    }

    const fn needing(self, program: &'static str) -> Self {
        Self { needs: Some(program), ..self }
    }
}

const LARGE_FILE: Step = |dir| stream_out(&dir.join("0"), LARGE, MIB);
const MEDIUM_FILE: Step = |dir| stream_out(&dir.join("0"), MEDIUM, MIB);

pub const WORKLOADS: &[Workload] = &[
    // Table 1 of Zadok, Badulescu and Shender, "Cryptfs: A Stackable Vnode Level Encryption File System".
    timing("1998: write 1024 files of 8 KiB", |dir| files(dir, 1024, 8 * KIB)),
    timing("1998: write 8 files of 1 MiB", |dir| files(dir, 8, MIB)),
    timing("1998: read 8 KiB 1024 times", |dir| reread(dir, 1024)).after(|dir| files(dir, 1, 8 * KIB)),
    timing("1998: read 1 MiB 8 times", |dir| reread(dir, 8)).after(|dir| files(dir, 1, MIB)),
    timing("1998: list 1024 entries 100 times", |dir| (0..100).try_for_each(|_| list(dir, 1024)))
        .after(|dir| files(dir, 1024, 0)),
    timing("write 256 MiB in 1 MiB calls", LARGE_FILE).large(),
    timing("write 256 MiB in 128 KiB calls", |dir| stream_out(&dir.join("0"), LARGE, 128 * KIB)).large(),
    timing("write 32 MiB in 4 KiB calls", |dir| stream_out(&dir.join("0"), MEDIUM, 4 * KIB)),
    timing("write 1 MiB in 100-byte calls", |dir| stream_out(&dir.join("0"), MIB, 100)),
    timing("read 256 MiB in 128 KiB calls", |dir| reread(dir, 1)).after(LARGE_FILE).large(),
    timing("read 256 MiB, cold cache", |dir| reread(dir, 1)).after(LARGE_FILE).starting(Start::Cold).large(),
    timing("PGMeter mix, 8 threads on one file", |dir| mixed(&dir.join("0"))).after(MEDIUM_FILE),
    timing("change 32 MiB through mmap", |dir| super::mapped::touch_every_page(&dir.join("0"))).after(MEDIUM_FILE),
    // Before the trees: ext4 without a journal creates files slowly for a while after many were deleted.
    timing("SQLite, 200 synced commits", sqlite).needing("sqlite3"),
    timing("create a tree of 2000 files", tree),
    timing("read that tree", |dir| sh(dir, "tar c . | cat")).after(tree),
    timing("read that tree, cold cache", |dir| sh(dir, "tar c . | cat")).after(tree).starting(Start::Cold),
    timing("list 10,000 entries", |dir| list(dir, WIDE_FILES)).after(|dir| files(dir, WIDE_FILES, 0)),
    timing("ls -l of 10,000 entries", |dir| sh(dir, "ls -l")).after(|dir| files(dir, WIDE_FILES, 0)),
    timing("open 2000 times at depth 40", |dir| reread(&deep(dir), 2000)).after(|dir| files(&deep(dir), 1, 100)),
    timing("compile 60 C files on all cores", |dir| {
        sh(dir, "ls *.c | xargs -P $(nproc) -n 1 cc -O1 -c; ar rc all.a *.o")
    })
    .after(sources)
    .needing("cc"),
    timing("PostMark, 1 process", |dir| postmark(dir, 1)).needing("postmark"),
    timing("PostMark, 2 processes", |dir| postmark(dir, 2)).needing("postmark"),
    timing("PostMark, 4 processes", |dir| postmark(dir, 4)).needing("postmark"),
    timing("PostMark, 8 processes", |dir| postmark(dir, 8)).needing("postmark"),
    timing("PostMark, 16 processes", |dir| postmark(dir, 16)).needing("postmark"),
    timing("PostMark, 32 processes", |dir| postmark(dir, 32)).needing("postmark"),
    timing("mount and unlock", |_| Ok(())).starting(Start::Unmounted),
];

fn sh(dir: &Path, script: &str) -> Result<()> {
    crate::shell::run(Command::new("sh").args(["-ec", &format!("({script}) > /dev/null")]).current_dir(dir))
}

fn stream_out(path: &Path, len: usize, call: usize) -> Result<()> {
    let (mut file, data) = (File::create(path)?, vec![0x5a; call]);
    Ok((0..len).step_by(call).try_for_each(|at| file.write_all(&data[..call.min(len - at)]))?)
}

/// Named 0, 1, 2 and so on.
fn files(dir: &Path, count: usize, len: usize) -> Result<()> {
    fs::create_dir_all(dir)?;
    (0..count).try_for_each(|number| stream_out(&dir.join(number.to_string()), len, len.clamp(1, 128 * KIB)))
}

fn reread(dir: &Path, times: usize) -> Result<()> {
    let mut buffer = vec![0; 128 * KIB];
    for _ in 0..times {
        let mut file = File::open(dir.join("0"))?;
        while file.read(&mut buffer)? > 0 {}
    }
    Ok(())
}

fn list(dir: &Path, expected: usize) -> Result<()> {
    ensure!(dir.read_dir()?.count() == expected, "the listing is incomplete");
    Ok(())
}

fn deep(dir: &Path) -> PathBuf {
    dir.join("level/".repeat(40))
}

fn tree(dir: &Path) -> Result<()> {
    let mut random = SmallRng::seed_from_u64(1);
    (0..TREE_FILES / 10).try_for_each(|number| {
        files(&dir.join(format!("{}/{number}", number % 14)), 10, 200 << random.random_range(0..9))
    })
}

/// Transfers of 512 bytes to 64 KiB at random offsets, four in five of them reads.
fn mixed(path: &Path) -> Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    let work = |seed| {
        let (mut random, mut buffer) = (SmallRng::seed_from_u64(seed), vec![0; 64 * KIB]);
        (0..2000).try_for_each(|_| {
            let (part, at) = (
                &mut buffer[..512 << random.random_range(0..8)],
                random.random_range(0..(MEDIUM - 64 * KIB) as u64 / 512) * 512,
            );
            if random.random_ratio(4, 5) { file.read_exact_at(part, at) } else { file.write_all_at(part, at) }
        })
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|seed| scope.spawn(move || work(seed))).collect();
        Ok(threads.into_iter().try_for_each(|thread| thread.join().expect("no panic"))?)
    })
}

fn sqlite(dir: &Path) -> Result<()> {
    sh(dir, "{ echo 'create table t(v);'; yes 'insert into t values (randomblob(200));' | head -n 200; } | sqlite3 db")
}

fn sources(dir: &Path) -> Result<()> {
    let function = |name: String| {
        format!(
            "int {name}(int n) {{ int s = 0; while (n > 1) {{ n = n % 2 ? 3 * n + 1 : n / 2; s += abs(n); }} return s; }}\n"
        )
    };
    for number in 0..60 {
        let header: String =
            (0..20).map(|index| format!("static inline {}", function(format!("h{number}_{index}")))).collect();
        let includes: String = (0..12).map(|step| format!("#include \"{}.h\"\n", (number + step) % 60)).collect();
        let body: String = (0..10).map(|index| function(format!("f{number}_{index}"))).collect();
        fs::write(dir.join(format!("{number}.h")), header)?;
        fs::write(dir.join(format!("{number}.c")), format!("#include <stdlib.h>\n{includes}{body}"))?;
    }
    Ok(())
}

/// The same total work, shared among `processes`.
fn postmark(dir: &Path, processes: usize) -> Result<()> {
    let start = |number: usize| -> Result<_> {
        let own = dir.join(number.to_string());
        fs::create_dir(&own)?;
        let mut child =
            Command::new("postmark").current_dir(own).stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
        let settings = format!("set number {}\nset transactions {}\nrun\nquit\n", 640 / processes, 2560 / processes);
        child.stdin.take().expect("piped").write_all(settings.as_bytes())?;
        Ok(child)
    };
    for mut child in (0..processes).map(start).collect::<Result<Vec<_>>>()? {
        ensure!(child.wait()?.success(), "postmark failed");
    }
    Ok(())
}

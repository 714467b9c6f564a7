//! `cargo xtask bench`: the same workloads on cryptfs, the bare disk and whichever peers are installed.

#[allow(unsafe_code)]
mod mapped;
mod report;
mod systems;
mod workloads;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use report::{Cost, Row};
use systems::{SYSTEMS, System, Volume};
use workloads::{Start, WORKLOADS, Workload};

use crate::shell;

/// Compare cryptfs with the bare disk and with gocryptfs and securefs, and update the figures in docs/
#[derive(clap::Args)]
pub struct Bench {
    /// Run only the workloads whose names contain one of these. The docs then stay as they are
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
    /// Report the median of this many runs
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// A directory on the file system to measure on. The docs then stay as they are
    #[arg(long, value_name = "DIR")]
    under: Option<PathBuf>,
    /// Keep idle cores from sleeping, which makes waking them cheap. Needs root. The docs then stay as they are
    #[arg(long)]
    awake: bool,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        shell::run(shell::cargo().args(["build", "--release", "--bins"]).current_dir(shell::workspace()))?;
        let programs = shell::target_dir()?.join("release");
        let systems: Vec<_> = SYSTEMS.iter().filter(|system| is_available(system.name, system.needs)).collect();
        let is_chosen =
            |workload: &&Workload| self.only.is_empty() || self.only.iter().any(|part| workload.name.contains(part));
        let workloads: Vec<_> =
            WORKLOADS.iter().filter(is_chosen).filter(|workload| is_available(workload.name, workload.needs)).collect();
        ensure!(!workloads.is_empty(), "no workload has such a name");
        let scratch = tempfile::tempdir_in(self.under.clone().unwrap_or_else(std::env::temp_dir))?;
        let _awake = self.awake.then(forbid_sleep).transpose().context("cannot keep the cores awake")?;
        let mut rows = Vec::new();
        for workload in workloads {
            eprintln!("{}", workload.name);
            // The systems take turns, so that a change in the machine's speed hits them all.
            let mut runs = vec![Vec::new(); systems.len()];
            for _ in 0..self.rounds {
                for (system, runs) in systems.iter().zip(&mut runs) {
                    let cost = measure(workload, system, &programs, scratch.path());
                    runs.push(cost.with_context(|| format!("{} on {}", workload.name, system.name))?);
                }
            }
            rows.push(Row { workload: workload.name, costs: runs.into_iter().map(Cost::median).collect() });
        }
        println!("{}", report::table(&systems, &rows));
        if self.only.is_empty() && self.under.is_none() && !self.awake {
            report::write_docs(&systems, &rows, self.rounds)
        } else {
            Ok(())
        }
    }
}

/// Asks the kernel for no wake-up latency, for as long as the file is open.
fn forbid_sleep() -> std::io::Result<File> {
    let mut request = File::options().write(true).open("/dev/cpu_dma_latency")?;
    request.write_all(&0i32.to_ne_bytes()).map(|()| request)
}

fn is_available(name: &str, needs: Option<&str>) -> bool {
    needs
        .filter(|program| !shell::is_installed(program))
        .inspect(|program| eprintln!("Skipping {name}: {program} is not installed."))
        .is_none()
}

/// The timed part starts on a fresh mount, so nothing is left in the kernel's cache of plaintext.
fn measure(workload: &Workload, system: &System, programs: &Path, scratch: &Path) -> Result<Cost> {
    let volume = Volume::create(system, programs, scratch)?;
    if let Some(prepare) = workload.prepare {
        volume.while_mounted(prepare)?;
    }
    volume.settle(workload.start == Start::Cold)?;
    // A virtual machine hands idle memory back to its host, and touching it again is many times slower.
    drop(std::hint::black_box(vec![1u8; workload.fills]));
    match workload.start {
        Start::Unmounted => timed(|| volume.mount()).and_then(|cost| volume.unmount().map(|()| cost)),
        Start::Warm | Start::Cold => volume.while_mounted(|root| timed(|| (workload.run)(root))),
    }
}

fn timed(work: impl FnOnce() -> Result<()>) -> Result<Cost> {
    let (cpu, started) = (cpu_seconds()?, Instant::now());
    work()?;
    Ok(Cost { wall: started.elapsed().as_secs_f64(), cpu: cpu_seconds()? - cpu })
}

/// Of the whole machine: the program, the daemon and the kernel's own threads.
fn cpu_seconds() -> Result<f64> {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = std::fs::read_to_string("/proc/stat")?;
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(7).map(str::parse).collect::<Result<_, _>>()?;
    let [user, nice, system, _idle, _waiting, interrupts, soft_interrupts] = ticks[..] else {
        anyhow::bail!("/proc/stat is short")
    };
    Ok((user + nice + system + interrupts + soft_interrupts) / TICKS_PER_SECOND)
}

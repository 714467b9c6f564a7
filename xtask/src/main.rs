//! `cargo xtask`: set-up, tests, packages and benchmarks. It does not link cryptfs, so that it builds in seconds.

mod bench;
mod dist;
mod mount;
mod packages;
mod shell;
mod test;

use clap::Parser;

/// Set up, test, package and measure cryptfs
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Mount(mount::Mount),
    Test(test::Test),
    Dist(dist::Dist),
    Bench(bench::Bench),
}

fn main() -> std::process::ExitCode {
    let outcome = match Task::parse() {
        Task::Mount(task) => task.run(),
        Task::Test(task) => task.run(),
        Task::Dist(task) => task.run(),
        Task::Bench(task) => task.run(),
    };
    u8::from(outcome.inspect_err(|error| eprintln!("xtask: {error:#}")).is_err()).into()
}

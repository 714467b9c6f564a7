//! `cargo xtask`: set-up, tests and packages. It does not link cryptfs, so that it builds in seconds.

mod dist;
mod mount;
mod packages;
mod shell;
mod test;

use clap::Parser;

/// Set up, test and package cryptfs
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    Mount(mount::Mount),
    Test(test::Test),
    Dist(dist::Dist),
}

fn main() -> std::process::ExitCode {
    let outcome = match Task::parse() {
        Task::Mount(task) => task.run(),
        Task::Test(task) => task.run(),
        Task::Dist(task) => task.run(),
    };
    u8::from(outcome.inspect_err(|error| eprintln!("xtask: {error:#}")).is_err()).into()
}

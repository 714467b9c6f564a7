//! The two command lines.

mod browse;
mod check;
mod doctor;
mod exchange;
mod exit;
mod fstab;
mod in_place;
mod init;
mod key;
mod known_keys;
mod lending;
mod mount;
mod mount_args;
mod mount_point;
mod moving;
mod passwd;
mod recipient;
mod rekey;
mod run;
mod secret;
mod service;
mod slot;
mod status;
mod target;
mod terminal;
mod unlock;
mod unmount;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
pub use mount_args::MountArgs;

/// Create, unlock and look after encrypted directories. `cryptfs-mount` mounts one.
#[derive(Parser)]
#[command(name = "cryptfs", version, after_long_help = exit::HELP)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Init(init::Init),
    Mount(mount_args::Forwarded),
    Unlock(unlock::Unlock),
    Lock(unlock::Lock),
    Run(run::Run),
    Status(status::Status),
    #[command(alias = "umount")]
    Unmount(unmount::Unmount),
    Passwd(passwd::Passwd),
    RecoveryCode(passwd::ShowRecoveryCode),
    Check(check::Check),
    Doctor(doctor::Doctor),
    #[command(subcommand)]
    Service(service::ServiceCommand),
    Encrypt(in_place::Encrypt),
    Decrypt(in_place::Decrypt),
    Import(exchange::Import),
    Export(exchange::Export),
    Ls(browse::Ls),
    Cat(browse::Cat),
    #[command(subcommand)]
    Slot(slot::SlotCommand),
    #[command(subcommand)]
    Key(key::KeyCommand),
    Rekey(rekey::Rekey),
    Grant(lending::Grant),
    Revoke(lending::Revoke),
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Init(command) => command.run(),
            Self::Mount(command) => command.run(),
            Self::Unlock(command) => command.run(),
            Self::Lock(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Unmount(command) => command.run(),
            Self::Passwd(command) => command.run(),
            Self::RecoveryCode(command) => command.run(),
            Self::Check(command) => command.run(),
            Self::Doctor(command) => command.run(),
            Self::Service(command) => command.run(),
            Self::Encrypt(command) => command.run(),
            Self::Decrypt(command) => command.run(),
            Self::Import(command) => command.run(),
            Self::Export(command) => command.run(),
            Self::Ls(command) => command.run(),
            Self::Cat(command) => command.run(),
            Self::Slot(command) => command.run(),
            Self::Key(command) => command.run(),
            Self::Rekey(command) => command.run(),
            Self::Grant(command) => command.run(),
            Self::Revoke(command) => command.run(),
        }
    }
}

pub fn main() -> ExitCode {
    let arguments = arguments();
    // Not a subcommand, since shell completions offer even the hidden ones.
    if arguments.get(1).is_some_and(|first| first == run::KEEPER) {
        return exit::report("cryptfs", || run::Keeper::parse_from(&arguments[1..]).run());
    }
    // `mount -t fuse.cryptfs` runs the program that the type names, as `cryptfs SOURCE TARGET -o OPTIONS`.
    let names_a_command = arguments.get(1).is_none_or(|first| Cli::command().find_subcommand(first).is_some());
    if !names_a_command && arguments.iter().any(|argument| argument == "-o") {
        return mount_main();
    }
    let command = Cli::parse_from(arguments).command;
    exit::report("cryptfs", || command.run())
}

pub fn mount_main() -> ExitCode {
    exit::report("cryptfs-mount", || mount::run(fstab::parse(arguments())?))
}

/// `--accept-key` may have a value or not, and clap cannot tell a fingerprint from the vault's path.
fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<OsString> = Vec::new();
    for argument in std::env::args_os() {
        let is_key_id = argument.to_str().is_some_and(|text| text.parse::<cipher::KeyId>().is_ok());
        let is_option = !arguments.iter().any(|earlier| earlier == "--");
        match arguments.last_mut().filter(|last| *last == "--accept-key" && is_key_id && is_option) {
            Some(option) => [OsString::from("="), argument].iter().for_each(|part| option.push(part)),
            None => arguments.push(argument),
        }
    }
    arguments
}

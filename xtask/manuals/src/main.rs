//! Writes man pages and shell completions into the `share` directory that its argument names.
//!
//! It is a package of its own so that xtask need not link cryptfs.

use std::path::{Path, PathBuf};
use std::{fs, io};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use cryptfs::cli::{Cli, MountArgs};

fn main() -> io::Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).expect("usage: manuals DIRECTORY"));
    [Cli::command(), MountArgs::command()].into_iter().try_for_each(|command| generate(command, &share))
}

fn generate(mut command: Command, share: &Path) -> io::Result<()> {
    let made = |dir| fs::create_dir_all(share.join(dir)).map(|()| share.join(dir));
    clap_mangen::generate_to(command.clone(), made("man/man1")?)?;
    let name = command.get_name().to_owned();
    for (shell, dir, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
        (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
    ] {
        clap_complete::generate(shell, &mut command, &name, &mut fs::File::create(made(dir)?.join(file))?);
    }
    Ok(())
}

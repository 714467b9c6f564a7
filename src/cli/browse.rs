//! `cryptfs ls` and `cryptfs cat`.

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use names::Escaped;
use rustix::fs::FileType;
use transfer::{Row, Source};
use vault::Attr;

use super::exit;
use super::moving::{explain, open_tree};
use super::secret::Secret;
use super::target::Target;
use super::terminal::tell;

/// List a directory of a vault without mounting it
#[derive(clap::Args)]
pub struct Ls {
    vault: PathBuf,
    /// The directory or file in the vault [default: the top]
    path: Option<PathBuf>,
    /// Show the mode, owner, group, size and time of each entry
    #[arg(short, long)]
    long: bool,
    /// List everything below, one path a line
    #[arg(short = 'R', long)]
    recursive: bool,
    #[command(flatten)]
    secret: Secret,
}

impl Ls {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        let tree = open_tree(&target, &target.vault()?, &self.secret, false)?;
        let (rows, problems) = explain(&target, transfer::list(&tree, &self.path.unwrap_or_default(), self.recursive))?;
        let mut out = BufWriter::new(std::io::stdout().lock());
        for row in &rows {
            if self.long {
                writeln!(out, "{}", long_line(row))
            } else {
                writeln!(out, "{}", Escaped::path(&row.path))
            }?;
        }
        out.flush()?;
        problems.iter().for_each(tell);
        let code = if problems.iter().any(|problem| problem.cause.is_damage()) { exit::DAMAGE } else { 1 };
        if problems.is_empty() { Ok(()) } else { Err(exit::with(code, "")) }
    }
}

fn long_line(Row { path, attr, target }: &Row) -> String {
    const YEAR_10000: u64 = 253_402_300_800;
    let time = match u64::try_from(attr.mtime.tv_sec) {
        Ok(seconds @ ..YEAR_10000) => {
            humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
        }
        _ => format!("@{}", attr.mtime.tv_sec),
    };
    let target = target.as_ref().map(|target| format!(" -> {}", Escaped(target))).unwrap_or_default();
    let Attr { uid, gid, size, .. } = attr;
    format!("{} {uid:>5} {gid:>5} {:>12} {time:>20} {}{target}", mode_letters(attr), size.0, Escaped::path(path))
}

fn mode_letters(attr: &Attr) -> String {
    let mut letters = String::from(match attr.kind {
        FileType::Directory => 'd',
        FileType::Symlink => 'l',
        FileType::Fifo => 'p',
        FileType::Socket => 's',
        FileType::CharacterDevice => 'c',
        FileType::BlockDevice => 'b',
        _ => '-',
    });
    let has = |bit: u32| attr.mode.bits() & bit != 0;
    for (shift, special, letter) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        letters.push(if has(4 << shift) { 'r' } else { '-' });
        letters.push(if has(2 << shift) { 'w' } else { '-' });
        letters.push(match (has(special), has(1 << shift)) {
            (true, true) => letter,
            (true, false) => letter.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        });
    }
    letters
}

/// Print a file of a vault without mounting it
#[derive(clap::Args)]
pub struct Cat {
    vault: PathBuf,
    /// The file in the vault
    path: PathBuf,
    #[command(flatten)]
    secret: Secret,
}

impl Cat {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        let tree = open_tree(&target, &target.vault()?, &self.secret, false)?;
        let (source, mut out) = (explain(&target, Source::open(&tree, &self.path))?, std::io::stdout().lock());
        source.note().inspect(|note| tell(note));
        explain(&target, source.write_to(&mut out))??;
        Ok(out.flush()?)
    }
}

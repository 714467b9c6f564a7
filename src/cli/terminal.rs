//! Talking to the person at the terminal.

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::path::Path;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use names::Escaped;

/// A message on standard error. Standard output is for results alone.
pub fn tell(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "{message}");
}

/// A result on standard output. Unlike `println!`, a closed pipe is an error and not a panic.
pub fn print(result: impl Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{result}")?)
}

pub fn print_json(result: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(result)?)
}

pub fn is_interactive() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

/// No, unless a person says yes.
pub fn confirm(question: impl Display) -> Result<bool> {
    if !is_interactive() {
        return Ok(false);
    }
    write!(std::io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

pub fn shown(path: &Path) -> String {
    Escaped::path(path).to_string()
}

/// A path in a command that the user may paste into a shell.
pub fn quoted(path: &Path) -> String {
    let text = shown(path);
    match path.to_str() {
        Some(plain) if plain == text => shlex::try_quote(plain).map_or(text.clone(), Into::into),
        _ => format!("$'{}'", path.as_os_str().as_encoded_bytes().escape_ascii()),
    }
}

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A bar that counts bytes. `total` is asked for only where there is a terminal to show it on.
pub fn progress_bar(verb: &'static str, total: impl FnOnce() -> u64) -> ProgressBar {
    if !std::io::stderr().is_terminal() {
        return ProgressBar::hidden();
    }
    let style =
        ProgressStyle::with_template("{msg} [{bar:30}] {bytes}/{total_bytes}, {eta} left").expect("a valid template");
    ProgressBar::new(total())
        .with_style(style.progress_chars("=> "))
        .with_message(verb)
        .with_finish(indicatif::ProgressFinish::AndClear)
}

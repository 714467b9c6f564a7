//! What the commands that move data share: the progress bar, and telling how it went.

use anyhow::Result;
use indicatif::{HumanBytes, ProgressBar};
use parking_lot::RwLock;
use transfer::{Error, OnProgress, Progress, Stage, Summary};
use vault::{Tree, TreeOptions, Vault};

use super::exit;
use super::secret::Secret;
use super::target::Target;
use super::terminal::{count, progress_bar, tell};

pub fn open_tree(target: &Target, vault: &Vault, secret: &Secret, writable: bool) -> Result<Tree> {
    target.explain(vault.tree(secret.open(target)?.key, TreeOptions { writable, outside_changes: false }))
}

/// Names each entry that failed, and chooses the exit code.
pub fn explain<T>(target: &Target, result: Result<T, Error>) -> Result<T> {
    target.explain(result.map_err(|error| {
        error.problems().iter().for_each(tell);
        match error {
            Error::Vault(error) => error.into(),
            error if error.is_damage() => exit::with(exit::DAMAGE, error),
            error => anyhow::Error::from(error),
        }
    }))
}

/// Runs `work` under a progress bar, and sums it up. The verbs are as in "Copying" and "Copied".
pub fn watch(
    target: &Target,
    (doing, done): (&'static str, &str),
    work: impl FnOnce(OnProgress) -> Result<Summary, Error>,
) -> Result<()> {
    let bar = RwLock::new(ProgressBar::hidden());
    let result = work(&|progress| match progress {
        Progress::Begun { stage, bytes } => {
            bar.read().finish_and_clear();
            *bar.write() = progress_bar(if stage == Stage::Checking { "Checking" } else { doing }, || bytes);
        }
        Progress::Advanced { bytes } => bar.read().inc(bytes),
        Progress::Committed => bar.read().finish_and_clear(),
        Progress::Noted(note) => bar.read().suspend(|| tell(note)),
    });
    drop(bar);
    let summary = explain(target, result)?;
    tell(format_args!("{done} {}, {}.", count(summary.files as usize, "file"), HumanBytes(summary.bytes)));
    if summary.already_there > 0 {
        tell(format_args!("Already there with the same contents: {}.", count(summary.already_there as usize, "file")));
    }
    if summary.owners_changed > 0 {
        let items = count(summary.owners_changed as usize, "item");
        tell(format_args!("The owner or group of {items} could not be kept, and is now yours."));
    }
    Ok(())
}

//! `cryptfs check`.

use std::path::PathBuf;

use anyhow::Result;
use vault::{Finding, Problem, Report, TreeOptions};

use super::exit;
use super::secret::Secret;
use super::target::Target;
use super::terminal::{count, print, print_json, progress_bar, quoted, tell};

/// Read every file of an unmounted vault and name what is damaged
#[derive(clap::Args)]
pub struct Check {
    vault: PathBuf,
    /// Make damaged files readable: every page that authenticates is kept, and the rest become zeros
    #[arg(long)]
    repair: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    secret: Secret,
}

impl Check {
    pub fn run(self) -> Result<()> {
        let target = Target::find(&self.vault)?;
        // A file that is being written looks damaged, so even a plain check needs the vault to itself.
        let vault = target.exclusive_vault()?;
        let key = self.secret.open(&target)?.key;
        if !key.suite().layout().is_sealed() {
            tell(format_args!("The suite {} cannot detect damage to contents. Only names are checked.", key.suite()));
        }
        crate::sys::raise_descriptor_limit();
        let tree = target.explain(vault.tree(key, TreeOptions { writable: self.repair, outside_changes: false }))?;
        let bar = progress_bar("Checking", || tree.total_size());
        let report = target.explain(tree.check(&|bytes| bar.inc(bytes)))?;
        drop(bar);
        target.explain(tree.close().finish())?;
        if self.json {
            print_json(&report)?
        } else {
            self.describe(&report, &target)?
        }
        let other_keys = target.explain(vault.keys())?.len() - 1;
        if other_keys > 0 {
            tell(format_args!(
                "Not checked: the files of {}. Run this again with each.",
                count(other_keys, "other key")
            ));
        }
        if report.findings.is_empty() { Ok(()) } else { Err(exit::with(exit::DAMAGE, "")) }
    }

    fn describe(&self, report: &Report, target: &Target) -> Result<()> {
        let mended = if self.repair { "now mended" } else { "the next mount mends it" };
        report
            .interrupted
            .iter()
            .try_for_each(|path| print(format_args!("{path}: a crash interrupted a change; {mended}")))?;
        report.findings.iter().try_for_each(|finding| print(line(finding)))?;
        let (found, repaired) =
            (report.findings.len(), report.findings.iter().filter(|finding| finding.repaired).count());
        let checked =
            format!("Checked {} in {}", indicatif::HumanBytes(report.bytes), count(report.entries as usize, "item"));
        match (found, self.repair) {
            (0, _) => print(format_args!("{checked}: no damage.")),
            (_, true) => print(format_args!("{checked}: {}, {repaired} repaired.", count(found, "problem"))),
            (_, false) => {
                let advice = format!(
                    "Restore from a backup, or keep what is left with `cryptfs check --repair {}`",
                    quoted(&target.path)
                );
                let is_repairable = |finding: &Finding| {
                    matches!(finding.problem, Problem::DamagedFile { .. } | Problem::DamagedAttributes { .. })
                };
                let advice =
                    if report.findings.iter().any(is_repairable) { format!(" {advice}.") } else { String::new() };
                print(format_args!("{checked}: {}.{advice}", count(found, "problem")))
            }
        }
    }
}

fn line(finding: &Finding) -> String {
    let what = match &finding.problem {
        Problem::DamagedFile { lost, end_lost, size } => {
            let mut parts: Vec<_> =
                lost.iter().map(|(start, end)| format!("bytes {start} to {} are lost", end - 1)).collect();
            parts.extend(end_lost.then(|| format!("anything from byte {size} on is lost")));
            format!("damaged file: {}", parts.join(", "))
        }
        Problem::DamagedSymlink => "the symlink's target is damaged; delete it and make it again".into(),
        Problem::DamagedAttributes { count: damaged } => format!("{} damaged", count(*damaged, "extended attribute")),
        Problem::UndecryptableName { name } => {
            format!("holds the undecryptable entry {name}; restore its name or move it out of the store")
        }
        Problem::Stray => "stray entry in the vault's directory, not encrypted; move it away".into(),
        Problem::DamagedSlot { error } => error.clone(),
        Problem::Unreadable { error } => format!("cannot be read: {error}"),
    };
    format!("{}: {what}{}", finding.path, if finding.repaired { " (repaired)" } else { "" })
}

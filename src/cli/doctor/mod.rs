//! `cryptfs doctor`.

mod machine;
mod store;
mod swap;

use std::path::PathBuf;

use anyhow::Result;

use super::exit;
use super::target::Target;
use super::terminal::{print, shown};

/// Check this machine, and the file system under a vault, and say what to do about each problem
#[derive(clap::Args)]
pub struct Doctor {
    /// A vault, or the directory where you mean to create one
    vault: Option<PathBuf>,
}

/// Each but `Fine` says what is wrong and what to do.
enum Verdict {
    Fine,
    Warning(String),
    /// cryptfs cannot work.
    Fatal(String),
}

impl Verdict {
    fn warning_unless(is_fine: bool, advice: &str) -> Self {
        if is_fine { Self::Fine } else { Self::Warning(advice.into()) }
    }
}

type Finding = (&'static str, Verdict);

impl Doctor {
    pub fn run(self) -> Result<()> {
        let mut can_work = report("This machine", machine::examine())?;
        if let Some(path) = &self.vault {
            let target = Target::find(path)?;
            can_work &= report(&format!("The file system under {}", shown(&target.path)), store::examine(&target)?)?;
        }
        if !can_work {
            return Err(exit::with(1, "cryptfs cannot work here until what is marked FAIL is put right"));
        }
        Ok(())
    }
}

/// Returns whether cryptfs can work.
fn report(subject: &str, findings: Vec<Finding>) -> Result<bool> {
    print(format_args!("{subject}:"))?;
    for (topic, verdict) in &findings {
        match verdict {
            Verdict::Fine => print(format_args!("  ok    {topic}")),
            Verdict::Warning(advice) => print(format_args!("  warn  {topic}: {advice}.")),
            Verdict::Fatal(advice) => print(format_args!("  FAIL  {topic}: {advice}.")),
        }?;
    }
    Ok(!findings.iter().any(|(_, verdict)| matches!(verdict, Verdict::Fatal(_))))
}

//! Checking and repairing a tree without a mount.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::path::Path;

use names::{BackingName, Escaped};
use page_cache::Mend;
use parking_lot::Mutex;
use rustix::fs::{FileType, Mode};
use serde::Serialize;

use crate::layout::{targets_name, tree_name};
use crate::{DATA_DIR, Dir, Error, Fault, Listed, Result, Tree, Visit, sys};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Problem {
    /// `lost` holds half-open byte ranges. With `end_lost`, the file may have been longer than `size`.
    DamagedFile {
        lost: Vec<(u64, u64)>,
        end_lost: bool,
        size: u64,
    },
    DamagedSymlink,
    DamagedAttributes {
        count: usize,
    },
    /// In the directory at the path.
    UndecryptableName {
        name: String,
    },
    /// The path is relative to the vault's directory.
    Stray,
    DamagedSlot {
        error: String,
    },
    Unreadable {
        error: String,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    /// Escaped for a terminal.
    pub path: String,
    #[serde(flatten)]
    pub problem: Problem,
    pub repaired: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub entries: u64,
    pub bytes: u64,
    pub findings: Vec<Finding>,
    /// Files that a crash left to be mended. That is not damage.
    pub interrupted: Vec<String>,
}

struct Checker<'a> {
    tree: &'a Tree,
    report: Mutex<Report>,
    linked_inodes: Mutex<HashSet<u64>>,
    used_targets: Mutex<HashSet<BackingName>>,
    progress: &'a (dyn Fn(u64) + Sync),
}

impl Tree {
    /// The plain size of all files, for a progress bar.
    pub fn total_size(&self) -> u64 {
        let total = Mutex::new(0u64);
        self.walk(&|_, visit| {
            if let Visit::Entry { dir, listed } = visit
                && listed.kind.is_file()
                && let Ok(attr) = dir.entry(&listed.backing).attr()
            {
                let mut total = total.lock();
                *total = total.saturating_add(attr.size.0);
            }
        });
        total.into_inner()
    }

    /// Reads everything, and repairs what it can if the tree is writable. `progress` gets the size of each file.
    pub fn check(&self, progress: &(dyn Fn(u64) + Sync)) -> Result<Report, Error> {
        let (report, linked_inodes, used_targets) = Default::default();
        let checker = Checker { tree: self, report, linked_inodes, used_targets, progress };
        checker.check_top()?;
        self.walk(&|path, visit| {
            let unreadable =
                |fault: Fault| checker.found(path, Problem::Unreadable { error: fault.to_string() }, false);
            match visit {
                Visit::Entry { dir, listed } => checker.check_entry(path, dir, listed).unwrap_or_else(unreadable),
                Visit::Foreign(name) => {
                    checker.found(path, Problem::UndecryptableName { name: name.to_string() }, false)
                }
                Visit::Unlisted(fault) => unreadable(fault),
            }
        });
        let mut report = checker.report.into_inner();
        report.findings.sort();
        report.interrupted.sort();
        let saw_everything =
            !report.findings.iter().any(|finding| matches!(finding.problem, Problem::Unreadable { .. }));
        if self.options.writable && saw_everything {
            self.finish_recovery()?;
        }
        // Whatever is still damaged or hidden may be a symlink that needs one.
        if self.options.writable && report.findings.iter().all(|finding| finding.repaired) {
            self.discard_targets_except(&checker.used_targets.into_inner())?;
        }
        Ok(report)
    }
}

fn shown(path: &Path) -> String {
    if path.as_os_str().is_empty() { ".".into() } else { Escaped::path(path).to_string() }
}

impl Checker<'_> {
    fn found(&self, path: &Path, problem: Problem, repaired: bool) {
        self.report.lock().findings.push(Finding { path: shown(path), problem, repaired });
    }

    fn check_top(&self) -> Result<(), Error> {
        let vault = &self.tree.vault;
        let stray =
            |path: String| self.report.lock().findings.push(Finding { path, problem: Problem::Stray, repaired: false });
        vault.strays()?.iter().for_each(|name| stray(name.to_string()));
        let expected: HashSet<_> =
            vault.keys()?.into_iter().flat_map(|key| [tree_name(key), targets_name(key)]).collect();
        for name in sys::names_in(vault.data_dir()?)?.iter().filter(|name| !expected.contains(name)) {
            stray(format!("{}/{name}", DATA_DIR.to_string_lossy()));
        }
        let keyring = vault.keyring()?;
        let missing = keyring.slots().next().is_none().then_some(Error::NoSlots);
        for error in keyring.slots().filter_map(|(_, slot)| slot.err()).chain(missing) {
            self.found(Path::new("cryptfs.meta"), Problem::DamagedSlot { error: error.to_string() }, false);
        }
        Ok(())
    }

    fn check_entry(&self, path: &Path, dir: Dir, listed: &Listed) -> Result<()> {
        let entry = dir.entry(&listed.backing);
        let attr = entry.attr()?;
        self.report.lock().entries += 1;
        let seen = !attr.kind.is_dir() && attr.nlink > 1 && !self.linked_inodes.lock().insert(attr.ino);
        match attr.kind {
            FileType::RegularFile => {
                let checked = if seen { Ok(()) } else { self.check_file(path, dir, listed, &entry.open_file(false)?) };
                (self.progress)(attr.size.0);
                checked?;
            }
            FileType::Symlink => match entry.target() {
                Err(Fault::DamagedTarget) => self.found(path, Problem::DamagedSymlink, false),
                target => self.used_targets.lock().extend(target.and(entry.target_side_file())?),
            },
            _ => {}
        }
        let damaged = if seen { Vec::new() } else { entry.attributes()?.damaged };
        if !damaged.is_empty() {
            let remove = |name: &Vec<u8>| entry.insisting(Mode::WUSR, || entry.raw_remove(name));
            let repaired = self.tree.options.writable && damaged.iter().try_for_each(remove).is_ok();
            self.found(path, Problem::DamagedAttributes { count: damaged.len() }, repaired);
        }
        Ok(())
    }

    fn check_file(&self, path: &Path, dir: Dir, listed: &Listed, file: &OwnedFd) -> Result<()> {
        let (tree, place) = (self.tree, Some((dir.fd, &listed.backing)));
        let survey = tree.survey(file)?;
        {
            let mut report = self.report.lock();
            report.bytes = report.bytes.saturating_add(survey.size().0);
        }
        let interrupted = tree.is_recovering() && !survey.has_garbage();
        let repair = tree.options.writable && survey.needs(Mend::Repair);
        let repaired = repair.then(|| tree.mend(file, place, Mend::Repair));
        if !survey.is_sound() && interrupted {
            self.report.lock().interrupted.push(shown(path));
        } else if !survey.is_sound() {
            let lost = survey.lost().into_iter().map(|range| (range.start.0, range.end.0)).collect();
            let problem = Problem::DamagedFile { lost, end_lost: !survey.has_sound_end(), size: survey.size().0 };
            self.found(path, problem, matches!(repaired, Some(Ok(_))));
        }
        repaired.transpose().map(drop)
    }
}

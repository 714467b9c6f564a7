//! Whether programs' memory can reach a disk in the clear.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{major, minor};

use super::Verdict;
use crate::cli::terminal::shown;

pub fn examine() -> Verdict {
    // A kernel without swap has no such file.
    let table = fs::read_to_string("/proc/swaps").unwrap_or_default();
    let areas = table.lines().skip(1).filter_map(|line| line.split_whitespace().next());
    let exposed = areas
        .map(|area| PathBuf::from(area.replace("\\040", " ")))
        .filter(|area| !device_of(area).is_some_and(|device| is_safe(&device)));
    let names: Vec<_> = exposed.map(|area| shown(&area)).collect();
    let advice = format!(
        "{} is not encrypted, so what programs read from a vault can reach the disk, as can keys when you hibernate. \
         Put swap on dm-crypt (see crypttab(5)) or zram, or turn it off with `swapoff -a`",
        names.join(", ")
    );
    Verdict::warning_unless(names.is_empty(), &advice)
}

/// The sysfs directory of a block device, or of the one that holds a file.
fn device_of(area: &Path) -> Option<PathBuf> {
    let found = fs::metadata(area).ok()?;
    let mut number = if found.file_type().is_block_device() { found.rdev() } else { found.dev() };
    // btrfs gives its files the number of no real device.
    if major(number) == 0 {
        let source = Command::new("findmnt").args(["-nvo", "SOURCE", "--target"]).arg(area).output().ok()?.stdout;
        number = fs::metadata(String::from_utf8(source).ok()?.trim()).ok()?.rdev();
    }
    fs::canonicalize(format!("/sys/dev/block/{}:{}", major(number), minor(number))).ok()
}

/// zram, dm-crypt, or something built on nothing else, such as LVM on LUKS.
fn is_safe(device: &Path) -> bool {
    let uuid = fs::read_to_string(device.join("dm/uuid")).unwrap_or_default();
    let encrypts = uuid.strip_prefix("CRYPT-").is_some_and(|kind| !kind.starts_with("INTEGRITY"));
    let is_zram = device.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"zram"));
    let below: Vec<_> = fs::read_dir(device.join("slaves")).into_iter().flatten().flatten().collect();
    encrypts || is_zram || (!below.is_empty() && below.iter().all(|lower| is_safe(&lower.path())))
}

use std::fs::File;
use std::path::Path;

use anyhow::Result;

/// Changes one byte in every page of a file, through a shared mapping.
pub fn touch_every_page(path: &Path) -> Result<()> {
    let file = File::options().read(true).write(true).open(path)?;
    // SAFETY: the file lies in a scratch directory that nothing else uses.
    let mut mapping = unsafe { memmap2::MmapMut::map_mut(&file) }?;
    mapping.iter_mut().step_by(4096).for_each(|byte| *byte ^= 1);
    Ok(mapping.flush()?)
}

//! How busy the machine is at this instant.

use std::fs::File;
use std::os::unix::fs::FileExt;

pub struct Load {
    pub processors: usize,
    averages: File,
}

impl Load {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { processors: std::thread::available_parallelism()?.get(), averages: File::open("/proc/loadavg")? })
    }

    /// How many threads want a processor, this one included.
    pub fn runnable(&self) -> usize {
        let mut text = [0; 64];
        let len = self.averages.read_at(&mut text, 0).unwrap_or(0);
        let field = std::str::from_utf8(&text[..len]).ok().and_then(|text| text.split([' ', '/']).nth(3));
        field.and_then(|count| count.parse().ok()).unwrap_or(usize::MAX)
    }

    /// Whether a processor would be idle with the caller and this thread on one.
    pub fn has_room(&self) -> bool {
        self.runnable() <= self.processors
    }
}

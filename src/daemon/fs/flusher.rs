//! Finishing a request after the kernel has written back and dropped some pages.
//!
//! That cannot be waited for inside the request: the writes need a thread to serve them, and the locks that it holds.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};

use super::{Mount, Pages};

type Job = (Pages, Box<dyn FnOnce(&Arc<Mount>) + Send>);

pub struct Flusher(Sender<Job>);

impl Flusher {
    /// The thread starts here, since a request's thread would pass on its priority and the ids that it acts as.
    pub fn new(mount: Weak<Mount>) -> Self {
        let (jobs, queue) = channel::<Job>();
        std::thread::spawn(move || {
            for (pages, finish) in queue {
                let Some(mount) = mount.upgrade() else { return };
                mount.kernel().forget_pages(pages);
                finish(&mount);
            }
        });
        Self(jobs)
    }

    pub fn after_flushing(&self, pages: Pages, finish: impl FnOnce(&Arc<Mount>) + Send + 'static) {
        // Without the thread, the dropped reply answers `EIO`.
        let _ = self.0.send((pages, Box::new(finish)));
    }
}

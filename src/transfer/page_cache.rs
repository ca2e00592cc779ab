//! Gives back the page cache during a prefetch for later use, a fixed number of blocks behind its writes.
//!
//! So the prefetch waits for the disk, its memory does not grow with the model, and it pushes out no pages of a server
//! that is running. Using the same pages again is also much faster on a virtual machine whose host takes idle ones
//! away. A file with a published hash releases a block only once that block has been hashed.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mega_cache::Entry;

use crate::base::runtime::locked;
use crate::file::SourceFile;

/// Enough blocks on their way to the disk to keep several NVMe drives busy.
const BLOCKS_BEHIND: usize = 32;
/// A block that is on disk already leaves the page cache well within this time.
const SLOW_RELEASE: Duration = Duration::from_millis(10);

/// Takes blocks out of the page cache, oldest first.
#[derive(Default)]
pub(crate) struct PageCacheReleaser {
    /// The blocks that were released last, and are still in the page cache.
    recent: Mutex<VecDeque<(Arc<Entry>, usize)>>,
}

impl PageCacheReleaser {
    /// Adds a block that is not needed in memory any more, and waits until the oldest one has left the page cache.
    pub(super) fn release(&self, file: &SourceFile, block: usize) {
        let Some(entry) = file.entry() else { return };
        let oldest = {
            let mut recent = locked(&self.recent);
            recent.push_back((entry, block));
            if recent.len() > BLOCKS_BEHIND { recent.pop_front() } else { None }
        };
        let Some((entry, block)) = oldest else { return };
        let began = Instant::now();
        file.context.reporter.meters.disk_writes.time(0, || entry.page_out(block));
        if began.elapsed() > SLOW_RELEASE {
            // The disk is the limit, so more requests would only take more memory.
            file.context.client.link().hold_back();
        }
    }
}

//! A prefetch for later gives back the page cache as it goes, a fixed number of blocks behind its writes.
//!
//! So the fetch waits for the disk, its memory does not grow with the model, and it pushes out no pages of a server that
//! is running. Using the same pages again is also much faster on a virtual machine whose host takes idle ones away.
//! A file with a published hash gives a block back only once that has been hashed.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mega_cache::Entry;

use super::SourceFile;
use crate::base::runtime::locked;

/// Enough blocks on their way to keep several NVMe drives busy.
const LENGTH: usize = 32;
/// A block that is on disk already leaves the page cache well within this.
const PROMPT: Duration = Duration::from_millis(10);

/// The blocks that were written last, oldest first.
#[derive(Default)]
pub(crate) struct Trail(Mutex<VecDeque<(Arc<Entry>, usize)>>);

impl Trail {
    /// Adds a block that is no longer needed in memory, and waits until the oldest has left it.
    pub(super) fn add(&self, file: &SourceFile, block: usize) {
        let Some(entry) = file.entry() else { return };
        let oldest = {
            let mut blocks = locked(&self.0);
            blocks.push_back((entry, block));
            if blocks.len() > LENGTH { blocks.pop_front() } else { None }
        };
        if let Some((entry, block)) = oldest {
            let began = Instant::now();
            file.context.reporter.meters.disk_writes.time(0, || entry.page_out(block));
            (began.elapsed() > PROMPT).then(|| file.context.client.link().hold_back());
        }
    }
}

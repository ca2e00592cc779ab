//! [`Job`]: one block on its way through a transfer.
//!
//! A job is moved, never shared: whichever queue, reader or request has it is the only one that can write to its
//! targets.

use std::ops::Range;
use std::sync::Arc;

use mega_cache::block_range;
use tokio::sync::mpsc::UnboundedSender;

use super::page_cache::PageCacheReleaser;
use crate::backend::nogds::DirectRead;
use crate::file::SourceFile;
use crate::memory::target::Target;
use crate::memory::upload::GpuUploader;

/// After the cache has failed a job this often, the job bypasses it.
pub(super) const MAX_CACHE_FAILURES: u8 = 3;

/// Where bytes came from, for the statistics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ServedBy {
    Cache,
    /// The store, or the local file.
    Source,
}

/// One block of a file, and the memory that wants parts of it.
pub(crate) struct Job {
    pub file: Arc<SourceFile>,
    /// The position of the file among those of the transfer.
    pub file_index: usize,
    pub block: usize,
    /// In file order, without overlaps. Empty if only the cache wants the block.
    pub targets: Vec<Target>,
    /// The way to the targets, if they are on a GPU.
    pub uploader: Option<Arc<GpuUploader>>,
    /// The bytes that it has yet to add to the progress.
    pub progress_bytes: u64,
    /// How often the cache has had the block damaged, or held by a process that has stopped.
    pub cache_failures: u8,
    /// How often the block has arrived from the store and failed its check.
    pub mismatches: u8,
    /// How many of the routes to its bytes have been tried or passed over. See `network/route.rs`.
    pub routes_tried: u8,
    /// Whether the cache had the block, but damaged.
    pub is_repair: bool,
    /// Whether the block is first to be built from other files in the cache.
    pub needs_building: bool,
    /// Whether its targets are read from the cache one by one, without the rest of the block.
    pub is_sparse: bool,
    /// The read that has already brought the block into its reader's scratch buffer, if there was one.
    pub finished_read: Option<DirectRead>,
    /// Where the job goes when it is finished, if its file is being hashed from front to back.
    pub ordered_hasher: Option<UnboundedSender<Job>>,
    /// What takes the block out of the page cache after that.
    pub page_releaser: Option<Arc<PageCacheReleaser>>,
}

impl Job {
    /// A job that only caches `block`, and counts no progress.
    pub fn new(file: &Arc<SourceFile>, file_index: usize, block: usize) -> Self {
        Self {
            file: file.clone(),
            file_index,
            block,
            targets: Vec::new(),
            uploader: None,
            progress_bytes: 0,
            cache_failures: 0,
            mismatches: 0,
            routes_tried: 0,
            is_repair: false,
            needs_building: false,
            is_sparse: false,
            finished_read: None,
            ordered_hasher: None,
            page_releaser: None,
        }
    }

    /// Where the block lies in its file.
    pub fn range(&self) -> Range<u64> {
        block_range(self.file.size, self.block)
    }

    /// Adds `bytes` to the progress, or fewer if the job has no more to add.
    pub fn report_progress(&mut self, bytes: u64, from: ServedBy) {
        let bytes = bytes.min(self.progress_bytes);
        self.progress_bytes -= bytes;
        let reporter = &self.file.context.reporter;
        reporter.add_done(bytes);
        if from == ServedBy::Cache {
            reporter.add_from_cache(bytes);
        }
    }

    /// Ends a job whose targets have their bytes. If its file is being hashed, the hasher keeps it until its turn.
    pub fn finish(mut self, from: ServedBy) {
        self.report_progress(self.progress_bytes, from);
        if self.is_repair && from == ServedBy::Source {
            self.file.context.reporter.add_repair();
        }
        match self.ordered_hasher.take() {
            // A hasher that has stopped has reported why.
            Some(hasher) => _ = hasher.send(self),
            None => self.release_pages(),
        }
    }

    /// Drops the job, and lets its block leave the page cache if the plan asks for that. This may wait for the disk.
    pub fn release_pages(self) {
        if let Some(releaser) = &self.page_releaser {
            releaser.release(&self.file, self.block);
        }
    }
}

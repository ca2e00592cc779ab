//! What is wanted of a file, block by block.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, block_range, blocks_of};
use tokio::sync::mpsc::UnboundedSender;

use super::{SourceFile, Trail};
use crate::backend::nogds::Direct;
use crate::memory::target::Target;
use crate::memory::upload::Uplink;

pub(crate) struct Plan {
    pub(super) file: Arc<SourceFile>,
    pub(super) jobs: BTreeMap<usize, Job>,
}

/// One block, and the memory that wants parts of it.
pub(super) struct Job {
    pub file: Arc<SourceFile>,
    /// The place of its plan in the transfer.
    pub lane: usize,
    pub block: usize,
    /// In file order, and apart.
    pub targets: Vec<Target>,
    /// The way to them, if they are on a GPU.
    pub uplink: Option<Arc<Uplink>>,
    /// Wanted bytes that progress has yet to count.
    pub uncounted: u64,
    /// How often the cache has let this job down.
    pub setbacks: u8,
    /// How often it has arrived and failed its check.
    pub mismatches: u8,
    /// Whether the cache had it, damaged.
    pub is_repair: bool,
    /// Whether it is to be made from other files in the cache.
    pub has_donors: bool,
    /// The read that has brought its bytes into its reader's buffer.
    pub in_scratch: Option<Direct>,
    /// Where it goes when it is done, if the file is being hashed.
    pub hasher: Option<UnboundedSender<Job>>,
    /// Where its block goes after that, to leave the page cache.
    pub trail: Option<Arc<Trail>>,
}

impl Plan {
    pub fn new(file: &Arc<SourceFile>) -> Self {
        Self { file: file.clone(), jobs: BTreeMap::new() }
    }

    /// All of the file, for the cache.
    pub fn whole(file: &Arc<SourceFile>) -> Self {
        let mut plan = Self::new(file);
        plan.add(0..file.size);
        plan
    }

    /// Fills `targets`, which are in file order and apart. `uplink` is the way to their GPU, if they are on one.
    pub fn into_memory(file: &Arc<SourceFile>, targets: Vec<Target>, uplink: Option<Arc<Uplink>>) -> Self {
        let mut plan = Self::new(file);
        for Target { offset, mut window } in targets {
            plan.add_each(offset..offset + window.len() as u64, |job, offset, len| {
                job.targets.push(Target { offset, window: window.take(len as usize) });
                job.uplink.clone_from(&uplink);
            });
        }
        plan
    }

    /// Adds `range`, to be cached.
    pub fn add(&mut self, range: Range<u64>) {
        self.add_each(range, |_, _, _| {});
    }

    /// The same, without counting towards progress.
    pub fn keep(&mut self, range: Range<u64>) {
        for block in blocks_of(&range) {
            self.jobs.entry(block).or_insert_with(|| Job::new(&self.file, block));
        }
    }

    fn add_each(&mut self, range: Range<u64>, mut add_part: impl FnMut(&mut Job, u64, u64)) {
        let mut offset = range.start;
        while offset < range.end {
            let block = (offset / BLOCK_SIZE) as usize;
            let len = block_range(range.end, block).end - offset;
            let job = self.jobs.entry(block).or_insert_with(|| Job::new(&self.file, block));
            add_part(job, offset, len);
            job.uncounted += len;
            offset += len;
        }
    }

    /// Leaves this plan out of progress and statistics.
    pub fn quietly(mut self) -> Self {
        self.jobs.values_mut().for_each(|job| job.uncounted = 0);
        self
    }

    /// Sends the blocks that it writes, or reads from the disk, down `trail`. Those in the page cache may be in use.
    pub fn leaving(mut self, trail: Option<&Arc<Trail>>) -> Self {
        for job in self.jobs.values_mut() {
            job.trail = trail.cloned();
        }
        self
    }
}

impl Job {
    pub fn new(file: &Arc<SourceFile>, block: usize) -> Self {
        Self {
            file: file.clone(),
            lane: 0,
            block,
            targets: Vec::new(),
            uplink: None,
            uncounted: 0,
            setbacks: 0,
            mismatches: 0,
            is_repair: false,
            has_donors: false,
            in_scratch: None,
            hasher: None,
            trail: None,
        }
    }

    pub fn range(&self) -> Range<u64> {
        block_range(self.file.size, self.block)
    }

    /// Reports up to `bytes` more as done.
    pub fn count(&mut self, bytes: u64, from_cache: bool) {
        let (bytes, context) = (bytes.min(self.uncounted), &self.file.context);
        self.uncounted -= bytes;
        context.reporter.add_done(bytes);
        if from_cache {
            context.reporter.add_from_cache(bytes);
        }
    }

    pub fn finish(mut self, from_cache: bool) {
        self.count(u64::MAX, from_cache);
        if self.is_repair && !from_cache {
            self.file.context.reporter.add_repair();
        }
        match self.hasher.take() {
            // A hasher that has stopped has said why.
            Some(hasher) => _ = hasher.send(self),
            None => self.release(),
        }
    }

    /// Says that nothing more will read its block. This may wait for the disk.
    pub fn release(self) {
        self.trail.inspect(|trail| trail.add(&self.file, self.block));
    }
}

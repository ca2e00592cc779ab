//! One request for a run of blocks.
//!
//! Each piece of the reply is hashed, written to the cache and copied to its targets as it arrives, so a request holds
//! no more memory than its connection does. A block that fails its check is emptied in the cache, and its job is given
//! back to be fetched again, which overwrites its targets.
//!
//! On a [route](super::route) other than the file's own object, `decode.rs` supplies the pieces.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{Crc, Writer};

use super::route::Route;
use crate::Result;
use crate::base::ranges::length;
use crate::base::sha256::PairedHasher;
use crate::file::{BlockCheck, BlockHasher, MAX_TRIES, SourceFile};
use crate::format::encoding::TILE;
use crate::format::manifest::Hash;
use crate::memory::target::scatter_non_temporal;
use crate::memory::upload::PendingUpload;
use crate::transfer::goal::Goal;
use crate::transfer::job::{Job, ServedBy};

/// A request for some blocks of one remote file.
pub(crate) struct RangeRequest {
    file: Arc<SourceFile>,
    goal: Goal,
    route: Route,
    /// Whether the reply is read from the file's first byte. There may then be gaps between the blocks.
    one_stream: bool,
    /// The blocks that have yet to arrive in full, in file order.
    blocks: VecDeque<IncomingBlock>,
    /// The jobs whose blocks have failed their check, or cannot be had by this route.
    rejected: Vec<Job>,
    /// The size of the blocks that have been finished.
    finished_bytes: u64,
}

/// A block that is arriving.
struct IncomingBlock {
    job: Job,
    /// `None` if the block bypasses the cache.
    writer: Option<Box<Writer>>,
    /// The offset in the file of the next byte that it needs.
    offset: u64,
    /// Bytes for a GPU that wait for more, to be sent together.
    unsent: Option<PendingUpload>,
    /// The hash of its bytes so far, if it has yet to be compared with a manifest.
    sha256: Option<PairedHasher>,
    /// Its share of the store's checksum of the file.
    hasher: Option<BlockHasher>,
    /// The CRC of its bytes so far, if the verifier wants it and there is no writer to compute it.
    crc: Option<Crc>,
}

impl RangeRequest {
    pub(super) fn new(file: &Arc<SourceFile>, goal: Goal, route: Route, one_stream: bool) -> Self {
        Self {
            file: file.clone(),
            goal,
            route,
            one_stream,
            blocks: VecDeque::new(),
            rejected: Vec::new(),
            finished_bytes: 0,
        }
    }

    pub(super) fn file(&self) -> &Arc<SourceFile> {
        &self.file
    }

    pub fn route(&self) -> Route {
        self.route
    }

    pub(super) fn finished_bytes(&self) -> u64 {
        self.finished_bytes
    }

    /// The blocks that have yet to arrive.
    pub(super) fn block_numbers(&self) -> Vec<usize> {
        self.blocks.iter().map(|block| block.job.block).collect()
    }

    /// Where the first of them lies in the file.
    pub(super) fn first_range(&self) -> Option<Range<u64>> {
        self.blocks.front().map(|block| block.job.range())
    }

    /// Adds a block after those that it has. `writer` is the claim on the block in the cache.
    pub(super) fn push(&mut self, job: Job, writer: Option<Box<Writer>>) {
        let offset = job.range().start;
        let sha256 = self.file.manifest_entry().map(|_| PairedHasher::new());
        self.blocks.push_back(IncomingBlock { job, writer, offset, unsent: None, sha256, hasher: None, crc: None });
    }

    pub(super) fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub(super) fn last_block(&self) -> Option<usize> {
        self.blocks.back().map(|block| block.job.block)
    }

    /// What it takes of a cap on bandwidth before it is sent. A single stream is paced as it arrives instead, and
    /// patches as they are requested.
    pub fn bytes_to_charge(&self) -> u64 {
        let lacking: u64 = self.blocks.iter().map(|block| block.job.range().end - block.offset).sum();
        match self.route {
            Route::File if self.one_stream => 0,
            Route::File => lacking,
            Route::Pack => {
                let pack_size = self.file.encoded().and_then(|encoded| encoded.pack()).map_or(0, |(pack, _)| pack.size);
                (lacking as f64 * pack_size as f64 / self.file.size as f64) as u64
            }
            Route::Patches(_) => 0,
        }
    }

    /// The addresses of its targets that are in host memory.
    pub(super) fn host_addresses(&self) -> Vec<Range<usize>> {
        let targets = self.blocks.iter().flat_map(|block| &block.job.targets);
        targets.filter_map(|target| target.window.host_addresses()).collect()
    }

    /// The jobs that it has not finished.
    pub(super) fn into_unfinished(mut self) -> Vec<Job> {
        self.blocks.drain(..).map(|block| block.job).chain(self.rejected.drain(..)).collect()
    }

    /// Takes the blocks from the file's own object.
    pub(super) async fn fetch_from_file(&mut self) -> Result<()> {
        let file = self.file.clone();
        let (Some(object), Some(first), Some(last)) = (file.object(), self.blocks.front(), self.blocks.back()) else {
            return Ok(());
        };
        let range = first.offset..last.job.range().end;
        object.fetch(range, self.one_stream, |offset, bytes| self.receive(offset, bytes)).await.map(drop)
    }

    /// Gives up on the first block, which has been given no bytes.
    pub(super) fn set_aside_first(&mut self) {
        self.rejected.extend(self.blocks.pop_front().map(|block| block.job));
    }

    /// Takes all `bytes` of the first block, which the caller has compared with the manifest.
    pub(super) fn receive_checked(&mut self, bytes: &[u8]) -> Result<()> {
        let block = self.blocks.front_mut().expect("there is a block");
        block.sha256 = None;
        // What an earlier run has left of the block has not been compared, so it is replaced.
        if let Some(writer) = &mut block.writer
            && self.goal.tolerate(&self.file.context, writer.restart())?.is_none()
        {
            block.writer = None;
        }
        let start = block.offset;
        // A tile at a time, so that each is written and copied while it is in the core's cache.
        (start..).step_by(TILE).zip(bytes.chunks(TILE)).try_for_each(|(offset, tile)| self.receive(offset, tile))
    }

    /// Gives up on the blocks that are not `available`. None has been given bytes yet.
    pub(super) fn set_aside_unless(&mut self, available: impl Fn(usize) -> bool) {
        let (staying, leaving): (_, VecDeque<_>) = self.blocks.drain(..).partition(|block| available(block.job.block));
        self.blocks = staying;
        self.rejected.extend(leaving.into_iter().map(|block| block.job));
    }

    /// Delivers the starts of blocks that an earlier run has left in the cache, so that they need not be fetched.
    pub(super) fn resume_begun_blocks(&mut self) -> Result<()> {
        for block in &mut self.blocks {
            let Some(writer) = &mut block.writer else { continue };
            let Some(start) = self.goal.tolerate(&self.file.context, writer.resume())? else {
                block.writer = None;
                continue;
            };
            self.file.check_against_header(block.offset, &start)?;
            block.hash(&start);
            block.deliver(&start, ServedBy::Cache)?;
        }
        Ok(())
    }

    /// Takes the next piece of the reply, which lies at `offset` in the file and may span several blocks.
    pub(super) fn receive(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.check_against_header(offset, bytes)?;
        let end = offset + bytes.len() as u64;
        while let Some(block) = self.blocks.front_mut()
            && block.offset < end
        {
            let range = block.job.range();
            let completes_block = range.end <= end;
            let part = &bytes[(block.offset - offset) as usize..(range.end.min(end) - offset) as usize];
            block.hash(part);
            // This comes before the last bytes are written, or another process could take a bad block for a whole one.
            if completes_block {
                let check = block.check_against_manifest(self.route);
                if check != BlockCheck::Passed {
                    self.reject_first()?;
                    if check == BlockCheck::GiveUp {
                        return Err(self.file.manifest_mismatch(&range));
                    }
                    continue;
                }
            }
            block.write_to_cache(part, self.goal)?;
            block.deliver(part, ServedBy::Source)?;
            if completes_block {
                self.finish_first()?;
            }
        }
        Ok(())
    }

    /// Finishes the first block, which has all its bytes, unless the verifier has seen other bytes in their place.
    fn finish_first(&mut self) -> Result<()> {
        let block = self.blocks.front_mut().expect("there is a block");
        if !block.show_to_verifier() {
            let is_last_try = block.job.mismatches + 1 >= MAX_TRIES;
            self.reject_first()?;
            return if is_last_try { Err(self.file.reject_checksum()) } else { Ok(()) };
        }
        let IncomingBlock { job, writer, .. } = self.blocks.pop_front().expect("there is a block");
        // The claim is given up here, since finishing the job may wait for the disk.
        if let Some(writer) = writer.filter(|_| matches!(self.goal, Goal::Cache(_))) {
            self.file.context.reporter.meters.disk_writes.time(0, || writer.start_writeback());
        }
        self.finished_bytes += length(&job.range());
        job.finish(ServedBy::Source);
        Ok(())
    }

    /// Empties the first block in the cache, and sets its job aside to be fetched again.
    pub(super) fn reject_first(&mut self) -> Result<()> {
        let IncomingBlock { mut job, writer, .. } = self.blocks.pop_front().expect("there is a block");
        let context = &self.file.context;
        if let Some(mut writer) = writer {
            self.goal.tolerate(context, writer.restart())?;
        }
        if self.route == Route::File {
            let message = format!("part of `{}` arrived damaged, and is fetched again", self.file.label);
            context.reporter.warn("mismatch", message);
            job.mismatches += 1;
        }
        self.rejected.push(job);
        Ok(())
    }
}

impl Drop for RangeRequest {
    fn drop(&mut self) {
        // Only a stream that reaches its end shows that an unpinned object has not changed.
        if !self.blocks.is_empty() && self.file.lacks_etag() {
            self.file.discard();
        }
    }
}

impl IncomingBlock {
    /// Adds the block's next bytes to its checksums.
    fn hash(&mut self, bytes: &[u8]) {
        let file = &self.job.file;
        // These cannot be set up any earlier, since the reply that brings a small file also brings its checksum.
        if self.offset == self.job.range().start {
            self.hasher = file.verifier.block_hasher(self.job.block);
            self.crc = (self.writer.is_none() && file.verifier.wants_blocks()).then(Crc::default);
        }
        let has_checksums = self.sha256.is_some() || self.hasher.is_some() || self.crc.is_some();
        if bytes.is_empty() || !has_checksums {
            return;
        }
        let _hashing = file.context.reporter.meters.hashing.start(bytes.len() as u64);
        if let Some(sha256) = &mut self.sha256 {
            sha256.update(bytes);
        }
        if let Some(hasher) = &mut self.hasher {
            hasher.update(bytes);
        }
        if let Some(crc) = &mut self.crc {
            crc.update(bytes);
        }
    }

    /// Compares the block, which has been hashed to its end, with the manifest. If there is no hash to
    /// compare, it passes.
    fn check_against_manifest(&mut self, route: Route) -> BlockCheck {
        let (Some(manifest), Some(sha256)) = (self.job.file.manifest_entry(), self.sha256.take()) else {
            return BlockCheck::Passed;
        };
        let hash = Hash(sha256.finish());
        // A bad patch or pack says nothing against the file.
        if route != Route::File && hash != manifest.checksums.blocks[self.job.block] {
            return BlockCheck::TryAgain;
        }
        manifest.check_block(self.job.block, hash, self.job.mismatches + 1)
    }

    /// Gives the block's next bytes to the cache. If that fails and `goal` allows it, the block goes on without the
    /// cache.
    fn write_to_cache(&mut self, bytes: &[u8], goal: Goal) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        let context = &self.job.file.context;
        let written = context.reporter.meters.disk_writes.attempt(bytes.len(), || writer.append(bytes));
        if goal.tolerate(context, written)?.is_none() {
            // Take over the writer's CRC, and add those of `bytes` that it has not seen.
            let (taken, mut crc) = writer.taken();
            crc.update(&bytes[(self.job.range().start + taken - self.offset) as usize..]);
            self.writer = None;
            self.crc = Some(crc);
        }
        Ok(())
    }

    /// Copies the block's next bytes to the targets that want them.
    fn deliver(&mut self, bytes: &[u8], from: ServedBy) -> Result<()> {
        let job = &mut self.job;
        let end = self.offset + bytes.len() as u64;
        let is_last = end == job.range().end;
        let is_copy = !job.targets.is_empty() && !bytes.is_empty();
        let _copying = is_copy.then(|| job.file.context.reporter.meters.copies.start(bytes.len() as u64));
        match &job.uploader {
            Some(uploader) => uploader.send_piece(&mut self.unsent, &mut job.targets, self.offset, bytes, is_last)?,
            None => scatter_non_temporal(&mut job.targets, self.offset, bytes)?,
        }
        job.report_progress(bytes.len() as u64, from);
        self.offset = end;
        Ok(())
    }

    /// Shows the complete block to the file's verifier. Returns false if that has seen other bytes in its place.
    fn show_to_verifier(&mut self) -> bool {
        let crc = match &self.writer {
            Some(writer) => Some(writer.taken().1),
            None => self.crc.take(),
        };
        crc.is_none_or(|crc| self.job.file.verifier.admit(self.job.block, crc.value(), self.hasher.take()))
    }
}

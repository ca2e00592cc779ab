//! One request for a run of blocks. Each piece of the body goes to its targets and to the cache as it arrives, so a
//! request holds no more memory than its connection does.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{Crc, Writer};
use mega_remote::Slot;
use sha2::{Digest, Sha256};

use super::plan::Job;
use super::verify::BlockHasher;
use super::verify::conclude::mismatch;
use super::{Goal, SourceFile, TRIES};
use crate::Result;
use crate::base::os;
use crate::format::manifest::Hash;
use crate::memory::host::HUGE_PAGE;
use crate::memory::target::scatter_far;
use crate::memory::upload::Gathered;

pub(super) struct Request {
    file: Arc<SourceFile>,
    goal: Goal,
    /// In file order.
    blocks: VecDeque<Block>,
    /// The jobs whose blocks have failed their check.
    rejected: Vec<Job>,
}

struct Block {
    job: Job,
    writer: Option<Box<Writer>>,
    /// The offset in the file of the next byte that it needs.
    at: u64,
    unsent: Option<Gathered>,
    /// Of its bytes so far, if there is a manifest.
    hash: Option<Sha256>,
    /// For the store's checksum of the file.
    hasher: Option<BlockHasher>,
    /// Of its bytes so far, if the verifier wants it and there is no writer to compute it.
    crc: Option<Crc>,
}

impl Request {
    pub fn new(file: &Arc<SourceFile>, goal: Goal) -> Self {
        Self { file: file.clone(), goal, blocks: VecDeque::new(), rejected: Vec::new() }
    }

    pub fn push(&mut self, job: Job, writer: Option<Box<Writer>>) {
        let hash = self.file.sums().map(|_| Sha256::new());
        self.blocks.push_back(Block {
            at: job.range().start,
            job,
            writer,
            unsent: None,
            hash,
            hasher: None,
            crc: None,
        });
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    /// The bytes of its blocks.
    pub fn size(&self) -> u64 {
        self.blocks.iter().map(|block| block.job.range().end - block.at).sum()
    }

    pub fn last_block(&self) -> Option<usize> {
        self.blocks.back().map(|block| block.job.block)
    }

    /// Returns the jobs that are left, whose blocks were bad, or all if the server turns out to ignore ranges.
    pub async fn send(mut self, one_stream: bool, _slot: Slot) -> Result<Vec<Job>> {
        self.resume()?;
        let file = self.file.clone();
        let (Some(remote), Some(first), Some(last)) = (file.as_remote(), self.blocks.front(), self.blocks.back())
        else {
            return Ok(Vec::new());
        };
        let range = first.at..last.job.range().end;
        let targets = self.blocks.iter().flat_map(|block| &block.job.targets);
        let pages = make_pages(targets.filter_map(|target| target.window.host_addresses()).collect());
        tokio::select! {
            biased;
            fetched = remote.object.fetch(range, one_stream, |offset, bytes| self.take(offset, bytes)) => fetched?,
            never = pages => match never {},
        };
        Ok(self.blocks.drain(..).map(|block| block.job).chain(self.rejected.drain(..)).collect())
    }

    /// Delivers the starts of blocks that an earlier run left in the cache.
    fn resume(&mut self) -> Result<()> {
        for block in &mut self.blocks {
            let Some(writer) = &mut block.writer else { continue };
            match self.goal.tolerate(&self.file.context, writer.resume())? {
                Some(start) if !self.file.agrees_with_header(block.at, &start) => {
                    return Err(self.file.reject_header());
                }
                Some(start) => {
                    block.checksum(&start);
                    block.deliver(&start, true)?;
                }
                None => block.writer = None,
            }
        }
        Ok(())
    }

    fn take(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        if !self.file.agrees_with_header(offset, bytes) {
            return Err(self.file.reject_header());
        }
        let end = offset + bytes.len() as u64;
        while let Some(block) = self.blocks.front_mut().filter(|block| block.at < end) {
            let block_end = block.job.range().end;
            let part = &bytes[(block.at - offset) as usize..(block_end.min(end) - offset) as usize];
            block.checksum(part);
            // Before the last bytes are written, or another process could take a bad block for a whole one.
            if let Some(hash) = block.hash.take_if(|_| block_end <= end) {
                let verdict = self.file.judge(block.job.block, Hash(hash.finalize().into()), block.job.mismatches + 1);
                if !verdict.as_ref().is_ok_and(|is_good| *is_good) {
                    self.reject_first()?;
                    verdict?;
                    continue;
                }
            }
            block.write(part, self.goal)?;
            block.deliver(part, false)?;
            if block.at == block_end {
                self.finish_first()?;
            }
        }
        Ok(())
    }

    /// Hands on the first block, which has all its bytes, unless the verifier has seen others in their place.
    fn finish_first(&mut self) -> Result<()> {
        let block = self.blocks.front_mut().expect("there is a block");
        let crc = block.writer.as_ref().map(|writer| writer.taken().1).or(block.crc.take());
        if crc.is_some_and(|crc| !self.file.verifier.admit(block.job.block, crc.value(), block.hasher.take())) {
            let is_hopeless = block.job.mismatches + 1 >= TRIES;
            self.reject_first()?;
            return if is_hopeless { Err(mismatch(&self.file)) } else { Ok(()) };
        }
        let Block { job, writer, .. } = self.blocks.pop_front().expect("there is a block");
        if let Some(writer) = writer.filter(|_| matches!(self.goal, Goal::Cache(_))) {
            self.file.context.reporter.meters.disk_writes.time(0, || writer.start_writeback());
        }
        job.finish(false);
        Ok(())
    }

    /// Empties the first block in the cache, and has it fetched again.
    fn reject_first(&mut self) -> Result<()> {
        let Block { job, writer, .. } = self.blocks.pop_front().expect("there is a block");
        let (context, label) = (&self.file.context, &self.file.label);
        self.goal.tolerate(context, writer.map_or(Ok(()), |mut writer| writer.restart()))?;
        context.reporter.warn("mismatch", format!("part of `{label}` arrived damaged, and is fetched again"));
        self.rejected.push(Job { mismatches: job.mismatches + 1, ..job });
        Ok(())
    }
}

/// Zeroing the pages of tensors is a sixth of a load's work, and needs no reply. It gives way to all other tasks.
async fn make_pages(targets: Vec<Range<usize>>) -> Infallible {
    for addresses in targets.into_iter().filter(|addresses| addresses.len() >= HUGE_PAGE / 2) {
        tokio::task::yield_now().await;
        os::make_pages(addresses);
    }
    std::future::pending().await
}

impl Block {
    /// Adds its next bytes to its checksums.
    fn checksum(&mut self, bytes: &[u8]) {
        let file = &self.job.file;
        // Not any earlier, since the reply that brings a small file also brings its checksum.
        if self.at == self.job.range().start {
            self.hasher = file.verifier.block_hasher(self.job.block);
            self.crc = (self.writer.is_none() && file.verifier.wants_blocks()).then(Crc::default);
        }
        if bytes.is_empty() || self.hash.is_none() && self.hasher.is_none() && self.crc.is_none() {
            return;
        }
        let _hashing = file.context.reporter.meters.hashing.start(bytes.len() as u64);
        if let Some(hash) = &mut self.hash {
            hash.update(bytes);
        }
        if let Some(hasher) = &mut self.hasher {
            hasher.update(bytes);
        }
        if let Some(crc) = &mut self.crc {
            crc.update(bytes);
        }
    }

    /// Gives its next bytes to the cache. If that fails and `goal` allows it, the block goes on without the cache.
    fn write(&mut self, bytes: &[u8], goal: Goal) -> Result<()> {
        let Some(writer) = &mut self.writer else { return Ok(()) };
        let context = &self.job.file.context;
        if goal
            .tolerate(context, context.reporter.meters.disk_writes.attempt(bytes.len(), || writer.append(bytes)))?
            .is_none()
        {
            let (taken, mut crc) = writer.taken();
            crc.update(&bytes[(self.job.range().start + taken - self.at) as usize..]);
            (self.writer, self.crc) = (None, Some(crc));
        }
        Ok(())
    }

    fn deliver(&mut self, bytes: &[u8], from_cache: bool) -> Result<()> {
        let (end, is_last) = (self.at + bytes.len() as u64, self.at + bytes.len() as u64 == self.job.range().end);
        let copies = Some(&self.job.file.context.reporter.meters.copies)
            .filter(|_| !self.job.targets.is_empty() && !bytes.is_empty());
        let _copy = copies.map(|copies| copies.start(bytes.len() as u64));
        match &self.job.uplink {
            Some(uplink) => uplink.send_piece(&mut self.unsent, &mut self.job.targets, self.at, bytes, is_last)?,
            None => scatter_far(&mut self.job.targets, self.at, bytes)?,
        }
        self.job.count(bytes.len() as u64, from_cache);
        self.at = end;
        Ok(())
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        // Only a stream that reaches its end shows that an unpinned object has not changed.
        if !self.blocks.is_empty() && self.file.is_unpinned() {
            self.file.discard();
        }
    }
}

//! One request for a run of blocks. Each piece of the body goes to its targets and to the cache as it arrives, so a
//! request holds no more memory than its connection does.

use std::collections::VecDeque;
use std::sync::Arc;

use mega_cache::Writer;
use mega_remote::{Fetched, Slot};

use super::plan::Job;
use super::{Goal, ModelFile};
use crate::Result;
use crate::backends::scatter;
use crate::backends::upload::Gathered;

pub(super) struct Request {
    file: Arc<ModelFile>,
    goal: Goal,
    /// In file order.
    blocks: VecDeque<Block>,
}

struct Block {
    job: Job,
    writer: Option<Box<Writer>>,
    /// The offset in the file of the next byte that it needs.
    at: u64,
    unsent: Option<Gathered>,
}

impl Request {
    pub fn new(file: &Arc<ModelFile>, goal: Goal) -> Self {
        Self { file: file.clone(), goal, blocks: VecDeque::new() }
    }

    pub fn push(&mut self, job: Job, writer: Option<Box<Writer>>) {
        self.blocks.push_back(Block { at: job.range().start, job, writer, unsent: None });
    }

    pub fn block_count(&self) -> usize {
        self.blocks.len()
    }

    pub fn last_block(&self) -> Option<usize> {
        self.blocks.back().map(|block| block.job.block)
    }

    /// Returns the jobs that are left, which happens when the server turns out to ignore ranges.
    pub async fn send(mut self, one_stream: bool, _slot: Slot) -> Result<Vec<Job>> {
        self.resume()?;
        let file = self.file.clone();
        let (Some(remote), Some(first), Some(last)) = (file.as_remote(), self.blocks.front(), self.blocks.back())
        else {
            return Ok(Vec::new());
        };
        let range = first.at..last.job.range().end;
        match remote.object.fetch(range, one_stream, |offset, bytes| self.take(offset, bytes)).await? {
            Fetched::All => Ok(Vec::new()),
            Fetched::NeedsOneStream => Ok(self.blocks.drain(..).map(|block| block.job).collect()),
        }
    }

    /// Delivers the starts of blocks that an earlier run left in the cache.
    fn resume(&mut self) -> Result<()> {
        for block in &mut self.blocks {
            let Some(writer) = &mut block.writer else { continue };
            match self.goal.tolerate(&self.file.context, writer.resume())? {
                Some(start) if !self.file.agrees_with_header(block.at, &start) => {
                    return Err(self.file.reject_header());
                }
                Some(start) => block.deliver(&start, true)?,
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
            let part = &bytes[(block.at - offset) as usize..(block.job.range().end.min(end) - offset) as usize];
            if let Some(writer) = &mut block.writer
                && self.goal.tolerate(&self.file.context, writer.append(part))?.is_none()
            {
                block.writer = None;
            }
            block.deliver(part, false)?;
            if let Some(Block { job, writer, .. }) = self.blocks.pop_front_if(|block| block.at == block.job.range().end)
            {
                if let Some(writer) = writer.filter(|_| self.goal != Goal::Memory) {
                    writer.start_writeback();
                }
                job.finish(false);
            }
        }
        Ok(())
    }
}

impl Block {
    fn deliver(&mut self, bytes: &[u8], from_cache: bool) -> Result<()> {
        let (end, is_last) = (self.at + bytes.len() as u64, self.at + bytes.len() as u64 == self.job.range().end);
        match &self.job.uplink {
            Some(uplink) => uplink.send_piece(&mut self.unsent, &mut self.job.targets, self.at, bytes, is_last)?,
            None => scatter(&mut self.job.targets, self.at, bytes)?,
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

//! Cuts a file into the parts of an upload as it is read from front to back.
//!
//! This is how a remote file whose hashes are unknown is read only once. A part is held back until all its chunks have
//! been hashed, so that it can still be copied inside the store instead of being sent.

use std::collections::VecDeque;
use std::ops::Range;

use super::parts::Chunk;
use crate::Result;
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::file::HashedBlock;
use crate::memory::host::Buffer;
use crate::ops::push::reading::Reading;

pub(super) struct PartCutter<'a> {
    reading: Reading<'a>,
    /// The blocks that have been read, and are in no part yet.
    blocks: VecDeque<HashedBlock>,
    /// Where the last block that was read ends.
    read_up_to: u64,
    chunks: Vec<Chunk>,
}

impl<'a> PartCutter<'a> {
    pub fn new(reading: Reading<'a>) -> Self {
        Self { reading, blocks: VecDeque::new(), read_up_to: 0, chunks: Vec::new() }
    }

    /// Reads until the bytes before `end` are at hand, and the chunks that they are in have been hashed.
    pub async fn read_to(&mut self, end: u64) -> Result<()> {
        while self.read_up_to.min(self.hashed_up_to()) < end
            && let Some(block) = self.reading.next().await?
        {
            self.read_up_to = block.range.end;
            self.blocks.push_back(block);
            for &(size, hash) in &self.reading.chunks()[self.chunks.len()..] {
                let start = self.hashed_up_to();
                self.chunks.push((start..start + size, hash));
            }
        }
        Ok(())
    }

    fn hashed_up_to(&self) -> u64 {
        self.chunks.last().map_or(0, |(range, _)| range.end)
    }

    /// The chunks that have been hashed so far.
    pub fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }

    /// Takes the bytes of the next part, which is `range` and has been [read](Self::read_to).
    pub async fn take(&mut self, range: Range<u64>) -> Result<Buffer> {
        let count = self.blocks.partition_point(|block| block.range.end <= range.end);
        let blocks: Vec<_> = self.blocks.drain(..count).collect();
        let join = move || {
            let mut bytes = Buffer::with_len(length(&range))?;
            for block in blocks {
                let start = (block.range.start - range.start) as usize;
                bytes[start..start + block.bytes.len()].copy_from_slice(&block.bytes);
            }
            Ok(bytes)
        };
        blocking(join).await
    }

    /// See [`Reading::finish`].
    pub async fn finish(self) -> Result<Vec<Range<u64>>> {
        self.reading.finish().await
    }
}

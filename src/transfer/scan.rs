//! Reads a file at its source, from front to back, with no part for the cache.

use std::ops::Range;
use std::sync::Arc;

use futures_util::StreamExt;
use mega_cache::{BLOCK_SIZE, block_count, block_range};

use super::file::Origin;
use super::{SourceFile, TRIES, offline};
use crate::backend::nogds::read_exact;
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::format::manifest::Sha;
use crate::{Error, Result};

/// The blocks of one file that are read and hashed ahead. A caller may scan [`files_at_once`] files.
const AHEAD: usize = 16;

pub(crate) struct Block {
    pub range: Range<u64>,
    pub bytes: Vec<u8>,
    pub sha256: Sha,
}

pub(crate) fn files_at_once(context: &crate::context::Context) -> usize {
    (context.budget / 2 / BLOCK_SIZE / AHEAD as u64).max(1) as usize
}

impl Block {
    fn new(start: u64, bytes: Vec<u8>) -> Self {
        Self { range: start..start + bytes.len() as u64, sha256: Sha::of(&bytes), bytes }
    }
}

impl SourceFile {
    /// Fills `into` from `offset` of a local file.
    pub fn read_local(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let Origin::Local(local) = &self.origin else { unreachable!("the file is remote") };
        let file = local.file()?;
        let read = self.context.reporter.meters.disk_reads.attempt(into.len(), || read_exact(&file, into, offset));
        self.check_unwritten()?;
        read.map_err(|error| Error::io("read", &self.label, &error))
    }

    /// Reads `range` with no check but the pin.
    pub async fn read_at_source(self: &Arc<Self>, range: Range<u64>) -> Result<Vec<u8>> {
        match self.as_remote() {
            Some(_) if self.context.options.offline => Err(offline([&self.label])),
            Some(remote) => {
                let slot = self.context.client.link().slot_for(length(&range)).await;
                slot.charge(if self.needs_one_stream() { 0 } else { length(&range) });
                Ok(remote.object.read(range).await?)
            }
            None => {
                let (file, mut bytes) = (self.clone(), vec![0; length(&range) as usize]);
                blocking(move || file.read_local(range.start, &mut bytes).map(|()| bytes)).await
            }
        }
    }

    pub async fn read_block(self: Arc<Self>, block: usize) -> Result<Block> {
        let range = block_range(self.size, block);
        let bytes = self.read_at_source(range.clone()).await?;
        Ok(blocking(move || self.context.reporter.meters.hashing.time(bytes.len(), || Block::new(range.start, bytes)))
            .await)
    }

    /// Reads `block` until two reads agree.
    async fn read_block_twice(self: Arc<Self>, block: usize) -> Result<Block> {
        let mut earlier = Vec::new();
        for _ in 0..TRIES {
            let read = self.clone().read_block(block).await?;
            if earlier.contains(&read.sha256) {
                return Ok(read);
            }
            earlier.push(read.sha256);
        }
        Err(self.reject("no two reads of it agree"))
    }
}

/// Gives each block to `take`, in order. With `is_counted`, they count towards progress.
pub(crate) async fn scan<S: Send + 'static>(
    file: &Arc<SourceFile>,
    is_counted: bool,
    mut state: S,
    take: fn(&mut S, &Block),
) -> Result<S> {
    let context = &file.context;
    if let Some(remote) = file.as_remote().filter(|remote| remote.object.needs_one_stream() && !context.options.offline)
    {
        let mut pending = Vec::new();
        let gather = |offset: u64, bytes: &[u8]| {
            pending.extend_from_slice(bytes);
            let end = offset + bytes.len() as u64;
            while pending.len() as u64 >= BLOCK_SIZE || end == file.size && !pending.is_empty() {
                let (start, rest) =
                    (end - pending.len() as u64, pending.split_off(pending.len().min(BLOCK_SIZE as usize)));
                let block = Block::new(start, std::mem::replace(&mut pending, rest));
                admit(file, &block, is_counted).map(|()| take(&mut state, &block))?;
            }
            Ok::<_, Error>(())
        };
        return remote.object.fetch(0..file.size, true, gather).await.map(|_| state);
    }
    scan_blocks(file, is_counted, state, take, SourceFile::read_block).await
}

/// As [`scan`], for a remote file with no checksum to show damage on the way: each block is read until two reads agree.
pub(crate) async fn scan_twice<S: Send + 'static>(
    file: &Arc<SourceFile>,
    is_counted: bool,
    state: S,
    take: fn(&mut S, &Block),
) -> Result<S> {
    scan_blocks(file, is_counted, state, take, SourceFile::read_block_twice).await
}

fn admit(file: &SourceFile, block: &Block, is_counted: bool) -> Result<()> {
    if is_counted {
        file.context.reporter.add_done(block.bytes.len() as u64);
    }
    if file.agrees_with_header(block.range.start, &block.bytes) { Ok(()) } else { Err(file.reject_header()) }
}

async fn scan_blocks<S: Send + 'static, F: Future<Output = Result<Block>> + Send + 'static>(
    file: &Arc<SourceFile>,
    is_counted: bool,
    mut state: S,
    take: fn(&mut S, &Block),
    read: fn(Arc<SourceFile>, usize) -> F,
) -> Result<S> {
    let context = &file.context;
    // A disk needs few reads ahead. Each is a task of its own, so that it goes on while this one waits for `take`.
    let ahead = if file.as_remote().is_some() { AHEAD } else { 4 }.min((context.budget / 2 / BLOCK_SIZE) as usize);
    let reads = (0..block_count(file.size)).map(|block| context.process.spawn(read(file.clone(), block)));
    let mut blocks = futures_util::stream::iter(reads).buffered(ahead).boxed();
    while let Some(block) = blocks.next().await.transpose()? {
        admit(file, &block, is_counted)?;
        state = blocking(move || {
            take(&mut state, &block);
            state
        })
        .await;
    }
    Ok(state)
}

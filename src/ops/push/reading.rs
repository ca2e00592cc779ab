//! Reads the bytes of a file that is pushed, so that what is written is what its manifest entry says.
//!
//! A file is read [in order](Reading), which also hashes it if need be. Once it has been hashed, any of its blocks can
//! be [read by themselves](read_checked).

use std::ops::Range;

use futures_util::StreamExt;
use mega_cache::{BLOCK_SIZE, Crc, block_range};

use super::file_to_publish::FileToPublish;
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::file::{HashedBlock, MAX_TRIES};
use crate::format::manifest::{ChunkHash, Sha};
use crate::ops::describe::HashingPass;
use crate::transfer::{Blocks, blocks_at_source, blocks_in_cache, is_in_cache, read_range};
use crate::{Error, Result};

/// One read of a file from front to back. Its blocks must not be published until it has [finished](Self::finish).
pub(super) struct Reading<'a> {
    file: &'a FileToPublish,
    blocks: BlockSource,
    /// The hash of each block that has been given out.
    given: Vec<Sha>,
}

enum BlockSource {
    /// The file's hashes are known.
    Plain(Blocks),
    Hashing(Box<HashingPass>),
}

impl<'a> Reading<'a> {
    pub async fn begin(file: &'a FileToPublish) -> Result<Self> {
        let handle = &file.handle;
        let blocks = if !file.is_hashed() {
            BlockSource::Hashing(Box::new(HashingPass::begin(handle, file.header.clone()).await?))
        } else if is_in_cache(handle) {
            BlockSource::Plain(blocks_in_cache(handle))
        } else {
            BlockSource::Plain(blocks_at_source(handle))
        };
        Ok(Self { file, blocks, given: Vec::new() })
    }

    /// The next block, or `None` at the end of the file. It may have been damaged on the way.
    pub async fn next(&mut self) -> Result<Option<HashedBlock>> {
        let block = match &mut self.blocks {
            BlockSource::Plain(blocks) => blocks.next().await.transpose()?,
            BlockSource::Hashing(pass) => pass.next().await?,
        };
        if let Some(block) = &block {
            self.given.push(block.sha256);
        }
        Ok(block)
    }

    /// The size and hash of the file's first chunks: at least those that end in the blocks given out so far.
    pub fn chunks(&self) -> &[(u64, ChunkHash)] {
        match &self.blocks {
            BlockSource::Plain(_) => &self.file.checksums().chunks,
            BlockSource::Hashing(pass) => pass.chunks(),
        }
    }

    /// Checks the file, which is hashed from then on. Returns the ranges of the blocks that were given out wrong. The
    /// caller must replace those by [`read_checked`], which fails if the file itself is wrong.
    pub async fn finish(mut self) -> Result<Vec<Range<u64>>> {
        while self.next().await?.is_some() {}
        if let BlockSource::Hashing(pass) = self.blocks {
            self.file.set_hashes(pass.finish().await?);
        }
        let expected = &self.file.checksums().blocks;
        let wrong = (0..expected.len()).filter(|block| self.given[*block] != expected[*block]);
        Ok(wrong.map(|block| block_range(self.file.size(), block)).collect())
    }
}

/// Reads `range` of a file that has been hashed. The range must consist of whole blocks. One that does not match its
/// hash is read again, a few times.
pub(super) async fn read_checked(file: &FileToPublish, range: Range<u64>) -> Result<Vec<u8>> {
    let handle = &file.handle;
    if range.is_empty() {
        return Ok(Vec::new());
    }
    let bytes = if is_in_cache(handle) {
        read_range(handle, range.clone()).await?.0.to_vec()
    } else {
        handle.read_at_source(range.clone()).await?
    };
    let hash = move || (bytes.chunks(BLOCK_SIZE as usize).map(Sha::of).collect::<Vec<_>>(), bytes);
    let (hashes, mut bytes) = blocking(hash).await;
    let first_block = (range.start / BLOCK_SIZE) as usize;
    for (index, place) in bytes.chunks_mut(BLOCK_SIZE as usize).enumerate() {
        let block = first_block + index;
        if hashes[index] != file.checksums().blocks[block] {
            place.copy_from_slice(&read_until_right(file, block).await?.bytes);
        }
    }
    Ok(bytes)
}

/// Reads one `block` of a file that has been hashed, and checks it.
pub(super) async fn read_block(file: &FileToPublish, block: usize) -> Result<Vec<u8>> {
    let range = block_range(file.size(), block);
    let Some(crc) = file.hashes().block_crcs.get(block).copied().filter(|_| file.handle.is_local()) else {
        return read_checked(file, range).await;
    };
    // The CRC shows a change since the file was hashed, in a tenth of the time.
    let handle = file.handle.clone();
    blocking(move || {
        let mut bytes = vec![0; length(&range) as usize];
        handle.read_local(range.start, &mut bytes)?;
        if Crc::of(&bytes) == crc { Ok(bytes) } else { Err(Error::changed(&handle.label)) }
    })
    .await
}

/// Reads a short `range` of a file, unchecked.
pub(super) async fn peek(file: &FileToPublish, range: Range<u64>) -> Result<Vec<u8>> {
    let handle = &file.handle;
    if is_in_cache(handle) {
        Ok(read_range(handle, range).await?.0.to_vec())
    } else {
        handle.read_at_source(range).await
    }
}

async fn read_until_right(file: &FileToPublish, block: usize) -> Result<HashedBlock> {
    let handle = &file.handle;
    if handle.is_local() {
        return Err(Error::changed(&handle.label));
    }
    for _ in 1..MAX_TRIES {
        let read = handle.clone().read_block(block).await?;
        if read.sha256 == file.checksums().blocks[block] {
            return Ok(read);
        }
    }
    Err(match handle.manifest_checksums() {
        Some(_) => handle.manifest_mismatch(&block_range(handle.size, block)),
        None => handle.reject("it does not match the checksums of an earlier read"),
    })
}

//! What a manifest says of one file: hashes of the whole, of its header, of each block and of each chunk.
//!
//! Blocks have the cache's fixed size, and are what a reader checks. Chunks vary in size, and let a reader find bytes
//! that it already has in another version of the model.

use std::ops::Range;

use mega_cache::{Key, block_count};
use serde::{Deserialize, Serialize};

use super::hash::{ChunkHash, Sha};

/// The most bytes that the header ranges of one file may add up to.
const MAX_HEADER_BYTES: u64 = 512 << 20;

/// The checksums of one file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileChecksums {
    pub size: u64,
    /// The hash of the whole file.
    pub sha256: Sha,
    /// The ETag that the object had at the manifest's `location`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    /// The offset, size and hash of each range that its header is parsed from.
    pub header: Vec<(u64, u64, Sha)>,
    /// The hash of each block.
    pub blocks: Vec<Sha>,
    /// The size and hash of each chunk, in order. Chunks start where tensors do, so a tensor that moves to another
    /// offset or file keeps its hashes.
    pub chunks: Vec<(u64, ChunkHash)>,
}

impl FileChecksums {
    /// The key under which the cache keeps a file with this content.
    ///
    /// It is made from the size and the block hashes, which are checked as the bytes arrive, and not from `sha256`.
    /// Otherwise a false manifest could claim the key of another file.
    pub fn content_key(&self) -> Key {
        let block_hashes: Vec<_> = self.blocks.iter().map(|hash| hash.0).collect();
        Key::of(["content".into(), self.size.to_string(), Sha::of(block_hashes.as_flattened()).to_string()])
    }

    /// Whether the blocks and the chunks each cover the file exactly, and the header ranges lie inside it.
    pub(super) fn is_consistent(&self) -> bool {
        let chunk_bytes = checked_sum(self.chunks.iter().map(|(size, _)| *size));
        let header_bytes = checked_sum(self.header.iter().map(|(_, size, _)| *size));
        let is_inside = |offset: u64, size: u64| offset.checked_add(size).is_some_and(|end| end <= self.size);
        self.blocks.len() == block_count(self.size)
            && chunk_bytes == Some(self.size)
            && self.chunks.iter().all(|(size, _)| *size > 0)
            && self.header.iter().all(|(offset, size, _)| is_inside(*offset, *size))
            && header_bytes.is_some_and(|bytes| bytes <= MAX_HEADER_BYTES)
    }
}

fn checked_sum(mut sizes: impl Iterator<Item = u64>) -> Option<u64> {
    sizes.try_fold(0, u64::checked_add)
}

/// Each of a file's `chunks` with its range in the file.
pub(crate) fn chunk_ranges(chunks: &[(u64, ChunkHash)]) -> impl Iterator<Item = (Range<u64>, ChunkHash)> {
    let mut end = 0u64;
    chunks.iter().map(move |&(size, hash)| {
        let start = end;
        end = start.saturating_add(size);
        (start..end, hash)
    })
}

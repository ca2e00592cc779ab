//! Reads of a file at its source that bypass the cache and the checks.
//!
//! They give bytes of the right version, but those may have been damaged on the way. They are for callers that check
//! the bytes themselves, or that compare two reads. All others use `transfer`.

use std::ops::Range;
use std::sync::Arc;

use mega_cache::block_range;

use super::errors::offline_error;
use super::source_file::{Origin, SourceFile};
use crate::backend::nogds::read_exact;
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::format::manifest::Sha;
use crate::{Error, Result};

/// One block of a file, with its hash.
pub(crate) struct HashedBlock {
    pub range: Range<u64>,
    pub bytes: Vec<u8>,
    pub sha256: Sha,
}

impl HashedBlock {
    /// Hashes `bytes`, which were read at `offset`.
    pub fn new(offset: u64, bytes: Vec<u8>) -> Self {
        Self { range: offset..offset + bytes.len() as u64, sha256: Sha::of(&bytes), bytes }
    }
}

impl SourceFile {
    /// Fills `into` from `offset`, on the calling thread. The file must be local.
    pub fn read_local(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let local = match &self.origin {
            Origin::Local(local) => local,
            Origin::Memory(contents) => return contents.read(offset, into),
            Origin::Cached(..) | Origin::Direct(_) => unreachable!("the file is remote"),
        };
        let file = local.file()?;
        let read = self.context.reporter.meters.disk_reads.attempt(into.len(), || read_exact(&file, into, offset));
        self.check_unwritten()?;
        read.map_err(|error| Error::io("read", &self.label, &error))
    }

    /// Reads `range` from the store or the local file.
    pub async fn read_at_source(self: &Arc<Self>, range: Range<u64>) -> Result<Vec<u8>> {
        let Some(object) = self.object() else {
            let file = self.clone();
            let mut bytes = vec![0; length(&range) as usize];
            return blocking(move || file.read_local(range.start, &mut bytes).map(|()| bytes)).await;
        };
        if self.context.options.offline {
            return Err(offline_error([&self.label]));
        }
        if let Some(encoded) = self.patch_only() {
            return encoded.read(range).await;
        }
        let slot = self.context.client.link().slot_for(length(&range)).await;
        // A single stream is paced as it arrives instead.
        slot.charge(if object.needs_one_stream() { 0 } else { length(&range) });
        Ok(object.read(range).await?)
    }

    /// Reads `block` from the store or the local file, and hashes it.
    pub async fn read_block(self: Arc<Self>, block: usize) -> Result<HashedBlock> {
        let range = block_range(self.size, block);
        let bytes = self.read_at_source(range.clone()).await?;
        let hash = move || {
            let hashing = &self.context.reporter.meters.hashing;
            hashing.time(bytes.len(), || HashedBlock::new(range.start, bytes))
        };
        Ok(blocking(hash).await)
    }
}

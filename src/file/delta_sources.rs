//! Where other entries of the cache have the same bytes as a file. `transfer::delta` finds and uses them.

use std::ops::Range;
use std::sync::Arc;

use super::cache_handle::OpenEntry;
use crate::base::ranges::{length, overlap};

/// A chunk of a file that another entry has too.
#[derive(Clone)]
pub(crate) struct ChunkRef {
    /// Where the chunk is in the file that needs it.
    pub range: Range<u64>,
    /// The entry that has it.
    pub source: Arc<OpenEntry>,
    /// Where the chunk starts in that entry. This comes from a note in the cache, and may be anything.
    pub source_offset: u64,
}

/// The chunks of a file that other entries have. It keeps those entries open, so they cannot be evicted.
pub(crate) struct DeltaSources {
    chunks: Vec<ChunkRef>,
}

impl DeltaSources {
    /// `chunks` must be in file order, and must not overlap.
    pub fn new(chunks: Vec<ChunkRef>) -> Self {
        Self { chunks }
    }

    /// The chunks that overlap `wanted`, if together they cover all of it.
    pub fn covering(&self, wanted: &Range<u64>) -> Option<&[ChunkRef]> {
        let first = self.chunks.partition_point(|chunk| chunk.range.end <= wanted.start);
        let end = self.chunks.partition_point(|chunk| chunk.range.start < wanted.end);
        let chunks = &self.chunks[first..end];
        let covered: usize =
            chunks.iter().filter_map(|chunk| overlap(&chunk.range, wanted)).map(|(part, _)| part.len()).sum();
        (covered as u64 == length(wanted)).then_some(chunks)
    }
}

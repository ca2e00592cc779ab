//! The table at the end of a patch or a pack: where each block's record is, and what a patch is XORed with.

use std::ops::Range;

use mega_cache::{BLOCK_SIZE, block_count};
use serde::{Deserialize, Serialize};

const FORMAT: &str = "mega-encoding";
const VERSION: u32 = 1;
/// The most bytes in a table. It is enough for the largest file, with a million segments.
pub(crate) const MAX_TABLE_SIZE: u64 = 64 << 20;
/// A block that does not shrink at all grows only by the headers of its frames.
const MAX_RECORD_LEN: u64 = BLOCK_SIZE + 4096;

/// A range of the file, and the range of a base that the patch XORs it with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub offset: u64,
    pub len: u64,
    /// The base's position in the patch's list of them.
    pub base: usize,
    pub base_offset: u64,
}

impl Segment {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.len
    }

    /// The parts of `segments`, which are in order, that lie in `range`.
    pub fn within(segments: &[Self], range: Range<u64>) -> impl Iterator<Item = Self> {
        let first = segments.partition_point(|segment| segment.range().end <= range.start);
        segments[first..].iter().take_while(move |segment| segment.offset < range.end).map(move |segment| {
            let offset = segment.offset.max(range.start);
            let len = segment.range().end.min(range.end) - offset;
            Self { offset, len, base: segment.base, base_offset: segment.base_offset + (offset - segment.offset) }
        })
    }
}

#[derive(Serialize, Deserialize)]
struct StoredTable {
    format: String,
    version: u32,
    /// The length of each block's record. The records lie back to back from the start of the object.
    records: Vec<u64>,
    segments: Vec<Segment>,
}

/// A table whose records and segments are known to lie inside their files.
#[derive(Debug)]
pub(crate) struct Table {
    /// Where each record starts, and where the last one ends.
    offsets: Vec<u64>,
    /// In order, without overlaps.
    pub segments: Vec<Segment>,
}

impl Table {
    /// The stored form of a table. A block without a record has a length of zero.
    pub fn encode(records: Vec<u64>, segments: Vec<Segment>) -> Vec<u8> {
        let stored = StoredTable { format: FORMAT.into(), version: VERSION, records, segments };
        serde_json::to_vec(&stored).expect("a table is plain data")
    }

    /// Parses the table at `offset` of an object that encodes a file of `size` bytes, against bases of `base_sizes`.
    /// `None` if it is not valid, or is of another version.
    pub fn parse(bytes: &[u8], offset: u64, size: u64, base_sizes: &[u64]) -> Option<Self> {
        let StoredTable { format, version, records, segments } = serde_json::from_slice(bytes).ok()?;
        let are_records_valid = records.len() == block_count(size) && records.iter().all(|len| *len <= MAX_RECORD_LEN);
        if format != FORMAT || version != VERSION || !are_records_valid {
            return None;
        }
        let mut offsets = vec![0];
        for len in records {
            offsets.push(offsets.last()? + len);
        }
        let mut end = 0;
        for segment in &segments {
            let is_in_base = segment.base_offset.checked_add(segment.len)? <= *base_sizes.get(segment.base)?;
            if segment.offset < end || segment.len == 0 || !is_in_base {
                return None;
            }
            end = segment.offset.checked_add(segment.len)?;
        }
        (end <= size && offsets.last() == Some(&offset)).then_some(Self { offsets, segments })
    }

    /// Where the record of `block` is in the object, if it has one.
    pub fn record(&self, block: usize) -> Option<Range<u64>> {
        Some(*self.offsets.get(block)?..*self.offsets.get(block + 1)?).filter(|range| !range.is_empty())
    }
}

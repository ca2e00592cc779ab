//! Pairs each range of a new file with a range of an earlier version. It does no I/O.
//!
//! A tensor is paired with the tensor of its name, wherever that lies, so a patch survives a longer header and other
//! shards. The chunks' hashes show which ranges are the same, and those are never read.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use crate::Dtype;
use crate::base::ranges::length;
use crate::format::encoding::Segment;
use crate::format::manifest::{ChunkHash, FileChecksums, chunk_ranges};
use crate::format::{Header, layout};

/// How the ranges of a file relate to a base. Each list is in order. A segment's `base` is a file's number in the
/// [`BaseIndex`].
#[derive(Debug, Default)]
pub(super) struct Matching {
    /// All ranges that have a counterpart.
    pub segments: Vec<Segment>,
    /// Those that have their counterpart's bytes.
    pub same: Vec<Segment>,
    pub changed: Vec<Segment>,
}

impl Matching {
    pub fn same_bytes(&self) -> u64 {
        self.same.iter().map(|segment| segment.len).sum()
    }

    pub fn changed_bytes(&self) -> u64 {
        self.changed.iter().map(|segment| segment.len).sum()
    }

    /// The numbers of the base's files that it draws on, in order.
    pub fn base_numbers(&self) -> Vec<usize> {
        BTreeSet::from_iter(self.segments.iter().map(|segment| segment.base)).into_iter().collect()
    }

    fn add(&mut self, segment: Segment, is_same: bool) {
        append(&mut self.segments, segment);
        append(if is_same { &mut self.same } else { &mut self.changed }, segment);
    }
}

/// Adds `next` to `segments`, by lengthening the last one if it continues that.
fn append(segments: &mut Vec<Segment>, next: Segment) {
    match segments.last_mut() {
        Some(last)
            if last.base == next.base
                && last.offset + last.len == next.offset
                && last.base_offset + last.len == next.base_offset =>
        {
            last.len += next.len;
        }
        _ => segments.push(next),
    }
}

/// Where a tensor is in the base.
struct Place {
    file: usize,
    range: Range<u64>,
}

/// The chunks and tensors of an earlier version's files, which are numbered in the order in which they are added.
#[derive(Default)]
pub(super) struct BaseIndex {
    names: Vec<String>,
    /// The file and the offset of a chunk, by its hash and its size.
    by_hash: HashMap<(ChunkHash, u64), (usize, u64)>,
    /// The reverse, for every chunk.
    by_place: HashMap<(usize, u64), (ChunkHash, u64)>,
    /// By the file's folder, which tells a pipeline's components apart, and by the tensor's name and type.
    tensors: HashMap<(String, String, Dtype), Vec<Place>>,
}

impl BaseIndex {
    pub fn add(&mut self, name: &str, checksums: &FileChecksums, header: &Header) {
        let file = self.names.len();
        self.names.push(name.into());
        for (range, hash) in chunk_ranges(&checksums.chunks) {
            self.by_hash.entry((hash, length(&range))).or_insert((file, range.start));
            self.by_place.insert((file, range.start), (hash, length(&range)));
        }
        for tensor in &header.tensors {
            let Some(extent) = header.plain_extent(tensor) else { continue };
            let key = (layout::parent(name).into(), tensor.info.name.clone(), tensor.info.dtype);
            self.tensors.entry(key).or_default().push(Place { file, range: extent.range.clone() });
        }
    }

    /// Pairs the ranges of the file `name`.
    pub fn match_file(&self, name: &str, checksums: &FileChecksums, header: &Header) -> Matching {
        // For the start of each tensor: its end, and its counterpart.
        let mut counterparts = BTreeMap::new();
        for tensor in &header.tensors {
            let key = (layout::parent(name).into(), tensor.info.name.clone(), tensor.info.dtype);
            if let Some(extent) = header.plain_extent(tensor).filter(|extent| extent.size > 0)
                && let Some(places) = self.tensors.get(&key)
            {
                let in_same_file = places.iter().find(|place| self.names[place.file] == name);
                counterparts.insert(extent.range.start, (extent.range.end, in_same_file.unwrap_or(&places[0])));
            }
        }

        let mut matching = Matching::default();
        for (chunk, hash) in chunk_ranges(&checksums.chunks) {
            let (offset, len) = (chunk.start, length(&chunk));
            // A tensor that has grown, as a vocabulary does, keeps its start.
            let by_name = counterparts.range(..=offset).next_back().and_then(|(start, (end, place))| {
                let base_offset = place.range.start + (offset - start);
                let len = len.min(end.checked_sub(offset)?).min(place.range.end.checked_sub(base_offset)?);
                (len > 0).then_some(Segment { offset, len, base: place.file, base_offset })
            });
            let is_same = |segment: &Segment| {
                segment.len == len && self.by_place.get(&(segment.base, segment.base_offset)) == Some(&(hash, len))
            };
            let by_hash =
                self.by_hash.get(&(hash, len)).map(|&(base, base_offset)| Segment { offset, len, base, base_offset });
            if let Some(segment) = by_name.filter(is_same).or(by_hash) {
                matching.add(segment, true);
            } else if let Some(segment) = by_name {
                matching.add(segment, false);
            }
        }
        matching
    }
}

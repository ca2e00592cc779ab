//! Cuts a file into the parts of a multipart upload, and finds the parts that the store already has in other objects.
//!
//! It does no I/O. A part is found only if one object has all its chunks in a row, so a single request can copy it.

use std::collections::HashMap;
use std::ops::Range;

use mega_cache::BLOCK_SIZE;

use crate::base::ranges::length;
use crate::format::manifest::{ChunkHash, FileChecksums, chunk_ranges};

const MIN_PART_SIZE: u64 = 16 << 20;
const MAX_PARTS: u64 = 10_000;
/// S3 copies a range only from an object that is larger than this.
const MIN_RANGED_COPY_SOURCE: u64 = 5 << 20;
/// How many locations are remembered for a chunk that occurs often, such as one of zeros.
const MAX_LOCATIONS: usize = 8;

/// The byte ranges of the parts of a file. All but the last have the same size, as some stores demand, and that size is
/// a multiple of the block size. An empty file has one part.
pub(super) fn part_ranges(size: u64) -> Vec<Range<u64>> {
    let part = size.div_ceil(MAX_PARTS).next_multiple_of(BLOCK_SIZE).max(MIN_PART_SIZE);
    (0..size.max(1)).step_by(part as usize).map(|start| start..size.min(start + part)).collect()
}

/// A chunk's byte range in its file, and its hash.
pub(super) type Chunk = (Range<u64>, ChunkHash);

/// The chunks of the objects that parts can be copied from. Objects are numbered in the order in which they are added.
#[derive(Default)]
pub(super) struct ChunkIndex {
    objects: Vec<Vec<Chunk>>,
    /// Where each chunk occurs: the number of an object, and a position in that object's list of chunks.
    locations: HashMap<ChunkHash, Vec<(usize, usize)>>,
}

impl ChunkIndex {
    /// Adds the object with the checksums `sums`.
    pub fn add(&mut self, sums: &FileChecksums) {
        let chunks: Vec<_> = chunk_ranges(&sums.chunks).collect();
        for (position, (_, hash)) in chunks.iter().enumerate() {
            let locations = self.locations.entry(*hash).or_default();
            if locations.len() < MAX_LOCATIONS {
                locations.push((self.objects.len(), position));
            }
        }
        self.objects.push(chunks);
    }

    /// Finds the bytes `part` of the file that starts with `chunks`. Returns the number of an object that has them, and
    /// their range there.
    pub fn find_part(&self, chunks: &[Chunk], part: &Range<u64>) -> Option<(usize, Range<u64>)> {
        let first = chunks.partition_point(|(range, _)| range.end <= part.start);
        let end = chunks.partition_point(|(range, _)| range.start < part.end).max(first);
        let wanted = &chunks[first..end];
        let locations = wanted.iter().map(|(_, hash)| self.locations.get(hash)).collect::<Option<Vec<_>>>()?;
        // Search from the rarest chunk, which has the fewest locations to try.
        let (rarest, candidates) = locations.into_iter().enumerate().min_by_key(|(_, locations)| locations.len())?;
        candidates.iter().find_map(|&(object, position)| {
            let object_chunks = &self.objects[object];
            let start = position.checked_sub(rarest)?;
            let found = object_chunks.get(start..start + wanted.len())?;
            let is_same = |(a, b): (&Chunk, &Chunk)| a.1 == b.1 && length(&a.0) == length(&b.0);
            if !found.iter().zip(wanted).all(is_same) {
                return None;
            }
            // The part may start in the middle of its first chunk.
            let offset = found[0].0.start + (part.start - wanted[0].0.start);
            let range = offset..offset + length(part);
            let object_size = object_chunks.last()?.0.end;
            let can_be_copied = object_size > MIN_RANGED_COPY_SOURCE || range == (0..object_size);
            can_be_copied.then_some((object, range))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::manifest::Hash;

    const MIB: u64 = 1 << 20;

    /// A file whose chunks are each given as a size in MiB and the byte that fills it.
    fn file(chunks: &[(u64, u8)]) -> FileChecksums {
        FileChecksums {
            size: chunks.iter().map(|chunk| chunk.0 * MIB).sum(),
            sha256: Hash([0; 32]),
            etag: None,
            header: Vec::new(),
            blocks: Vec::new(),
            chunks: chunks.iter().map(|&(size, fill)| (size * MIB, Hash([fill; 16]))).collect(),
        }
    }

    #[test]
    fn a_copied_part_has_the_bytes_that_it_stands_for() {
        let (mut rng, mut copied) = (fastrand::Rng::with_seed(4), 0);
        let bytes = |chunks: &[(u64, u8)]| {
            chunks.iter().flat_map(|&(size, fill)| (0..size).map(move |at| (fill, at))).collect::<Vec<_>>()
        };
        for _ in 0..500 {
            let old: Vec<_> =
                (0..rng.usize(1..60)).map(|_| rng.u8(..12)).map(|fill| (u64::from(fill % 4) + 1, fill)).collect();
            let (mut new, mut index) = (old.clone(), ChunkIndex::default());
            new.truncate(rng.usize(..old.len()));
            new.extend_from_slice(&old[rng.usize(..old.len())..]);
            new.insert(rng.usize(..=new.len()), (3, 99));
            index.add(&file(&old));
            let in_mib = |range: Range<u64>| (range.start / MIB) as usize..(range.end / MIB) as usize;
            let chunks: Vec<_> = chunk_ranges(&file(&new).chunks).collect();
            for part in part_ranges(file(&new).size) {
                if let Some((_, range)) = index.find_part(&chunks, &part) {
                    assert_eq!(bytes(&old)[in_mib(range)], bytes(&new)[in_mib(part.clone())]);
                    copied += 1;
                }
            }
        }
        assert!(copied > 500, "{copied}");
    }

    #[test]
    fn parts_are_equal_and_never_too_many() {
        assert_eq!(part_ranges(0).len(), 1);
        for size in [1, 16 * MIB, 16 * MIB + 1, 160_000 * MIB + 1, 8 << 40] {
            let parts = part_ranges(size);
            assert!(parts.len() <= 10_000 && parts[parts.len() - 1].end == size);
            assert!(parts.iter().enumerate().all(|(number, part)| part.start == number as u64 * parts[0].end));
        }
    }
}

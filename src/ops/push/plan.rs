//! Which parts of a file the store already has. Pure.

use std::collections::HashMap;
use std::ops::Range;

use mega_cache::BLOCK_SIZE;

use crate::base::ranges::length;
use crate::format::manifest::{ChunkHash, FileChecksums, placed};

const SMALLEST_PART: u64 = 16 << 20;
const MOST_PARTS: u64 = 10_000;
/// S3 copies a range only from an object that is larger.
const SMALLEST_RANGED_SOURCE: u64 = 5 << 20;
/// Of a chunk that is in many places, as zeros are.
const MOST_CANDIDATES: usize = 8;

/// The parts of a file: equal, as some stores demand, and whole blocks. An empty file has one.
pub(super) fn parts(size: u64) -> Vec<Range<u64>> {
    let part = size.div_ceil(MOST_PARTS).next_multiple_of(BLOCK_SIZE).max(SMALLEST_PART);
    (0..size.max(1)).step_by(part as usize).map(|start| start..size.min(start + part)).collect()
}

/// The objects that parts can be copied from.
#[derive(Default)]
pub(super) struct Stock {
    objects: Vec<Vec<(Range<u64>, ChunkHash)>>,
    /// The objects that have a chunk, and its places in their lists.
    places: HashMap<ChunkHash, Vec<(usize, usize)>>,
}

impl Stock {
    pub fn add(&mut self, sums: &FileChecksums) {
        let chunks: Vec<_> = placed(&sums.chunks).collect();
        for (at, (_, hash)) in chunks.iter().enumerate() {
            let places = self.places.entry(*hash).or_default();
            places.extend((places.len() < MOST_CANDIDATES).then_some((self.objects.len(), at)));
        }
        self.objects.push(chunks);
    }

    /// For each of the file's [`parts`], the number of an object that has it in one piece, and where.
    pub fn find(&self, sums: &FileChecksums) -> Vec<Option<(usize, Range<u64>)>> {
        let chunks: Vec<_> = placed(&sums.chunks).collect();
        let find = |part: Range<u64>| {
            let first = chunks.partition_point(|(range, _)| range.end <= part.start);
            let wanted = &chunks[first..chunks.partition_point(|(range, _)| range.start < part.end).max(first)];
            // The rarest chunk has the fewest false leads.
            let leads = wanted.iter().map(|(_, hash)| self.places.get(hash)).collect::<Option<Vec<_>>>()?;
            let (skip, leads) = leads.into_iter().enumerate().min_by_key(|(_, leads)| leads.len())?;
            leads.iter().find_map(|&(object, at)| {
                let (all, start) = (&self.objects[object], at.checked_sub(skip)?);
                let is_same = |(a, b): (&(Range<u64>, _), &(Range<u64>, _))| a.1 == b.1 && length(&a.0) == length(&b.0);
                let theirs =
                    all.get(start..start + wanted.len()).filter(|theirs| theirs.iter().zip(wanted).all(is_same))?;
                let from = theirs[0].0.start + (part.start - wanted[0].0.start);
                let (range, size) = (from..from + length(&part), all.last()?.0.end);
                (size > SMALLEST_RANGED_SOURCE || range == (0..size)).then_some((object, range))
            })
        };
        parts(sums.size).into_iter().map(find).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::manifest::Hash;

    const MIB: u64 = 1 << 20;

    /// A file whose chunks are each a number of MiB, filled with their own number.
    fn file(chunks: &[(u64, u8)]) -> FileChecksums {
        let (size, chunks) = (
            chunks.iter().map(|chunk| chunk.0 * MIB).sum(),
            chunks.iter().map(|&(size, fill)| (size * MIB, Hash([fill; 16]))),
        );
        FileChecksums {
            size,
            sha256: Hash([0; 32]),
            etag: None,
            header: Vec::new(),
            blocks: Vec::new(),
            chunks: chunks.collect(),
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
            let (mut new, mut stock) = (old.clone(), Stock::default());
            new.truncate(rng.usize(..old.len()));
            new.extend_from_slice(&old[rng.usize(..old.len())..]);
            new.insert(rng.usize(..=new.len()), (3, 99));
            stock.add(&file(&old));
            let in_mib = |range: Range<u64>| (range.start / MIB) as usize..(range.end / MIB) as usize;
            for (part, found) in parts(file(&new).size).into_iter().zip(stock.find(&file(&new))) {
                found.into_iter().for_each(|(_, range)| {
                    assert_eq!(bytes(&old)[in_mib(range)], bytes(&new)[in_mib(part.clone())]);
                    copied += 1;
                });
            }
        }
        assert!(copied > 500, "{copied}");
    }

    #[test]
    fn parts_are_equal_and_never_too_many() {
        assert_eq!(parts(0).len(), 1);
        for size in [1, 16 * MIB, 16 * MIB + 1, 160_000 * MIB + 1, 8 << 40] {
            let parts = parts(size);
            assert!(parts.len() <= 10_000 && parts[parts.len() - 1].end == size);
            assert!(parts.iter().enumerate().all(|(number, part)| part.start == number as u64 * parts[0].end));
        }
    }
}

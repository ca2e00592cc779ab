//! What has been read of a file that has yet to be compared with its checksum. Pure: no locks and no I/O.
//!
//! The first CRC-32C that a block is seen with stands. A read that gives another is refused, and changes nothing.

use std::collections::BTreeMap;

use mega_cache::block_count;
use mega_remote::Checksum;

use super::hasher::{BlockSum, blocks_match, works_by_block};

/// The blocks of one file that have been read.
#[derive(Default)]
pub(super) struct SeenBlocks {
    blocks: BTreeMap<usize, SeenBlock>,
    /// Whether the file matches its checksum, if it has been hashed from front to back.
    pub hash_matches: Option<bool>,
}

struct SeenBlock {
    crc: u32,
    /// `None` if the block went by before the store had told its checksum, or if that is a hash of several blocks.
    sum: Option<BlockSum>,
}

impl SeenBlocks {
    /// Records a read of `block`. Returns false if an earlier read had another `crc`.
    pub fn admit(&mut self, block: usize, crc: u32, sum: Option<BlockSum>) -> bool {
        let seen = self.blocks.entry(block).or_insert(SeenBlock { crc, sum: None });
        if seen.crc != crc {
            return false;
        }
        if sum.is_some() {
            seen.sum = sum;
        }
        true
    }

    pub fn is_empty(&self) -> bool {
        self.blocks.is_empty()
    }

    pub fn contains(&self, block: usize) -> bool {
        self.blocks.contains_key(&block)
    }

    /// Whether the share of `block` in the file's checksum is known.
    pub fn has_sum(&self, block: usize) -> bool {
        self.blocks.get(&block).is_some_and(|seen| seen.sum.is_some())
    }

    /// The CRC-32C of each block that has been seen, in file order.
    pub fn crcs(&self) -> Vec<u32> {
        self.blocks.values().map(|seen| seen.crc).collect()
    }

    /// Whether each block that has been seen has its CRC-32C in `crcs`, which are those of a whole file.
    pub fn agree_with(&self, crcs: &[u32]) -> bool {
        self.blocks.iter().all(|(block, seen)| crcs[*block] == seen.crc)
    }

    /// Whether they make up a file of `size` bytes that has `checksum`. `None` if that cannot be told yet.
    pub fn compare(&self, checksum: &Checksum, size: u64) -> Option<bool> {
        if self.hash_matches.is_some() {
            return self.hash_matches;
        }
        let sums: Vec<_> = self.blocks.values().filter_map(|seen| seen.sum.as_ref()).collect();
        let has_all_sums = works_by_block(checksum, size) && sums.len() == block_count(size);
        has_all_sums.then(|| blocks_match(checksum, size, &sums))
    }
}

#[cfg(test)]
mod tests {
    use mega_cache::{BLOCK_SIZE, Crc};
    use mega_remote::Algorithm;

    use super::*;
    use crate::file::BlockHasher;
    use crate::file::testing::random_bytes;

    fn crc32_of(bytes: &[u8]) -> Checksum {
        let value = crc_fast::crc32_iso_hdlc(bytes).to_be_bytes().into();
        Checksum { algorithm: Algorithm::Crc32, value, part_ends: None, assumption: None, wrapping: None }
    }

    fn admit(seen: &mut SeenBlocks, checksum: &Checksum, file: &[u8], block: usize) -> bool {
        let bytes = file.chunks(BLOCK_SIZE as usize).nth(block).unwrap();
        let mut hasher = BlockHasher::new(checksum, file.len() as u64, block).unwrap();
        hasher.update(bytes);
        seen.admit(block, Crc::of(bytes), Some(hasher.finish(Crc::of(bytes))))
    }

    #[test]
    fn blocks_in_any_order_give_a_result_only_when_all_are_there() {
        let mut random = fastrand::Rng::with_seed(3);
        let mut file = random_bytes(3 * BLOCK_SIZE + 7, 3);
        let size = file.len() as u64;
        for round in 0..8 {
            let checksum = crc32_of(&file);
            let is_intact = round % 2 == 0;
            if !is_intact {
                file[random.usize(..size as usize)] ^= 1;
            }
            let mut order = [0, 1, 2, 3];
            random.shuffle(&mut order);
            let mut seen = SeenBlocks::default();
            for block in order {
                assert_eq!(seen.compare(&checksum, size), None);
                assert!(admit(&mut seen, &checksum, &file, block));
            }
            assert_eq!(seen.compare(&checksum, size), Some(is_intact), "{order:?}");
        }
    }

    #[test]
    fn a_good_read_does_not_make_up_for_a_bad_one_that_was_handed_out() {
        let checksum = crc32_of(b"good");
        let mut seen = SeenBlocks::default();
        assert!(admit(&mut seen, &checksum, b"evil", 0));
        assert!(!admit(&mut seen, &checksum, b"good", 0));
        assert_eq!(seen.compare(&checksum, 4), Some(false));
    }

    #[test]
    fn a_block_seen_before_the_checksum_was_known_has_to_be_read_again() {
        let checksum = crc32_of(b"good");
        let mut seen = SeenBlocks::default();
        assert!(seen.admit(0, Crc::of(b"good"), None));
        assert!(seen.contains(0) && !seen.has_sum(0));
        assert_eq!(seen.compare(&checksum, 4), None);

        assert!(admit(&mut seen, &checksum, b"good", 0));
        assert!(seen.admit(0, Crc::of(b"good"), None));
        assert_eq!(seen.compare(&checksum, 4), Some(true));
    }
}

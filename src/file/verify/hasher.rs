//! Computes the checksum that a store publishes for a file. Every algorithm is chosen in [`RunningChecksum::new`].
//!
//! A [`FileHasher`] takes the file from front to back, and works for any checksum. A [`BlockHasher`] takes one block,
//! so blocks can come in any order; that works only for a CRC, or for a file of one block.
//!
//! A composite checksum is that of a multipart upload: the checksum of the parts' checksums, one after another. Each
//! part has a [`PartHasher`], so several can be hashed at once.

use std::ops::Range;

use mega_cache::{block_count, block_range};
use mega_remote::{Algorithm, Checksum};
use sha2::Digest;

use super::crc::CrcKind;
use crate::base::ranges::overlap;

/// The checksum of the bytes so far, by one algorithm.
enum RunningChecksum {
    Crc(CrcKind, Box<crc_fast::Digest>),
    /// boto3's default. Without AVX-512, this library is the faster one.
    Crc32(crc32fast::Hasher),
    Sha256(sha2::Sha256),
    Sha1(sha1::Sha1),
    Md5(md5::Md5),
}

impl RunningChecksum {
    /// Starts a checksum of `size` bytes. Only Git's hash depends on the size.
    fn new(algorithm: Algorithm, size: u64) -> Self {
        match algorithm {
            Algorithm::Crc32 => Self::Crc32(crc32fast::Hasher::new()),
            Algorithm::Crc32c | Algorithm::Crc64Nvme => {
                let kind = CrcKind::of(algorithm).expect("it is a CRC");
                Self::Crc(kind, Box::new(kind.digest()))
            }
            Algorithm::Sha256 => Self::Sha256(Digest::new()),
            Algorithm::Sha1 => Self::Sha1(Digest::new()),
            Algorithm::Md5 => Self::Md5(Digest::new()),
            Algorithm::GitBlob => Self::Sha1(Digest::new_with_prefix(format!("blob {size}\0"))),
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc(_, digest) => digest.update(bytes),
            Self::Crc32(crc) => crc.update(bytes),
            Self::Sha256(hash) => hash.update(bytes),
            Self::Sha1(hash) => hash.update(bytes),
            Self::Md5(hash) => hash.update(bytes),
        }
    }

    /// Returns the checksum as a store writes it, and starts a new one.
    fn finish_and_reset(&mut self) -> Vec<u8> {
        match self {
            Self::Crc(kind, digest) => kind.to_bytes(digest.finalize_reset()),
            Self::Crc32(crc) => std::mem::take(crc).finalize().to_be_bytes().to_vec(),
            Self::Sha256(hash) => hash.finalize_reset().to_vec(),
            Self::Sha1(hash) => hash.finalize_reset().to_vec(),
            Self::Md5(hash) => hash.finalize_reset().to_vec(),
        }
    }
}

/// Cuts a stream of bytes into pieces that end at given offsets, and computes a checksum of each piece.
struct PieceHasher {
    running: RunningChecksum,
    /// The offset in the file of the next byte.
    offset: u64,
    /// The ends of the pieces to come, the last one first.
    ends: Vec<u64>,
    /// The end and the checksum of each finished piece.
    finished: Vec<(u64, Vec<u8>)>,
}

impl PieceHasher {
    fn new(running: RunningChecksum, start: u64, mut ends: Vec<u64>) -> Self {
        ends.reverse();
        let mut hasher = Self { running, offset: start, ends, finished: Vec::new() };
        // Empty pieces at the start are finished already.
        hasher.update(&[]);
        hasher
    }

    fn update(&mut self, mut bytes: &[u8]) {
        while let Some(&end) = self.ends.last() {
            let (in_piece, rest) = bytes.split_at((end - self.offset).min(bytes.len() as u64) as usize);
            self.running.update(in_piece);
            self.offset += in_piece.len() as u64;
            bytes = rest;
            if self.offset < end {
                break;
            }
            self.ends.pop();
            self.finished.push((end, self.running.finish_and_reset()));
        }
    }
}

/// Whether a file whose parts have the checksums `parts` has `checksum`. Unless that is composite, there is one part.
pub(crate) fn parts_match(checksum: &Checksum, parts: &[Vec<u8>]) -> bool {
    let joined = parts.concat();
    if checksum.part_ends.is_none() {
        return joined == checksum.value;
    }
    let mut composite = RunningChecksum::new(checksum.algorithm, 0);
    composite.update(&joined);
    composite.finish_and_reset() == checksum.value
}

/// Where each part of a file of `size` bytes ends.
fn part_ends(checksum: &Checksum, size: u64) -> Vec<u64> {
    checksum.part_ends.clone().unwrap_or_else(|| vec![size])
}

/// Computes the checksum of one part of a file, which is given to it from front to back.
pub(crate) struct PartHasher {
    /// The bytes of the file that it has yet to be given.
    pub remaining: Range<u64>,
    running: RunningChecksum,
    /// How many zeros the checksum covers after the part.
    padding: usize,
}

impl PartHasher {
    /// One for each part of a file of `size` bytes that should have `checksum`, in order.
    pub fn for_each_part(checksum: &Checksum, size: u64) -> Vec<Self> {
        let mut hashers = Vec::new();
        let mut start = 0;
        for end in part_ends(checksum, size) {
            let mut running = RunningChecksum::new(checksum.algorithm, size);
            let mut padding = 0;
            if let Some(wrapping) = &checksum.wrapping {
                running.update(&wrapping.header);
                padding = wrapping.padding;
            }
            hashers.push(Self { remaining: start..end, running, padding });
            start = end;
        }
        hashers
    }

    /// Takes those of `bytes`, which lie at `offset` in the file, that are its next ones.
    pub fn update(&mut self, offset: u64, bytes: &[u8]) {
        if let Some((_, own)) = overlap(&self.remaining, &(offset..offset + bytes.len() as u64)) {
            self.remaining.start += own.len() as u64;
            self.running.update(&bytes[own]);
        }
    }

    /// The part's checksum, for [`parts_match`].
    pub fn finish(mut self) -> Vec<u8> {
        self.running.update(&vec![0; self.padding]);
        self.running.finish_and_reset()
    }
}

/// Compares a file, which is given to it from front to back, with a checksum.
pub(crate) struct FileHasher {
    checksum: Checksum,
    parts: Vec<PartHasher>,
    offset: u64,
}

impl FileHasher {
    /// For a file of `size` bytes that should have `checksum`.
    pub fn new(checksum: &Checksum, size: u64) -> Self {
        Self { checksum: checksum.clone(), parts: PartHasher::for_each_part(checksum, size), offset: 0 }
    }

    /// Takes the file's next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        let start = self.offset;
        self.offset += bytes.len() as u64;
        let first = self.parts.partition_point(|part| part.remaining.end <= start);
        for part in self.parts[first..].iter_mut().take_while(|part| part.remaining.start < self.offset) {
            part.update(start, bytes);
        }
    }

    /// Whether the bytes that it was given have the checksum.
    pub fn matches(self) -> bool {
        let parts: Vec<_> = self.parts.into_iter().map(PartHasher::finish).collect();
        parts_match(&self.checksum, &parts)
    }
}

/// One block's share of its file's checksum.
pub(super) enum BlockSum {
    /// The end and the CRC of each piece of the block, which is cut wherever a part ends.
    Pieces(Vec<(u64, u64)>),
    /// The block is the whole file, which does or does not match.
    WholeFile { matches: bool },
}

/// Computes a [`BlockSum`] while the block's bytes go by.
pub(crate) struct BlockHasher(Method);

enum Method {
    /// The block's CRC-32C, which is computed for the cache anyway, is all that is needed.
    ReuseCrc32c {
        block_end: u64,
    },
    Pieces(PieceHasher),
    WholeFile(FileHasher),
}

/// Whether `checksum` of a file of `size` bytes can be computed from its blocks in any order.
pub(super) fn works_by_block(checksum: &Checksum, size: u64) -> bool {
    block_count(size) == 1 || (size > 0 && CrcKind::of(checksum.algorithm).is_some())
}

impl BlockHasher {
    /// For `block` of a file of `size` bytes. `None` if `checksum` is a hash that needs several blocks in order.
    pub(super) fn new(checksum: &Checksum, size: u64, block: usize) -> Option<Self> {
        if CrcKind::of(checksum.algorithm).is_none() {
            return (block_count(size) == 1).then(|| Self(Method::WholeFile(FileHasher::new(checksum, size))));
        }
        let range = block_range(size, block);
        let part_ends = checksum.part_ends.as_deref().unwrap_or_default();
        let later_ends = &part_ends[part_ends.partition_point(|end| *end <= range.start)..];
        let mut ends: Vec<_> = later_ends.iter().copied().take_while(|end| *end < range.end).collect();
        if ends.is_empty() && checksum.algorithm == Algorithm::Crc32c {
            return Some(Self(Method::ReuseCrc32c { block_end: range.end }));
        }
        ends.push(range.end);
        let running = RunningChecksum::new(checksum.algorithm, size);
        Some(Self(Method::Pieces(PieceHasher::new(running, range.start, ends))))
    }

    /// Takes the block's next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            Method::ReuseCrc32c { .. } => {}
            Method::Pieces(hasher) => hasher.update(bytes),
            Method::WholeFile(hasher) => hasher.update(bytes),
        }
    }

    /// The block's share of the checksum. `crc` is the block's CRC-32C.
    pub(super) fn finish(self, crc: u32) -> BlockSum {
        let big_endian = |bytes: Vec<u8>| bytes.into_iter().fold(0, |value, byte| value << 8 | u64::from(byte));
        match self.0 {
            Method::ReuseCrc32c { block_end } => BlockSum::Pieces(vec![(block_end, crc.into())]),
            Method::Pieces(hasher) => {
                BlockSum::Pieces(hasher.finished.into_iter().map(|(end, crc)| (end, big_endian(crc))).collect())
            }
            Method::WholeFile(hasher) => BlockSum::WholeFile { matches: hasher.matches() },
        }
    }
}

/// Whether `sums`, which are those of all blocks of a file of `size` bytes in order, make up `checksum`.
pub(super) fn blocks_match(checksum: &Checksum, size: u64, sums: &[&BlockSum]) -> bool {
    let Some(kind) = CrcKind::of(checksum.algorithm) else {
        return matches!(sums, [BlockSum::WholeFile { matches: true }]);
    };
    let pieces = sums.iter().flat_map(|sum| match sum {
        BlockSum::Pieces(pieces) => &pieces[..],
        BlockSum::WholeFile { .. } => &[],
    });
    let mut pieces = pieces.peekable();
    let mut parts = Vec::new();
    let mut offset = 0;
    for part_end in part_ends(checksum, size) {
        let mut part_crc = 0;
        while let Some(&(end, crc)) = pieces.next_if(|(end, _)| *end <= part_end) {
            part_crc = kind.join(part_crc, crc, end - offset);
            offset = end;
        }
        parts.push(kind.to_bytes(part_crc));
    }
    parts_match(checksum, &parts)
}

#[cfg(test)]
mod tests {
    use mega_cache::{BLOCK_SIZE, Crc};

    use super::*;

    /// As a store computes it.
    fn published(algorithm: Algorithm, bytes: &[u8], part_ends: Option<Vec<u64>>) -> Checksum {
        let of = |bytes: &[u8]| {
            let mut state = RunningChecksum::new(algorithm, bytes.len() as u64);
            state.update(bytes);
            state.finish_and_reset()
        };
        let composite = |ends: &Vec<u64>| {
            let starts = [0].into_iter().chain(ends.iter().copied());
            of(&starts.zip(ends).flat_map(|(start, end)| of(&bytes[start as usize..*end as usize])).collect::<Vec<_>>())
        };
        Checksum {
            wrapping: None,
            algorithm,
            value: part_ends.as_ref().map_or_else(|| of(bytes), composite),
            part_ends,
            assumption: None,
        }
    }

    fn both_ways(checksum: &Checksum, bytes: &[u8], step: usize) -> [bool; 2] {
        let size = bytes.len() as u64;
        let mut in_order = FileHasher::new(checksum, size);
        bytes.chunks(step).for_each(|chunk| in_order.update(chunk));
        let sum = |(block, bytes): (usize, &[u8])| {
            let mut hasher = BlockHasher::new(checksum, size, block).unwrap();
            bytes.chunks(step).for_each(|chunk| hasher.update(chunk));
            hasher.finish(Crc::of(bytes))
        };
        let sums: Vec<_> = bytes.chunks(BLOCK_SIZE as usize).enumerate().map(sum).collect();
        [in_order.matches(), blocks_match(checksum, size, &Vec::from_iter(&sums))]
    }

    #[test]
    fn any_parts_give_the_stores_checksum_and_any_flip_does_not() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut bytes = vec![0; 3 * BLOCK_SIZE as usize + 5];
        random.fill(&mut bytes);
        let size = bytes.len() as u64;
        for round in 0..24 {
            let mut ends: Vec<_> = (0..round / 6).map(|_| random.u64(1..size)).collect();
            // One part ends with a block, and the last may be empty.
            ends.extend([2 * BLOCK_SIZE, size, size].into_iter().take(2 + round % 2));
            ends.sort_unstable();
            let algorithm = [Algorithm::Crc32, Algorithm::Crc32c, Algorithm::Crc64Nvme][round % 3];
            let checksum = published(algorithm, &bytes, Some(ends).filter(|_| round >= 3));
            let (step, at) = (random.usize(1000..1 << 20), random.usize(..bytes.len()));
            assert_eq!(both_ways(&checksum, &bytes, step), [true; 2], "{checksum:?}");
            bytes[at] ^= 1;
            assert_eq!(both_ways(&checksum, &bytes, step), [false; 2], "{checksum:?} at {at}");
        }
    }

    #[test]
    fn each_algorithm_gives_its_published_test_vector() {
        let vectors = [
            (Algorithm::Crc32, "123456789", "cbf43926"),
            (Algorithm::Crc32c, "123456789", "e3069283"),
            (Algorithm::Crc64Nvme, "123456789", "ae8b14860a799888"),
            (Algorithm::Md5, "abc", "900150983cd24fb0d6963f7d28e17f72"),
            (Algorithm::Sha1, "abc", "a9993e364706816aba3e25717850c26c9cd0d89d"),
            (Algorithm::Sha256, "abc", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"),
            (Algorithm::GitBlob, "hello\n", "ce013625030ba8dba906f756967f9e9ca394464a"),
        ];
        for (algorithm, text, value) in vectors {
            let checksum = Checksum {
                algorithm,
                value: hex::decode(value).unwrap(),
                part_ends: None,
                assumption: None,
                wrapping: None,
            };
            let mut bytes = text.as_bytes().to_vec();
            assert_eq!(both_ways(&checksum, &bytes, 2), [true; 2], "{algorithm:?}");
            bytes[0] ^= 1;
            assert_eq!(both_ways(&checksum, &bytes, 2), [false; 2], "{algorithm:?}");
        }
    }

    #[test]
    fn a_hash_of_several_blocks_needs_them_in_order() {
        let checksum = published(Algorithm::Sha256, b"", None);
        assert!(works_by_block(&checksum, BLOCK_SIZE));
        assert!(!works_by_block(&checksum, BLOCK_SIZE + 1));
        assert!(BlockHasher::new(&checksum, BLOCK_SIZE + 1, 0).is_none());
        assert!(FileHasher::new(&checksum, 0).matches(), "an empty file has a hash too");
    }
}

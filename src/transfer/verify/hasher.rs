//! Computing a store's checksum: of a file from front to back, or, for a CRC, of its blocks in any order.

use mega_cache::{block_count, block_range};
use mega_remote::{Algorithm, Checksum};
use sha2::Digest;

use super::crc::CrcKind;

enum State {
    Crc(CrcKind, Box<crc_fast::Digest>),
    Sha256(sha2::Sha256),
    Sha1(sha1::Sha1),
    Md5(md5::Md5),
}

impl State {
    fn new(algorithm: Algorithm, size: u64) -> Self {
        match (CrcKind::of(algorithm), algorithm) {
            (Some(kind), _) => Self::Crc(kind, Box::new(kind.digest())),
            (_, Algorithm::Sha256) => Self::Sha256(Digest::new()),
            (_, Algorithm::Md5) => Self::Md5(Digest::new()),
            (_, Algorithm::GitBlob) => Self::Sha1(Digest::new_with_prefix(format!("blob {size}\0"))),
            _ => Self::Sha1(Digest::new()),
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc(_, digest) => digest.update(bytes),
            Self::Sha256(hash) => hash.update(bytes),
            Self::Sha1(hash) => hash.update(bytes),
            Self::Md5(hash) => hash.update(bytes),
        }
    }

    /// The checksum so far. It then starts again.
    fn take(&mut self) -> Vec<u8> {
        match self {
            Self::Crc(kind, digest) => kind.to_bytes(digest.finalize_reset()),
            Self::Sha256(hash) => hash.finalize_reset().to_vec(),
            Self::Sha1(hash) => hash.finalize_reset().to_vec(),
            Self::Md5(hash) => hash.finalize_reset().to_vec(),
        }
    }
}

/// Checksums a stream of bytes in pieces that end at given offsets.
struct Pieces {
    state: State,
    at: u64,
    /// Of the pieces to come, the last first.
    ends: Vec<u64>,
    /// Each finished piece's end and checksum.
    done: Vec<(u64, Vec<u8>)>,
}

impl Pieces {
    fn new(state: State, start: u64, mut ends: Vec<u64>) -> Self {
        ends.reverse();
        let mut pieces = Self { state, at: start, ends, done: Vec::new() };
        pieces.update(&[]);
        pieces
    }

    fn update(&mut self, mut bytes: &[u8]) {
        while let Some(&end) = self.ends.last() {
            let (now, later) = bytes.split_at((end - self.at).min(bytes.len() as u64) as usize);
            self.state.update(now);
            self.at += now.len() as u64;
            bytes = later;
            if self.at < end {
                break;
            }
            self.ends.pop();
            self.done.push((end, self.state.take()));
        }
    }
}

/// Whether `checksum` is that of a file whose parts have the checksums `parts`. A file that is not a composite has one.
fn parts_match(checksum: &Checksum, parts: &[Vec<u8>]) -> bool {
    let joined = parts.concat();
    if checksum.part_ends.is_none() {
        return joined == checksum.value;
    }
    let mut of_parts = State::new(checksum.algorithm, 0);
    of_parts.update(&joined);
    of_parts.take() == checksum.value
}

fn part_ends(checksum: &Checksum, size: u64) -> Vec<u64> {
    checksum.part_ends.clone().unwrap_or_else(|| vec![size])
}

/// Checks a file that is given to it from front to back.
pub(crate) struct FileHasher {
    checksum: Checksum,
    parts: Pieces,
}

impl FileHasher {
    pub fn new(checksum: &Checksum, size: u64) -> Self {
        let parts = Pieces::new(State::new(checksum.algorithm, size), 0, part_ends(checksum, size));
        Self { checksum: checksum.clone(), parts }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.parts.update(bytes);
    }

    pub fn matches(self) -> bool {
        let parts: Vec<_> = self.parts.done.into_iter().map(|(_, checksum)| checksum).collect();
        parts_match(&self.checksum, &parts)
    }
}

/// What one block contributes to its file's checksum.
#[derive(Clone)]
pub(super) enum BlockSum {
    /// The end and the CRC of each piece, the block being cut where a part ends.
    Pieces(Vec<(u64, u64)>),
    /// The block is the whole file, which does or does not match.
    WholeFile(bool),
}

/// Computes a [`BlockSum`] while the block's bytes go by.
pub(crate) struct BlockHasher(Method);

enum Method {
    /// The cache's CRC of the block, which ends here, is all that is needed.
    CacheCrc(u64),
    Pieces(Pieces),
    WholeFile(FileHasher),
}

/// Whether the blocks of a file can be checksummed in any order.
pub(super) fn works_by_block(checksum: &Checksum, size: u64) -> bool {
    block_count(size) == 1 || size > 0 && CrcKind::of(checksum.algorithm).is_some()
}

impl BlockHasher {
    /// `None` for a hash that needs the file's blocks in order.
    pub(super) fn new(checksum: &Checksum, size: u64, block: usize) -> Option<Self> {
        if CrcKind::of(checksum.algorithm).is_none() {
            return (block_count(size) == 1).then(|| Self(Method::WholeFile(FileHasher::new(checksum, size))));
        }
        let range = block_range(size, block);
        let parts = checksum.part_ends.as_deref().unwrap_or_default();
        let later_parts = &parts[parts.partition_point(|end| *end <= range.start)..];
        let mut ends: Vec<_> = later_parts.iter().copied().take_while(|end| *end < range.end).collect();
        if ends.is_empty() && checksum.algorithm == Algorithm::Crc32c {
            return Some(Self(Method::CacheCrc(range.end)));
        }
        ends.push(range.end);
        Some(Self(Method::Pieces(Pieces::new(State::new(checksum.algorithm, size), range.start, ends))))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.0 {
            Method::CacheCrc(_) => {}
            Method::Pieces(pieces) => pieces.update(bytes),
            Method::WholeFile(hasher) => hasher.update(bytes),
        }
    }

    /// `crc` is the block's CRC-32C.
    pub(super) fn finish(self, crc: u32) -> BlockSum {
        let number = |bytes: Vec<u8>| bytes.into_iter().fold(0, |value, byte| value << 8 | u64::from(byte));
        match self.0 {
            Method::CacheCrc(end) => BlockSum::Pieces(vec![(end, crc.into())]),
            Method::Pieces(pieces) => {
                BlockSum::Pieces(pieces.done.into_iter().map(|(end, crc)| (end, number(crc))).collect())
            }
            Method::WholeFile(hasher) => BlockSum::WholeFile(hasher.matches()),
        }
    }
}

/// Whether `sums`, which are those of all blocks in order, make up `checksum`.
pub(super) fn blocks_match(checksum: &Checksum, size: u64, sums: &[&BlockSum]) -> bool {
    let Some(kind) = CrcKind::of(checksum.algorithm) else { return matches!(sums, [BlockSum::WholeFile(true)]) };
    let pieces = sums.iter().flat_map(|sum| if let BlockSum::Pieces(pieces) = sum { &pieces[..] } else { &[] });
    let mut pieces = pieces.peekable();
    let (mut parts, mut at) = (Vec::new(), 0);
    for part_end in part_ends(checksum, size) {
        let mut part = 0;
        while let Some(&(end, crc)) = pieces.next_if(|(end, _)| *end <= part_end) {
            part = kind.join(part, crc, end - at);
            at = end;
        }
        parts.push(kind.to_bytes(part));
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
            let mut state = State::new(algorithm, bytes.len() as u64);
            state.update(bytes);
            state.take()
        };
        let composite = |ends: &Vec<u64>| {
            let starts = [0].into_iter().chain(ends.iter().copied());
            of(&starts.zip(ends).flat_map(|(start, end)| of(&bytes[start as usize..*end as usize])).collect::<Vec<_>>())
        };
        Checksum {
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
}

//! What a signature says of one file's bytes, and the hashing that checks it.

use sha2::Digest;

use crate::format::manifest::{FileChecksums, Hash, Sha};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HashType {
    Sha256,
    Blake2b,
    Blake3,
}

impl HashType {
    pub const ALL: [Self; 3] = [Self::Sha256, Self::Blake2b, Self::Blake3];

    /// What a statement calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "sha256",
            Self::Blake2b => "blake2b",
            Self::Blake3 => "blake3",
        }
    }

    /// The length in bytes of its hashes.
    pub fn output_len(self) -> usize {
        match self {
            Self::Sha256 | Self::Blake3 => 32,
            Self::Blake2b => 64,
        }
    }
}

/// The signed hash of a whole file, or the hashes of its consecutive parts. The format calls those parts shards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FileDigest {
    pub(super) hash_type: HashType,
    /// Where each part ends, in ascending order. Empty if the file was hashed whole.
    pub(super) part_ends: Vec<u64>,
    /// The hashes, one after another.
    pub(super) value: Vec<u8>,
}

impl FileDigest {
    /// A hash that identifies this digest, for the cache to remember checks by.
    pub fn id(&self) -> Sha {
        let start = format!("{} {:?} ", self.hash_type.name(), self.part_ends);
        Sha::of(&[start.as_bytes(), &self.value].concat())
    }

    /// Whether a file of `size` bytes may have it. Only the hashes of parts tell the size.
    pub fn allows_size(&self, size: u64) -> bool {
        self.part_ends.last().is_none_or(|end| *end == size)
    }

    /// Whether it is sure to be of other bytes than those that a manifest's `checksums` are of.
    pub fn contradicts(&self, checksums: &FileChecksums) -> bool {
        let is_comparable = self.hash_type == HashType::Sha256 && self.part_ends.len() <= 1;
        !self.allows_size(checksums.size) || (is_comparable && self.value != checksums.sha256.0)
    }

    /// Whether it is the digest of `bytes`.
    pub fn matches(&self, bytes: &[u8]) -> bool {
        let mut check = DigestCheck::new(self);
        check.update(bytes);
        check.finish().is_some()
    }
}

enum Hasher {
    Sha256(sha2::Sha256),
    Blake2b(Box<blake2::Blake2b512>),
    Blake3(Box<blake3::Hasher>),
}

impl Hasher {
    fn new(hash_type: HashType) -> Self {
        match hash_type {
            HashType::Sha256 => Self::Sha256(Digest::new()),
            HashType::Blake2b => Self::Blake2b(Box::default()),
            HashType::Blake3 => Self::Blake3(Box::default()),
        }
    }

    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hash) => hash.update(bytes),
            Self::Blake2b(hash) => hash.update(bytes),
            Self::Blake3(hash) => _ = hash.update(bytes),
        }
    }

    fn finish(self) -> Vec<u8> {
        match self {
            Self::Sha256(hash) => hash.finalize().to_vec(),
            Self::Blake2b(hash) => hash.finalize().to_vec(),
            Self::Blake3(hash) => blake3::Hasher::finalize(&hash).as_bytes().to_vec(),
        }
    }
}

/// Compares a file, which is given to it from front to back, with a [`FileDigest`].
pub(crate) struct DigestCheck {
    expected: FileDigest,
    /// For the part that the next byte is in.
    hasher: Hasher,
    /// How many bytes it has been given.
    offset: u64,
    /// The hashes of the parts that have ended, one after another.
    found: Vec<u8>,
    /// The SHA-256 of the whole file. `None` if that is what `hasher` computes.
    whole: Option<sha2::Sha256>,
}

impl DigestCheck {
    pub fn new(expected: &FileDigest) -> Self {
        let is_plain_sha256 = expected.hash_type == HashType::Sha256 && expected.part_ends.is_empty();
        Self {
            expected: expected.clone(),
            hasher: Hasher::new(expected.hash_type),
            offset: 0,
            found: Vec::new(),
            whole: (!is_plain_sha256).then(sha2::Sha256::new),
        }
    }

    /// Takes the file's next bytes.
    pub fn update(&mut self, mut bytes: &[u8]) {
        if let Some(whole) = &mut self.whole {
            whole.update(bytes);
        }
        let hash_type = self.expected.hash_type;
        while let Some(&end) = self.expected.part_ends.get(self.found.len() / hash_type.output_len())
            && end - self.offset <= bytes.len() as u64
        {
            let (in_part, rest) = bytes.split_at((end - self.offset) as usize);
            self.hasher.update(in_part);
            self.found.extend(std::mem::replace(&mut self.hasher, Hasher::new(hash_type)).finish());
            self.offset = end;
            bytes = rest;
        }
        self.hasher.update(bytes);
        self.offset += bytes.len() as u64;
    }

    /// The file's SHA-256, if the bytes that it was given have the digest. `None` if they do not.
    pub fn finish(self) -> Option<Sha> {
        let found = if self.expected.part_ends.is_empty() { self.hasher.finish() } else { self.found };
        if found != self.expected.value || !self.expected.allows_size(self.offset) {
            return None;
        }
        let sha256 = self.whole.map_or(found, |whole| whole.finalize().to_vec());
        Some(Hash(sha256.try_into().expect("it is a SHA-256")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: &[u8] = b"0123456789";

    fn in_parts_of_four() -> FileDigest {
        let value = BYTES.chunks(4).flat_map(|part| Sha::of(part).0).collect();
        FileDigest { hash_type: HashType::Sha256, part_ends: vec![4, 8, 10], value }
    }

    #[test]
    fn parts_are_found_however_the_bytes_arrive() {
        for step in 1..=BYTES.len() {
            let mut check = DigestCheck::new(&in_parts_of_four());
            for piece in BYTES.chunks(step) {
                check.update(piece);
            }
            assert_eq!(check.finish(), Some(Sha::of(BYTES)));
        }
    }

    #[test]
    fn a_file_that_is_longer_or_shorter_than_its_parts_does_not_match() {
        for other in [&b"0123456789a"[..], b"01234567", b"012345678", b"", b"0123x56789"] {
            assert!(!in_parts_of_four().matches(other));
        }
    }
}

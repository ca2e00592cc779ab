//! The checksums that stores publish for whole objects. Computing one is the reader's job.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// A function that a store checks objects with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// CRC-64/NVME, which S3 adds to uploads that bring no checksum.
    Crc64Nvme,
    /// CRC-32C, which every object of Google's has.
    Crc32c,
    /// CRC-32, the default of boto3 and the AWS CLI.
    Crc32,
    /// SHA-256.
    Sha256,
    /// SHA-1.
    Sha1,
    /// MD5.
    Md5,
    /// Git's name for the bytes as a blob.
    GitBlob,
}

/// What had to be assumed to read a store's checksum. If the bytes do not match, it may be this that is wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assumption {
    /// All parts but the last are as long as the first.
    EqualParts,
    /// The ETag is an MD5, as it looks to be.
    EtagIsMd5,
}

/// The checksum of one version of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    /// How it is computed.
    pub algorithm: Algorithm,
    /// A CRC is big-endian.
    pub value: Vec<u8>,
    /// For a composite checksum, the offset at which each part ends. `value` is then the checksum of the parts'
    /// checksums, one after another.
    pub part_ends: Option<Vec<u64>>,
    /// `None` if the store has said all of the above.
    pub assumption: Option<Assumption>,
}

/// What is known of an object's checksum.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Published {
    /// Nothing, and the store is not to be asked: the version is one that the cache remembers.
    #[default]
    Unknown,
    /// The store has to be asked.
    OnRequest,
    /// The store has none, or will not tell.
    Nothing,
    /// The store has this one.
    Checksum(Checksum),
}

impl Algorithm {
    fn bytes(self) -> usize {
        match self {
            Self::Crc32c | Self::Crc32 => 4,
            Self::Crc64Nvme => 8,
            Self::Md5 => 16,
            Self::Sha1 | Self::GitBlob => 20,
            Self::Sha256 => 32,
        }
    }
}

impl Checksum {
    fn new(algorithm: Algorithm, value: Vec<u8>) -> Option<Self> {
        (value.len() == algorithm.bytes()).then_some(Self { algorithm, value, part_ends: None, assumption: None })
    }

    pub(crate) fn from_base64(algorithm: Algorithm, text: &str) -> Option<Self> {
        Self::new(algorithm, BASE64_STANDARD.decode(text.trim()).ok()?)
    }

    pub(crate) fn from_hex(algorithm: Algorithm, text: &str) -> Option<Self> {
        Self::new(algorithm, hex::decode(text).ok()?)
    }
}

impl From<Option<Checksum>> for Published {
    fn from(checksum: Option<Checksum>) -> Self {
        checksum.map_or(Self::Nothing, Self::Checksum)
    }
}

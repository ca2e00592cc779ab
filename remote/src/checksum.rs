//! The checksums that stores publish for whole objects.
//!
//! This crate only reads them from replies. Computing one, to compare with, is the caller's job.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// A checksum algorithm that some store uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// CRC-64/NVME, which S3 adds to uploads that bring no checksum.
    Crc64Nvme,
    /// CRC-32C, which every object in Google Cloud Storage has.
    Crc32c,
    /// CRC-32, the default of boto3 and the AWS CLI.
    Crc32,
    /// SHA-256.
    Sha256,
    /// SHA-1.
    Sha1,
    /// MD5.
    Md5,
    /// Git's object id for the bytes as a blob.
    GitBlob,
}

/// What had to be assumed to read a store's checksum. If the bytes do not match, the assumption may be at fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Assumption {
    /// All parts but the last are as long as the first.
    EqualParts,
    /// The ETag, which looks like an MD5, is the object's MD5.
    EtagIsMd5,
}

/// The checksum of one version of an object.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checksum {
    /// How it is computed.
    pub algorithm: Algorithm,
    /// The checksum's bytes. A CRC is big-endian.
    pub value: Vec<u8>,
    /// For a composite checksum, the offset at which each part ends. `value` is then the checksum of the parts'
    /// checksums, one after another.
    pub part_ends: Option<Vec<u64>>,
    /// What was assumed. `None` if the store itself has stated the algorithm, the value and the parts.
    pub assumption: Option<Assumption>,
    /// For the checksum of an archive in which the object is the only file, the archive's other bytes.
    pub wrapping: Option<Wrapping>,
}

/// The bytes of a tar archive around its one file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wrapping {
    /// Those before the file.
    pub header: Vec<u8>,
    /// How many zeros follow it.
    pub padding: usize,
}

/// What is known of an object's checksum.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Published {
    /// Nothing is known, and the store is not to be asked, because the version comes from the cache.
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
    /// The length in bytes of its checksums.
    fn output_len(self) -> usize {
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
    /// `None` if `value` has the wrong length for `algorithm`.
    fn new(algorithm: Algorithm, value: Vec<u8>) -> Option<Self> {
        let is_whole = value.len() == algorithm.output_len();
        is_whole.then_some(Self { algorithm, value, part_ends: None, assumption: None, wrapping: None })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_checksum_must_have_the_length_of_its_algorithm() {
        let value = |checksum: Option<Checksum>| checksum.map(|checksum| checksum.value);
        assert_eq!(value(Checksum::from_base64(Algorithm::Crc32c, " 4waSgw== ")), Some(vec![0xe3, 0x06, 0x92, 0x83]));
        assert_eq!(value(Checksum::from_hex(Algorithm::Md5, &"aB".repeat(16))), Some(vec![0xab; 16]));
        assert_eq!(Checksum::from_base64(Algorithm::Crc64Nvme, "4waSgw=="), None);
        assert_eq!(Checksum::from_base64(Algorithm::Crc32c, "not base64"), None);
        assert_eq!(Checksum::from_hex(Algorithm::Sha256, &"ab".repeat(20)), None);
        assert_eq!(Checksum::from_hex(Algorithm::Md5, &"*".repeat(32)), None);
    }
}

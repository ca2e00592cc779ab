//! The fields that `.mega` and `.megakv` files have in common.

use std::ops::Range;

use super::spec::{COMPRESSED, CRC32, KINDS, NO_CHECKSUM, NO_CODEC, SHA256, SHUFFLED, VERSION, ZSTD};
use crate::base::ranges::length;
use crate::format::cursor::{Cursor, Metadata};
use crate::format::{Checksum, Codec, Extent, Parsed, Stop};

/// What comes before the tensors' records.
pub(super) struct Preamble {
    pub tensor_count: u64,
    pub metadata: Metadata,
}

impl Preamble {
    /// Reads from the start of a file, whose magic the caller has checked.
    pub fn read(cursor: &mut Cursor<'_>) -> Parsed<Self> {
        let _magic = cursor.u32()?;
        let version = cursor.u32()?;
        if version != VERSION {
            let what = format!("is version {version} of the MEGA format");
            return Err(Stop::unsupported(what, "this build reads version 1"));
        }
        let tensor_count = cursor.tensor_count()?;
        let entry_count = cursor.u64()?;
        Ok(Self { tensor_count, metadata: cursor.metadata(&KINDS, entry_count)? })
    }
}

/// A checksum as a record holds it. A CRC-32 takes the first four bytes.
#[derive(Default)]
pub(super) struct ChecksumField {
    pub kind: u32,
    pub bytes: [u8; 32],
}

impl ChecksumField {
    pub fn read(cursor: &mut Cursor<'_>) -> Parsed<Self> {
        Ok(Self { kind: cursor.u32()?, bytes: cursor.array()? })
    }

    pub fn of(checksum: Option<Checksum>) -> Self {
        match checksum {
            None => Self::default(),
            Some(Checksum::Crc32(crc)) => {
                let mut bytes = [0; 32];
                bytes[..4].copy_from_slice(&crc.to_le_bytes());
                Self { kind: CRC32, bytes }
            }
            Some(Checksum::Sha256(bytes)) => Self { kind: SHA256, bytes },
        }
    }

    fn decode(&self, tensor: &str) -> Parsed<Option<Checksum>> {
        match (self.kind, self.bytes) {
            (NO_CHECKSUM, _) => Ok(None),
            (CRC32, [a, b, c, d, ..]) => Ok(Some(Checksum::Crc32(u32::from_le_bytes([a, b, c, d])))),
            (SHA256, hash) => Ok(Some(Checksum::Sha256(hash))),
            _ => Err(invalid_tensor(tensor, "has an unknown kind of checksum")),
        }
    }
}

/// The fields of a tensor's or a chunk's record that say where its bytes are and how they are encoded.
pub(super) struct ExtentFields {
    /// From the start of the payload.
    pub offset: u64,
    pub stored_size: u64,
    pub flags: u32,
    pub codec: u32,
    pub shuffle_width: u32,
    pub checksum: ChecksumField,
}

impl ExtentFields {
    /// Checks the fields, and returns the extent that decodes to the range `decoded` of `tensor`.
    pub fn extent(&self, tensor: &str, decoded: Range<u64>) -> Parsed<Extent> {
        let size = length(&decoded);
        let codec = match (self.flags & !SHUFFLED, self.codec) {
            (0, NO_CODEC) => Codec::None,
            (COMPRESSED, ZSTD) => Codec::Zstd,
            _ => return Err(invalid_tensor(tensor, "has flags and a codec that are unknown or disagree")),
        };
        let shuffle = (self.flags & SHUFFLED != 0).then_some(self.shuffle_width);
        if shuffle.is_some_and(|width| width == 0 || !size.is_multiple_of(width.into())) {
            return Err(invalid_tensor(tensor, "has a shuffle width that does not divide its size"));
        }
        let checksum = self.checksum.decode(tensor)?;

        let stored = Extent::plain(self.offset, self.stored_size);
        let extent = Extent { at: decoded.start, size, codec, shuffle, checksum, ..stored };
        if extent.is_possible() {
            Ok(extent)
        } else if extent.codec == Codec::None {
            Err(invalid_tensor(tensor, "has a stored size that does not fit its shape and dtype"))
        } else {
            Err(Stop::too_large(&format!("a tensor `{tensor}` of {size} bytes,"), "what its stored bytes can hold"))
        }
    }
}

/// Refuses a file for its record of `tensor`. `what` is worded to follow the tensor's name.
pub(super) fn invalid_tensor(tensor: &str, what: &str) -> Stop {
    Stop::invalid(format_args!("tensor `{tensor}` {what}"))
}

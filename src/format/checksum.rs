//! The checksums that a weight file can hold of its own bytes, as MEGA and ZIP do.
//!
//! A new kind is a variant of [`Checksum`], which the format's parser then puts into an extent (MEGA's does so in
//! `mega/fields.rs`). Those that a store or a manifest publishes about a whole file are not here.

use crc_fast::CrcAlgorithm::Crc32IsoHdlc;
use sha2::Digest;

/// The checksum that some bytes should have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Checksum {
    /// With the IEEE polynomial, as in zlib.
    Crc32(u32),
    Sha256([u8; 32]),
}

/// Checks bytes that come in pieces. Each variant has the running state and the expected value.
pub(crate) enum Checker {
    Crc32(Box<crc_fast::Digest>, u32),
    Sha256(sha2::Sha256, [u8; 32]),
}

/// Starts to compute the CRC of [`Checksum::Crc32`].
pub(crate) fn crc32() -> crc_fast::Digest {
    crc_fast::Digest::new(Crc32IsoHdlc)
}

impl Checksum {
    /// Starts to check bytes against it.
    pub fn checker(self) -> Checker {
        match self {
            Self::Crc32(crc) => Checker::Crc32(crc32().into(), crc),
            Self::Sha256(hash) => Checker::Sha256(sha2::Sha256::new(), hash),
        }
    }

    /// Whether `bytes` have this checksum.
    pub fn matches(self, bytes: &[u8]) -> bool {
        let mut checker = self.checker();
        checker.update(bytes);
        checker.passes()
    }
}

impl Checker {
    /// Takes the next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc32(state, _) => state.update(bytes),
            Self::Sha256(state, _) => state.update(bytes),
        }
    }

    /// Whether all the bytes together have the expected checksum.
    pub fn passes(self) -> bool {
        match self {
            Self::Crc32(state, crc) => state.finalize() == u64::from(crc),
            Self::Sha256(state, hash) => state.finalize()[..] == hash,
        }
    }
}

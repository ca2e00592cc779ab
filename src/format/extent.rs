//! A range of a file, how it is encoded, and its checksum.

use std::ops::Range;

use crc_fast::CrcAlgorithm::Crc32IsoHdlc;
use miniz_oxide::inflate::decompress_slice_iter_to_slice as inflate;
use sha2::Digest;

use crate::base::ranges::length;

/// A checksum of an extent or a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Checksum {
    /// IEEE, as in zlib.
    Crc32(u32),
    Sha256([u8; 32]),
}

/// A checksum being checked.
pub(crate) enum Checker {
    Crc32(Box<crc_fast::Digest>, u32),
    Sha256(sha2::Sha256, [u8; 32]),
}

pub(crate) fn crc32() -> crc_fast::Digest {
    crc_fast::Digest::new(Crc32IsoHdlc)
}

impl Checksum {
    pub fn checker(self) -> Checker {
        match self {
            Self::Crc32(crc) => Checker::Crc32(crc32().into(), crc),
            Self::Sha256(hash) => Checker::Sha256(sha2::Sha256::new(), hash),
        }
    }

    pub fn matches(self, bytes: &[u8]) -> bool {
        let mut checker = self.checker();
        checker.update(bytes);
        checker.passes()
    }
}

impl Checker {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc32(state, _) => state.update(bytes),
            Self::Sha256(state, _) => state.update(bytes),
        }
    }

    pub fn passes(self) -> bool {
        match self {
            Self::Crc32(state, crc) => state.finalize() == u64::from(crc),
            Self::Sha256(state, hash) => state.finalize()[..] == hash,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Codec {
    #[default]
    None,
    Zstd,
    Deflate,
    /// A storage format that this build does not know.
    Unknown(Box<str>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Extent {
    /// In the file.
    pub range: Range<u64>,
    /// Where its decoded bytes start in their storage.
    pub at: u64,
    /// Decoded. Without a codec, it is the range's length.
    pub size: u64,
    pub codec: Codec,
    /// The width of the elements whose bytes were shuffled before compression. It divides the size.
    pub shuffle: Option<u32>,
    pub checksum: Option<Checksum>,
    /// Its name in an archive.
    pub entry: Option<Box<str>>,
}

impl Extent {
    /// An end that overflows is past that of any file.
    pub fn plain(offset: u64, size: u64) -> Self {
        Self { range: offset..offset.saturating_add(size), size, ..Self::default() }
    }

    /// Whether it is stored as it lies in memory.
    pub(super) fn is_plain(&self) -> bool {
        self.codec == Codec::None && self.shuffle.is_none()
    }

    /// Whether it has a checksum that is of the decoded bytes, as ZIP's is.
    pub fn is_summed_decoded(&self) -> bool {
        self.checksum.is_some() && self.codec == Codec::Deflate
    }

    /// Its range in its storage.
    pub fn decoded(&self) -> Range<u64> {
        self.at..self.at + self.size
    }

    /// Whether the stored bytes are enough to yield the decoded ones, at the best ratio that the codec has.
    pub(super) fn is_possible(&self) -> bool {
        match self.codec {
            Codec::None => self.size == length(&self.range),
            Codec::Zstd => self.size / 32768 <= length(&self.range),
            Codec::Deflate => self.size / 1032 <= length(&self.range),
            Codec::Unknown(_) => true,
        }
    }

    /// Fills `out` from `stored`. `None` if that does not yield exactly as many bytes.
    pub fn decompress(&self, stored: &[u8], out: &mut [u8]) -> Option<()> {
        let len = match self.codec {
            Codec::Zstd => zstd::bulk::decompress_to_buffer(stored, out).ok()?,
            Codec::Deflate => inflate(out, [stored].into_iter(), false, true).ok()?,
            Codec::None => {
                out.copy_from_slice(stored);
                stored.len()
            }
            Codec::Unknown(_) => return None,
        };
        (len == out.len()).then_some(())
    }
}

/// Puts the bytes of each element back together. `planes` has all first bytes, then all second bytes, and so on.
pub(crate) fn unshuffle(width: usize, planes: &[u8], out: &mut [u8]) {
    /// Elements whose bytes stay in the core's cache while each plane is spread over them.
    const TILE: usize = 4096;
    let count = out.len() / width;
    for (first, tile) in (0..).step_by(TILE).zip(out.chunks_mut(TILE * width)) {
        for byte in 0..width {
            let plane = &planes[byte * count + first..];
            tile.chunks_exact_mut(width).zip(plane).for_each(|(element, value)| element[byte] = *value);
        }
    }
}

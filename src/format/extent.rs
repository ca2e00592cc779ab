//! Extents: the ranges of a file that hold tensors' bytes, and how to decode them.
//!
//! "Stored" bytes are those in the file. "Decoded" bytes are what they are after decompressing and unshuffling.

use std::ops::Range;

use miniz_oxide::inflate::decompress_slice_iter_to_slice as inflate;

use super::Checksum;
use crate::base::ranges::length;

/// The most decoded bytes that one stored byte can yield, in each codec.
const BEST_ZSTD_RATIO: u64 = 32768;
const BEST_DEFLATE_RATIO: u64 = 1032;

/// How an extent is compressed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Codec {
    #[default]
    None,
    Zstd,
    Deflate,
    /// A storage format that this build does not know, with its name in the file.
    Unknown(Box<str>),
}

/// A range of a file that is decoded, and checked, as one unit.
#[derive(Clone, Debug, Default)]
pub(crate) struct Extent {
    /// Where its stored bytes are in the file.
    pub range: Range<u64>,
    /// Where its decoded bytes start in their storage.
    pub at: u64,
    /// The number of its decoded bytes. Without a codec, it is the length of `range`.
    pub size: u64,
    pub codec: Codec,
    /// The width of the elements whose bytes were shuffled before compression. It divides `size`.
    pub shuffle: Option<u32>,
    /// The checksum of its stored bytes, or of its decoded ones if [`Extent::has_decoded_checksum`].
    pub checksum: Option<Checksum>,
    /// Its name, if it is an entry in a ZIP archive.
    pub entry: Option<Box<str>>,
}

impl Extent {
    /// `size` bytes at `offset` that need no decoding. If the end overflows, it is left past the end of any file.
    pub fn plain(offset: u64, size: u64) -> Self {
        Self { range: offset..offset.saturating_add(size), size, ..Self::default() }
    }

    /// Whether its stored bytes need no decoding.
    pub(super) fn is_plain(&self) -> bool {
        self.codec == Codec::None && self.shuffle.is_none()
    }

    /// Whether it has a checksum that is of the decoded bytes rather than the stored ones, as ZIP's is.
    pub fn has_decoded_checksum(&self) -> bool {
        self.checksum.is_some() && self.codec == Codec::Deflate
    }

    /// Where its decoded bytes are in their storage.
    pub fn decoded(&self) -> Range<u64> {
        self.at..self.at + self.size
    }

    /// Whether the stored bytes are enough to yield the decoded ones, at the best ratio that the codec has.
    pub(super) fn is_possible(&self) -> bool {
        match self.codec {
            Codec::None => self.size == length(&self.range),
            Codec::Zstd => self.size / BEST_ZSTD_RATIO <= length(&self.range),
            Codec::Deflate => self.size / BEST_DEFLATE_RATIO <= length(&self.range),
            Codec::Unknown(_) => true,
        }
    }

    /// Decompresses `stored` into `out`, without unshuffling. `None` if that fails or does not exactly fill `out`.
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

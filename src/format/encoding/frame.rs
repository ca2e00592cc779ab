//! Frames: what the record of a block is made of. Each decodes to the next bytes of the block.
//!
//! | frame | decodes to | its planes hold |
//! |---|---|---|
//! | dense | at most a [`TILE`] | the bytes of the elements |
//! | sparse | at most a block | each byte that is not zero, and the number of zeros before it |
//!
//! A training step changes about one byte in a thousand, so its patch is sparse, and takes time only for those.

use std::ops::Range;

use mega_cache::BLOCK_SIZE;
use zstd::bulk::{Compressor, Decompressor};

use super::planes;
use crate::base::ranges::overlap;

/// The most bytes in a dense frame. So many stay in a core's cache from their decoding to their last use.
pub(crate) const TILE: usize = 256 << 10;
/// The kind, the width, and the decoded and the stored length.
const HEADER_LEN: usize = 10;
const DENSE: u8 = 0;
const SPARSE: u8 = 1;
const MAX_WIDTH: usize = 8;
/// An entry of a sparse frame is a gap of 16 bits and a byte.
const ENTRY_WIDTH: usize = 3;
/// Bytes are stored as entries if no more than one in this many is not zero.
const SPARSENESS: usize = 16;
/// The entries of the longest frame, with those that only bridge long gaps.
const MAX_ENTRIES: usize = BLOCK_SIZE as usize / SPARSENESS + (BLOCK_SIZE >> 16) as usize;
/// The stored length of the longest frame.
const MAX_STORED_LEN: usize = ENTRY_WIDTH * MAX_ENTRIES + 16;

/// XORs `from` into `into`, which has the same length.
pub(crate) fn xor(into: &mut [u8], from: &[u8]) {
    for (byte, other) in into.iter_mut().zip(from) {
        *byte ^= other;
    }
}

/// Makes records.
pub(crate) struct Encoder {
    compressor: Compressor<'static>,
    planes: Vec<u8>,
    compressed: Vec<u8>,
}

impl Encoder {
    pub fn new() -> Self {
        let compressor = planes::compressor(1).expect("the parameters are valid");
        Self { compressor, planes: Vec::new(), compressed: Vec::new() }
    }

    /// The record of `bytes`, which are at most a block. `width_at` gives the size of the elements at an offset.
    pub fn record(&mut self, bytes: &[u8], width_at: impl Fn(usize) -> usize) -> Vec<u8> {
        let mut record = Vec::new();
        if let Some(entries) = sparse_entries(bytes) {
            self.frame(&mut record, SPARSE, ENTRY_WIDTH, bytes.len(), &entries);
            return record;
        }
        record.reserve(bytes.len());
        for (offset, tile) in (0..).step_by(TILE).zip(bytes.chunks(TILE)) {
            let width = width_at(offset + tile.len() / 2).clamp(1, MAX_WIDTH);
            self.frame(&mut record, DENSE, width, tile.len(), tile);
        }
        record
    }

    /// Appends a frame that stores `elements`, and decodes to `len` bytes.
    fn frame(&mut self, record: &mut Vec<u8>, kind: u8, width: usize, len: usize, elements: &[u8]) {
        record.extend([kind, width as u8]);
        record.extend((len as u32).to_le_bytes());
        record.extend([0; 4]);
        let start = record.len();

        let count = elements.len() / width;
        let (elements, tail) = elements.split_at(count * width);
        if kind == SPARSE {
            record.extend((count as u32).to_le_bytes());
        }
        self.planes.resize(elements.len(), 0);
        planes::split(width, elements, &mut self.planes);
        // A plane that hardly shrinks is not worth decoding. It is stored as it is, because it does not fit.
        self.compressed.resize(count - count.div_ceil(32), 0);
        for byte in 0..width {
            let plane = &self.planes[byte * count..][..count];
            let stored = match self.compressor.compress_to_buffer(plane, &mut self.compressed[..]) {
                Ok(len) => &self.compressed[..len],
                Err(_) => plane,
            };
            record.extend((stored.len() as u32).to_le_bytes());
            record.extend_from_slice(stored);
        }
        record.extend_from_slice(tail);

        let stored_len = (record.len() - start) as u32;
        record[start - 4..start].copy_from_slice(&stored_len.to_le_bytes());
    }
}

/// The entries of a sparse frame of `bytes`. `None` if too many of them are not zero.
fn sparse_entries(bytes: &[u8]) -> Option<Vec<u8>> {
    const WORD: usize = 32;
    let mut entries = Vec::new();
    let mut count = 0;
    let mut next = 0;
    for (start, word) in (0..).step_by(WORD).zip(bytes.chunks(WORD)) {
        if word.as_array() == Some(&[0; WORD]) {
            continue;
        }
        for (offset, value) in (start..).zip(word).filter(|(_, value)| **value != 0) {
            // An entry of zero bridges a gap that is too long.
            while offset - next > usize::from(u16::MAX) {
                entries.extend([0xff, 0xff, 0]);
                next += 1 << 16;
            }
            let [low, high] = ((offset - next) as u16).to_le_bytes();
            entries.extend([low, high, *value]);
            next = offset + 1;
            count += 1;
        }
        if count > bytes.len() / SPARSENESS {
            return None;
        }
    }
    Some(entries)
}

/// A frame whose header is valid.
struct Frame<'a> {
    is_sparse: bool,
    width: usize,
    /// How many bytes it decodes to.
    len: usize,
    stored: &'a [u8],
}

/// The length of the frame that starts with `header`. `None` if no frame is that long.
fn frame_len(header: &[u8; HEADER_LEN]) -> Option<usize> {
    let stored_len = u32::from_le_bytes(*header.last_chunk()?) as usize;
    (stored_len <= MAX_STORED_LEN).then_some(HEADER_LEN + stored_len)
}

/// Takes a number of 32 bits from the start of `bytes`.
fn take_u32(bytes: &mut &[u8]) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.split_off(..4)?.first_chunk()?) as usize)
}

impl<'a> Frame<'a> {
    /// Takes a frame from the start of `bytes`.
    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let mut frame = bytes.split_off(..frame_len(bytes.first_chunk()?)?)?;
        let kind = *frame.split_off_first()?;
        let width = usize::from(*frame.split_off_first()?);
        let len = take_u32(&mut frame)?;
        let is_valid = match kind {
            DENSE => (1..=MAX_WIDTH).contains(&width) && (1..=TILE).contains(&len),
            SPARSE => width == ENTRY_WIDTH && (1..=BLOCK_SIZE as usize).contains(&len),
            _ => false,
        };
        is_valid.then_some(Self { is_sparse: kind == SPARSE, width, len, stored: &frame[4..] })
    }
}

/// Some bytes of a decoded block, and where they are wanted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    /// Where they are in the block.
    pub from: Range<u64>,
    /// Where they start in the output.
    pub to: usize,
}

/// Decodes frames. Its buffers take at most a few blocks, whatever it is given.
pub(crate) struct Decoder {
    decompressor: Decompressor<'static>,
    planes: Vec<u8>,
    decoded: Vec<u8>,
    /// The offset and the value of each entry of the last sparse frame.
    entries: Vec<(u32, u8)>,
}

impl Decoder {
    pub fn new() -> Self {
        Self { decompressor: Decompressor::default(), planes: Vec::new(), decoded: Vec::new(), entries: Vec::new() }
    }

    /// The bytes of the one frame that `bytes` hold. `None` if it is damaged.
    pub fn decode(&mut self, mut bytes: &[u8]) -> Option<&[u8]> {
        let frame = Frame::take(&mut bytes)?;
        if frame.is_sparse {
            self.read_sparse(&frame)?;
            self.decoded.clear();
            self.decoded.resize(frame.len, 0);
            for (offset, value) in &self.entries {
                self.decoded[*offset as usize] = *value;
            }
        } else {
            self.read_dense(&frame)?;
        }
        Some(&self.decoded)
    }

    /// XORs `pieces` of what `record` decodes to into `out`, which must have room for them. `None` if the record is
    /// damaged, or does not decode to `len` bytes.
    pub fn xor_record(&mut self, mut record: &[u8], len: u64, pieces: &[Piece], out: &mut [u8]) -> Option<()> {
        let mut start = 0;
        while start < len {
            let frame = Frame::take(&mut record)?;
            let range = start..start + frame.len as u64;
            start = range.end;
            let mut is_decoded = false;
            for piece in pieces {
                let Some((in_frame, in_piece)) = overlap(&range, &piece.from) else { continue };
                if !is_decoded {
                    if frame.is_sparse {
                        self.read_sparse(&frame)?
                    } else {
                        self.read_dense(&frame)?
                    }
                    is_decoded = true;
                }
                let into = &mut out[piece.to..][in_piece];
                if frame.is_sparse {
                    self.xor_entries(in_frame, into);
                } else {
                    xor(into, &self.decoded[in_frame]);
                }
            }
        }
        (start == len && record.is_empty()).then_some(())
    }

    /// XORs the entries that lie in `range` of their frame into `into`, which stands for that range.
    fn xor_entries(&self, range: Range<usize>, into: &mut [u8]) {
        let first = self.entries.partition_point(|(offset, _)| (*offset as usize) < range.start);
        for (offset, value) in &self.entries[first..] {
            let Some(byte) = into.get_mut(*offset as usize - range.start) else { break };
            *byte ^= value;
        }
    }

    /// Sets `decoded` to the bytes of a dense `frame`.
    fn read_dense(&mut self, frame: &Frame<'_>) -> Option<()> {
        self.read_elements(frame.stored, frame.width, frame.len)
    }

    /// Sets `entries` to those of a sparse `frame`.
    fn read_sparse(&mut self, frame: &Frame<'_>) -> Option<()> {
        let mut stored = frame.stored;
        let count = take_u32(&mut stored).filter(|count| *count <= MAX_ENTRIES)?;
        self.read_elements(stored, ENTRY_WIDTH, count * ENTRY_WIDTH)?;
        self.entries.clear();
        let mut next = 0;
        for [low, high, value] in self.decoded.as_chunks().0 {
            let offset = next + usize::from(u16::from_le_bytes([*low, *high]));
            if offset >= frame.len {
                return None;
            }
            self.entries.push((offset as u32, *value));
            next = offset + 1;
        }
        Some(())
    }

    /// Sets `decoded` to `len` bytes, from the planes in `stored` and the bytes after them that fill no element.
    fn read_elements(&mut self, mut stored: &[u8], width: usize, len: usize) -> Option<()> {
        let count = len / width;
        self.planes.resize(count * width, 0);
        let mut room = &mut self.planes[..];
        let mut planes = [&[][..]; MAX_WIDTH];
        for plane in &mut planes[..width] {
            let stored_len = take_u32(&mut stored)?;
            *plane = stored.split_off(..stored_len)?;
            if stored_len != count {
                let into = room.split_off_mut(..count)?;
                self.decompressor.decompress_to_buffer(plane, into).ok().filter(|len| *len == count)?;
                *plane = into;
            }
        }
        self.decoded.resize(len, 0);
        let (elements, tail) = self.decoded.split_at_mut(count * width);
        planes::join(&planes[..width], elements);
        (tail.len() == stored.len()).then(|| tail.copy_from_slice(stored))
    }
}

/// Cuts bytes that arrive in pieces of any size into frames.
#[derive(Default)]
pub(crate) struct FrameReader {
    /// The start of a frame, or the whole frame that was last given out.
    pending: Vec<u8>,
}

impl FrameReader {
    /// Takes from `bytes` what the next frame lacks, and returns the frame once it is whole. A frame that claims to be
    /// too long is returned as far as its header, which no decoder accepts.
    pub fn next<'a, 'b: 'a>(&'a mut self, bytes: &mut &'b [u8]) -> Option<&'a [u8]> {
        if self.pending.len() == wanted_len(&self.pending) {
            self.pending.clear();
        }
        if self.pending.is_empty()
            && let Some(frame) = bytes.split_off(..wanted_len(bytes))
        {
            return Some(frame);
        }
        while !bytes.is_empty() {
            let lacking = wanted_len(&self.pending) - self.pending.len();
            self.pending.extend_from_slice(bytes.split_off(..lacking.min(bytes.len()))?);
            if self.pending.len() == wanted_len(&self.pending) {
                return Some(&self.pending);
            }
        }
        None
    }
}

/// How long the frame that begins with `start` is, as far as that shows.
fn wanted_len(start: &[u8]) -> usize {
    start.first_chunk().and_then(frame_len).unwrap_or(HEADER_LEN)
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// `len` bytes, of which about one in `rarity` is not zero.
    fn bytes(rng: &mut Rng, len: usize, rarity: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        for _ in 0..len / rarity {
            bytes[rng.usize(..len)] = rng.u8(..);
        }
        bytes
    }

    #[test]
    fn any_pieces_of_a_record_decode_to_their_bytes() {
        let mut rng = Rng::with_seed(7);
        for rarity in [1, 3, 15, 17, 1000, 200_000, usize::MAX] {
            for len in [1, 7, 4097, TILE, 2 * TILE + 3] {
                let block = bytes(&mut rng, len, rarity);
                let width = rng.usize(1..=MAX_WIDTH);
                let record = Encoder::new().record(&block, |_| width);
                let [a, b] = [(); 2].map(|()| rng.usize(..=len));
                let (start, end) = (a.min(b), a.max(b));
                let pieces =
                    [Piece { from: start as u64..end as u64, to: len + 1 }, Piece { from: 0..len as u64, to: 0 }];
                let mut out = vec![0xff; 2 * len + 1];
                Decoder::new().xor_record(&record, len as u64, &pieces, &mut out).unwrap();

                let mut expected = [&block[..], &[0], &block[start..end]].concat();
                expected.resize(out.len(), 0);
                assert!(out.iter().map(|byte| !byte).eq(expected), "{rarity} {len} {width}");
                assert!(Decoder::new().xor_record(&record, len as u64 + 1, &[], &mut out).is_none());
            }
        }
    }

    #[test]
    fn the_fullest_sparse_block_is_within_the_decoders_limits() {
        let mut rng = Rng::with_seed(8);
        let mut block = vec![0; BLOCK_SIZE as usize];
        block[BLOCK_SIZE as usize - BLOCK_SIZE as usize / SPARSENESS..].fill_with(|| rng.u8(1..));
        let record = Encoder::new().record(&block, |_| 2);
        assert_eq!(record[0], SPARSE);
        assert!(Decoder::new().decode(&record) == Some(&block[..]));
    }

    #[test]
    fn frames_are_found_however_their_bytes_are_cut() {
        let mut rng = Rng::with_seed(9);
        let blocks = [bytes(&mut rng, TILE + 100, 1), bytes(&mut rng, 5000, 100), bytes(&mut rng, 3, 1)];
        let records: Vec<_> = blocks.iter().flat_map(|block| Encoder::new().record(block, |_| 2)).collect();
        for step in [1, 9, 10, 11, 70_000, records.len()] {
            let (mut reader, mut decoder, mut decoded) = (FrameReader::default(), Decoder::new(), Vec::new());
            for mut piece in records.chunks(step) {
                while let Some(frame) = reader.next(&mut piece) {
                    decoded.extend_from_slice(decoder.decode(frame).unwrap());
                }
            }
            assert!(decoded == blocks.concat(), "{step}");
        }
    }
}

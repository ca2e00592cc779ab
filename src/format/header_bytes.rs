//! The parts of a file that have been read so far for its parser.
//!
//! Most formats need only the start of a file. MEGA's footer and a ZIP directory are at the end, and a ZIP entry's own
//! header can be anywhere.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Parsed, Stop};
use crate::base::ranges::overlap;

/// The start and the end of a file, as far as they have been read, and pieces from between them.
#[derive(Clone, Debug)]
pub(crate) struct HeaderBytes {
    /// The size of the whole file.
    pub size: u64,
    /// Its first bytes.
    pub head: Vec<u8>,
    /// Its last bytes.
    pub tail: Vec<u8>,
    /// Other ranges, by offset. None lies within another, so they are in the order of their ends too.
    pub pieces: BTreeMap<u64, Vec<u8>>,
}

impl HeaderBytes {
    /// A file of `size` bytes, of which nothing has been read.
    pub fn new(size: u64) -> Self {
        Self { size, head: Vec::new(), tail: Vec::new(), pieces: BTreeMap::new() }
    }

    /// A file of which all has been read.
    pub fn whole(bytes: Vec<u8>) -> Self {
        Self { size: bytes.len() as u64, head: bytes, ..Self::new(0) }
    }

    /// The first `len` bytes, or a request for them. A shorter file is refused as truncated.
    pub(super) fn first(&self, len: u64) -> Parsed<&[u8]> {
        if len > self.size {
            return Err(Stop::truncated(format_args!("at least {len}"), self.size));
        }
        self.head.get(..len as usize).ok_or(Stop::NeedHead(len))
    }

    /// The last `len` bytes, or a request for them. The file must have at least that many.
    pub(super) fn last(&self, len: u64) -> Parsed<&[u8]> {
        self.get(&(self.size - len..self.size)).ok_or(Stop::NeedTail(len))
    }

    /// The bytes of `range`, if they all lie in the head, in the tail, or in one piece.
    pub fn get(&self, range: &Range<u64>) -> Option<&[u8]> {
        if range.is_empty() {
            return Some(&[]);
        }
        let nearest_piece = self.pieces.range(..=range.start).next_back().map(|(start, piece)| (*start, piece));
        self.head_and_tail().into_iter().chain(nearest_piece).find_map(|(start, part)| {
            let from = range.start.checked_sub(start)? as usize;
            let to = range.end.checked_sub(start)? as usize;
            part.get(from..to)
        })
    }

    /// The head and the tail, each with its offset.
    fn head_and_tail(&self) -> [(u64, &Vec<u8>); 2] {
        [(0, &self.head), (self.size - self.tail.len() as u64, &self.tail)]
    }

    /// All that has been read, each part with its offset: the head, the tail, then the pieces.
    pub fn parts(&self) -> impl Iterator<Item = (u64, &Vec<u8>)> {
        let pieces = self.pieces.iter().map(|(start, piece)| (*start, piece));
        self.head_and_tail().into_iter().chain(pieces).filter(|(_, part)| !part.is_empty())
    }

    /// Adds `bytes`, read at `offset`: as the head or the tail if they are a longer one, or else as a piece.
    pub fn add_part(&mut self, offset: u64, bytes: Vec<u8>) {
        let end = offset + bytes.len() as u64;
        if offset == 0 && bytes.len() > self.head.len() {
            self.head = bytes;
        } else if end == self.size && bytes.len() > self.tail.len() {
            self.tail = bytes;
        } else {
            self.add_piece(offset, bytes);
        }
    }

    /// Adds `bytes`, read at `offset`, as a piece, unless they are there already. It replaces the pieces within it.
    pub fn add_piece(&mut self, offset: u64, bytes: Vec<u8>) {
        let end = offset + bytes.len() as u64;
        if self.get(&(offset..end)).is_none() {
            self.pieces.extract_if(offset..end, |start, piece| start + piece.len() as u64 <= end).for_each(drop);
            self.pieces.insert(offset, bytes);
        }
    }

    /// Whether any of `range` has been read.
    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.parts().any(|(start, part)| overlap(&(start..start + part.len() as u64), range).is_some())
    }

    /// Whether `bytes`, read at `offset`, equal what has been read before, wherever the two overlap.
    pub fn agrees_with(&self, offset: u64, bytes: &[u8]) -> bool {
        let read = offset..offset + bytes.len() as u64;
        let earlier_pieces = self.pieces.range(..read.end).rev().map(|(start, piece)| (*start, piece));
        let overlapping_pieces = earlier_pieces.take_while(|(start, piece)| start + piece.len() as u64 > offset);
        self.head_and_tail().into_iter().chain(overlapping_pieces).all(|(start, part)| {
            let common = overlap(&(start..start + part.len() as u64), &read);
            common.is_none_or(|(in_part, in_bytes)| part[in_part] == bytes[in_bytes])
        })
    }
}

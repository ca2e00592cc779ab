//! The parts of a file that a parser has been given.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Parsed, Stop};
use crate::base::ranges::overlap;

/// The start and the end of a file, as far as they have been read, and pieces from between them.
#[derive(Clone, Debug)]
pub(crate) struct HeaderBytes {
    pub size: u64,
    pub head: Vec<u8>,
    pub tail: Vec<u8>,
    /// By offset. None lies within another, so they are in the order of their ends too.
    pub pieces: BTreeMap<u64, Vec<u8>>,
}

impl HeaderBytes {
    pub fn new(size: u64) -> Self {
        Self { size, head: Vec::new(), tail: Vec::new(), pieces: BTreeMap::new() }
    }

    /// A file that is all there.
    pub fn whole(bytes: Vec<u8>) -> Self {
        Self { size: bytes.len() as u64, head: bytes, ..Self::new(0) }
    }

    /// The first `len` bytes.
    pub(super) fn first(&self, len: u64) -> Parsed<&[u8]> {
        if len > self.size {
            return Err(Stop::truncated(format_args!("at least {len}"), self.size));
        }
        self.head.get(..len as usize).ok_or(Stop::NeedHead(len))
    }

    /// The last `len` bytes, which the file must have.
    pub(super) fn last(&self, len: u64) -> Parsed<&[u8]> {
        self.get(&(self.size - len..self.size)).ok_or(Stop::NeedTail(len))
    }

    /// The bytes of `range`, if they have been read in one part.
    pub fn get(&self, range: &Range<u64>) -> Option<&[u8]> {
        if range.is_empty() {
            return Some(&[]);
        }
        let piece = self.pieces.range(..=range.start).next_back().map(|(start, piece)| (*start, piece));
        self.ends().into_iter().chain(piece).find_map(|(start, part)| {
            part.get(range.start.checked_sub(start)? as usize..range.end.checked_sub(start)? as usize)
        })
    }

    fn ends(&self) -> [(u64, &Vec<u8>); 2] {
        [(0, &self.head), (self.size - self.tail.len() as u64, &self.tail)]
    }

    /// All that has been read, by offset.
    pub fn parts(&self) -> impl Iterator<Item = (u64, &Vec<u8>)> {
        let pieces = self.pieces.iter().map(|(start, piece)| (*start, piece));
        self.ends().into_iter().chain(pieces).filter(|(_, part)| !part.is_empty())
    }

    /// Adds one of another's [`HeaderBytes::parts`].
    pub fn add_part(&mut self, offset: u64, bytes: Vec<u8>) {
        match (offset, offset + bytes.len() as u64) {
            (0, _) if bytes.len() > self.head.len() => self.head = bytes,
            (_, end) if end == self.size && bytes.len() > self.tail.len() => self.tail = bytes,
            _ => self.add_piece(offset, bytes),
        }
    }

    pub fn add_piece(&mut self, offset: u64, bytes: Vec<u8>) {
        let end = offset + bytes.len() as u64;
        if self.get(&(offset..end)).is_none() {
            self.pieces.extract_if(offset..end, |start, piece| start + piece.len() as u64 <= end).for_each(drop);
            self.pieces.insert(offset, bytes);
        }
    }

    /// Whether `bytes`, read at `offset`, are the same as these where they overlap.
    pub fn agrees_with(&self, offset: u64, bytes: &[u8]) -> bool {
        let read = offset..offset + bytes.len() as u64;
        let pieces = self.pieces.range(..read.end).rev().map(|(start, piece)| (*start, piece));
        let near = pieces.take_while(|(start, piece)| start + piece.len() as u64 > offset);
        self.ends().into_iter().chain(near).all(|(start, part)| {
            overlap(&(start..start + part.len() as u64), &read).is_none_or(|(ours, theirs)| part[ours] == bytes[theirs])
        })
    }
}

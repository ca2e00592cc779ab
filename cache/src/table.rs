//! Blocks, their CRCs, and the table that says how much of each block is on disk.
//!
//! An entry's table has one row for each block. A block is filled from its start, so a length and a CRC describe it.

use std::ops::Range;

use crc_fast::{CrcAlgorithm, Digest};

/// The unit of checking, claiming and fetching.
pub const BLOCK_SIZE: u64 = 4 << 20;

/// The size in bytes of one row of the table.
pub(crate) const ROW: usize = 8;

/// How many blocks an object of `size` bytes has.
pub fn block_count(size: u64) -> usize {
    size.div_ceil(BLOCK_SIZE) as usize
}

/// Where `block` lies in an object of `size` bytes.
pub fn block_range(size: u64, block: usize) -> Range<u64> {
    let start = block as u64 * BLOCK_SIZE;
    start..size.min(start + BLOCK_SIZE)
}

/// The blocks that hold some of `range`.
pub fn blocks_of(range: &Range<u64>) -> Range<usize> {
    if range.is_empty() { 0..0 } else { (range.start / BLOCK_SIZE) as usize..block_count(range.end) }
}

/// The total size of `blocks` of an object of `size` bytes.
pub(crate) fn bytes_in_blocks(size: u64, blocks: impl Iterator<Item = usize>) -> u64 {
    blocks.map(|block| block_range(size, block)).map(|range| range.end - range.start).sum()
}

/// How many bytes of an object of `size` bytes are there, according to the stored `rows` of its table.
pub(crate) fn filled(rows: &[u8], size: u64) -> u64 {
    let rows = rows.as_chunks().0.iter().take(block_count(size)).enumerate();
    rows.map(|(block, row)| u64::from(Fill::decode(*row, &block_range(size, block)).len)).sum()
}

/// A running CRC-32C.
#[derive(Clone, Debug)]
pub struct Crc(Digest);

impl Default for Crc {
    fn default() -> Self {
        Self(Digest::new(CrcAlgorithm::Crc32Iscsi))
    }
}

impl Crc {
    /// The CRC of `bytes`.
    pub fn of(bytes: &[u8]) -> u32 {
        crc_fast::crc32_iscsi(bytes)
    }

    /// Continues from bytes whose CRC is `value`.
    pub(crate) fn resume(value: u32) -> Self {
        Self(Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, u64::from(!value)))
    }

    /// Takes in the next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// The CRC of all bytes so far.
    pub fn value(&self) -> u32 {
        self.0.finalize() as u32
    }
}

/// One row of the table: the first `len` bytes of a block were written, and have this CRC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fill {
    /// How many bytes of the block are there.
    pub len: u32,
    /// Their CRC-32C.
    pub crc: u32,
}

impl Fill {
    /// Whether this row covers all of the block at `range`.
    pub fn covers(self, range: &Range<u64>) -> bool {
        u64::from(self.len) == range.end - range.start
    }

    pub(crate) fn encode(self) -> [u8; ROW] {
        (u64::from(self.len) | u64::from(self.crc) << 32).to_le_bytes()
    }

    /// Reads the row of the block at `range`. A row that claims more bytes than the block has counts as empty.
    pub(crate) fn decode(row: [u8; ROW], range: &Range<u64>) -> Self {
        let row = u64::from_le_bytes(row);
        let fill = Self { len: row as u32, crc: (row >> 32) as u32 };
        if fill.len == 0 || u64::from(fill.len) > range.end - range.start { Self::default() } else { fill }
    }
}

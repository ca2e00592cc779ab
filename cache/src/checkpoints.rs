//! A block's CRC after every 16 KiB, by which a small part of it can be checked without reading the rest.
//!
//! The bytes between two checkpoints are right if they take the CRC from the first to the second. The last checkpoint
//! is the CRC of the whole block, which ties the list to the block's row in the table.

use crate::table::{BLOCK_SIZE, Crc, ROW, block_count};

/// The bytes from one checkpoint to the next.
pub const CHECKPOINT_EVERY: usize = 16 << 10;
/// The room for one block's stored checkpoints, which follow a CRC of their own.
const SLOT: u64 = 4 + 4 * BLOCK_SIZE / CHECKPOINT_EVERY as u64;

/// A running CRC that keeps its checkpoints.
#[derive(Debug, Default)]
pub(crate) struct Checkpoints {
    crc: Crc,
    len: usize,
    /// As little-endian u32. They are complete only if the CRC began at the start of its block.
    passed: Vec<u8>,
}

impl Checkpoints {
    /// Continues from `len` bytes whose CRC is `value`, and whose checkpoints are unknown.
    pub fn resume(len: usize, value: u32) -> Self {
        Self { crc: Crc::resume(value), len, passed: Vec::new() }
    }

    pub fn of(bytes: &[u8]) -> Self {
        let mut checkpoints = Self::default();
        checkpoints.update(bytes);
        checkpoints
    }

    /// Takes in the next bytes.
    pub fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(CHECKPOINT_EVERY - self.len % CHECKPOINT_EVERY));
            self.crc.update(now);
            self.len += now.len();
            if self.len.is_multiple_of(CHECKPOINT_EVERY) {
                self.passed.extend(self.crc.value().to_le_bytes());
            }
            bytes = later;
        }
    }

    /// The CRC of all bytes so far.
    pub fn crc(&self) -> &Crc {
        &self.crc
    }

    /// Those of a block that ends here. `None` if its first ones are unknown.
    pub fn to_stored(&self) -> Option<StoredCheckpoints> {
        if self.passed.len() != self.len / CHECKPOINT_EVERY * 4 {
            return None;
        }
        let mut list = self.passed.clone();
        if !self.len.is_multiple_of(CHECKPOINT_EVERY) {
            list.extend(self.crc.value().to_le_bytes());
        }
        Some(StoredCheckpoints([&Crc::of(&list).to_le_bytes()[..], &list].concat()))
    }
}

/// The checkpoints of a whole block, as the table's file has them after its rows.
#[derive(Clone, Debug)]
pub(crate) struct StoredCheckpoints(pub Vec<u8>);

impl StoredCheckpoints {
    /// Room for those of a block of `len` bytes.
    pub fn blank(len: usize) -> Self {
        Self(vec![0; 4 + 4 * len.div_ceil(CHECKPOINT_EVERY)])
    }

    /// Where the table's file has those of `block`, for an object of `size` bytes.
    pub fn offset(size: u64, block: usize) -> u64 {
        (block_count(size) * ROW) as u64 + block as u64 * SLOT
    }

    /// Whether they are intact, and were taken of a block with this `crc`.
    pub fn belong_to(&self, crc: u32) -> bool {
        self.word(0) == Crc::of(&self.0[4..]) && self.word(self.0.len() / 4 - 1) == crc
    }

    /// Whether `bytes` are the block's own. They lie at `offset` in it, and start and end at checkpoints.
    pub fn confirm(&self, offset: usize, bytes: &[u8]) -> bool {
        let mut crc = if offset == 0 { Crc::default() } else { Crc::resume(self.word(offset / CHECKPOINT_EVERY)) };
        crc.update(bytes);
        crc.value() == self.word((offset + bytes.len()).div_ceil(CHECKPOINT_EVERY))
    }

    fn word(&self, number: usize) -> u32 {
        u32::from_le_bytes(self.0.as_chunks().0[number])
    }
}

//! The disk space that an entry has reserved for blocks that are yet to be written.
//!
//! Where it can, an entry allocates that space, so that the filesystem itself accounts for it. For filesystems that
//! cannot allocate ahead, the reserved blocks are also marked in a note.

use std::fs::Metadata;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use super::handle::Entry;
use super::notes::{self, RESERVED};
use crate::disk::os;
use crate::error::{At, Result};
use crate::table::{block_count, block_range, bytes_in_blocks};

/// The bytes that the partial entry in `folder` has reserved by its note, beyond those that its `data` has allocated.
pub(crate) fn reserved_but_unallocated(folder: &Path, data: &Metadata) -> u64 {
    if os::allocated(data) >= data.len() {
        return 0;
    }
    let marks = notes::read(folder, RESERVED).unwrap_or_default();
    let blocks = (0..block_count(data.len()).min(marks.len())).filter(|block| marks[*block] == 1);
    bytes_in_blocks(data.len(), blocks).saturating_sub(os::allocated(data))
}

/// The space that `blocks` of `entry` need, beyond what is reserved for them already.
pub(crate) fn space_needed(entry: &Entry, blocks: &[usize]) -> u64 {
    let marks = read_marks(entry);
    let unmarked = blocks.iter().copied().filter(|block| marks[*block] == 0);
    bytes_in_blocks(entry.size, unmarked).min(unallocated(entry))
}

/// Takes the space for `blocks` of `entry`, which must be in order. The caller has already charged for it.
pub(crate) fn allocate(entry: &Entry, blocks: &[usize]) -> Result<()> {
    if entry.is_frozen() {
        return Ok(());
    }
    entry.check_writable()?;
    for run in blocks.chunk_by(|block, next| block + 1 == *next) {
        let range = block_range(entry.size, run[0]).start..block_range(entry.size, run[run.len() - 1]).end;
        let allocated = entry.files().and_then(|files| os::allocate(&files.data, range));
        allocated.at("reserve space for", &entry.error_path())?;
    }
    for block in blocks {
        entry.reserved[*block].store(true, Relaxed);
    }
    if unallocated(entry) == 0 || space_needed(entry, blocks) == 0 {
        return Ok(());
    }
    let mut marks = read_marks(entry);
    for block in blocks {
        marks[*block] = 1;
    }
    entry.set_note(RESERVED, &marks)
}

/// How much of the object's size the filesystem has not allocated.
fn unallocated(entry: &Entry) -> u64 {
    entry.size.saturating_sub(entry.metadata().map_or(0, |meta| os::allocated(&meta)))
}

/// A byte for each block, which is 1 if the block is reserved.
fn read_marks(entry: &Entry) -> Vec<u8> {
    let mut marks = entry.note(RESERVED).unwrap_or_default();
    marks.resize(entry.block_count(), 0);
    marks
}

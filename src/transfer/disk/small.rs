//! Reads a few bytes of a cached block, and checks them by the block's checkpoints instead of reading all of it.
//!
//! This is only a shortcut. If it fails, the caller reads the block in the usual way, which finds the cause.

use std::fs::File;

use mega_cache::{BLOCK_SIZE, Entry};

use crate::DirectIo;
use crate::backend::nogds::read_exact;
use crate::base::os;
use crate::file::{Origin, SourceFile};
use crate::transfer::plan::split_at_blocks;

/// Fills `into` with the bytes of `file` at `offset`, on the calling thread. Returns false unless they are on local
/// disk, and have passed all that a transfer would check.
pub(crate) fn read_small(file: &SourceFile, offset: u64, into: &mut [u8]) -> bool {
    if file.check_not_rejected().is_err() || file.verifier.is_due() {
        return false;
    }
    // Nothing can interrupt the caller's thread, so it must not wait for a mount that has stalled.
    let is_on_own_disk = |data: &File| *file.is_on_own_disk.get_or_init(|| os::is_on_own_disk(data));
    if let Origin::Local(local) = &file.origin {
        let (Ok(data), None) = (local.file(), file.manifest_entry()) else { return false };
        let disk_reads = &file.context.reporter.meters.disk_reads;
        return file.context.options.direct_io != DirectIo::On
            && is_on_own_disk(&data)
            && disk_reads.attempt(into.len(), || read_exact(&data, into, offset)).is_ok()
            && file.agrees_with_header(offset, into)
            && file.check_unwritten().is_ok();
    }
    let Some(entry) = file.entry().filter(|entry| entry.file().is_ok_and(|data| is_on_own_disk(&data))) else {
        return false;
    };
    split_at_blocks(offset..offset + into.len() as u64).all(|(_, part)| {
        read_cached_part(
            file,
            &entry,
            part.start,
            &mut into[(part.start - offset) as usize..(part.end - offset) as usize],
        )
    })
}

/// Fills `into` with the bytes at `offset` of the `entry` of `file`, which lie within one block. Returns whether they
/// have passed.
pub(super) fn read_cached_part(file: &SourceFile, entry: &Entry, offset: u64, into: &mut [u8]) -> bool {
    let block = (offset / BLOCK_SIZE) as usize;
    // A header is checked by comparing it with the blocks that hold it, so the first read of those takes them whole.
    let needs_whole_block = file.verifier.lacks_sum(block) || file.awaits_header_comparison(block);
    if needs_whole_block || file.context.options.direct_io == DirectIo::On {
        return false;
    }
    let block_crc = file.context.reporter.meters.disk_reads.time(into.len(), || entry.read_part(offset, into));
    block_crc.is_some_and(|crc| file.agrees_with_header(offset, into) && file.verifier.admit(block, crc, None))
}

//! Checks what a driver reads from the cache, as nogds would: each block must have the CRC that the cache has recorded,
//! and must agree with the header that was parsed.
//!
//! The CRCs are computed where the driver has put the bytes, on the host or on the GPU. Nothing is repaired here. A
//! file that fails is read again by nogds, which finds out whether the cache is damaged, and mends it.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use mega_cache::{BLOCK_SIZE, Crc, Fill, block_range, blocks_of};
use mega_drivers::cuda::Crc32c;
use mega_drivers::{Staged, Writable};

use crate::backend::device::DeviceBackends;
use crate::backend::staged::SpanCheck;
use crate::base::ranges::{length, overlap};
use crate::base::runtime::locked;
use crate::file::{SourceFile, join_crc32c};
use crate::{Backend, Error, ErrorKind, Result};

/// The check for a read of `file`, which is whole in the cache, by the driver of `backend`. It blocks, and fails if the
/// GPU cannot compute CRCs.
pub(super) fn for_file(file: &Arc<SourceFile>, destination: &DeviceBackends, backend: Backend) -> Result<SpanCheck> {
    let check = BlockCheck {
        file: file.clone(),
        recorded: file.entry().ok_or_else(|| file.lost())?.fills(),
        kernel: destination.crc_kernel_for(backend)?,
        pieces: Mutex::default(),
    };
    Ok(SpanCheck { file_size: file.size, inspect: Box::new(move |span, bytes| check.inspect(span, bytes)) })
}

struct BlockCheck {
    file: Arc<SourceFile>,
    /// The cache's table.
    recorded: Vec<Fill>,
    /// Set if the driver reads into a GPU's memory.
    kernel: Option<Arc<Crc32c>>,
    /// What has been read of the blocks that come in several spans: each piece by its offset.
    pieces: Mutex<HashMap<usize, BTreeMap<u64, Piece>>>,
}

#[derive(Clone, Copy)]
struct Piece {
    len: u64,
    crc: u32,
}

fn mismatch(what: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Corrupt, format!("{what} has failed its check"), "run `mega cache verify`")
}

impl BlockCheck {
    /// Takes in the `bytes` of `span`, which is whole blocks or a part of one. Fails if a block that is complete with
    /// that is wrong.
    fn inspect(&self, span: &Range<u64>, bytes: Staged<'_>) -> Result<()> {
        for (block, crc) in blocks_of(span).zip(self.crcs(span, bytes)?) {
            let whole = block_range(self.file.size, block);
            let part = span.start.max(whole.start)..span.end.min(whole.end);
            let Some(crc) = self.add_piece(block, part.start, Piece { len: length(&part), crc }) else { continue };
            let recorded = self.recorded[block];
            if !(recorded.covers(&whole) && recorded.crc == crc && self.file.verifier.admit(block, crc, None)) {
                return Err(mismatch(format_args!("block {block}")));
            }
        }
        self.compare_with_header(span, bytes)
    }

    /// The CRC of the part of each block that `span` has.
    fn crcs(&self, span: &Range<u64>, bytes: Staged<'_>) -> Result<Vec<u32>> {
        let _hashing = self.file.context.reporter.meters.hashing.start(length(span));
        Ok(match bytes {
            Staged::Host(bytes) => bytes.chunks(BLOCK_SIZE as usize).map(Crc::of).collect(),
            Staged::Device(slice) => self.kernel.as_ref().expect("such a driver has a kernel").of_blocks(slice)?,
        })
    }

    /// Adds the `piece` at `offset` to `block`. If it was the last one missing, returns the CRC of the block.
    fn add_piece(&self, block: usize, offset: u64, piece: Piece) -> Option<u32> {
        let mut incomplete = locked(&self.pieces);
        let pieces = incomplete.entry(block).or_default();
        pieces.insert(offset, piece);
        if pieces.values().map(|piece| piece.len).sum::<u64>() < length(&block_range(self.file.size, block)) {
            return None;
        }
        let pieces = incomplete.remove(&block)?.into_values();
        // The CRC of no bytes is zero.
        Some(pieces.fold(0, |crc, next| join_crc32c(crc, next.crc, next.len)))
    }

    /// Fails if `bytes` differ from those that the header was parsed from, which may have come by another request.
    fn compare_with_header(&self, span: &Range<u64>, bytes: Staged<'_>) -> Result<()> {
        let Some(header) = self.file.header_bytes() else { return Ok(()) };
        for (offset, part) in header.parts() {
            let Some((_, in_span)) = overlap(&(offset..offset + part.len() as u64), span) else { continue };
            let mut copy = vec![0; in_span.len()];
            Writable::Host(&mut copy).fill(bytes.part(in_span.clone()))?;
            if !self.file.agrees_with_header(span.start + in_span.start as u64, &copy) {
                return Err(mismatch("the header"));
            }
        }
        Ok(())
    }
}

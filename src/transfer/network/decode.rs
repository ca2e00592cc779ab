//! Takes the blocks of a request from a pack or from patches, instead of from the file's own object.
//!
//! The decoded bytes go to the request as a reply's would. A block that cannot be decoded, or that fails its hash, is
//! set aside for its next route.

use std::cell::RefCell;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, block_range};

use super::request::RangeRequest;
use crate::Result;
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::base::sha256::hash_two;
use crate::file::encoded::{Batch, Encoded, EncodedObject, Pacing, Start};
use crate::format::encoding::{Decoder, FrameReader};
use crate::memory::host::Buffer;

thread_local! {
    /// One for each thread rather than for each request, so that its buffers stay in the core's cache.
    static DECODER: RefCell<Decoder> = RefCell::new(Decoder::new());
}

/// Fetches the records of the request's blocks from the file's pack, and decodes each frame as it arrives.
pub(super) async fn from_pack(request: &mut RangeRequest, encoded: &Encoded) -> Result<()> {
    let Some((pack, object)) = encoded.pack() else { return Ok(()) };
    let file = request.file().clone();
    let table = match object.table(pack, file.size, &[], Pacing::HasSlot).await? {
        Ok(table) => table,
        Err(problem) => {
            encoded.note_failure(problem);
            return Ok(());
        }
    };
    request.set_aside_unless(|block| table.record(block).is_some());
    let blocks = request.block_numbers();
    let records: Vec<_> = blocks.iter().filter_map(|block| table.record(*block)).collect();
    let (Some(first), Some(last)) = (records.first(), records.last()) else { return Ok(()) };

    let mut reply = PackReply { encoded, object: &object, frames: FrameReader::default(), decoded: 0, is_lost: false };
    let stored = first.start..last.end;
    let before = request.finished_bytes();
    if let Err(problem) = object.fetch(stored.clone(), |bytes| reply.receive(request, bytes)).await? {
        encoded.note_failure(problem);
    } else if request.block_count() > 0 && !reply.is_lost {
        encoded.note_failure(object.damaged("is damaged"));
    }
    file.context.reporter.add_saved((request.finished_bytes() - before).saturating_sub(length(&stored)));
    Ok(())
}

/// The records of consecutive blocks, as they arrive from a pack.
struct PackReply<'a> {
    encoded: &'a Encoded,
    object: &'a EncodedObject,
    frames: FrameReader,
    /// How many bytes of the request's first block have been decoded.
    decoded: u64,
    /// Whether a frame was damaged, so that the rest of the reply cannot be placed.
    is_lost: bool,
}

impl PackReply<'_> {
    fn receive(&mut self, request: &mut RangeRequest, mut bytes: &[u8]) -> Result<()> {
        let decoding = request.file().context.reporter.meters.decoding.clone();
        while !self.is_lost
            && let Some(range) = request.first_range()
            && let Some(frame) = self.frames.next(&mut bytes)
        {
            DECODER.with_borrow_mut(|decoder| {
                let offset = range.start + self.decoded;
                let fits = |decoded: &&[u8]| offset + decoded.len() as u64 <= range.end;
                let Some(decoded) = decoding.time(0, || decoder.decode(frame)).filter(fits) else {
                    self.is_lost = true;
                    self.encoded.note_failure(self.object.damaged("is damaged"));
                    return request.reject_first();
                };
                decoding.add_bytes(decoded.len() as u64);
                self.decoded = (self.decoded + decoded.len() as u64) % length(&range);
                let before = request.finished_bytes();
                request.receive(offset, decoded)?;
                if request.finished_bytes() > before {
                    self.encoded.note_pass();
                } else if self.decoded == 0 {
                    self.encoded.note_failure(self.object.damaged("does not match the manifest"));
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}

/// Builds the request's blocks by applying patches to `start`.
pub(super) async fn from_patches(
    mut request: RangeRequest,
    encoded: &Arc<Encoded>,
    start: Start,
) -> Result<RangeRequest> {
    let mut rebuild = encoded.rebuild(request.block_numbers(), start).await?;
    while let Some(batch) = rebuild.next_batch().await? {
        let encoded = encoded.clone();
        request = blocking(move || deliver(&mut request, &encoded, batch).map(|()| request)).await?;
    }
    Ok(request)
}

/// Builds the blocks of `batch`, which are the request's first ones, and gives it those that match the manifest.
fn deliver(request: &mut RangeRequest, encoded: &Encoded, mut batch: Batch) -> Result<()> {
    let file = request.file().clone();
    let expected = &file.manifest_checksums().expect("only a manifest lists encodings").blocks;
    let blocks = request.block_numbers();
    let mut scratch = Buffer::with_len(2 * BLOCK_SIZE)?;
    let at_first = request.finished_bytes();
    // Two at a time, since two hashes take no longer than one.
    for (pair, first_index) in blocks[..batch.block_count()].chunks(2).zip((0..).step_by(2)) {
        let mut built = [None; 2];
        for (number, (block, room)) in pair.iter().zip(scratch.chunks_mut(BLOCK_SIZE as usize)).enumerate() {
            let bytes = &mut room[..length(&block_range(file.size, *block)) as usize];
            built[number] = batch.build(first_index + number, bytes).then_some(&*bytes);
        }
        let both = built.map(Option::unwrap_or_default);
        let hashes = file.context.reporter.meters.hashing.time(both[0].len() + both[1].len(), || hash_two(both));
        for (number, block) in pair.iter().enumerate() {
            match built[number] {
                Some(bytes) if hashes[number] == expected[*block].0 => {
                    encoded.note_pass();
                    request.receive_checked(bytes)?;
                }
                Some(_) => {
                    encoded.note_failure(batch.mismatch(first_index + number));
                    request.set_aside_first();
                }
                None => request.set_aside_first(),
            }
        }
    }
    file.context.reporter.add_saved((request.finished_bytes() - at_first).saturating_sub(batch.fetched_bytes()));
    Ok(())
}

//! Making a block from chunks that other files in the cache have, such as an earlier version's.
//!
//! A complete entry notes its chunks, and a sample of their hashes links to it. A new file follows the links of its own
//! sample, so finding donors takes no longer in a large cache. Nothing is trusted: the block must pass its SHA-256.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mega_cache::{Claim, Entry, Key, block_range};

use super::SourceFile;
use super::file::Cached;
use crate::Result;
use crate::backend::nogds::{SECTOR, read_exact};
use crate::base::ranges::{length, overlap};
use crate::base::runtime::locked;
use crate::format::manifest::{ChunkHash, FileChecksums, Hash, Sha, placed};
use crate::memory::host::Buffer;

const NOTE: &str = "chunks";
const MOST_DONORS: usize = 16;

/// The buffer for reads that may be direct.
const BOUNCE: u64 = 1 << 20;

/// A range of a file, an entry that has it, and the offset there.
type Gift = (Range<u64>, Arc<Cached>, u64);

/// In the order of the file.
#[derive(Default)]
pub(crate) struct Donors(Vec<Gift>);

/// The links for a file. Hashes under a fixed bound are sampled by every file that has them, whatever else it holds;
/// the lowest few are too, for the sake of small files.
fn sample(sums: &FileChecksums) -> impl Iterator<Item = Key> {
    let large = sums.chunks.iter().map(|(size, _)| *size).max().unwrap_or(0) / 8;
    let mut hashes: Vec<_> = sums.chunks.iter().filter(|(size, _)| *size >= large).map(|(_, hash)| *hash).collect();
    hashes.sort_unstable();
    hashes.dedup();
    let chosen = hashes.into_iter().enumerate().take_while(|(rank, hash)| *rank < 8 || *rank < 256 && hash.0[0] < 8);
    chosen.map(|(_, hash)| Key::of(["chunk".into(), hash.to_string()]))
}

/// The size and hash of each chunk.
fn encode(sums: &FileChecksums) -> Vec<u8> {
    let chunks = sums.chunks.iter().flat_map(|(size, hash)| size.to_le_bytes().into_iter().chain(hash.0));
    chunks.collect()
}

fn decode(note: &[u8]) -> Vec<(u64, ChunkHash)> {
    let chunk = |row: &[u8; 24]| Some((u64::from_le_bytes(*row.first_chunk()?), Hash(*row.last_chunk()?)));
    note.as_chunks().0.iter().filter_map(chunk).collect()
}

impl SourceFile {
    /// Offers a complete entry's chunks to later files. Failures cost those only a fetch.
    pub(super) fn offer_chunks(&self) {
        let Some(listed) = self.listed.as_ref().filter(|listed| !listed.has_offered.load(Relaxed)) else { return };
        let Some(entry) = self.entry().filter(|entry| entry.is_complete() && self.size > 0) else { return };
        listed.has_offered.store(true, Relaxed);
        if entry.note(NOTE).is_none() && entry.set_note(NOTE, &encode(&listed.sums)).is_ok() {
            sample(&listed.sums).for_each(|link| _ = self.context.cache.set_link(&link, self.entry_key()));
            self.unlisted_entry().map(|twin| twin.discard());
        }
    }

    /// What was cached of this very object before it had a manifest.
    fn unlisted_entry(&self) -> Option<Arc<Entry>> {
        self.context.cache.find(&self.key, self.size).ok().flatten().filter(|entry| entry.filled() > 0)
    }

    fn find_donors(&self, sums: &FileChecksums) -> Donors {
        if let Some(twin) = self.unlisted_entry() {
            let blocks = twin.fills().into_iter().zip((0..).map(|block| block_range(self.size, block)));
            let whole = blocks.filter(|(fill, range)| fill.covers(range));
            let twin = self.hold(twin);
            return Donors(whole.map(|(_, range)| (range.clone(), twin.clone(), range.start)).collect());
        }
        let (cache, mut seen, mut held) = (&self.context.cache, HashSet::new(), HashMap::new());
        let keys = sample(sums).filter(|_| !self.is_suspected()).filter_map(|link| cache.link(&link));
        for key in keys.filter(|key| key != self.entry_key() && seen.insert(key.clone())).take(MOST_DONORS) {
            let Some(entry) = cache.find_any(&key) else { continue };
            let chunks = decode(&entry.note(NOTE).unwrap_or_default());
            let donor = self.hold(entry);
            held.extend(placed(&chunks).map(|(range, hash)| (hash, (donor.clone(), range.start))));
        }
        Donors(
            placed(&sums.chunks)
                .filter_map(|(range, hash)| held.get(&hash).cloned().map(|(entry, at)| (range, entry, at)))
                .collect(),
        )
    }

    /// The donors' ranges that cover `block`, if they do.
    fn recipe(&self, block: usize) -> Option<Vec<Gift>> {
        let (listed, wanted) = (self.listed.as_ref()?, block_range(self.size, block));
        let donors = locked(&listed.donors).get_or_insert_with(|| Arc::new(self.find_donors(&listed.sums))).clone();
        let Donors(all) = &*donors;
        let parts = &all[all.partition_point(|part| part.0.end <= wanted.start)
            ..all.partition_point(|part| part.0.start < wanted.end)];
        let covered: usize =
            parts.iter().filter_map(|part| overlap(&part.0, &wanted)).map(|(ours, _)| ours.len()).sum();
        (covered as u64 == length(&wanted)).then(|| parts.to_vec())
    }

    /// Closes the donors, which cannot be evicted while they are open.
    pub(super) fn release_donors(&self) {
        self.listed.iter().for_each(|listed| *locked(&listed.donors) = None);
    }

    pub(super) fn has_donors(&self, block: usize) -> bool {
        self.recipe(block).is_some()
    }

    /// Writes `block` into the cache from its donors. False if it is still missing. With `spares_memory`, this brings
    /// nothing of theirs into the page cache.
    pub(super) fn fill_from_donors(&self, block: usize, scratch: &mut [u8], spares_memory: bool) -> Result<bool> {
        let (Some(parts), Some(remote), Some(sums)) = (self.recipe(block), self.as_remote(), self.sums()) else {
            return Ok(false);
        };
        let mut writer = match self.create(remote)?.entry.claim(block)? {
            Claim::Won(writer) => writer,
            other => return Ok(matches!(other, Claim::Present)),
        };
        let wanted = block_range(self.size, block);
        let bytes = &mut scratch[..length(&wanted) as usize];
        let mut bounce = spares_memory.then(|| Buffer::with_len(BOUNCE)).transpose()?;
        let read = |(range, donor, at): &Gift| {
            overlap(range, &wanted).is_some_and(|(from, to)| {
                let (into, offset) = (&mut bytes[to], at.saturating_add(from.start as u64));
                match &mut bounce {
                    Some(bounce) => read_through(bounce, donor, offset, into),
                    None => donor.entry.file().and_then(|data| read_exact(&data, into, offset)).is_ok(),
                }
            })
        };
        if !parts.iter().all(read) || Sha::of(bytes) != sums.blocks[block] {
            return Ok(false);
        }
        writer.restart()?;
        writer.append(bytes)?;
        writer.start_writeback();
        Ok(true)
    }
}

/// Reads as a load does: directly, unless the bytes are in the page cache. `offset` is from a note, and may be anything.
fn read_through(bounce: &mut [u8], donor: &Cached, offset: u64, into: &mut [u8]) -> bool {
    let Ok(data) = donor.entry.file() else { return false };
    let step = bounce.len() - SECTOR as usize;
    super::is_within_limit(offset)
        && (offset..).step_by(step).zip(into.chunks_mut(step)).all(|(start, piece)| {
            let range = start..start + piece.len() as u64;
            let mut copy = |at: u64, bytes: &[u8]| piece[(at - start) as usize..][..bytes.len()].copy_from_slice(bytes);
            donor.reader.read(&data, range, &mut [], bounce, &mut copy).is_ok()
        })
}

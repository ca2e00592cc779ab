//! Builds a block from chunks that other files in the cache have, such as those of an earlier version of the model.
//!
//! This needs a manifest, which lists each file's chunks by hash. A complete entry notes its chunks, and the cache
//! links a sample of their hashes to it. A new file follows the links for its own sample, so finding its sources takes
//! no longer in a large cache. Nothing is trusted: a block that has been built must pass its SHA-256, or it is fetched.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mega_cache::{Claim, Entry, Key, block_range};

use crate::Result;
use crate::backend::nogds::{Readers, SECTOR, read_exact};
use crate::base::ranges::{length, overlap};
use crate::file::{ChunkRef, DeltaSources, ManifestEntry, OpenEntry, SourceFile, is_within_limit};
use crate::format::manifest::{ChunkHash, FileChecksums, Hash, Sha, chunk_ranges};
use crate::memory::host::Buffer;

/// The note with the size (64 bits, little-endian) and the hash of each of an entry's chunks.
const CHUNKS_NOTE: &str = "chunks";
/// The most entries that one file is built from.
const MAX_SOURCES: usize = 16;
/// The size of the buffer for reads that may be direct.
const BOUNCE_SIZE: u64 = 1 << 20;

/// What has become of a block that was to be built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BuildOutcome {
    /// The cache has it, from this process or another.
    InCache,
    StillMissing,
}

/// Lets later files be built from `file`, if its entry is complete. A failure costs those files only a fetch.
pub(super) fn index_chunks(file: &SourceFile) {
    // Only a manifest has hashes of chunks.
    let Some(manifest) = file.manifest_entry().filter(|entry| entry.is_from_manifest) else { return };
    if manifest.is_indexed.load(Relaxed) {
        return;
    }
    let Some(entry) = file.entry().filter(|entry| entry.is_complete() && file.size > 0) else { return };
    manifest.is_indexed.store(true, Relaxed);
    let chunks = &manifest.checksums.chunks;
    if entry.note(CHUNKS_NOTE).is_some() || entry.set_note(CHUNKS_NOTE, &encode_chunks(chunks)).is_err() {
        return;
    }
    for link in sampled_links(chunks) {
        let _ = file.context.cache.set_link(&link, file.entry_key());
    }
    if let Some(superseded) = entry_from_before_manifest(file) {
        let _ = superseded.discard();
    }
}

/// Whether other entries have all chunks of `block`. The first call opens them, until
/// [`SourceFile::close_delta_sources`].
pub(super) fn can_build(file: &SourceFile, block: usize) -> bool {
    let Some(manifest) = file.manifest_entry() else { return false };
    sources(file, manifest).covering(&block_range(file.size, block)).is_some()
}

/// Builds `block` in `scratch`, and writes it to the cache. With `spare_page_cache`, the sources are read without being
/// brought into the page cache.
pub(super) fn build_block(
    file: &SourceFile,
    block: usize,
    scratch: &mut [u8],
    spare_page_cache: bool,
) -> Result<BuildOutcome> {
    let Some(manifest) = file.manifest_entry() else { return Ok(BuildOutcome::StillMissing) };
    let range = block_range(file.size, block);
    // A copy, so that closing the file's sources leaves only these few open.
    let Some(chunks) = sources(file, manifest).covering(&range).map(<[_]>::to_vec) else {
        return Ok(BuildOutcome::StillMissing);
    };
    let mut writer = match file.create_entry()?.claim(block)? {
        Claim::Won(writer) => writer,
        Claim::Present => return Ok(BuildOutcome::InCache),
        Claim::Busy => return Ok(BuildOutcome::StillMissing),
    };

    let bytes = &mut scratch[..length(&range) as usize];
    let mut bounce = if spare_page_cache { Some(Buffer::with_len(BOUNCE_SIZE)?) } else { None };
    for chunk in &chunks {
        let Some((in_chunk, in_block)) = overlap(&chunk.range, &range) else { return Ok(BuildOutcome::StillMissing) };
        let offset = chunk.source_offset.saturating_add(in_chunk.start as u64);
        if !read_source(&chunk.source, offset, &mut bytes[in_block], bounce.as_deref_mut()) {
            return Ok(BuildOutcome::StillMissing);
        }
    }
    if Sha::of(bytes) != manifest.checksums.blocks[block] {
        return Ok(BuildOutcome::StillMissing);
    }
    writer.restart()?;
    writer.append(bytes)?;
    writer.start_writeback();
    Ok(BuildOutcome::InCache)
}

/// Fills `into` from `offset` of `source`, and returns whether that worked. With a `bounce` buffer, it reads as a load
/// does: directly, unless the bytes are in the page cache.
fn read_source(source: &OpenEntry, offset: u64, into: &mut [u8], bounce: Option<&mut [u8]>) -> bool {
    let Ok(data) = source.entry.file() else { return false };
    let Some(bounce) = bounce else { return read_exact(&data, into, offset).is_ok() };
    // The offset is from a note, and may be large enough to overflow.
    if !is_within_limit(offset) {
        return false;
    }
    // A direct read is widened to whole sectors.
    let step = bounce.len() - SECTOR as usize;
    (offset..).step_by(step).zip(into.chunks_mut(step)).all(|(start, piece)| {
        let range = start..start + piece.len() as u64;
        let mut copy = |at: u64, bytes: &[u8]| piece[(at - start) as usize..][..bytes.len()].copy_from_slice(bytes);
        source.reader.read(&data, range, Readers::One, &mut [], bounce, &mut copy).is_ok()
    })
}

fn sources(file: &SourceFile, manifest: &ManifestEntry) -> Arc<DeltaSources> {
    manifest.delta_sources(|| match entry_from_before_manifest(file) {
        Some(entry) => DeltaSources::new(whole_blocks(file, entry)),
        // The bytes of a suspected file must come from its store, to show whether it has been replaced.
        None if file.is_suspected() => DeltaSources::new(Vec::new()),
        None => DeltaSources::new(shared_chunks(file, &manifest.checksums)),
    })
}

/// What was cached of this very object before it had a manifest, which gave its entry another key.
fn entry_from_before_manifest(file: &SourceFile) -> Option<Arc<Entry>> {
    file.context.cache.find(&file.key, file.size).ok().flatten().filter(|entry| entry.filled() > 0)
}

/// The complete blocks of `entry`, which is another copy of `file`.
fn whole_blocks(file: &SourceFile, entry: Arc<Entry>) -> Vec<ChunkRef> {
    let source = OpenEntry::new(&file.context, entry);
    let mut chunks = Vec::new();
    for (block, fill) in source.entry.fills().into_iter().enumerate() {
        let range = block_range(file.size, block);
        if fill.covers(&range) {
            chunks.push(ChunkRef { source_offset: range.start, range, source: source.clone() });
        }
    }
    chunks
}

/// The chunks of `file` that are in the entries that its sampled links lead to.
fn shared_chunks(file: &SourceFile, checksums: &FileChecksums) -> Vec<ChunkRef> {
    let cache = &file.context.cache;
    let mut seen_keys = HashSet::new();
    let keys = sampled_links(&checksums.chunks).filter_map(|link| cache.link(&link));
    let keys = keys.filter(|key| key != file.entry_key() && seen_keys.insert(key.clone()));

    let mut available = HashMap::new();
    for key in keys.take(MAX_SOURCES) {
        let Some(entry) = cache.find_any(&key) else { continue };
        let chunks = decode_chunks(&entry.note(CHUNKS_NOTE).unwrap_or_default());
        let source = OpenEntry::new(&file.context, entry);
        available.extend(chunk_ranges(&chunks).map(|(range, hash)| (hash, (source.clone(), range.start))));
    }
    let locate = |(range, hash)| {
        let (source, source_offset) = available.get(&hash).cloned()?;
        Some(ChunkRef { range, source, source_offset })
    };
    chunk_ranges(&checksums.chunks).filter_map(locate).collect()
}

/// The names of the links for a file with these chunks.
///
/// Only chunks of at least an eighth of the largest one's size are sampled. Hashes below a fixed bound are sampled by
/// every file that has them, whatever else it holds, up to 256. So are the lowest eight, for the sake of small files.
fn sampled_links(chunks: &[(u64, ChunkHash)]) -> impl Iterator<Item = Key> {
    let min_size = chunks.iter().map(|(size, _)| *size).max().unwrap_or(0) / 8;
    let mut hashes: Vec<_> = chunks.iter().filter(|(size, _)| *size >= min_size).map(|(_, hash)| *hash).collect();
    hashes.sort_unstable();
    hashes.dedup();
    let sample = hashes.into_iter().enumerate().take_while(|(rank, hash)| *rank < 8 || (*rank < 256 && hash.0[0] < 8));
    sample.map(|(_, hash)| Key::of(["chunk".into(), hash.to_string()]))
}

fn encode_chunks(chunks: &[(u64, ChunkHash)]) -> Vec<u8> {
    chunks.iter().flat_map(|(size, hash)| size.to_le_bytes().into_iter().chain(hash.0)).collect()
}

fn decode_chunks(note: &[u8]) -> Vec<(u64, ChunkHash)> {
    let decode = |row: &[u8; 24]| Some((u64::from_le_bytes(*row.first_chunk()?), Hash(*row.last_chunk()?)));
    note.as_chunks().0.iter().filter_map(decode).collect()
}

//! Gives blocks to other nodes, and caches blocks that come from them instead of from the store.
//!
//! The caller carries the bytes between the nodes, in *pieces* of whole blocks. Each piece travels with a CRC that also
//! covers the file's version and the piece's offset, so a piece that is damaged or misplaced never enters the cache.

use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Claim, Crc, Key, block_count};
use mega_remote::Version;

use super::goal::{Goal, Recheck};
use super::plan::Plan;
use super::run::read_range;
use super::{delta, space};
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::file::SourceFile;
use crate::file::encoded::Start;
use crate::format::manifest::Sha;
use crate::memory::host::Buffer;
use crate::{Error, ErrorKind, Result, Tensor};

/// Every node fetches patches of up to this share of a file for itself. Larger ones would add up to too much for the
/// store, so one node applies them and passes the result on.
const SMALL_PATCH: f64 = 0.05;

/// Some whole blocks of a file, for another node.
pub(crate) struct Piece {
    pub bytes: Buffer,
    /// The check that the other node must be given along with the bytes.
    pub check: u32,
    /// Whether any of the bytes came from the store.
    pub fetched: bool,
}

/// Names the version of `file`. Unlike its key, this is the same at every endpoint and on every node. For a file that
/// [cannot be shared](can_share), it may stay the same when the bytes change.
pub(crate) fn fingerprint(file: &SourceFile) -> Key {
    let version = match file.object() {
        None => String::new(),
        Some(object) => match &object.info().version {
            Version::Unpinned { clue, .. } => clue.clone(),
            _ => {
                let [.., version] = object.identity();
                version
            }
        },
    };
    let content = match file.manifest_checksums() {
        Some(checksums) => checksums.sha256.to_string(),
        // An ETag tells versions apart only at one address.
        None if file.is_remote() && !file.has_digest() => file.label.clone(),
        None => String::new(),
    };
    Key::of([file.name.clone(), file.size.to_string(), version, content])
}

/// Whether `file` goes through the cache, and two nodes can know that they have the same version of it.
pub(crate) fn can_share(file: &SourceFile) -> bool {
    file.uses_cache() && !file.lacks_etag() && file.check_not_rejected().is_ok()
}

/// For each block of `file`, whether this node has it, or can make it for less than another node could send it.
pub(crate) fn available_blocks(file: &SourceFile) -> Vec<bool> {
    let cached = file.cached_blocks();
    let is_cheap_to_patch = file.encoded().is_some_and(|encoded| {
        encoded.has_whole_bases() && encoded.cost(Start::Cache).is_some_and(|share| share <= SMALL_PATCH)
    });
    let is_available = |block| cached.contains(block) || is_cheap_to_patch || delta::can_build(file, block);
    let available = (0..block_count(file.size)).map(is_available).collect();
    file.close_delta_sources();
    available
}

/// Reserves room in the cache for all of `files`, or fails.
pub(crate) async fn reserve_whole(files: &[Arc<SourceFile>]) -> Result<()> {
    let Some(first) = files.first() else { return Ok(()) };
    let plans: Vec<_> = files.iter().map(Plan::whole).collect();
    space::reserve(&first.context, &plans, Goal::Cache(Recheck::Unsealed)).await.map(drop)
}

/// Reads `range`, which must be whole blocks, from the cache, or else from the store into the cache.
pub(crate) async fn read_piece(file: &Arc<SourceFile>, range: Range<u64>) -> Result<Piece> {
    // A transfer would first hash all of a file that has just become whole, once for each piece that is asked for.
    let cached = blocking({
        let file = file.clone();
        let range = range.clone();
        move || read_cached(&file, range)
    });
    let (bytes, fetched) = match cached.await {
        Some(bytes) => (bytes, false),
        None => {
            let (bytes, report) = read_range(file, range.clone()).await?;
            (bytes, report.fetched)
        }
    };
    let file = file.clone();
    Ok(blocking(move || Piece { check: piece_check(&file, range.start, &bytes), bytes, fetched }).await)
}

/// `None` unless the cache has every block of `range`, and each passes its CRC.
fn read_cached(file: &SourceFile, range: Range<u64>) -> Option<Buffer> {
    let entry = file.entry()?;
    let mut bytes = Buffer::with_len(length(&range)).ok()?;
    let disk_reads = &file.context.reporter.meters.disk_reads;
    for (part, block) in bytes.chunks_mut(BLOCK_SIZE as usize).zip((range.start / BLOCK_SIZE) as usize..) {
        if !disk_reads.time(part.len(), || entry.read_whole(block, part)) {
            return None;
        }
    }
    Some(bytes)
}

/// Caches the `data` and `check` that another node's [`read_piece`] gave for `range`, or fails as `corrupt`.
///
/// With `is_prefetch`, it starts to write the blocks to the disk, and fails if the cache has no room. Without, a piece
/// that the cache cannot take is dropped with a warning.
pub(crate) async fn write_piece(
    file: &Arc<SourceFile>,
    range: Range<u64>,
    data: Tensor,
    check: u32,
    is_prefetch: bool,
) -> Result<()> {
    let goal = if is_prefetch { Goal::Cache(Recheck::Unsealed) } else { Goal::Memory };
    let mut plan = Plan::new(file);
    plan.add_uncounted(range.clone());
    if space::reserve(&file.context, &[plan], goal).await? == [false] {
        return Ok(());
    }
    let file = file.clone();
    blocking(move || {
        let Some(bytes) = data.bytes().filter(|bytes| is_intact(&file, &range, bytes, check)) else {
            let Range { start, end } = range;
            let message = format!("bytes {start} to {end} of `{}` came damaged from another node", file.label);
            let hint = "if this happens again, check that node and the network";
            return Err(Error::new(ErrorKind::Corrupt, message, hint));
        };
        goal.tolerate(&file.context, write_blocks(&file, range.start, bytes, is_prefetch)).map(drop)
    })
    .await
}

/// Whether `bytes` pass their `check` as `range` of `file`, and agree with its header and its manifest.
fn is_intact(file: &SourceFile, range: &Range<u64>, bytes: &[u8], check: u32) -> bool {
    if bytes.len() as u64 != length(range)
        || piece_check(file, range.start, bytes) != check
        || !file.agrees_with_header(range.start, bytes)
    {
        return false;
    }
    let Some(checksums) = file.block_checksums() else { return true };
    let hashing = &file.context.reporter.meters.hashing;
    numbered_blocks(range.start, bytes)
        .all(|(block, part)| hashing.time(part.len(), || Sha::of(part)) == checksums.blocks[block])
}

fn write_blocks(file: &SourceFile, offset: u64, bytes: &[u8], start_writeback: bool) -> Result<()> {
    let entry = file.create_entry()?;
    for (block, part) in numbered_blocks(offset, bytes) {
        // If another process has the claim, it fills the block, or leaves it to the next read.
        let Claim::Won(mut writer) = entry.claim(block)? else { continue };
        writer.restart()?;
        file.context.reporter.meters.disk_writes.attempt(part.len(), || writer.append(part))?;
        if start_writeback {
            writer.start_writeback();
        }
    }
    Ok(())
}

/// Cuts `bytes`, which start a block at `offset`, into blocks with their numbers.
fn numbered_blocks(offset: u64, bytes: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    ((offset / BLOCK_SIZE) as usize..).zip(bytes.chunks(BLOCK_SIZE as usize))
}

/// The check that travels with the `bytes` at `offset`. The same bytes of another file, version or offset fail it.
fn piece_check(file: &SourceFile, offset: u64, bytes: &[u8]) -> u32 {
    let mut crc = Crc::default();
    crc.update(format!("{} {offset}", fingerprint(file)).as_bytes());
    file.context.reporter.meters.hashing.time(bytes.len(), || crc.update(bytes));
    crc.value()
}

//! Reads and parses a weight file's header.
//!
//! The parser asks for the bytes that it needs, and gets them from the nearest place: the cache's notes, its blocks, or
//! the source. Without a manifest those bytes are unchecked at first. The file keeps them, and every block that is read
//! later must agree with them, so the checks of the blocks come to cover the header too.

use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Entry};

use super::checksum::ask_if_wanted_whole;
use super::goal::{Goal, Recheck, is_cache_failure};
use super::plan::Plan;
use super::run::{read_range, run};
use crate::base::ranges::{length, merge};
use crate::base::runtime::{all, blocking};
use crate::file::{HeaderNotes, MAX_TRIES, SourceFile};
use crate::format::layout::must_be_loadable;
use crate::format::manifest::{FileChecksums, Sha};
use crate::format::{Header, HeaderBytes, Parsed, Stop, parse_header};
use crate::{Error, ErrorKind, Result};

/// How many files' headers are read at once.
pub(crate) const HEADERS_AT_ONCE: usize = 256;
/// How many ranges of one header are read at once.
const RANGES_AT_ONCE: usize = 64;
/// Parsing this many bytes takes less time than handing them to another thread.
const PARSED_IN_PLACE: usize = 16 << 10;
/// A speculative read parses a header beside the real one. For a larger header, that costs more than it saves.
const LARGEST_SPECULATIVE: usize = 2 << 20;

/// The header of `file`. It is read once, and later calls get the same result.
pub(crate) async fn read_header(file: Arc<SourceFile>) -> Result<Arc<Header>> {
    file.check_not_rejected()?;
    let header = async { file.header.get_or_init(|| load_header(&file)).await.clone() };
    let (header, ()) = tokio::try_join!(header, ask_if_wanted_whole(&file))?;
    Ok(header)
}

async fn load_header(file: &Arc<SourceFile>) -> Result<Arc<Header>> {
    let stored_notes = HeaderNotes::read(file);
    if file.context.is_speculative && stored_notes.size() > LARGEST_SPECULATIVE {
        return Err(Error::new(ErrorKind::Unsupported, "the header is too large to parse twice", ""));
    }
    let mut bytes = stored_notes.decode(file.size).unwrap_or_else(|| HeaderBytes::new(file.size));
    let memo_key = if let Some(checksums) = file.block_checksums() {
        bytes = read_listed_ranges(file, checksums, &bytes).await?;
        HeaderNotes::encode(&bytes).memo_key(file)
    } else {
        stored_notes.memo_key(file)
    };

    // This process may have parsed the same bytes for another loader.
    let parsed_headers = &file.context.headers;
    let (header, bytes) = match parsed_headers.get(&memo_key) {
        Some(header) => (header, bytes),
        None => read_until_parsed(file, bytes).await?,
    };
    if file.uses_cache() {
        let notes = HeaderNotes::encode(&bytes);
        parsed_headers.insert(notes.memo_key(file), header.clone());
        if !file.lacks_etag() {
            notes.write(file, &stored_notes);
        }
    }
    file.set_header_bytes(bytes);
    Ok(header)
}

/// Parses the header, and adds to `bytes` whatever the parser asks for. Returns the header with all those bytes.
async fn read_until_parsed(file: &Arc<SourceFile>, mut bytes: HeaderBytes) -> Result<(Arc<Header>, HeaderBytes)> {
    // Most headers fit in this, and it costs a small shard under 1% of its size.
    let min_head = (file.size / 256).clamp(16 << 10, 64 << 10);
    loop {
        let parsed;
        (parsed, bytes) = parse(bytes).await;
        match parsed {
            Ok(header) => return Ok((Arc::new(header), bytes)),
            Err(Stop::NeedHead(len)) => {
                let more = read_part(file, bytes.head.len() as u64..len.max(min_head).min(file.size)).await?;
                bytes.head.extend(more);
            }
            Err(Stop::NeedTail(len)) => {
                let start = file.size.saturating_sub(len.max(min_head / 4));
                let more = read_part(file, start..file.size - bytes.tail.len() as u64).await?;
                bytes.tail.splice(..0, more);
            }
            Err(Stop::NeedPieces(ranges)) => {
                let ranges = merge(ranges, min_head / 4);
                let reads = ranges.iter().map(|range| read_part(file, range.clone())).collect();
                for (piece, range) in all(reads, RANGES_AT_ONCE).await?.into_iter().zip(&ranges) {
                    bytes.add_piece(range.start, piece);
                }
            }
            Err(Stop::Refused(refusal)) => {
                let error = refusal.about(&file.label);
                handle_refusal(file, &bytes, &error).await?;
                return Err(error);
            }
        }
    }
}

/// Runs the parser, on another thread if it may take long. Gives `bytes` back.
async fn parse(bytes: HeaderBytes) -> (Parsed<Header>, HeaderBytes) {
    // A ZIP file's pickle may inflate to any size.
    let is_quick = bytes.head.len() <= PARSED_IN_PLACE && bytes.tail.is_empty() && !bytes.head.starts_with(b"PK");
    let parse = move || (parse_header(&bytes), bytes);
    if is_quick { parse() } else { blocking(parse).await }
}

/// Deals with `bytes` that the parser has refused with `error`. Fails as `corrupt` if they were damaged on the way, and
/// takes the file out of the cache unless it may be of use as it is.
async fn handle_refusal(file: &Arc<SourceFile>, bytes: &HeaderBytes, error: &Error) -> Result<()> {
    // A prefetch takes a foreign file as it is, and must find it again, with the store or without.
    let is_foreign = may_be_foreign(&file.name, error);
    if !(is_foreign && file.can_be_lent()) {
        compare_with_source(file, bytes).await?;
    }
    let stays_in_cache = is_foreign || (error.kind() == ErrorKind::InvalidFormat && file.can_be_lent());
    if !stays_in_cache {
        file.discard();
    }
    Ok(())
}

/// Whether the file `name`, whose header has failed with `error`, may be sound, and only of a kind that mega cannot
/// read.
pub(crate) fn may_be_foreign(name: &str, error: &Error) -> bool {
    let is_unknown = error.kind() == ErrorKind::InvalidFormat && !error.is_placeholder() && !must_be_loadable(name);
    is_unknown || error.kind() == ErrorKind::Unsupported
}

/// Reads the header's bytes from the store again, and fails as `corrupt` if they differ. Call this before blaming the
/// file for what its header says.
pub(crate) async fn reread_header(file: &Arc<SourceFile>) -> Result<()> {
    let Some(bytes) = file.header_bytes() else { return Ok(()) };
    compare_with_source(file, bytes).await
}

async fn compare_with_source(file: &Arc<SourceFile>, bytes: &HeaderBytes) -> Result<()> {
    if !is_worth_rereading(file) {
        return Ok(());
    }
    for (offset, part) in bytes.parts() {
        if file.read_at_source(offset..offset + part.len() as u64).await? != *part {
            return Err(file.reject_header());
        }
    }
    Ok(())
}

/// Whether bytes of `file` may have been damaged on the way unnoticed, and a second read is cheap.
pub(super) fn is_worth_rereading(file: &SourceFile) -> bool {
    let is_checked = file.manifest_entry().is_some() || file.verifier.has_passed();
    !is_checked && file.is_remote() && !file.is_offline() && !file.needs_one_stream()
}

/// Reads the ranges of the header that the manifest has hashes for, unless the `noted` bytes match those.
async fn read_listed_ranges(
    file: &Arc<SourceFile>,
    checksums: &FileChecksums,
    noted: &HeaderBytes,
) -> Result<HeaderBytes> {
    let reads =
        checksums.header.iter().map(|&(offset, len, hash)| read_listed(file, noted, offset..offset + len, hash));
    let parts = all(reads.collect(), RANGES_AT_ONCE).await?;
    let mut bytes = HeaderBytes::new(file.size);
    for ((offset, ..), part) in checksums.header.iter().zip(parts) {
        bytes.add_part(*offset, part);
    }
    Ok(bytes)
}

/// Takes `range` from `noted` if it has `hash` there, and else reads it until it does.
async fn read_listed(file: &Arc<SourceFile>, noted: &HeaderBytes, range: Range<u64>, hash: Sha) -> Result<Vec<u8>> {
    if let Some(bytes) = noted.get(&range)
        && Sha::of(bytes) == hash
    {
        return Ok(bytes.into());
    }
    let tries = if file.is_remote() { MAX_TRIES } else { 1 };
    for _ in 0..tries {
        let bytes = read_unchecked(file, range.clone()).await?;
        if Sha::of(&bytes) == hash {
            return Ok(bytes);
        }
    }
    Err(file.manifest_mismatch(&range))
}

/// Reads a range that the parser has asked for. With a manifest, this reads the range's blocks, so that it is checked.
async fn read_part(file: &Arc<SourceFile>, range: Range<u64>) -> Result<Vec<u8>> {
    if file.manifest_entry().is_none() {
        return read_unchecked(file, range).await;
    }
    let (bytes, _) = read_range(file, range).await?;
    Ok(bytes.to_vec())
}

/// Reads `range` from the cache's blocks if it has them, and else from the source.
async fn read_unchecked(file: &Arc<SourceFile>, range: Range<u64>) -> Result<Vec<u8>> {
    if file.uses_cache() && file.needs_one_stream() && range.start > BLOCK_SIZE {
        // Reaching the range costs the whole file, which may as well be kept.
        let plan = Plan::whole(file).uncounted();
        if let Err(error) = run(&file.context, vec![plan], Goal::Cache(Recheck::Unsealed)).await
            && !is_cache_failure(&error)
        {
            return Err(error);
        }
    }
    if let Some(entry) = file.entry() {
        let range = range.clone();
        if let Some(bytes) = blocking(move || read_from_blocks(&entry, range)).await {
            return Ok(bytes);
        }
    }
    if file.uses_cache() && file.patch_only().is_some() {
        // Only whole blocks can be built, and a transfer builds them from what the cache has.
        return Ok(read_range(file, range).await?.0.to_vec());
    }
    file.read_at_source(range).await
}

/// `None` unless every block that `range` touches is complete and passes its CRC.
fn read_from_blocks(entry: &Entry, mut range: Range<u64>) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut block_bytes = Vec::new();
    while !range.is_empty() {
        let block = (range.start / BLOCK_SIZE) as usize;
        // A block that has only been begun may yet fail its manifest, and would fail each try here in the same way.
        if !entry.read(block, &mut block_bytes) || !entry.is_checked(block) {
            return None;
        }
        let skip = range.start % BLOCK_SIZE;
        let len = length(&range).min(BLOCK_SIZE - skip);
        bytes.extend_from_slice(block_bytes.get(skip as usize..(skip + len) as usize)?);
        range.start += len;
    }
    Some(bytes)
}

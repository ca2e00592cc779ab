//! Headers and indexes: gives a parser the bytes that it asks for, from wherever they are nearest.

use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Crc, Entry};

use super::verify::conclude::ask_early;
use super::{Goal, Plan, Recheck, Report, SourceFile, TRIES, is_cache_failure, run};
use crate::base::ranges::{length, merge};
use crate::base::runtime::{all, blocking};
use crate::format::layout::names_its_format;
use crate::format::manifest::Sha;
use crate::format::{Header, HeaderBytes, Parsed, Refusal, Stop, is_impostor, parse_header};
use crate::memory::host::Buffer;
use crate::memory::region::{Filling, Memory};
use crate::memory::target::Target;
use crate::{Error, ErrorKind, Result};

/// The notes that hold the edges, and the pieces between them.
const NOTES: [&str; 2] = ["edges", "pieces"];

pub(crate) const HEADERS_AT_ONCE: usize = 256;
/// Parsing this much takes less time than handing it to another thread.
const PARSED_IN_PLACE: usize = 16 << 10;

pub(crate) async fn read_header(file: Arc<SourceFile>) -> Result<Arc<Header>> {
    file.check_not_rejected()?;
    let header = async { file.header.get_or_init(|| fetch_header(file.clone())).await.clone() };
    tokio::try_join!(header, ask_early(&file)).map(|(header, ())| header)
}

async fn fetch_header(file: Arc<SourceFile>) -> Result<Arc<Header>> {
    let noted = NOTES.map(|name| file.entry().and_then(|entry| entry.note(name)).unwrap_or_default());
    let mut edges = decode(file.size, &noted).unwrap_or(HeaderBytes::new(file.size));
    let memo = |notes: &[Vec<u8>; 2]| (file.key.clone(), Crc::of(&notes[0]) ^ Crc::of(&notes[1]));
    let mut header = file.context.process.headers.get(&memo(&noted));
    if let Some(sums) = file.sums() {
        let parts = all(sums.header.iter().map(|part| read_listed(&file, &edges, part)).collect(), 64).await?;
        edges = HeaderBytes::new(file.size);
        sums.header.iter().zip(parts).for_each(|((offset, ..), bytes)| edges.add_part(*offset, bytes));
        header = file.context.process.headers.get(&memo(&encode(&edges)));
    }
    // Most headers fit, and it costs a small shard under 1% of its size.
    let first_guess = (file.size / 256).clamp(16 << 10, 64 << 10);
    let header = loop {
        if let Some(header) = header.take() {
            break header;
        }
        // A ZIP file's pickle may inflate to any size.
        let is_quick = edges.head.len() <= PARSED_IN_PLACE && edges.tail.is_empty() && !edges.head.starts_with(b"PK");
        let parse = move || (parse_header(&edges), edges);
        let parsed;
        (parsed, edges) = if is_quick { parse() } else { blocking(parse).await };
        match parsed {
            Ok(parsed) => header = Some(Arc::new(parsed)),
            Err(Stop::NeedHead(len)) => {
                let more = read_small(&file, edges.head.len() as u64..len.max(first_guess).min(file.size)).await?;
                edges.head.extend(more);
            }
            Err(Stop::NeedTail(len)) => {
                let start = file.size.saturating_sub(len.max(first_guess / 4));
                let more = read_small(&file, start..file.size - edges.tail.len() as u64).await?;
                edges.tail.splice(..0, more);
            }
            Err(Stop::NeedPieces(ranges)) => {
                let ranges = merge(ranges, first_guess / 4);
                let pieces = all(ranges.iter().map(|range| read_small(&file, range.clone())).collect(), 64).await?;
                ranges.iter().zip(pieces).for_each(|(range, piece)| edges.add_piece(range.start, piece));
            }
            Err(Stop::Refused(refusal)) => {
                let error = refusal.about(&file.label);
                // A prefetch takes such a file as it is, and must find it again, with the store or without.
                let is_foreign = may_be_foreign(&file.name, &error);
                if !(is_foreign && file.is_whole()) {
                    reread(&file, &edges).await?;
                }
                if !(is_foreign || error.kind() == ErrorKind::InvalidFormat && file.is_whole()) {
                    file.discard();
                }
                return Err(error);
            }
        }
    };
    if let Some(remote) = file.as_remote().filter(|_| !file.is_at_source) {
        let notes = encode(&edges);
        file.context.process.headers.insert(memo(&notes), header.clone());
        // The notes only save requests. A cache that cannot take them is reported when it cannot take the weights.
        for ((name, note), _) in NOTES.iter().zip(&notes).zip(&noted).filter(|((_, new), old)| new != old) {
            if !file.is_unpinned()
                && let Ok(cached) = file.create(remote)
            {
                let _ = cached.entry.set_note(name, note);
            }
        }
    }
    file.edges.get_or_init(|| edges);
    Ok(header)
}

/// Whether the file `name`, whose header has failed with `error`, may be sound, and only of a kind that mega cannot read.
pub(crate) fn may_be_foreign(name: &str, error: &Error) -> bool {
    let is_unknown = error.kind() == ErrorKind::InvalidFormat && !is_impostor(error) && !names_its_format(name);
    is_unknown || error.kind() == ErrorKind::Unsupported
}

/// Spares the request for a file's first bytes. Without the note, they are read from the cached block.
pub(super) fn note_head(file: &SourceFile, head: &[u8]) {
    let [note, _] = encode(&HeaderBytes { head: head.into(), ..HeaderBytes::new(file.size) });
    file.entry().map(|entry| entry.set_note(NOTES[0], &note));
}

/// Call this before blaming the file for what its header says. Fails as `corrupt` if that was damaged on the way.
pub(crate) async fn reread_header(file: &Arc<SourceFile>) -> Result<()> {
    let Some(edges) = file.edges() else { return Ok(()) };
    reread(file, edges).await
}

/// The same for an index or the like, which would otherwise stay in the cache and fail every later run.
pub(crate) async fn reread_document(file: &Arc<SourceFile>) -> Result<()> {
    if is_worth_rereading(file) && file.read_at_source(0..file.size).await? != *read_range(file, 0..file.size).await?.0
    {
        return Err(file.reject("two reads of it differ"));
    }
    Ok(())
}

fn is_worth_rereading(file: &SourceFile) -> bool {
    let is_checked = file.sums().is_some() || file.verifier.has_passed();
    !is_checked && file.as_remote().is_some() && !file.context.options.offline && !file.needs_one_stream()
}

async fn reread(file: &Arc<SourceFile>, edges: &HeaderBytes) -> Result<()> {
    if !is_worth_rereading(file) {
        return Ok(());
    }
    for (offset, bytes) in edges.parts() {
        if file.read_at_source(offset..offset + bytes.len() as u64).await? != *bytes {
            return Err(file.reject_header());
        }
    }
    Ok(())
}

pub(super) fn has_noted_header(file: &SourceFile) -> bool {
    file.entry().and_then(|entry| entry.note(NOTES[0])).is_some_and(|note| !note.is_empty())
}

/// Makes the next run read the header again.
pub(crate) fn forget_header(file: &SourceFile) {
    if let Some(entry) = file.entry() {
        // If it stays and is wrong, it is found out when the file's first block is read.
        let _ = entry.set_note(NOTES[0], &[]);
    }
}

/// Reads `range` through the cache, with the checks of any transfer.
pub(crate) async fn read_range(file: &Arc<SourceFile>, range: Range<u64>) -> Result<(Buffer, Report)> {
    let mut filling = Filling::new(Memory::Host(Buffer::with_len(length(&range))?));
    let plan = Plan::into_memory(file, vec![Target { offset: range.start, window: filling.window() }], None);
    let report = run(&file.context, vec![plan.quietly()], Goal::Memory).await?;
    Ok((filling.finish().into_host(), report))
}

/// Parses an index or the like. It is read whole, so it is cached and checked like any other file.
pub(crate) async fn read_document<T: Send + 'static>(
    file: &Arc<SourceFile>,
    parse: fn(&HeaderBytes) -> Parsed<T>,
) -> Result<T> {
    file.check_not_rejected()?;
    if let Err(Stop::Refused(refusal)) = parse(&HeaderBytes::new(file.size)) {
        return Err(refuse(file, refusal));
    }
    let (bytes, _) = read_range(file, 0..file.size).await?;
    blocking(move || parse(&HeaderBytes::whole(bytes.to_vec()))).await.map_err(|stop| match stop {
        Stop::Refused(refusal) => refuse(file, refusal),
        _ => unreachable!("the parser has the whole file"),
    })
}

fn refuse(file: &SourceFile, refusal: Refusal) -> Error {
    let error = refusal.about(&file.label);
    if error.kind() != ErrorKind::Unsupported {
        file.discard();
    }
    error
}

/// A range whose hash the manifest has: out of `noted`, or else read until it fits.
async fn read_listed(
    file: &Arc<SourceFile>,
    noted: &HeaderBytes,
    &(offset, size, hash): &(u64, u64, Sha),
) -> Result<Vec<u8>> {
    let range = offset..offset + size;
    if let Some(bytes) = noted.get(&range).filter(|bytes| Sha::of(bytes) == hash) {
        return Ok(bytes.into());
    }
    for _ in 0..if file.as_remote().is_some() { TRIES } else { 1 } {
        let bytes = read_unchecked(file, range.clone()).await?;
        if Sha::of(&bytes) == hash {
            return Ok(bytes);
        }
    }
    Err(file.mismatch(&range))
}

/// With a manifest, what it has no hash of is checked by way of its blocks.
async fn read_small(file: &Arc<SourceFile>, range: Range<u64>) -> Result<Vec<u8>> {
    if file.sums().is_some() {
        Ok(read_range(file, range).await?.0.to_vec())
    } else {
        read_unchecked(file, range).await
    }
}

async fn read_unchecked(file: &Arc<SourceFile>, range: Range<u64>) -> Result<Vec<u8>> {
    let far_in_a_stream = file.needs_one_stream() && range.start > BLOCK_SIZE;
    if far_in_a_stream && !file.is_at_source {
        // Reaching it costs the whole file, which may as well be kept.
        let cached = run(&file.context, vec![Plan::whole(file).quietly()], Goal::Cache(Recheck::Unsealed)).await;
        cached.err().filter(|error| !is_cache_failure(error)).map_or(Ok(()), Err)?;
    }
    if let (Some(entry), wanted) = (file.entry(), range.clone())
        && let Some(bytes) = blocking(move || read_from_blocks(&entry, wanted)).await
    {
        return Ok(bytes);
    }
    file.read_at_source(range).await
}

fn read_from_blocks(entry: &Entry, mut range: Range<u64>) -> Option<Vec<u8>> {
    let (mut bytes, mut block) = (Vec::new(), Vec::new());
    while !range.is_empty() {
        let skip = range.start % BLOCK_SIZE;
        let len = length(&range).min(BLOCK_SIZE - skip);
        let number = (range.start / BLOCK_SIZE) as usize;
        // A block that has only been begun may yet fail its manifest, and would fail each try here in the same way.
        entry.read(number, &mut block).then_some(()).filter(|()| entry.is_checked(number))?;
        bytes.extend_from_slice(block.get(skip as usize..(skip + len) as usize)?);
        range.start += len;
    }
    Some(bytes)
}

/// The length of the head, the head, and the tail. Then for each piece, its offset, its length and its bytes.
fn encode(edges: &HeaderBytes) -> [Vec<u8>; 2] {
    let counted = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes()[..], bytes].concat();
    let pieces = edges.pieces.iter().flat_map(|(offset, piece)| [offset.to_le_bytes().into(), counted(piece)]);
    [[counted(&edges.head), edges.tail.clone()].concat(), pieces.collect::<Vec<_>>().concat()]
}

fn decode(size: u64, [ends, pieces]: &[Vec<u8>; 2]) -> Option<HeaderBytes> {
    fn counted(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
        let (len, rest) = bytes.split_first_chunk()?;
        rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)
    }
    let (head, tail) = counted(ends).filter(|(head, tail)| head.len().max(tail.len()) as u64 <= size)?;
    let (mut edges, mut pieces) =
        (HeaderBytes { head: head.into(), tail: tail.into(), ..HeaderBytes::new(size) }, &pieces[..]);
    while let Some((offset, rest)) = pieces.split_first_chunk() {
        let piece;
        (piece, pieces) = counted(rest)?;
        edges.add_piece(Some(u64::from_le_bytes(*offset)).filter(|offset| *offset < size)?, piece.into());
    }
    Some(edges)
}

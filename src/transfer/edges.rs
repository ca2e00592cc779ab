//! Headers and indexes: gives a parser the bytes that it asks for, from wherever they are nearest.

use std::ops::Range;
use std::sync::Arc;

use mega_cache::{BLOCK_SIZE, Crc, Entry};

use super::file::Origin;
use super::{Goal, ModelFile, Plan, is_cache_failure, offline, run};
use crate::backends::Target;
use crate::backends::host::Buffer;
use crate::backends::memory::{Filling, Memory};
use crate::backends::nogds::read_exact;
use crate::formats::{Edges, Header, Index, Refusal, Stop, parse_header, parse_index};
use crate::runtime::blocking;
use crate::{Error, ErrorKind, Result};

const NOTE: &str = "edges";

pub(crate) async fn read_header(file: Arc<ModelFile>) -> Result<Arc<Header>> {
    let noted = file.entry().and_then(|entry| entry.note(NOTE));
    let mut edges = noted.as_ref().and_then(|note| decode(file.size, note)).unwrap_or(Edges::new(file.size));
    let memo = |note: &[u8]| (file.key.clone(), Crc::of(note));
    let mut header = noted.as_ref().and_then(|note| file.context.process.headers.get(&memo(note)));
    // Most headers fit, and it costs a small shard under 1% of its size.
    let first_guess = (file.size / 256).clamp(16 << 10, 64 << 10);
    let header = loop {
        if let Some(header) = header.take() {
            break header;
        }
        let parsed;
        (parsed, edges) = blocking(move || (parse_header(&edges), edges)).await;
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
            Err(Stop::Refused(refusal)) => return Err(refuse(&file, refusal)),
        }
    };
    if let Some(remote) = file.as_remote() {
        let note = encode(&edges);
        file.context.process.headers.insert(memo(&note), header.clone());
        // The note only saves a request. A cache that cannot take it is reported when it cannot take the weights.
        if noted.as_ref() != Some(&note)
            && !file.is_unpinned()
            && let Ok(cached) = file.create(remote)
        {
            let _ = cached.entry.set_note(NOTE, &note);
        }
    }
    file.edges.get_or_init(|| edges);
    Ok(header)
}

/// Makes the next run read the header again.
pub(super) fn forget_header(file: &ModelFile) {
    if let Some(entry) = file.entry() {
        // If it stays and is wrong, it is found out when the file's first block is read.
        let _ = entry.set_note(NOTE, &[]);
    }
}

/// An index is read whole, so it is cached and checked like any other file.
pub(crate) async fn read_index(file: &Arc<ModelFile>) -> Result<Index> {
    let mut edges = Edges::new(file.size);
    if let Err(Stop::Refused(refusal)) = parse_index(&edges) {
        return Err(refuse(file, refusal));
    }
    let mut filling = Filling::new(Memory::Host(Buffer::allocate(&[file.size])?.remove(0)));
    let plan = Plan::into_memory(file, vec![Target { offset: 0, window: filling.window() }], None);
    run(&file.context, vec![plan.quietly()], Goal::Memory).await?;
    filling.finish().visit(|piece| edges.head.extend_from_slice(piece))?;
    blocking(move || parse_index(&edges)).await.map_err(|stop| match stop {
        Stop::Refused(refusal) => refuse(file, refusal),
        Stop::NeedHead(_) | Stop::NeedTail(_) => unreachable!("the parser has the whole file"),
    })
}

fn refuse(file: &ModelFile, refusal: Refusal) -> Error {
    let error = refusal.about(&file.label);
    if error.kind() != ErrorKind::Unsupported {
        file.discard();
    }
    error
}

async fn read_small(file: &Arc<ModelFile>, range: Range<u64>) -> Result<Vec<u8>> {
    let context = &file.context;
    let far_in_a_stream = file.as_remote().is_some_and(|r| r.object.needs_one_stream()) && range.start > BLOCK_SIZE;
    if far_in_a_stream {
        // Reaching it costs the whole file, which may as well be kept.
        let cached = run(context, vec![Plan::whole(file).quietly()], Goal::Cache { verify: false }).await;
        cached.err().filter(|error| !is_cache_failure(error)).map_or(Ok(()), Err)?;
    }
    let (on_disk, wanted) = (file.clone(), range.clone());
    match (blocking(move || read_from_disk(&on_disk, wanted)).await?, file.as_remote()) {
        (Some(bytes), _) => Ok(bytes),
        (None, Some(remote)) if !context.options.offline => {
            let _slot = context.client.link().slot().await;
            Ok(remote.object.read(range).await?)
        }
        (None, _) => Err(offline([&file.label])),
    }
}

fn read_from_disk(file: &ModelFile, range: Range<u64>) -> Result<Option<Vec<u8>>> {
    let Origin::Local(local) = &file.origin else {
        return Ok(file.entry().and_then(|entry| read_from_blocks(&entry, range)));
    };
    let mut bytes = vec![0; (range.end - range.start) as usize];
    let read = read_exact(&local.file, &mut bytes, range.start);
    file.check_unwritten()?;
    read.map(|()| Some(bytes)).map_err(|error| Error::io("read", &file.label, &error))
}

fn read_from_blocks(entry: &Entry, mut range: Range<u64>) -> Option<Vec<u8>> {
    let (mut bytes, mut block) = (Vec::new(), Vec::new());
    while !range.is_empty() {
        let skip = range.start % BLOCK_SIZE;
        let len = (range.end - range.start).min(BLOCK_SIZE - skip);
        entry.read((range.start / BLOCK_SIZE) as usize, &mut block).then_some(())?;
        bytes.extend_from_slice(block.get(skip as usize..(skip + len) as usize)?);
        range.start += len;
    }
    Some(bytes)
}

/// The length of the head, the head, and the tail.
fn encode(edges: &Edges) -> Vec<u8> {
    [&(edges.head.len() as u64).to_le_bytes()[..], &edges.head, &edges.tail].concat()
}

fn decode(size: u64, note: &[u8]) -> Option<Edges> {
    let (len, rest) = note.split_first_chunk()?;
    let (head, tail) = rest.split_at_checked(u64::from_le_bytes(*len).try_into().ok()?)?;
    (head.len().max(tail.len()) as u64 <= size).then(|| Edges { size, head: head.into(), tail: tail.into() })
}

//! Reads a file at its source from front to back, bypassing the cache, for callers that hash or copy it.
//!
//! The blocks are of the right version and agree with the file's header, but are not otherwise checked.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use mega_cache::{BLOCK_SIZE, block_count};
use mega_remote::Object;

use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::{HashedBlock, MAX_TRIES, SourceFile};
use crate::{Error, Result};

/// How many blocks of a remote file are read and hashed ahead of their consumer.
const REMOTE_READ_AHEAD: usize = 16;
/// The same for a local file. A disk needs few reads in flight.
const LOCAL_READ_AHEAD: usize = 4;

/// How many files can be scanned at once within the memory budget.
pub(crate) fn files_at_once(context: &Context) -> usize {
    (affordable_blocks(context) / REMOTE_READ_AHEAD).max(1)
}

fn affordable_blocks(context: &Context) -> usize {
    (context.budget / 2 / BLOCK_SIZE) as usize
}

/// Gives each block of `file` to `take` in order, along with `state`, and returns the state. With `is_counted`, the
/// blocks count towards progress.
pub(crate) async fn scan<S: Send + 'static>(
    file: &Arc<SourceFile>,
    is_counted: bool,
    state: S,
    take: fn(&mut S, &HashedBlock),
) -> Result<S> {
    if let Some(object) = file.object()
        && object.needs_one_stream()
        && !file.context.options.offline
    {
        return scan_one_stream(file, object, is_counted, state, take).await;
    }
    consume(file, read_ahead(file, SourceFile::read_block), is_counted, state, take).await
}

/// Like [`scan`], but reads each block until two reads agree. This is for a remote file that has no checksum to show
/// damage on the way.
pub(crate) async fn scan_twice<S: Send + 'static>(
    file: &Arc<SourceFile>,
    is_counted: bool,
    state: S,
    take: fn(&mut S, &HashedBlock),
) -> Result<S> {
    consume(file, read_ahead(file, read_until_two_agree), is_counted, state, take).await
}

/// The blocks of `file` in order, each from `read_block`, with the next few being read meanwhile. Dropping the stream
/// cancels those reads.
pub(crate) fn read_ahead<F: Future<Output = Result<HashedBlock>> + Send + 'static>(
    file: &Arc<SourceFile>,
    read_block: fn(Arc<SourceFile>, usize) -> F,
) -> BoxStream<'static, Result<HashedBlock>> {
    let wanted_depth = if file.is_remote() { REMOTE_READ_AHEAD } else { LOCAL_READ_AHEAD };
    let depth = wanted_depth.min(affordable_blocks(&file.context));
    let file = file.clone();
    // Each read is a task of its own, so that it goes on while the consumer is not polling the stream.
    let reads =
        (0..block_count(file.size)).map(move |block| file.context.process.spawn(read_block(file.clone(), block)));
    futures_util::stream::iter(reads).buffered(depth).boxed()
}

async fn read_until_two_agree(file: Arc<SourceFile>, block: usize) -> Result<HashedBlock> {
    let mut earlier_hashes = Vec::new();
    for _ in 0..MAX_TRIES {
        let read = file.clone().read_block(block).await?;
        if earlier_hashes.contains(&read.sha256) {
            return Ok(read);
        }
        earlier_hashes.push(read.sha256);
    }
    Err(file.reject("no two reads of it agree"))
}

/// Gives each of `blocks` to `take`, off the threads that serve connections.
async fn consume<S: Send + 'static>(
    file: &SourceFile,
    mut blocks: BoxStream<'static, Result<HashedBlock>>,
    is_counted: bool,
    mut state: S,
    take: fn(&mut S, &HashedBlock),
) -> Result<S> {
    while let Some(block) = blocks.next().await {
        let block = block?;
        count_and_check(file, &block, is_counted)?;
        state = blocking(move || {
            take(&mut state, &block);
            state
        })
        .await;
    }
    Ok(state)
}

/// Scans an object whose server ignores ranges, by cutting one reply into blocks.
async fn scan_one_stream<S>(
    file: &SourceFile,
    object: &Object,
    is_counted: bool,
    mut state: S,
    take: fn(&mut S, &HashedBlock),
) -> Result<S> {
    let mut pending = Vec::new();
    let receive = |offset: u64, bytes: &[u8]| {
        pending.extend_from_slice(bytes);
        let end = offset + bytes.len() as u64;
        while pending.len() as u64 >= BLOCK_SIZE || (end == file.size && !pending.is_empty()) {
            let start = end - pending.len() as u64;
            let rest = pending.split_off(pending.len().min(BLOCK_SIZE as usize));
            let block = HashedBlock::new(start, std::mem::replace(&mut pending, rest));
            count_and_check(file, &block, is_counted)?;
            take(&mut state, &block);
        }
        Ok::<_, Error>(())
    };
    object.fetch(0..file.size, true, receive).await?;
    Ok(state)
}

fn count_and_check(file: &SourceFile, block: &HashedBlock, is_counted: bool) -> Result<()> {
    if is_counted {
        file.context.reporter.add_done(block.bytes.len() as u64);
    }
    file.check_against_header(block.range.start, &block.bytes)
}

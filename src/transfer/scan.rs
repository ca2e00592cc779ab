//! Reads a file at its source from front to back, bypassing the cache, for callers that hash or copy it.
//!
//! The blocks are of the right version, but are not otherwise checked. Only a few are read ahead of their consumer.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, PollNext};
use futures_util::{FutureExt, StreamExt};
use mega_cache::{BLOCK_SIZE, block_count};
use tokio::sync::mpsc;

use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::{HashedBlock, MAX_TRIES, SourceFile};
use crate::{Error, Result};

/// How many blocks of a remote file are read and hashed ahead of their consumer.
pub(crate) const READ_AHEAD_BLOCKS: usize = 16;
/// The same for a local file. A disk needs few reads in flight.
const LOCAL_READ_AHEAD: usize = 4;

/// The blocks of a file, in order. Dropping it cancels the reads that are under way.
pub(crate) type Blocks = BoxStream<'static, Result<HashedBlock>>;

/// How many files can be scanned at once within the memory budget.
pub(crate) fn files_at_once(context: &Context) -> usize {
    (affordable_blocks(context) / READ_AHEAD_BLOCKS).max(1)
}

fn affordable_blocks(context: &Context) -> usize {
    (context.budget / 2 / BLOCK_SIZE) as usize
}

/// Gives each block of `file` to `take` in order, along with `state`, and returns the state. The blocks agree with the
/// file's header. With `is_counted`, they count towards progress.
pub(crate) async fn scan<S: Send + 'static>(
    file: &Arc<SourceFile>,
    is_counted: bool,
    mut state: S,
    take: fn(&mut S, &HashedBlock),
) -> Result<S> {
    let mut blocks = blocks_at_source(file);
    while let Some(block) = blocks.next().await {
        let block = block?;
        if is_counted {
            file.context.reporter.add_done(block.bytes.len() as u64);
        }
        file.check_against_header(block.range.start, &block.bytes)?;
        state = blocking(move || {
            take(&mut state, &block);
            state
        })
        .await;
    }
    Ok(state)
}

/// The blocks of `file`, from its store or its local file.
pub(crate) fn blocks_at_source(file: &Arc<SourceFile>) -> Blocks {
    if file.needs_one_stream() && !file.is_offline() {
        blocks_of_one_reply(file.clone())
    } else {
        read_ahead(file, SourceFile::read_block)
    }
}

/// The blocks of `file`, each read from its store until two reads agree. This is for a file that has no checksum to
/// show damage on the way.
pub(crate) fn blocks_read_twice(file: &Arc<SourceFile>) -> Blocks {
    read_ahead(file, read_until_two_agree)
}

/// The blocks of `file`, each from `read_block`, with the next few being read meanwhile.
pub(crate) fn read_ahead<F: Future<Output = Result<HashedBlock>> + Send + 'static>(
    file: &Arc<SourceFile>,
    read_block: fn(Arc<SourceFile>, usize) -> F,
) -> Blocks {
    let wanted_depth = if file.is_remote() { READ_AHEAD_BLOCKS } else { LOCAL_READ_AHEAD };
    let depth = wanted_depth.min(affordable_blocks(&file.context));
    let file = file.clone();
    // Each read is a task of its own, so that it goes on while the consumer is not polling the stream.
    let reads =
        (0..block_count(file.size)).map(move |block| file.context.process.spawn(read_block(file.clone(), block)));
    stream::iter(reads).buffered(depth).boxed()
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

/// The blocks of an object whose server ignores ranges, cut from one reply.
fn blocks_of_one_reply(file: Arc<SourceFile>) -> Blocks {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let fetch = async move {
        let mut pending = Vec::new();
        let receive = |offset: u64, bytes: &[u8]| {
            pending.extend_from_slice(bytes);
            let end = offset + bytes.len() as u64;
            while pending.len() as u64 >= BLOCK_SIZE || (end == file.size && !pending.is_empty()) {
                let start = end - pending.len() as u64;
                let rest = pending.split_off(pending.len().min(BLOCK_SIZE as usize));
                // The receiver is dropped only together with this fetch.
                let _ = sender.send((start, std::mem::replace(&mut pending, rest)));
            }
            Ok::<_, Error>(())
        };
        let object = file.object().expect("only an object needs one stream");
        object.fetch(0..file.size, true, receive).await.err()
    };
    let received = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok);
    let failure = fetch.into_stream().filter_map(|error| std::future::ready(error.map(Err)));
    // The fetch is polled only while no block is waiting, so a slow consumer holds the server back.
    let blocks = stream::select_with_strategy(received, failure, |(): &mut ()| PollNext::Left);
    let hash =
        |block: Result<(u64, Vec<u8>)>| blocking(move || block.map(|(start, bytes)| HashedBlock::new(start, bytes)));
    blocks.then(hash).boxed()
}

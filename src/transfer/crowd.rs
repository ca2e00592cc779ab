//! Hundreds of shards of one block each, all wanted: asking for their headers first would double the requests. So they
//! are fetched into the cache, and their starts are noted on the way.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mega_cache::BLOCK_SIZE;

use super::{Goal, Plan, SourceFile, edges, is_cache_failure, run};
use crate::Result;
use crate::base::runtime::{all, blocking};
use crate::memory::host::Buffer;
use crate::memory::region::{Filling, Memory};
use crate::memory::target::Target;

/// The headers of this many come in one round trip.
const FEW: usize = mega_remote::Link::SMALL_AT_ONCE;
/// A transfer makes all its entries before its first request, so short ones take turns at that.
const BATCH: usize = 32;
const BATCHES_AT_ONCE: usize = 4;
/// Of a longer header, the rest is read from the cache.
const HEAD: u64 = 4096;

/// Those of `files` that are better fetched before their headers.
pub(crate) fn crowd(files: &[Arc<SourceFile>]) -> Vec<Arc<SourceFile>> {
    let is_small = |file: &&Arc<SourceFile>| (1..=BLOCK_SIZE).contains(&file.size) && !file.is_unpinned();
    let mut small: Vec<_> = files.iter().filter(is_small).cloned().collect();
    if small.len() > FEW {
        small.retain(|file| !file.is_on_disk() && !file.context.options.offline);
    }
    if small.len() > FEW { small } else { Vec::new() }
}

/// Stops without an error where the cache can take no more, and leaves the rest to the usual way.
pub(crate) async fn fetch_crowd(crowd: &[Arc<SourceFile>]) -> Result<()> {
    let is_full = AtomicBool::new(false);
    let attempt = async |batch: Vec<_>| {
        // The batches that are under way have their room, and go on.
        match if is_full.load(Relaxed) { Ok(()) } else { fetch(batch).await } {
            Err(error) if is_cache_failure(&error) => is_full.store(true, Relaxed),
            other => other?,
        }
        Ok(())
    };
    all(crowd.chunks(BATCH).map(|batch| attempt(batch.into())).collect(), BATCHES_AT_ONCE).await.map(drop)
}

async fn fetch(files: Vec<Arc<SourceFile>>) -> Result<()> {
    let room = |file: &Arc<SourceFile>| Ok(Filling::new(Memory::Host(Buffer::with_len(file.size.min(HEAD))?)));
    let mut heads = files.iter().map(room).collect::<Result<Vec<_>>>()?;
    let plan = |(file, head): (_, &mut Filling)| {
        let mut plan = Plan::into_memory(file, vec![Target { offset: 0, window: head.window() }], None);
        plan.add(HEAD..file.size);
        plan
    };
    run(&files[0].context, files.iter().zip(&mut heads).map(plan).collect(), Goal::Early).await?;
    let note = |(file, head): (Arc<SourceFile>, Filling)| {
        edges::note_head(&file, &head.finish().into_host());
        file.came_early.store(true, Relaxed);
    };
    blocking(move || files.into_iter().zip(heads).for_each(note)).await;
    Ok(())
}

//! Fetches shards of one block each before their headers, when a load wants hundreds of them.
//!
//! Asking for their headers first would double the requests. So they are fetched into the cache, and their first bytes
//! are noted on the way, where the header's parser finds them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mega_cache::BLOCK_SIZE;

use super::goal::{Goal, is_cache_failure};
use super::plan::Plan;
use super::run::run;
use crate::Result;
use crate::base::runtime::{all, blocking};
use crate::file::{HeaderNotes, SourceFile};
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::memory::target::Target;
use crate::memory::window::PendingMemory;

/// The headers of this many shards come in one round trip, so there is nothing to gain.
const TOO_FEW: usize = mega_remote::Link::SMALL_AT_ONCE;
/// A transfer creates all its entries before its first request. Several short transfers overlap that with the network.
const BATCH_SIZE: usize = 32;
const BATCHES_AT_ONCE: usize = 4;
/// How many bytes of each shard are noted. The rest of a longer header is read from the cached block.
const NOTED_BYTES: u64 = 4096;

/// Those of `files` that are better fetched before their headers.
pub(crate) fn small_shards(files: &[Arc<SourceFile>]) -> Vec<Arc<SourceFile>> {
    let is_small = |file: &SourceFile| (1..=BLOCK_SIZE).contains(&file.size) && !file.lacks_etag();
    let mut small: Vec<_> = files.iter().filter(|file| is_small(file)).cloned().collect();
    // Counting first spares most models the look into the cache.
    if small.len() > TOO_FEW {
        small.retain(|file| !file.is_on_disk() && !file.is_offline());
    }
    if small.len() > TOO_FEW { small } else { Vec::new() }
}

/// Fetches `files` into the cache. If that can take no more, this stops without an error, and leaves the rest to the
/// load.
pub(crate) async fn fetch_small_shards(files: &[Arc<SourceFile>]) -> Result<()> {
    let cache_has_failed = AtomicBool::new(false);
    let attempt = async |batch: Vec<_>| {
        // The batches that are under way have their room, and go on.
        if cache_has_failed.load(Relaxed) {
            return Ok(());
        }
        match fetch_batch(batch).await {
            Err(error) if is_cache_failure(&error) => {
                cache_has_failed.store(true, Relaxed);
                Ok(())
            }
            outcome => outcome,
        }
    };
    all(files.chunks(BATCH_SIZE).map(|batch| attempt(batch.into())).collect(), BATCHES_AT_ONCE).await.map(drop)
}

async fn fetch_batch(files: Vec<Arc<SourceFile>>) -> Result<()> {
    let mut heads = Vec::new();
    let mut plans = Vec::new();
    for file in &files {
        let mut head = PendingMemory::new(Memory::Host(Buffer::with_len(file.size.min(NOTED_BYTES))?));
        let mut plan = Plan::into_memory(file, vec![Target { offset: 0, window: head.window() }], None);
        plan.add(NOTED_BYTES..file.size);
        heads.push(head);
        plans.push(plan);
    }
    run(&files[0].context, plans, Goal::MemoryAndCache).await?;

    blocking(move || {
        for (file, head) in files.iter().zip(heads) {
            if let Some(entry) = file.entry() {
                HeaderNotes::write_head(&entry, file.size, &head.finish().into_host());
            }
            file.was_fetched_early.store(true, Relaxed);
        }
    })
    .await;
    Ok(())
}

//! An open model, with the state that its reads share: what has been checked of each shard, and what has been counted.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use mega_cache::{BLOCK_SIZE, Counts};

use super::allocator::Allocator;
use super::checksums::{SCAN_WINDOW, ShardChecker, Thoroughness};
use super::log::ReadLog;
use super::options::ReadOptions;
use super::request::{TensorRequest, by_shard, wants_whole_shard};
use crate::base::os;
use crate::base::runtime::{Task, all};
use crate::context::Context;
use crate::file::share_presence;
use crate::memory::region::Memory;
use crate::model::OpenModel;
use crate::resolve::{Need, Snapshot};
use crate::{Backend, ErrorKind, Result};

pub(crate) struct ModelReader {
    pub model: OpenModel,
    /// One for each shard.
    pub checkers: Vec<ShardChecker>,
    pub(super) log: Arc<ReadLog>,
    /// Where new tensors on a GPU get their memory, if not from this crate.
    pub(super) allocator: OnceLock<Allocator>,
    /// For the cache's counters, which count an open model as one hit or one miss, however many reads it has.
    has_read: AtomicBool,
    has_fetched: AtomicBool,
    /// Whether a read has ended with nothing left for later ones to revalidate.
    is_final: AtomicBool,
    /// The bytes of small reads that the cache's counters have yet to be told of.
    uncounted_bytes: AtomicU64,
}

/// How the results of a list of requests reach the caller.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Delivery {
    AtOnce,
    /// Some are handed out before the rest have been read.
    Streamed,
}

impl ModelReader {
    pub fn new(model: OpenModel, log: Arc<ReadLog>) -> Arc<Self> {
        share_presence(&model.needed(Need::Everything));
        let checkers = model.shards.iter().map(ShardChecker::new).collect();
        Arc::new(Self {
            model,
            checkers,
            log,
            allocator: OnceLock::new(),
            has_read: AtomicBool::new(false),
            has_fetched: AtomicBool::new(false),
            is_final: AtomicBool::new(false),
            uncounted_bytes: AtomicU64::new(0),
        })
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.model.context
    }

    /// Starts `work` on this crate's threads. If it finds damage that a push under way explains, the error says so.
    pub fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Task<Result<T>>> {
        let reader = self.clone();
        self.context().spawn(async move {
            match work.await {
                Err(error) if error.kind() == ErrorKind::Corrupt => Err(reader.model.explain(error).await),
                other => other,
            }
        })
    }

    /// Memory for `requests` from the caller's allocator, if there is one and it applies. Call this on the caller's own
    /// thread.
    pub(super) fn callers_memory(
        &self,
        requests: &[TensorRequest],
        options: ReadOptions,
    ) -> Result<Option<Vec<Memory>>> {
        let Some(allocator) = self.allocator.get() else { return Ok(None) };
        self.context().check_process()?;
        allocator.allocate(requests, options, self.context().options.backend)
    }

    /// Call this at the end of each read, before its result is used. It revalidates the version, and counts the read.
    pub async fn finish_read(&self, fetched: bool) -> Result<()> {
        self.model.revalidate(fetched).await?;
        let context = self.context();
        let uses_cache = self.model.snapshots.iter().any(|snapshot| snapshot.files.folder.is_remote());
        if uses_cache && !context.is_speculative {
            let is_hit = !self.has_read.swap(true, Relaxed) && !fetched;
            let is_miss = fetched && !self.has_fetched.swap(true, Relaxed);
            context.update_cache_counters(Counts { hits: is_hit.into(), misses: is_miss.into(), ..Counts::default() });
            context.charge_small_files().await;
        }
        let are_final = join_all(self.model.snapshots.iter().map(Snapshot::is_final)).await;
        self.is_final.store(!are_final.contains(&false), Relaxed);
        Ok(())
    }

    /// Whether a read that fetches nothing may end without [`finish_read`](Self::finish_read).
    pub(super) fn is_final(&self) -> bool {
        self.is_final.load(Relaxed)
    }

    /// Counts `bytes` that such a read has taken from the cache. Its counters are in a file, so they get them in bulk.
    pub(super) fn count_small_read(&self, bytes: u64) {
        self.context().reporter.add_from_cache(bytes);
        if self.uncounted_bytes.fetch_add(bytes, Relaxed) > BLOCK_SIZE {
            self.flush_counts();
        }
    }

    fn flush_counts(&self) {
        if self.uncounted_bytes.swap(0, Relaxed) > 0 && self.context().check_process().is_ok() {
            self.context().update_cache_counters(Counts::default());
        }
    }

    /// Checks all of each of `shards`, unless that has been done. Returns whether anything was fetched.
    pub async fn check_shards(&self, shards: &BTreeSet<usize>, thoroughness: Thoroughness) -> Result<bool> {
        let checks = shards.iter().map(|shard| self.checkers[*shard].check_once(thoroughness));
        Ok(all(checks.collect(), self.checks_at_once()).await?.contains(&true))
    }

    /// Reads and checks every shard, whatever is known of it. Returns whether anything was fetched.
    pub(super) async fn recheck_all_shards(&self) -> Result<bool> {
        let checks = self.checkers.iter().map(ShardChecker::recheck);
        Ok(all(checks.collect(), self.checks_at_once()).await?.contains(&true))
    }

    fn checks_at_once(&self) -> usize {
        let affordable = (self.context().budget / SCAN_WINDOW).max(1) as usize;
        os::cores().max(8).min(affordable)
    }

    /// The shards that must be checked whole before `requests` are read, since the read would not check them itself.
    pub fn shards_to_check_first(
        &self,
        requests: &[TensorRequest],
        options: ReadOptions,
        delivery: Delivery,
    ) -> BTreeSet<usize> {
        let settings = &self.context().options;
        let wanted = by_shard(requests, 0..requests.len());
        if options.verify {
            return wanted.into_keys().collect();
        }
        // Mapped pages and a driver's reads are not checked against the checksums that a file has of itself.
        let bypasses_transfer = options.borrow || settings.backend.needs_whole_files();
        let mut shards = BTreeSet::new();
        for (number, positions) in wanted {
            let (shard, checker) = (&self.model.shards[number], &self.checkers[number]);
            // Nothing would compare a local file's mapped pages, or a driver's reads of it, with its signature.
            let may_be_unchecked = shard.file.is_local() && (bypasses_transfer || settings.backend == Backend::Unified);
            if shard.has_required_signature || (shard.file.verifier.is_signed() && may_be_unchecked) {
                shards.insert(number);
                continue;
            }
            // A scan of the whole file is worth it only if all of the file is wanted.
            if !wants_whole_shard(requests, &positions) {
                continue;
            }
            let needs_own_checksums = match (bypasses_transfer, shard.file.is_remote()) {
                (false, _) => checker.has_wide_checksums(),
                (true, true) => checker.has_checksums(),
                // A local file is mapped or given to a driver just to spare the CPU from reading it.
                (true, false) => false,
            };
            // The hub's or a registry's hash is computed in order. If the read is out of order or in steps, that
            // takes a second pass anyway, which is best made before the first tensor is handed out.
            let is_read_in_steps = || {
                delivery == Delivery::Streamed
                    || positions.iter().any(|position| requests[*position].range_in_file().is_none())
                    || shard.header.tensors.len() > shard.header.extents.len()
            };
            if needs_own_checksums || (shard.file.has_digest() && shard.file.is_unfit_to_seal() && is_read_in_steps()) {
                shards.insert(number);
            }
        }
        shards
    }
}

impl Drop for ModelReader {
    fn drop(&mut self) {
        self.flush_counts();
    }
}

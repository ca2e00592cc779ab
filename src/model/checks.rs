//! The checksums that a weight file has of itself.
//!
//! One that covers just what a read brings into memory is checked there. One that covers more, such as a payload's hash
//! or the CRC of a storage that several tensors view, takes a pass over the file; that is spent only on a shard that is
//! wanted whole. Either way a cached file earns a [`Proof`], and is not checked again.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use mega_cache::{Crc, Entry, Fill, blocks_of};
use tokio::sync::OnceCell;

use super::pass::{Pass, WINDOW, is_summed};
use super::request::{Request, by_shard};
use super::shard::Shard;
use super::{Model, ReadOptions};
use crate::base::os;
use crate::base::runtime::{all, blocking, locked};
use crate::format::Header;
use crate::transfer::{self, Goal, Plan, Proof, Recheck};
use crate::{Error, Result};

pub(super) const BAD_CHECKSUM: &str = "fails its checksum";

pub(super) struct Checks {
    /// How many extents have checksums.
    summed: usize,
    is_wide: bool,
    proof: Proof,
    /// The extents that have passed in memory, each with a digest of the CRCs that its blocks had.
    passed: Mutex<HashMap<usize, u32>>,
    /// Set by a pass, and by one that read the cache's copy whatever was known of it.
    proven: OnceCell<()>,
    audited: OnceCell<()>,
    /// Whether a proof has ever been lost, so that those two no longer show that there is one.
    is_doubted: AtomicBool,
    /// Why the cache's copy could not be checked or repaired, if that has happened.
    cache_failure: OnceLock<Error>,
}

impl Checks {
    pub fn new(header: &Header) -> Self {
        Self {
            summed: header.extents.iter().filter(|extent| is_summed(extent)).count(),
            is_wide: header.has_wide_checks(),
            proof: Proof::default(),
            passed: Mutex::default(),
            proven: OnceCell::new(),
            audited: OnceCell::new(),
            is_doubted: AtomicBool::new(false),
            cache_failure: OnceLock::new(),
        }
    }
}

impl Shard {
    pub fn has_checks(&self) -> bool {
        self.checks.summed > 0 || !self.header.payload_checks.is_empty()
    }

    /// Whether the cache's copy is known to pass them all.
    pub fn has_proof(&self) -> bool {
        self.has_checks() && self.file.entry().is_some_and(|entry| self.checks.proof.holds_for(&entry))
    }

    /// The same, or this local file has passed since it was opened.
    pub fn is_proven(&self) -> bool {
        if self.file.info().is_some() { self.has_proof() } else { self.checks.proven.initialized() }
    }

    /// Call this when a read has fetched bytes of a file that had a proof: a CRC does not show them to be the same.
    pub fn doubt(&self) {
        self.checks.proof.set(Vec::new(), self.file.entry().as_deref());
        self.checks.is_doubted.store(true, Relaxed);
    }

    /// If this is set, a check has gone round the cache, whose copy must then be read only by paths that check it.
    pub fn cache_failure(&self) -> Option<&Error> {
        self.checks.cache_failure.get()
    }

    pub fn failure(&self, extent: usize) -> Error {
        self.fault(extent, BAD_CHECKSUM)
    }

    pub fn fault(&self, extent: usize, what: &str) -> Error {
        self.file.reject(&format!("{} {what}", self.header.describe(extent)))
    }

    /// Notes that `extents` have passed in memory. Once all have, and the blocks are still the same, that is a proof.
    pub fn note_passed(&self, extents: impl Iterator<Item = usize>) {
        let Some(entry) = self.file.entry().filter(|_| self.header.payload_checks.is_empty()) else { return };
        let (fills, mut passed) = (entry.fills(), locked(&self.checks.passed));
        let digest = |extent: usize| digest_of_blocks(&entry, &fills, &self.header.extents[extent].range);
        let summed = extents.filter(|extent| is_summed(&self.header.extents[*extent]));
        passed.extend(summed.filter_map(|extent| Some((extent, digest(extent)?))));
        if passed.len() == self.checks.summed
            && passed.iter().all(|(extent, then)| digest(*extent) == Some(*then))
            && let Some(table) = transfer::table(&entry)
        {
            self.checks.proof.set(table, Some(&entry));
        }
    }

    /// [Checks](Self::check) the file, unless that has been done. Returns whether it fetched.
    pub async fn prove(&self, audit: bool) -> Result<bool> {
        let mut fetched = false;
        let work = async || self.check(audit).await.map(|has_fetched| fetched = has_fetched);
        if audit { &self.checks.audited } else { &self.checks.proven }.get_or_try_init(work).await?;
        _ = self.checks.proven.set(());
        if self.checks.is_doubted.load(Relaxed) && !self.has_proof() {
            fetched |= self.check(false).await?;
        }
        Ok(fetched)
    }

    /// Caches the file, which compares it with its published checksum, and checks its own. Returns whether it fetched.
    /// With `audit`, the file or the cache's copy is read whatever is known of it.
    async fn check(&self, audit: bool) -> Result<bool> {
        let (file, mut fetched) = (&self.file, false);
        let is_remote = file.info().is_some();
        let needs_transfer = match is_remote {
            true => audit || !self.has_proof() || file.awaits_check(),
            false => audit && file.sums().is_some(),
        };
        if needs_transfer {
            let plan = if file.is_on_disk() { Plan::whole(file).quietly() } else { Plan::whole(file) };
            let recheck = if audit { Recheck::All } else { Recheck::Unsealed };
            fetched = match transfer::run(&file.context, vec![plan], Goal::Cache(recheck)).await {
                Err(error) if is_remote && transfer::is_cache_failure(&error) => {
                    file.context.reporter.warn_uncached(&error);
                    self.checks.cache_failure.get_or_init(|| error);
                    audit && self.check_past_cache().await?
                }
                report => report?.fetched,
            };
        }
        if self.has_checks() && (!self.is_proven() || audit && !is_remote) {
            fetched |= self.pass().await?;
        }
        Ok(fetched)
    }

    /// Compares the file with its manifest or its published checksum, keeping nothing. Returns whether it may have fetched.
    async fn check_past_cache(&self) -> Result<bool> {
        if self.file.sums().is_some() {
            transfer::run(&self.file.context, vec![Plan::whole(&self.file).quietly()], Goal::Memory).await?;
        } else {
            transfer::compare_at_source(&self.file).await?;
        }
        Ok(true)
    }

    /// Reads the file from front to back, and checks every checksum. Returns whether it fetched.
    async fn pass(&self) -> Result<bool> {
        let table = || self.file.entry().and_then(|entry| transfer::table(&entry));
        let (before, mut pass, mut fetched) = (table(), Pass::new(self.header.clone()), false);
        for window in pass.windows() {
            let (bytes, report) = transfer::read_range(&self.file, window.clone()).await?;
            fetched |= report.fetched;
            let hashing = self.file.context.reporter.meters.hashing.clone();
            let take = move || {
                hashing.time(bytes.len(), || pass.take(window, &bytes));
                pass
            };
            pass = blocking(take).await;
        }
        let (failed, fetched_more) = pass.finish(&self.file).await?;
        // A tensor says more than the payload does.
        match failed.iter().flatten().min() {
            Some(extent) => return Err(self.failure(*extent)),
            None if !failed.is_empty() => return Err(self.file.reject("its payload fails its checksum")),
            None => fetched |= fetched_more,
        }
        if let Some(table) = table().filter(|after| before.as_ref() == Some(after)) {
            self.checks.proof.set(table, self.file.entry().as_deref());
        }
        Ok(fetched)
    }
}

/// `None` unless this process has written or checked each of them.
fn digest_of_blocks(entry: &Entry, fills: &[Fill], range: &Range<u64>) -> Option<u32> {
    let mut digest = Crc::default();
    blocks_of(range).for_each(|block| digest.update(&fills[block].crc.to_le_bytes()));
    blocks_of(range).all(|block| entry.is_checked(block)).then(|| digest.value())
}

impl Model {
    /// Checks every weight file against all that is on record for it: its own checksums, a manifest, the hub's or the
    /// store's checksum, and the cache's CRCs. Each call reads them anew. What is damaged only in the cache is fetched again.
    pub async fn verify(&self) -> Result<()> {
        let model = self.clone();
        let work = async move {
            let checks = model.0.shards.iter().map(|shard| shard.check(true));
            let fetched = all(checks.collect(), model.checks_at_once()).await?.contains(&true);
            model.0.shards.iter().for_each(|shard| _ = (shard.checks.proven.set(()), shard.checks.audited.set(())));
            model.confirm(fetched).await
        };
        self.spawn(work)?.await
    }

    fn checks_at_once(&self) -> usize {
        os::cores().max(8).min((self.0.context.budget / WINDOW).max(1) as usize)
    }

    /// Returns whether anything was fetched.
    pub(super) async fn prove(&self, shards: BTreeSet<usize>, audit: bool) -> Result<bool> {
        let proofs = shards.into_iter().map(|shard| self.0.shards[shard].prove(audit));
        Ok(all(proofs.collect(), self.checks_at_once()).await?.contains(&true))
    }

    /// The shards to prove before `requests` are read. `piecemeal` says that they will be read in several calls.
    pub(super) fn to_prove(&self, requests: &[Request], options: ReadOptions, piecemeal: bool) -> BTreeSet<usize> {
        let settings = &self.0.context.options;
        let is_unseen = options.borrow || settings.backend.needs_whole_files();
        let needs_proof = |(shard, places): &(usize, Vec<usize>)| {
            let shard = &self.0.shards[*shard];
            let is_remote = shard.file.info().is_some();
            // Any checksum of a whole file is compared once its last block has been read. The hub's is worth comparing
            // before the first tensor is handed out, since it would take a second pass anyway.
            let is_divided = || {
                piecemeal
                    || places.iter().any(|place| self.locate(&requests[*place]).is_none())
                    || shard.header.tensors.len() > shard.header.extents.len()
            };
            let is_due = || {
                shard.checks.is_wide && (is_remote || !is_unseen)
                    || is_remote && is_unseen && shard.has_checks()
                    || shard.file.has_digest() && shard.file.awaits_check() && is_divided()
            };
            options.verify || settings.trusted_roots.is_some() || self.wants_all(requests, places) && is_due()
        };
        by_shard(requests, 0..requests.len()).into_iter().filter(needs_proof).map(|(shard, _)| shard).collect()
    }
}

//! Checks one shard whole, and remembers what has been checked of it.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::{Crc, Entry, Fill, blocks_of};
use tokio::sync::OnceCell;

use super::decode::Fault;
use super::scan::{ChecksumScan, has_checksum};
use crate::base::runtime::{blocking, locked};
use crate::file::{OwnChecksumsMark, SourceFile};
use crate::format::Header;
use crate::model::Shard;
use crate::transfer::{self, Goal, Plan, Recheck};
use crate::{Error, Result};

/// How much of a shard a check reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Thoroughness {
    /// Nothing, if the cache's copy is marked as having passed.
    TrustMarks,
    /// All of the file or the cache's copy, whatever is known of it.
    ReadAll,
}

pub(crate) struct ShardChecker {
    file: Arc<SourceFile>,
    header: Arc<Header>,
    extents_with_checksums: usize,
    has_wide_checksums: bool,
    /// Says that the cache's copy has passed all of the file's own checksums.
    mark: OwnChecksumsMark,
    /// The extents that have passed in memory, each with a digest of the CRCs that its blocks had then.
    passed_extents: Mutex<HashMap<usize, u32>>,
    /// Set once any check of the whole file has passed.
    checked: OnceCell<()>,
    /// Set once a check with [`Thoroughness::ReadAll`] has.
    checked_thoroughly: OnceCell<()>,
    /// Whether the mark has ever been removed, after which those two no longer show that it is there.
    was_invalidated: AtomicBool,
    cache_failure: OnceLock<Error>,
}

impl ShardChecker {
    pub fn new(shard: &Shard) -> Self {
        Self {
            file: shard.file.clone(),
            header: shard.header.clone(),
            extents_with_checksums: shard.header.extents.iter().filter(|extent| has_checksum(extent)).count(),
            has_wide_checksums: shard.header.needs_checksum_scan(),
            mark: OwnChecksumsMark::default(),
            passed_extents: Mutex::default(),
            checked: OnceCell::new(),
            checked_thoroughly: OnceCell::new(),
            was_invalidated: AtomicBool::new(false),
            cache_failure: OnceLock::new(),
        }
    }

    /// Whether the file has any checksum of itself.
    pub fn has_checksums(&self) -> bool {
        self.extents_with_checksums > 0 || !self.header.payload_checks.is_empty()
    }

    /// Whether it has one that covers more than any one tensor.
    pub fn has_wide_checksums(&self) -> bool {
        self.has_wide_checksums
    }

    /// Whether the cache's copy is marked as having passed them all.
    pub fn is_marked(&self) -> bool {
        self.has_checksums() && self.file.entry().is_some_and(|entry| self.mark.holds_for(&entry))
    }

    /// Whether it has checksums that no mark vouches for, so that a read has to compare them.
    pub fn has_unmarked_checksums(&self) -> bool {
        self.has_checksums() && !self.is_marked()
    }

    /// Whether all the file's checksums are known to pass: by the mark, or for a local file by a check since it was
    /// opened.
    pub fn has_passed(&self) -> bool {
        if self.is_remote() { self.is_marked() } else { self.checked.initialized() }
    }

    fn is_remote(&self) -> bool {
        self.file.is_remote()
    }

    /// Removes the mark. Call this when a read has fetched bytes of a marked file: a CRC does not show them to be the
    /// same.
    pub fn invalidate(&self) {
        self.mark.set(Vec::new(), self.file.entry().as_deref());
        self.was_invalidated.store(true, Relaxed);
    }

    /// Why a check could not use or repair the cache's copy, if that has happened. That copy must then be read only by
    /// paths that check each block.
    pub fn cache_failure(&self) -> Option<&Error> {
        self.cache_failure.get()
    }

    /// Takes the file out of the cache, and returns the error for `fault` in the extent number `extent`.
    pub fn reject(&self, extent: usize, fault: Fault) -> Error {
        self.file.reject(&format!("{} {fault}", self.header.describe(extent)))
    }

    /// Notes that `extents` have passed in memory. Once all have, and their blocks are still the same, sets the mark.
    pub fn note_passed(&self, extents: impl Iterator<Item = usize>) {
        if !self.header.payload_checks.is_empty() {
            return;
        }
        let Some(entry) = self.file.entry() else { return };
        let fills = entry.fills();
        let digest = |extent: usize| digest_of_blocks(&entry, &fills, &self.header.extents[extent].range);
        let mut passed = locked(&self.passed_extents);
        for extent in extents.filter(|extent| has_checksum(&self.header.extents[*extent])) {
            if let Some(digest) = digest(extent) {
                passed.insert(extent, digest);
            }
        }
        if passed.len() == self.extents_with_checksums
            && passed.iter().all(|(extent, then)| digest(*extent) == Some(*then))
            && let Some(table) = crate::file::block_crcs(&entry)
        {
            self.mark.set(table, Some(&entry));
        }
    }

    /// Checks the whole file, unless it has passed such a check since it was opened. Returns whether this fetched.
    pub async fn check_once(&self, thoroughness: Thoroughness) -> Result<bool> {
        let done = match thoroughness {
            Thoroughness::TrustMarks => &self.checked,
            Thoroughness::ReadAll => &self.checked_thoroughly,
        };
        let mut fetched = false;
        let check = async || self.check(thoroughness).await.map(|has_fetched| fetched = has_fetched);
        done.get_or_try_init(check).await?;
        _ = self.checked.set(());
        if self.was_invalidated.load(Relaxed) && !self.is_marked() {
            fetched |= self.check(Thoroughness::TrustMarks).await?;
        }
        Ok(fetched)
    }

    /// Reads and checks the whole file, even if it has passed before. Returns whether this fetched.
    pub async fn recheck(&self) -> Result<bool> {
        let fetched = self.check(Thoroughness::ReadAll).await?;
        _ = self.checked.set(());
        _ = self.checked_thoroughly.set(());
        Ok(fetched)
    }

    /// Checks the file against its published checksum, which a transfer does, and then against its own.
    async fn check(&self, thoroughness: Thoroughness) -> Result<bool> {
        let reads_all = thoroughness == Thoroughness::ReadAll;
        let mut fetched = false;
        if self.is_remote() {
            if reads_all || !self.is_marked() || self.file.is_unfit_to_seal() {
                fetched = self.transfer_whole(reads_all).await?;
            }
        } else if self.file.verifier.is_signed() || (reads_all && self.file.block_checksums().is_some()) {
            fetched = self.transfer_whole(true).await?;
        }
        // For a cached file, the transfer has checked the CRCs that the mark is tied to. A local file has no such CRCs.
        if self.has_checksums() && (!self.has_passed() || (reads_all && !self.is_remote())) {
            fetched |= self.scan().await?;
        }
        Ok(fetched)
    }

    /// Brings the whole file into the cache. Returns whether this may have fetched.
    async fn transfer_whole(&self, reads_all: bool) -> Result<bool> {
        let file = &self.file;
        let plan = if file.is_on_disk() { Plan::whole(file).uncounted() } else { Plan::whole(file) };
        let recheck = if reads_all { Recheck::All } else { Recheck::Unsealed };
        match transfer::run(&file.context, vec![plan], Goal::Cache(recheck)).await {
            Ok(report) => Ok(report.fetched),
            Err(error) if self.is_remote() && transfer::is_cache_failure(&error) => {
                file.context.reporter.warn_uncached(&error);
                self.cache_failure.get_or_init(|| error);
                if reads_all {
                    self.compare_without_cache().await?;
                }
                Ok(reads_all)
            }
            Err(error) => Err(error),
        }
    }

    /// Compares the file with its manifest or its published checksum, and keeps none of it.
    async fn compare_without_cache(&self) -> Result<()> {
        if self.file.block_checksums().is_some() {
            transfer::run(&self.file.context, vec![Plan::whole(&self.file).uncounted()], Goal::Memory).await?;
        } else {
            transfer::compare_at_source(&self.file).await?;
        }
        Ok(())
    }

    /// Reads the file from front to back, and checks each of its own checksums. Returns whether this fetched.
    async fn scan(&self) -> Result<bool> {
        let block_crcs = || self.file.entry().and_then(|entry| crate::file::block_crcs(&entry));
        let crcs_before = block_crcs();
        let mut scan = ChecksumScan::new(self.header.clone());
        let mut fetched = false;
        for window in scan.windows() {
            let (bytes, report) = transfer::read_range(&self.file, window.clone()).await?;
            fetched |= report.fetched;
            let hashing = self.file.context.reporter.meters.hashing.clone();
            let update = move || {
                hashing.time(bytes.len(), || scan.update(window, &bytes));
                scan
            };
            scan = blocking(update).await;
        }
        let (failures, fetched_more) = scan.finish(&self.file).await?;
        // Naming a tensor helps more than naming the payload.
        if let Some(extent) = failures.iter().filter_map(|failure| failure.extent()).min() {
            return Err(self.reject(extent, Fault::BadChecksum));
        }
        if !failures.is_empty() {
            return Err(self.file.reject("its payload fails its checksum"));
        }
        if let Some(crcs) = block_crcs()
            && crcs_before.as_ref() == Some(&crcs)
        {
            self.mark.set(crcs, self.file.entry().as_deref());
        }
        Ok(fetched || fetched_more)
    }
}

/// A digest of the CRCs of the blocks that hold `range`. `None` unless this process has written or checked each of
/// them.
fn digest_of_blocks(entry: &Entry, fills: &[Fill], range: &Range<u64>) -> Option<u32> {
    let mut digest = Crc::default();
    for block in blocks_of(range) {
        if !entry.is_checked(block) {
            return None;
        }
        digest.update(&fills[block].crc.to_le_bytes());
    }
    Some(digest.value())
}

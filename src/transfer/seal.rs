//! Seals complete entries, which syncs them to the disk and makes them read-only: at once for a prefetch, and in the
//! background for a load. An entry that awaits the comparison with its checksum is never sealed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mega_cache::{Entry, SealOutcome, Unsealed, block_count};

use crate::Result;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::SourceFile;

/// A load's caller has the disk and the cores to itself for this long before its files are synced.
const BACKGROUND_DELAY: Duration = Duration::from_secs(1);
/// The kernel has written out a file this old, so syncing it takes no time.
const FLUSHED_AFTER: Duration = Duration::from_secs(60);
/// How often to try again while another process holds a lock on the entry.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// How long another process may hold a lock without progress. A live one has reissued its request by then.
pub(super) fn lock_deadline(context: &Context) -> Duration {
    context.options.stall_timeout * 3 / 2
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AfterSeal {
    Sealed,
    /// The entry is absent, incomplete or unchecked, or has just been replaced. Another transfer must come first.
    NeedsTransfer,
}

/// Seals the entry of `file`, and waits for the disk.
pub(super) async fn seal_now(file: Arc<SourceFile>) -> Result<AfterSeal> {
    let Some(open) = file.open_entry().filter(|_| !file.is_unfit_to_seal()) else {
        return Ok(AfterSeal::NeedsTransfer);
    };
    let deadline = Instant::now() + lock_deadline(&file.context);
    while !open.entry.is_sealed() {
        let entry = open.entry.clone();
        let disk_writes = file.context.reporter.meters.disk_writes.clone();
        match blocking(move || disk_writes.attempt(0, || entry.seal())).await? {
            SealOutcome::Done => break,
            SealOutcome::Incomplete => return Ok(AfterSeal::NeedsTransfer),
            SealOutcome::Busy if Instant::now() < deadline => tokio::time::sleep(RETRY_INTERVAL).await,
            SealOutcome::Busy | SealOutcome::Unfit => {
                blocking(move || file.replace_entry(&open)).await?;
                return Ok(AfterSeal::NeedsTransfer);
            }
        }
    }
    Ok(AfterSeal::Sealed)
}

/// Arranges for the complete ones of `files` to be sealed, without waiting for the disk. If the process ends first, a
/// later load does it. It waits only for an entry that is quick to seal, or that a prefetched folder lacks after a
/// repair.
pub(super) async fn seal_in_background(files: &[Arc<SourceFile>]) {
    let mut now = Vec::new();
    let mut later = Vec::new();
    for file in files {
        let Some(open) = file.open_entry() else { continue };
        let entry = &open.entry;
        if open.seal_is_scheduled.load(Relaxed) || !entry.is_complete() || entry.is_sealed() || file.is_unfit_to_seal()
        {
            continue;
        }
        open.seal_is_scheduled.store(true, Relaxed);
        let batch =
            if is_quick_to_seal(entry, file.size) || entry.is_awaited_by_folder() { &mut now } else { &mut later };
        batch.extend(entry.to_seal_later());
    }

    // Failures are ignored. An unsealed entry serves every load but a borrowing one, which seals it or says why it
    // cannot.
    let seal_all = |entries: Vec<Unsealed>| entries.into_iter().for_each(Unsealed::seal);
    if !later.is_empty() {
        tokio::spawn(async move {
            tokio::time::sleep(BACKGROUND_DELAY).await;
            blocking(move || seal_all(later)).await;
        });
    }
    if !now.is_empty() {
        blocking(move || seal_all(now)).await;
    }
}

/// Whether `entry`, of `size` bytes, has nothing left to write out and no block left to check.
fn is_quick_to_seal(entry: &Entry, size: u64) -> bool {
    let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > FLUSHED_AFTER) && (0..block_count(size)).all(|block| entry.is_checked(block))
}

//! Making complete entries durable: at once for a prefetch, behind the caller's back for a load.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mega_cache::{Seal, Unsealed, block_count};

use super::{Goal, Plan, Recheck, Report, SourceFile, run};
use crate::Result;
use crate::base::runtime::{all, blocking};
use crate::context::Context;

/// A load's caller gets this long with the disk and the cores before its files are synced.
const GRACE: Duration = Duration::from_secs(1);
/// The kernel has written out a file this old, so a sync takes no time.
const FLUSHED_AFTER: Duration = Duration::from_secs(60);

/// How long another process may hold a lock with no progress. A live one has reissued its request by then.
pub(super) fn lock_deadline(context: &Context) -> Duration {
    context.options.stall_timeout * 3 / 2
}

/// Carries out `plans` for whole files, and seals them. With `verify`, those that are sealed already are read
/// against their CRCs, apart from the blocks that have just been.
pub(crate) async fn store(context: &Arc<Context>, mut plans: Vec<Plan>, verify: bool) -> Result<Report> {
    plans.retain(|plan| plan.file.as_remote().is_some());
    let mut pending: Vec<_> = plans.iter().map(|plan| plan.file.clone()).collect();
    let mut report = Report::default();
    // A round can fall short when another process replaces or removes an entry, or, if locks do nothing, writes to it.
    for round in 0..4 {
        for (file, remote) in pending.iter().filter(|file| file.size == 0).filter_map(|f| Some((f, f.as_remote()?))) {
            file.create(remote)?;
        }
        let recheck = match round {
            0 if verify => Recheck::Unseen,
            0 => Recheck::Unsealed,
            _ => Recheck::All,
        };
        report.fetched |= run(context, plans, Goal::Cache(recheck)).await?.fetched;
        let mut sealed = all(pending.iter().cloned().map(seal).collect(), 16).await?.into_iter();
        pending.retain(|_| sealed.next() != Some(true));
        if pending.is_empty() {
            return Ok(report);
        }
        plans = pending.iter().map(|file| Plan::whole(file).quietly()).collect();
    }
    Err(pending[0].lost())
}

/// False if the file needs another round.
async fn seal(file: Arc<SourceFile>) -> Result<bool> {
    let Some(cached) = file.cached().filter(|_| !file.awaits_check()) else { return Ok(false) };
    let deadline = Instant::now() + lock_deadline(&file.context);
    while !cached.entry.is_sealed() {
        let (entry, writes) = (cached.entry.clone(), file.context.reporter.meters.disk_writes.clone());
        match blocking(move || writes.attempt(0, || entry.seal())).await? {
            Seal::Done => break,
            Seal::Incomplete => return Ok(false),
            Seal::Busy if Instant::now() < deadline => tokio::time::sleep(Duration::from_millis(20)).await,
            Seal::Busy | Seal::Unfit => return blocking(move || file.replace(&cached)).await.map(|()| false),
        }
    }
    Ok(true)
}

/// Seals the complete ones of `files` without waiting for the disk. If the process ends first, a later load does it.
/// One that a folder lacks after a repair is waited for.
pub(super) async fn behind(files: impl Iterator<Item = &Arc<SourceFile>>) {
    let (mut now, mut later) = (Vec::new(), Vec::new());
    for file in files {
        let Some(cached) = file.cached().filter(|cached| !cached.seal_is_scheduled.load(Relaxed)) else { continue };
        let entry = &cached.entry;
        if entry.is_complete() && !entry.is_sealed() && !file.awaits_check() {
            cached.seal_is_scheduled.store(true, Relaxed);
            let age = entry.metadata().and_then(|meta| meta.modified()).ok().and_then(|time| time.elapsed().ok());
            let quick = age > Some(FLUSHED_AFTER) && (0..block_count(file.size)).all(|block| entry.is_checked(block));
            if quick || entry.is_missed() { &mut now } else { &mut later }.extend(entry.to_seal_later());
        }
    }
    // An entry that stays partial serves every load but a borrowing one, which seals it or says why it cannot.
    let seal_all = |entries: Vec<Unsealed>| entries.into_iter().for_each(Unsealed::seal);
    if !later.is_empty() {
        tokio::spawn(async move {
            tokio::time::sleep(GRACE).await;
            blocking(move || seal_all(later)).await;
        });
    }
    if !now.is_empty() {
        blocking(move || seal_all(now)).await;
    }
}

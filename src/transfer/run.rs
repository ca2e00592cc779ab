//! The entry points: each runs plans from start to end, with the checks before and after.

use std::ops::Range;
use std::sync::Arc;

use super::goal::{Goal, Recheck, Report};
use super::plan::Plan;
use super::scheduler::Transfer;
use super::seal::{self, AfterSeal};
use super::{checksum, space};
use crate::base::ranges::length;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::{SourceFile, forget_header};
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::memory::target::Target;
use crate::memory::window::PendingMemory;
use crate::{ErrorKind, Result};

/// How often [`cache_and_seal`] tries. A round can fall short when another process replaces or removes an entry, or, on
/// a filesystem where locks do nothing, writes to it.
const SEAL_ROUNDS: usize = 4;
const SEALS_AT_ONCE: usize = 16;

/// Carries out `plans`, which must be for different files, and compares each file that this completes with its
/// checksum.
pub(crate) async fn run(context: &Arc<Context>, plans: Vec<Plan>, goal: Goal) -> Result<Report> {
    let files: Vec<_> = plans.iter().map(|plan| plan.file.clone()).collect();
    for file in &files {
        file.check_not_rejected()?;
    }
    let outcome = move_and_compare(context, plans, &files, goal).await;

    let is_corrupt = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Corrupt);
    for file in &files {
        if let Some(entry) = file.entry() {
            file.verifier.write_note(&entry);
        }
        // What damaged one file on the way may have damaged the others' headers, and each would fail another run.
        if is_corrupt && !file.verifier.has_passed() {
            forget_header(file);
        }
    }
    if outcome.is_ok() && goal == Goal::Memory {
        seal::seal_in_background(&files).await;
    }
    outcome
}

async fn move_and_compare(
    context: &Arc<Context>,
    plans: Vec<Plan>,
    files: &[Arc<SourceFile>],
    goal: Goal,
) -> Result<Report> {
    checksum::ask_for_checksums(&plans).await?;
    let mut report = move_blocks(context, plans, goal).await?;

    // A file's checksum also covers the blocks that were in the cache already, which may have yet to be read.
    let completed = checksum::completed_files(files).await?;
    let remaining: Vec<_> = completed.iter().filter_map(checksum::plan_remaining_blocks).collect();
    if !remaining.is_empty() {
        report.fetched |= move_blocks(context, remaining, goal).await?.fetched;
    }
    checksum::compare_all(&completed).await?;
    Ok(report)
}

async fn move_blocks(context: &Arc<Context>, plans: Vec<Plan>, goal: Goal) -> Result<Report> {
    let mut transfer = Transfer::new(context, goal);
    let may_cache = space::reserve(context, &plans, goal).await?;
    for (plan, may_cache) in plans.into_iter().zip(may_cache) {
        transfer.add(plan, may_cache);
    }
    transfer.run().await
}

/// Reads `range` of `file` through the cache, with the checks of any transfer. It does not count towards progress.
pub(crate) async fn read_range(file: &Arc<SourceFile>, range: Range<u64>) -> Result<(Buffer, Report)> {
    read_into_buffer(file, range, true).await
}

/// Reads as [`read_range`] does, but adds nothing to the cache, and so evicts nothing.
pub(crate) async fn read_without_caching(file: &Arc<SourceFile>, range: Range<u64>) -> Result<Buffer> {
    Ok(read_into_buffer(file, range, false).await?.0)
}

async fn read_into_buffer(file: &Arc<SourceFile>, range: Range<u64>, fills_cache: bool) -> Result<(Buffer, Report)> {
    let mut filling = PendingMemory::new(Memory::Host(Buffer::with_len(length(&range))?));
    let plan = Plan::into_memory(file, vec![Target { offset: range.start, window: filling.window() }], None);
    let report = run(&file.context, vec![Plan { fills_cache, ..plan.uncounted() }], Goal::Memory).await?;
    Ok((filling.finish().into_host(), report))
}

/// Carries out `plans`, which must be for whole files, and seals the files' entries. Local files are skipped.
///
/// With `verify`, entries that are sealed already are compared with their CRCs, except for blocks that just have been.
pub(crate) async fn cache_and_seal(context: &Arc<Context>, mut plans: Vec<Plan>, verify: bool) -> Result<Report> {
    plans.retain(|plan| plan.file.is_remote());
    let mut unsealed: Vec<_> = plans.iter().map(|plan| plan.file.clone()).collect();
    let mut recheck = if verify { Recheck::Unseen } else { Recheck::Unsealed };
    let mut report = Report::default();
    for _ in 0..SEAL_ROUNDS {
        // An empty file has no block whose fetch would create its entry.
        for file in unsealed.iter().filter(|file| file.size == 0 && file.uses_cache()) {
            file.create_entry()?;
        }
        report.fetched |= run(context, plans, Goal::Cache(recheck)).await?.fetched;

        let outcomes = all(unsealed.iter().cloned().map(seal::seal_now).collect(), SEALS_AT_ONCE).await?;
        let failed = unsealed.into_iter().zip(outcomes).filter(|(_, outcome)| *outcome == AfterSeal::NeedsTransfer);
        unsealed = failed.map(|(file, _)| file).collect();
        if unsealed.is_empty() {
            return Ok(report);
        }
        plans = unsealed.iter().map(|file| Plan::whole(file).uncounted()).collect();
        recheck = Recheck::All;
    }
    Err(unsealed[0].lost())
}

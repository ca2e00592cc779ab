//! Before a transfer, asks the store for checksums. After it, compares the files that are complete with them.
//!
//! Asking may cost a request, so it is put off until a file is likely to be read whole. A file that fails its checksum
//! is removed from the cache, and every later read of it fails.

use std::sync::Arc;

use futures_util::future::join_all;
use mega_cache::{Crc, block_count, block_range};
use mega_remote::{Assumption, Checksum, Published};

use crate::Result;
use crate::base::runtime::all;
use crate::file::{FileHasher, HeaderNotes, SourceFile, forget_header};
use crate::transfer::plan::Plan;
use crate::transfer::scan::{files_at_once, scan};

/// How many files' checksums are asked for at once.
const REQUESTS_AT_ONCE: usize = 256;

/// Asks for the checksums that `plans` need, so that they can be computed while the blocks go by.
pub(crate) async fn ask_for_checksums(plans: &[Plan]) -> Result<()> {
    let requests = plans.iter().filter(|plan| needs_checksum(plan)).map(|plan| published_checksum(&plan.file));
    all(requests.collect(), REQUESTS_AT_ONCE).await.map(drop)
}

fn needs_checksum(plan: &Plan) -> bool {
    let file = &plan.file;
    let Some(object) = file.verifier.object() else { return false };
    if !file.is_due_for_check() {
        return false;
    }
    let cached = file.cached_blocks();
    let will_fetch = plan.wanted.missing(&cached).next().is_some();
    if will_fetch && object.fetch_tells_checksum() {
        return false;
    }
    // Don't ask on the first read of a part of the file, which the checksum could not cover. A second read suggests
    // that the rest will follow.
    let is_read_in_parts = file.verifier.is_wanted_whole() || file.verifier.has_seen_any();
    (will_fetch && is_read_in_parts) || plan.wanted.complete_file(file.size, &cached)
}

/// Asks for the checksum of `file` if it will be read whole. This can run while its header is on the way.
pub(crate) async fn ask_if_wanted_whole(file: &SourceFile) -> Result<()> {
    if file.verifier.is_wanted_whole() && file.is_due_for_check() {
        published_checksum(file).await?;
    }
    Ok(())
}

/// The checksum that the store or the hub has for `file`. The store is asked at most once.
pub(crate) async fn published_checksum(file: &SourceFile) -> Result<Option<Checksum>> {
    let Some(object) = file.object() else { return Ok(None) };
    match object.ask_for_checksum().await? {
        Published::Checksum(checksum) => Ok(Some(checksum.clone())),
        _ => Ok(None),
    }
}

/// If `checksum` assumes parts of equal size, asks the store for the true sizes. Returns the corrected checksum, or
/// `None` if there is nothing to correct.
pub(crate) async fn with_true_parts(file: &SourceFile, checksum: &Checksum) -> Result<Option<Checksum>> {
    let (Some(object), Some(assumed_ends)) = (file.object(), &checksum.part_ends) else { return Ok(None) };
    if checksum.assumption != Some(Assumption::EqualParts) {
        return Ok(None);
    }
    let true_ends = object.part_ends(assumed_ends.len()).await?.filter(|ends| ends != assumed_ends);
    Ok(true_ends.map(|ends| Checksum { part_ends: Some(ends), assumption: None, ..checksum.clone() }))
}

/// Those of `files` that have a checksum to be compared with, and whose every block has been seen or is in the cache.
pub(crate) async fn completed_files(files: &[Arc<SourceFile>]) -> Result<Vec<Arc<SourceFile>>> {
    let is_complete = |file: &SourceFile| {
        let cached = file.cached_blocks();
        (0..block_count(file.size)).all(|block| cached.contains(block) || file.verifier.has_seen(block))
    };
    let mut completed: Vec<_> =
        files.iter().filter(|file| file.verifier.is_due() && is_complete(file)).cloned().collect();
    all(completed.iter().map(|file| published_checksum(file)).collect(), REQUESTS_AT_ONCE).await?;
    // The store may have answered that there is none.
    completed.retain(|file| file.verifier.is_due());
    Ok(completed)
}

/// Plans what has yet to be read of a completed file before it can be compared: blocks that were cached earlier, or
/// that went by before the checksum was known. `None` if there is nothing.
pub(crate) fn plan_remaining_blocks(file: &Arc<SourceFile>) -> Option<Plan> {
    let mut plan = Plan::new(file);
    if file.verifier.needs_order() {
        if file.verifier.compare().is_none() && file.is_on_disk() {
            plan.add_uncounted(0..file.size);
        }
    } else {
        for block in (0..block_count(file.size)).filter(|block| file.verifier.lacks_sum(*block)) {
            plan.add_uncounted(block_range(file.size, block));
        }
    }
    (!plan.wanted.is_empty()).then_some(plan)
}

/// Compares completed files with their checksums, and returns the first error. It goes on after a failure, so that all
/// damaged files leave the cache, and starting over once is enough.
pub(crate) async fn compare_all(files: &[Arc<SourceFile>]) -> Result<()> {
    let Some(first) = files.first() else { return Ok(()) };
    let mut outcome = Ok(());
    // Any of them may have to be scanned at its source, so only that many are compared at once.
    for group in files.chunks(files_at_once(&first.context)) {
        for compared in join_all(group.iter().map(compare)).await {
            outcome = outcome.and(compared);
        }
    }
    outcome
}

/// Compares `file` with its checksum by reading it from its store, for when the cache has failed. All other reads of
/// the file must agree with this one.
pub(crate) async fn compare_at_source(file: &Arc<SourceFile>) -> Result<()> {
    if file.is_due_for_check() {
        published_checksum(file).await?;
    }
    compare(file).await
}

async fn compare(file: &Arc<SourceFile>) -> Result<()> {
    let verifier = &file.verifier;
    let _comparing = verifier.comparing.lock().await;
    file.check_not_rejected()?;
    let Some(checksum) = verifier.due_checksum() else { return Ok(()) };
    let mut matches = match verifier.compare() {
        Some(matches) => matches,
        None if file.is_offline() => return Ok(()),
        // A hash needs the blocks in order, and the cache could not keep them.
        None => matches_at_source(file, checksum).await?,
    };
    if !matches && let Some(corrected) = with_true_parts(file, checksum).await? {
        matches = matches_at_source(file, &corrected).await?;
    }
    if matches {
        verifier.record_pass();
        // A header that another run has noted was not compared with these blocks.
        if file.header_bytes().is_none() && HeaderNotes::exist_for(file) {
            forget_header(file);
        }
        return Ok(());
    }
    if checksum.assumption != Some(Assumption::EtagIsMd5) {
        return Err(file.reject_checksum());
    }

    // This second read fails if the first was damaged on the way. If the two agree, the ETag is not an MD5 after all.
    matches_at_source(file, checksum).await?;
    verifier.record_no_checksum();
    let message = format!("two reads of `{}` agree, but its ETag is not their MD5; so it is not verified", file.label);
    file.context.reporter.warn("etag", message);
    Ok(())
}

/// Reads `file` from its store, and returns whether it has `checksum`. Fails if it differs from what was read before.
async fn matches_at_source(file: &Arc<SourceFile>, checksum: &Checksum) -> Result<bool> {
    let state = (FileHasher::new(checksum, file.size), Vec::new());
    let (hasher, crcs) = scan(file, false, state, |(hasher, crcs), block| {
        hasher.update(&block.bytes);
        crcs.push(Crc::of(&block.bytes));
    })
    .await?;
    for (block, crc) in crcs.into_iter().enumerate() {
        if !file.verifier.admit(block, crc, None) {
            return Err(file.reject_checksum());
        }
    }
    Ok(hasher.matches())
}

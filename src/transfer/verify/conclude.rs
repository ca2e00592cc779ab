//! What comes before and after a transfer: getting the store's checksums, and comparing files with them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use mega_cache::{Crc, block_count, block_range};
use mega_remote::{Assumption, Checksum, Published};

use super::FileHasher;
use crate::base::runtime::all;
use crate::transfer::{HEADERS_AT_ONCE, Plan, SourceFile, edges, scan};
use crate::{Error, Result};

/// Asks for the checksums that `plans` need, so that they are computed while the blocks go by.
pub(in crate::transfer) async fn prepare(plans: &[Plan]) -> Result<()> {
    let asks = plans.iter().filter(|plan| needs_checksum(plan)).map(|plan| published_checksum(&plan.file));
    all(asks.collect(), HEADERS_AT_ONCE).await.map(drop)
}

fn needs_checksum(Plan { file, jobs }: &Plan) -> bool {
    let Some(object) = file.verifier.object.as_ref().filter(|_| file.is_due_for_check()) else { return false };
    let is_cached = file.cached_blocks();
    let will_fetch = jobs.keys().any(|block| !is_cached(*block));
    if will_fetch && object.fetch_tells_checksum() {
        return false;
    }
    // One read of a part costs no request more. A second one is likely to be followed by the rest.
    let is_read_piecemeal = file.verifier.is_wanted_whole.load(Relaxed) || file.verifier.has_seen_any();
    will_fetch && is_read_piecemeal
        || (0..block_count(file.size)).all(|block| jobs.contains_key(&block) || is_cached(block))
}

/// Asks for the checksum of a file that will be read whole, while its header is on the way.
pub(in crate::transfer) async fn ask_early(file: &SourceFile) -> Result<()> {
    if file.verifier.is_wanted_whole.load(Relaxed) && file.is_due_for_check() {
        published_checksum(file).await?;
    }
    Ok(())
}

/// The checksum that the store or the hub has of `file`.
pub(crate) async fn published_checksum(file: &SourceFile) -> Result<Option<Checksum>> {
    let Some(remote) = file.as_remote() else { return Ok(None) };
    match remote.object.ask_for_checksum().await? {
        Published::Checksum(checksum) => Ok(Some(checksum.clone())),
        _ => Ok(None),
    }
}

/// `checksum` with the size of each part as the store tells it, if it had assumed others.
pub(crate) async fn with_true_parts(file: &SourceFile, checksum: &Checksum) -> Result<Option<Checksum>> {
    let (Some(remote), Some(assumed)) = (file.as_remote(), &checksum.part_ends) else { return Ok(None) };
    if checksum.assumption != Some(Assumption::EqualParts) {
        return Ok(None);
    }
    let ends = remote.object.part_ends(assumed.len()).await?.filter(|ends| ends != assumed);
    Ok(ends.map(|ends| Checksum { part_ends: Some(ends), assumption: None, ..checksum.clone() }))
}

/// Those of `files` that can now be compared with their checksums: each block has been seen, or is in the cache.
pub(in crate::transfer) async fn completed(files: &[Arc<SourceFile>]) -> Result<Vec<Arc<SourceFile>>> {
    let is_complete = |file: &&Arc<SourceFile>| {
        let is_cached = file.cached_blocks();
        (0..block_count(file.size)).all(|block| is_cached(block) || file.verifier.has_seen(block))
    };
    let mut files: Vec<_> = files.iter().filter(|file| file.verifier.is_due()).filter(is_complete).cloned().collect();
    all(files.iter().map(|file| published_checksum(file)).collect(), HEADERS_AT_ONCE).await?;
    files.retain(|file| file.verifier.is_due());
    Ok(files)
}

/// What has still to be read of a completed file: blocks that were cached earlier, or went by before the checksum came.
pub(in crate::transfer) fn plan_rest(file: &Arc<SourceFile>) -> Option<Plan> {
    let mut plan = Plan::new(file);
    if file.verifier.needs_order() {
        if file.verifier.compare().is_none() && file.is_on_disk() {
            plan.keep(0..file.size);
        }
    } else {
        for block in (0..block_count(file.size)).filter(|block| file.verifier.lacks_sum(*block)) {
            plan.keep(block_range(file.size, block));
        }
    }
    (!plan.jobs.is_empty()).then_some(plan)
}

/// Compares completed files with their checksums. All that fail leave the cache, so that starting over once is enough.
pub(in crate::transfer) async fn compare_all(files: &[Arc<SourceFile>]) -> Result<()> {
    let mut outcome = Ok(());
    // Any of them may have to be read again at its source.
    for group in files.chunks(files.first().map_or(1, |file| scan::files_at_once(&file.context))) {
        let compared = join_all(group.iter().map(compare)).await.into_iter().collect();
        outcome = outcome.and(compared);
    }
    outcome
}

/// Compares a file with its checksum with no part for the cache, which has failed. Its reads must then agree.
pub(crate) async fn compare_at_source(file: &Arc<SourceFile>) -> Result<()> {
    if file.is_due_for_check() {
        published_checksum(file).await?;
    }
    compare(file).await
}

async fn compare(file: &Arc<SourceFile>) -> Result<()> {
    let verifier = &file.verifier;
    let _alone = verifier.concluding.lock().await;
    file.check_not_rejected()?;
    let Some((checksum, _)) = verifier.due_checksum() else { return Ok(()) };
    let mut matches = match verifier.compare() {
        Some(matches) => matches,
        None if file.context.options.offline => return Ok(()),
        // A hash needs the blocks in order, and the cache could not keep them.
        None => hash_at_source(file, checksum).await?,
    };
    if !matches && let Some(corrected) = with_true_parts(file, checksum).await? {
        matches = hash_at_source(file, &corrected).await?;
    }
    if matches {
        verifier.pass();
        // A header that another run has noted was not compared with these blocks.
        if file.edges().is_none() && edges::has_noted_header(file) {
            edges::forget_header(file);
        }
        return Ok(());
    }
    if checksum.assumption != Some(Assumption::EtagIsMd5) {
        return Err(mismatch(file));
    }
    // This fails if the first read was damaged on the way. If it agrees with that one, the ETag is something else.
    hash_at_source(file, checksum).await?;
    verifier.give_up();
    let message = format!("two reads of `{}` agree, but its ETag is not their MD5; so it is not verified", file.label);
    file.context.reporter.warn("etag", message);
    Ok(())
}

/// Reads the file from its store. Fails unless that agrees with what was read before, and returns whether it matches.
async fn hash_at_source(file: &Arc<SourceFile>, checksum: &Checksum) -> Result<bool> {
    let state = (FileHasher::new(checksum, file.size), Vec::new());
    let (hasher, crcs) = scan::scan(file, false, state, |(hasher, crcs), block| {
        hasher.update(&block.bytes);
        crcs.push(Crc::of(&block.bytes));
    })
    .await?;
    if !crcs.into_iter().enumerate().all(|(block, crc)| file.verifier.admit(block, crc, None)) {
        return Err(mismatch(file));
    }
    Ok(hasher.matches())
}

/// Tensors that were read before may be wrong, so every later read of the file fails too.
pub(in crate::transfer) fn mismatch(file: &SourceFile) -> Error {
    let whose = if file.has_digest() { "the hash that the hub publishes" } else { "the checksum that its store has" };
    let error = file.reject(&format!("it does not match {whose}"));
    file.rejected.get_or_init(|| error).clone()
}

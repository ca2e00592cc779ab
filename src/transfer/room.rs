//! Reserving the cache's space for a transfer, before it fetches anything.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mega_cache::{Shortfall, Want, block_count};

use super::{Goal, Plan, SourceFile};
use crate::base::error::size;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::{Error, ErrorKind, Result};

/// For each plan, whether what it fetches goes into the cache. The others are streamed past it.
pub(super) async fn reserve(context: &Arc<Context>, plans: &[Plan], goal: Goal) -> Result<Vec<bool>> {
    let missing: Vec<_> = plans.iter().map(missing_blocks).collect();
    let mut may_cache: Vec<_> = missing.iter().map(Vec::is_empty).collect();
    let files = plans.iter().map(|plan| plan.file.clone());
    let wanted: Vec<_> = files.zip(missing).filter(|(_, blocks)| !blocks.is_empty()).collect();
    let Some(first) = wanted.first().map(|(file, _)| file.clone()) else { return Ok(may_cache) };

    let (cache, count, footprint) = (context.cache.clone(), wanted.len(), first.footprint.load(Relaxed));
    let reserve = move || {
        let (mut files, mut wants, mut has_donors) = (Vec::new(), Vec::new(), false);
        for (file, blocks) in wanted {
            has_donors |= blocks.iter().any(|block| file.has_donors(*block));
            wants.push(Want { entry: files.push_mut(file).create_entry()?, blocks });
        }
        // Donors are open now, so other models go first. If that is not enough, they go too.
        if has_donors && cache.reserve(&wants, footprint, false).is_ok_and(|shortfall| shortfall.is_none()) {
            return Ok(None);
        }
        files.iter().for_each(|file| file.release_donors());
        cache.reserve(&wants, footprint, goal == Goal::Memory).map_err(|error| {
            let bytes = wants.iter().map(Want::bytes).sum();
            let needed = if error.is_full() { format!("; {} is needed", size(bytes)) } else { String::new() };
            Error::from(error).and(&needed)
        })
    };
    let granted = match goal.tolerate(context, blocking(reserve).await)? {
        None => vec![false; count],
        Some(None) => vec![true; count],
        Some(Some(shortfall)) => {
            goal.tolerate::<()>(context, Err(no_room(&first, count, footprint, &shortfall)))?;
            shortfall.granted
        }
    };
    may_cache.iter_mut().filter(|may| !**may).zip(granted).for_each(|(may, is_granted)| *may = is_granted);
    Ok(may_cache)
}

fn missing_blocks(Plan { file, jobs }: &Plan) -> Vec<usize> {
    if file.as_remote().is_none() || file.is_at_source || file.context.options.offline {
        return Vec::new();
    }
    let is_cached = file.cached_blocks();
    let is_missing = |block: &usize| !is_cached(*block);
    let missing: Vec<_> = jobs.keys().copied().filter(is_missing).collect();
    // Such a file is cached whole by its first request.
    match file.needs_one_stream() && !missing.is_empty() {
        true => (0..block_count(file.size)).filter(is_missing).collect(),
        false => missing,
    }
}

fn no_room(first: &SourceFile, count: usize, footprint: u64, shortfall: &Shortfall) -> Error {
    let Shortfall { needed, limit, is_disks, kept, .. } = *shortfall;
    let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
    let whose = if is_disks { "its disk allows" } else { "its limit is" };
    let (why, hint) = match kept {
        Some((pinned, in_use)) => (
            format!(", of which {} is pinned and {} is in use", size(pinned), size(in_use)),
            "unpin or close a model (see `mega cache ls`), or ",
        ),
        None => (format!(", and the model takes {}", size(footprint.max(needed))), ""),
    };
    let (label, needed, limit) = (&first.label, size(needed), size(limit));
    let message = format!("the cache has no room for `{label}`{others}: {needed} is needed; {whose} {limit}{why}");
    let cure = match is_disks {
        true => "free some space or move MEGA_CACHE_DIR; without MEGA_CACHE_LIMIT, a tenth of the disk is left free",
        false => "raise MEGA_CACHE_LIMIT",
    };
    Error::new(ErrorKind::NoSpace, message, [hint, cure].concat())
}

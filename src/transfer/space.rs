//! Reserves room in the cache for a transfer, before it fetches anything.
//!
//! So a prefetch that cannot fit fails at once, and a load that cannot fit bypasses the cache with a warning.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mega_cache::{Cache, Shortfall, SpaceRequest, block_count};

use super::delta;
use super::goal::Goal;
use super::plan::Plan;
use crate::base::error::size;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::file::SourceFile;
use crate::file::encoded::Start;
use crate::{Error, ErrorKind, Result};

/// Reserves room for the blocks that `plans` will fetch. Returns, for each plan, whether those may go into the cache.
pub(super) async fn reserve(context: &Arc<Context>, plans: &[Plan], goal: Goal) -> Result<Vec<bool>> {
    let mut may_cache: Vec<_> = plans.iter().map(|plan| plan.fills_cache).collect();
    let mut plan_indexes = Vec::new();
    let mut needs = Vec::new();
    for (index, plan) in plans.iter().enumerate() {
        let blocks = blocks_to_reserve(plan);
        if !blocks.is_empty() {
            plan_indexes.push(index);
            needs.push((plan.file.clone(), blocks));
        }
    }
    let Some(&first_index) = plan_indexes.first() else { return Ok(may_cache) };
    let first_file = &plans[first_index].file;
    let file_count = needs.len();
    let footprint = first_file.footprint.load(Relaxed);

    let cache = context.cache.clone();
    let granted = match blocking(move || reserve_blocks(&cache, needs, footprint, goal)).await {
        Ok(None) => return Ok(may_cache),
        Ok(Some(shortfall)) => {
            goal.tolerate::<()>(context, Err(no_room(first_file, file_count, footprint, &shortfall)))?;
            shortfall.granted
        }
        Err(error) => {
            goal.tolerate::<()>(context, Err(error))?;
            vec![false; file_count]
        }
    };
    for (index, is_granted) in plan_indexes.into_iter().zip(granted) {
        may_cache[index] = is_granted;
    }
    Ok(may_cache)
}

/// The blocks that `plan` will add to the cache.
fn blocks_to_reserve(plan: &Plan) -> Vec<usize> {
    let file = &plan.file;
    if !file.uses_cache() || file.is_offline() || !plan.fills_cache {
        return Vec::new();
    }
    let cached = file.cached_blocks();
    let missing: Vec<_> = plan.wanted.missing(&cached).collect();
    if file.needs_one_stream() && !missing.is_empty() {
        // The first request for such a file caches all of it.
        return (0..block_count(file.size)).filter(|block| !cached.contains(*block)).collect();
    }
    missing
}

/// Creates the files' entries and reserves their blocks, evicting others if need be. `None` if all have got their room.
fn reserve_blocks(
    cache: &Cache,
    needs: Vec<(Arc<SourceFile>, Vec<usize>)>,
    footprint: u64,
    goal: Goal,
) -> Result<Option<Shortfall>> {
    let mut files = Vec::new();
    let mut wants = Vec::new();
    let mut has_delta_sources = false;
    for (file, blocks) in needs {
        has_delta_sources |= blocks.iter().any(|block| delta::can_build(&file, *block));
        has_delta_sources |= file.encoded().is_some_and(|encoded| encoded.cost(Start::Cache).is_some());
        wants.push(SpaceRequest { entry: file.create_entry()?, blocks });
        files.push(file);
    }
    // The delta sources are open at this point, so other models are evicted first. If that is not enough, they go too.
    if has_delta_sources && matches!(cache.reserve(&wants, footprint, false), Ok(None)) {
        return Ok(None);
    }
    for file in &files {
        file.close_delta_sources();
    }
    cache.reserve(&wants, footprint, !goal.needs_cache()).map_err(|error| {
        let bytes = wants.iter().map(SpaceRequest::bytes).sum();
        let needed = if error.is_full() { format!("; {} is needed", size(bytes)) } else { String::new() };
        Error::from(error).with_suffix(&needed)
    })
}

/// The error for `file_count` files that do not fit, of a model that takes `footprint` bytes.
fn no_room(first_file: &SourceFile, file_count: usize, footprint: u64, shortfall: &Shortfall) -> Error {
    let label = &first_file.label;
    let others = if file_count > 1 { format!(" and {} more", file_count - 1) } else { String::new() };
    let needed = size(shortfall.needed);
    let limit = size(shortfall.limit);
    let (limited_by, cure) = if shortfall.is_disk_limit {
        let cure = "free some space or move MEGA_CACHE_DIR; without MEGA_CACHE_LIMIT, a tenth of the disk is left free";
        ("its disk allows", cure)
    } else {
        ("its limit is", "raise MEGA_CACHE_LIMIT")
    };
    let (why, hint) = match shortfall.kept {
        Some((pinned, in_use)) => (
            format!("of which {} is pinned and {} is in use", size(pinned), size(in_use)),
            format!("unpin or close a model (see `mega cache ls`), or {cure}"),
        ),
        None => (format!("and the model takes {}", size(footprint.max(shortfall.needed))), cure.to_owned()),
    };
    let message =
        format!("the cache has no room for `{label}`{others}: {needed} is needed; {limited_by} {limit}, {why}");
    Error::new(ErrorKind::NoSpace, message, hint)
}

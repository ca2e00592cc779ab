//! Serves tensors as copy-on-write views of their files. Only a caller who has asked for that gets them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::outcome::Outcome;
use crate::backend::choice::ASKED_FOR;
use crate::backend::device::DeviceBackends;
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::read::loaded::Route;
use crate::read::options::ReadOptions;
use crate::read::reader::ModelReader;
use crate::read::request::{TensorRequest, by_shard, wants_whole_shard};
use crate::transfer::{self, Plan};
use crate::{Backend, Error, Result};

/// What GPU kernels take for granted.
const GPU_ALIGNMENT: u64 = 16;

/// Maps those of `requests` that should and can be mapped, and returns their memory by position.
pub(super) async fn borrow(
    reader: &ModelReader,
    requests: &[TensorRequest],
    options: ReadOptions,
    destination: &DeviceBackends,
    outcome: &mut Outcome,
) -> Result<BTreeMap<usize, Memory>> {
    let mut memories = BTreeMap::new();
    let (context, shards) = (reader.context(), &reader.model.shards);
    let gpu = destination.gpu();
    let backend = if gpu.is_some() { Backend::Unified } else { Backend::Mmap };
    // A backend that is asked for by name fails, where `borrow` alone falls back to copying.
    let is_named = context.options.backend == backend;
    let can_map = gpu.is_none_or(|gpu| gpu.shares_host_memory());
    if !(options.borrow || is_named) || !can_map {
        return Ok(memories);
    }
    let warn = |error: Error| context.reporter.warn("borrow", format!("copying instead of borrowing: {error}"));

    // Only a whole file can be mapped, and it is not worth fetching one for a few of its tensors.
    let mut wanted = by_shard(requests, 0..requests.len());
    wanted.retain(|shard, positions| {
        is_named || wants_whole_shard(requests, positions) || shards[*shard].file.is_on_disk()
    });
    let plans = wanted.keys().map(|shard| Plan::whole(&shards[*shard].file)).collect();
    match transfer::cache_and_seal(context, plans, false).await {
        Ok(report) => outcome.fetched = report.fetched,
        Err(error) if transfer::is_cache_failure(&error) && !is_named => {
            warn(error);
            outcome.fetched = true;
            return Ok(memories);
        }
        Err(error) => return Err(error),
    }

    for (shard, positions) in wanted {
        let file = &shards[shard].file;
        let (positions, ranges): (Vec<_>, Vec<_>) = mappable(requests, positions, gpu.is_some()).into_iter().unzip();
        let mapped = file.with_whole(|whole, _| Buffer::map(whole, &ranges));
        file.check_unwritten()?;
        let views = match mapped.and_then(|views| views.map_err(|error| Error::io("map", &file.label, &error))) {
            Ok(views) => views,
            Err(error) if is_named => return Err(error),
            Err(error) => {
                warn(error);
                continue;
            }
        };
        if !views.is_empty() {
            let reason = if is_named { ASKED_FOR } else { "borrowed" };
            outcome.add_unchecked(shard, Route::new(&file.label, backend, reason));
        }
        for (position, view) in positions.into_iter().zip(views) {
            let memory = if let Some(gpu) = gpu { Memory::shared_with(gpu, view) } else { Memory::Host(view) };
            memories.insert(position, memory);
        }
    }
    Ok(memories)
}

/// Those of one shard's `positions` whose tensors can be views, each with its range in the file, in the file's order.
fn mappable(requests: &[TensorRequest], positions: Vec<usize>, is_for_gpu: bool) -> Vec<(usize, Range<u64>)> {
    let mut located = Vec::new();
    for position in positions {
        let request = &requests[position];
        let alignment = if is_for_gpu { GPU_ALIGNMENT } else { request.info.dtype.alignment() };
        if let Some(range) = request.range_in_file()
            && !range.is_empty()
            && range.start.is_multiple_of(alignment)
        {
            located.push((position, range));
        }
    }
    located.sort_by_key(|(_, range)| range.start);
    // Of tensors that share bytes, only the first is a view: a write to one must not show in the others.
    located.dedup_by(|(_, next), (_, kept)| next.start < kept.end);
    located
}

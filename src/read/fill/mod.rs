//! Carries out a read: allocates the tensors, fills them, and finds out what was checked.
//!
//! Each request is served in one of three ways: [`borrow`] maps it, [`copy`] copies it from an offset in its file, and
//! [`assemble`] decodes or gathers it. [`verdict`] then asks each file's verifier about the bytes that were read.
//! One small tensor may skip all that, by way of [`small`].

mod assemble;
mod block_check;
mod borrow;
mod copy;
mod outcome;
mod shard_plan;
mod small;
mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use self::outcome::Outcome;
use super::checksums::Thoroughness;
use super::loaded::Loaded;
use super::options::ReadOptions;
use super::plan::ReadPlan;
use super::reader::{Delivery, ModelReader};
use super::request::{TensorRequest, by_shard};
use crate::backend::device::DeviceBackends;
use crate::base::runtime::blocking;
use crate::memory::region::Memory;
use crate::{Backend, Device, Result, Tensor};

/// Reads `requests` on this crate's threads, and returns when all are complete. `given` is the caller's memory for each
/// request, if new memory is not wanted.
pub(super) async fn read_at_once(
    reader: &Arc<ModelReader>,
    requests: Vec<TensorRequest>,
    options: ReadOptions,
    given: Option<Vec<Memory>>,
) -> Result<Loaded> {
    if let ([request], None) = (&requests[..], &given)
        && let Some(loaded) = small::read(reader, request, options)
    {
        return Ok(loaded);
    }
    let given = if given.is_some() { given } else { reader.callers_memory(&requests, options)? };
    let own = reader.clone();
    let work = async move {
        let check_first = own.shards_to_check_first(&requests, options, Delivery::AtOnce);
        read(own, requests, check_first, options, given).await
    };
    reader.spawn(reader.context().reporter.meters.call("read", work))?.await
}

/// Checks the shards `check_first` whole, and then reads `requests`.
pub(super) async fn read(
    reader: Arc<ModelReader>,
    requests: Vec<TensorRequest>,
    check_first: BTreeSet<usize>,
    mut options: ReadOptions,
    given: Option<Vec<Memory>>,
) -> Result<Loaded> {
    let context = reader.context();
    let destination = context.destination(options.device).await?;

    let thoroughness = if options.verify { Thoroughness::ReadAll } else { Thoroughness::TrustMarks };
    let fetched_for_checks = reader.check_shards(&check_first, thoroughness).await?;
    if options.verify
        && let Some(error) = check_first.iter().find_map(|shard| reader.checkers[*shard].cache_failure())
    {
        // What passed the check is not what the cache holds, so only a read that checks each block will do.
        if !matches!(context.options.backend, Backend::Auto | Backend::NoGds) {
            return Err(error.clone().with_suffix("; so the cache's copy cannot be verified for this backend"));
        }
        options.borrow = false;
    }

    // If the read has to fetch from a shard that is marked as checked, the mark no longer holds.
    let fetches = |shard: usize| reader.model.shards[shard].file.request_count.load(Relaxed);
    let mut marked = Vec::new();
    for shard in by_shard(&requests, 0..requests.len()).into_keys() {
        if reader.checkers[shard].is_marked() {
            marked.push((shard, fetches(shard)));
        }
    }
    let (memories, outcome) = fill(&reader, &requests, options, &destination, given).await?;
    for (shard, fetches_before) in marked {
        if fetches(shard) != fetches_before {
            reader.checkers[shard].invalidate();
        }
    }

    let mut verdicts = verdict::judge(&reader, &requests, options, &outcome)?;
    reader.finish_read(fetched_for_checks || outcome.fetched).await?;
    let mut routes = Vec::new();
    for (shard, mut route) in outcome.routes {
        let verdict = verdicts.remove(&shard).expect("each route is of a shard that was asked for");
        route.checked_by = verdict.so_far();
        reader.log.add(&route, verdict);
        routes.push(route);
    }
    context.reporter.meters.calls.add_bytes(requests.iter().map(|request| request.info.size).sum());
    assert_eq!(memories.len(), requests.len(), "each request is served in one way");
    let tensors = requests.into_iter().zip(memories);
    let tensors = tensors.map(|(request, (_, data))| Tensor { info: request.info, data }).collect();
    Ok(Loaded::new(tensors, routes, &reader.model))
}

/// The position and the filled memory of each request, in order.
async fn fill(
    reader: &Arc<ModelReader>,
    requests: &[TensorRequest],
    options: ReadOptions,
    destination: &Arc<DeviceBackends>,
    given: Option<Vec<Memory>>,
) -> Result<(Vec<(usize, Memory)>, Outcome)> {
    let mut outcome = Outcome::default();
    let mut borrowed = BTreeMap::new();
    if given.is_none() {
        borrowed = borrow::borrow(reader, requests, options, destination, &mut outcome).await?;
    }
    let positions: Vec<_> = (0..requests.len()).filter(|position| !borrowed.contains_key(position)).collect();
    let ReadPlan { copies, assemblies } = ReadPlan::new(requests, &positions);

    let may_replace_memory = given.is_none() && options.device == Device::Cpu;
    let sizes = positions.iter().map(|position| requests[*position].info.size).collect();
    let memories = allocate(destination.clone(), sizes, given).await?;
    let mut for_copies: Vec<_> = positions.into_iter().zip(memories).collect();
    let for_assemblies = for_copies.extract_if(.., |(position, _)| !copies.contains_key(position)).collect();

    let copying = copy::copy(reader, requests, &copies, for_copies, destination, &mut outcome);
    let assembling = assemble::assemble(reader, requests, assemblies, for_assemblies, may_replace_memory);
    let (copied, (assembled, assembly_outcome)) = tokio::try_join!(copying, assembling)?;
    let mut filled = verdict::check_copies(reader, requests, copied, &mut outcome).await?;
    filled.extend(borrowed.into_iter().chain(assembled));
    filled.sort_unstable_by_key(|(position, _)| *position);
    outcome.merge(assembly_outcome);
    Ok((filled, outcome))
}

/// New memory of `sizes`, or else the `given` memory, once the GPU's earlier work is done.
///
/// Memory that is fresh from a caller's allocator needs that wait too. PyTorch's hands a freed block out again while
/// kernels that use it are still queued, counting on the next user to queue behind them, as this crate's stream does
/// not.
async fn allocate(
    destination: Arc<DeviceBackends>,
    sizes: Vec<u64>,
    given: Option<Vec<Memory>>,
) -> Result<Vec<Memory>> {
    blocking(move || {
        let Some(given) = given else { return destination.allocate(&sizes) };
        if let Some(gpu) = destination.gpu() {
            gpu.finish_all()?;
        }
        Ok(given)
    })
    .await
}

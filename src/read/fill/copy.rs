//! Copies tensors from their offsets in their files, each shard by the backend that suits it.
//!
//! The usual backend is nogds, which is a [`transfer`] and checks every block. The others are drivers, which read a
//! whole local file and check nothing. So `auto` gives a driver only local files that have no checksums, and falls back
//! to nogds if the driver fails.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::outcome::Outcome;
use super::shard_plan::plan_shard;
use crate::backend::choice::ASKED_FOR;
use crate::backend::device::{BackendChoice, DeviceBackends};
use crate::backend::staged::{AnyDriver, FileRead};
use crate::base::runtime::{blocking, stoppable};
use crate::context::Context;
use crate::memory::region::Memory;
use crate::memory::target::Target;
use crate::memory::window::PendingMemory;
use crate::read::loaded::Route;
use crate::read::reader::ModelReader;
use crate::read::request::TensorRequest;
use crate::transfer::{self, Goal, Plan};
use crate::{Backend, Error, Result};

/// A tensor that is being copied.
struct Slot {
    position: usize,
    /// Of its bytes in its file.
    offset: u64,
    memory: PendingMemory,
}

/// The slots of each shard, by its number.
type Slots = BTreeMap<usize, Vec<Slot>>;

/// A shard that nogds reads, and why.
struct ByNoGds {
    shard: usize,
    reason: String,
}

/// The shards that one driver is to read.
struct DriverBatch {
    engine: Arc<dyn AnyDriver>,
    backend: Backend,
    reason: &'static str,
    shards: Vec<usize>,
    /// One for each of `shards`.
    orders: Vec<FileRead>,
}

/// Fills `memories` from `offsets`, both by position, and gives them back.
pub(super) async fn copy(
    reader: &Arc<ModelReader>,
    requests: &[TensorRequest],
    offsets: &BTreeMap<usize, u64>,
    memories: BTreeMap<usize, Memory>,
    destination: &Arc<DeviceBackends>,
    outcome: &mut Outcome,
) -> Result<Vec<(usize, Memory)>> {
    let mut slots = Slots::new();
    for (position, memory) in memories {
        let slot = Slot { position, offset: offsets[&position], memory: PendingMemory::new(memory) };
        slots.entry(requests[position].id.shard).or_default().push(slot);
    }

    let by_nogds = copy_by_drivers(reader, &mut slots, destination, outcome).await?;

    let (context, shards) = (reader.context(), &reader.model.shards);
    let mut plans = Vec::new();
    for ByNoGds { shard, .. } in &by_nogds {
        plans.push(plan_shard(&shards[*shard], targets(&mut slots, *shard), destination.uploader.clone()));
    }
    outcome.fetched |= transfer::run(context, plans, Goal::Memory).await?.fetched;
    if let Some(gpu) = destination.gpu() {
        let copies = context.reporter.meters.copies.clone();
        blocking(move || copies.attempt(0, || gpu.finish_copies())).await?;
    }
    let backend = if context.options.backend == Backend::Unified { Backend::Unified } else { Backend::NoGds };
    for ByNoGds { shard, reason } in by_nogds {
        outcome.add_checked(shard, Route::new(&shards[shard].file.label, backend, reason));
    }
    Ok(slots.into_values().flatten().map(|slot| (slot.position, slot.memory.finish())).collect())
}

/// Where each range of `shard` goes, in the file's order. It may be called again once the earlier result is dropped.
fn targets(slots: &mut Slots, shard: usize) -> Vec<Target> {
    let slots = slots.get_mut(&shard).expect("only shards with slots are read");
    let mut targets: Vec<_> =
        slots.iter_mut().map(|slot| Target { offset: slot.offset, window: slot.memory.window() }).collect();
    targets.sort_by_key(|target| (target.offset, target.end()));
    targets
}

/// Fills the slots of the shards that a driver should and can read, and returns the other shards.
async fn copy_by_drivers(
    reader: &Arc<ModelReader>,
    slots: &mut Slots,
    destination: &Arc<DeviceBackends>,
    outcome: &mut Outcome,
) -> Result<Vec<ByNoGds>> {
    let context = reader.context();
    let file = |shard: usize| &reader.model.shards[shard].file;
    let shards: Vec<_> = slots.keys().copied().collect();
    let mut just_cached = HashSet::new();
    if context.options.backend.needs_whole_files() {
        let incomplete: Vec<_> = shards.iter().copied().filter(|shard| !file(*shard).can_be_lent()).collect();
        let plans = incomplete.iter().map(|shard| Plan::whole(file(*shard))).collect();
        outcome.fetched |= transfer::cache_and_seal(context, plans, false).await?.fetched;
        just_cached.extend(incomplete);
    }

    let mut by_nogds = Vec::new();
    let mut batches = Vec::<DriverBatch>::new();
    for (shard, choice, path) in choose_backends(reader.clone(), shards, destination.clone()).await? {
        match choice {
            BackendChoice::NoGds(reason) => by_nogds.push(ByNoGds { shard, reason: reason.into() }),
            BackendChoice::Unusable(backend, error) => by_nogds.push(fall_back(reader, shard, backend, error)?),
            BackendChoice::Driver(backend, engine, file, reason) => {
                let batch = match batches.iter().position(|batch| Arc::ptr_eq(&batch.engine, &engine)) {
                    Some(known) => &mut batches[known],
                    None => batches.push_mut(DriverBatch { engine, backend, reason, shards: vec![], orders: vec![] }),
                };
                batch.shards.push(shard);
                batch.orders.push(FileRead { file, path, targets: targets(slots, shard) });
            }
        }
    }

    for DriverBatch { engine, backend, reason, shards, orders } in batches {
        let size = |order: &FileRead| order.targets.iter().map(|target| target.window.len() as u64).sum::<u64>();
        let sizes: Vec<_> = orders.iter().map(size).collect();
        let results = run_driver(context.clone(), engine, orders, sizes.iter().sum()).await;
        for ((shard, size), result) in shards.into_iter().zip(sizes).zip(results) {
            file(shard).check_unwritten()?;
            if let Err(error) = result {
                by_nogds.push(fall_back(reader, shard, backend, error.into())?);
                continue;
            }
            if file(shard).is_remote() && !just_cached.contains(&shard) {
                context.reporter.add_from_cache(size);
            }
            let gds_mode = if backend == Backend::Gds { Some(destination.gds()?.driver.mode()) } else { None };
            outcome.add_unchecked(shard, Route { gds_mode, ..Route::new(&file(shard).label, backend, reason) });
        }
    }
    if let Some(refusal) = destination.refusal_to_register() {
        let message = format!("copying from mapped pages that are not registered, which is slower: {refusal}");
        context.reporter.warn("register", message);
    }
    Ok(by_nogds)
}

/// Each of `shards` with the backend for it, and the path that a driver would read.
async fn choose_backends(
    reader: Arc<ModelReader>,
    shards: Vec<usize>,
    destination: Arc<DeviceBackends>,
) -> Result<Vec<(usize, BackendChoice, PathBuf)>> {
    let choose = move |shard: usize| {
        let file = &reader.model.shards[shard].file;
        let wanted = reader.context().options.backend;
        let has_checksums =
            file.is_remote() || file.manifest_checksums().is_some() || reader.checkers[shard].has_checksums();
        if wanted == Backend::Auto && has_checksums {
            return Ok((shard, BackendChoice::NoGds("it checks every block"), PathBuf::new()));
        }
        match file.with_whole(|whole, path| (destination.choose(whole, path), path.into())) {
            Ok((choice, path)) => Ok((shard, choice, path)),
            Err(error) if wanted.needs_whole_files() => Err(error),
            Err(_) => Ok((shard, BackendChoice::NoGds(ASKED_FOR), PathBuf::new())),
        }
    };
    blocking(move || shards.into_iter().map(choose).collect()).await
}

/// Has `engine` carry out `orders`, which are `size` bytes in all, and reports its progress. Returns each order's
/// result.
async fn run_driver(
    context: Arc<Context>,
    engine: Arc<dyn AnyDriver>,
    orders: Vec<FileRead>,
    size: u64,
) -> Vec<mega_drivers::Result<()>> {
    context.reporter.add_total(size);
    stoppable(move |stop| {
        let reporter = &context.reporter;
        let unreported = AtomicU64::new(size);
        let report = |bytes| {
            unreported.fetch_sub(bytes, Relaxed);
            reporter.add_done(bytes);
        };
        let results = reporter.meters.disk_reads.time(size as usize, || engine.read(orders, stop, &report));
        for _ in results.iter().filter(|result| result.is_err()) {
            reporter.meters.disk_reads.add_error();
        }
        // What a failed order did not read counts as done too, since its fallback adds to the total again.
        report(unreported.load(Relaxed));
        results
    })
    .await
}

/// Hands `shard` to nogds after `backend` has failed, with one warning. A backend that was asked for by name fails
/// instead.
fn fall_back(reader: &ModelReader, shard: usize, backend: Backend, error: Error) -> Result<ByNoGds> {
    let context = reader.context();
    let file = &reader.model.shards[shard].file.label;
    if context.options.backend != Backend::Auto {
        return Err(error.with_suffix(&format!(" (reading `{file}` by {backend})")));
    }
    let advice = "`mega doctor` says more, and asking for nogds silences this";
    let message = format!("reading `{file}` by nogds, not {backend}: {error}; {advice}");
    context.reporter.warn(&backend.to_string(), message);
    Ok(ByNoGds { shard, reason: format!("{backend} is unusable: {error}") })
}

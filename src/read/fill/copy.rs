//! Copies tensors from their offsets in their files, each shard by the backend that suits it.
//!
//! The usual backend is nogds, which is a [`transfer`] and can check any checksum. The others are drivers, which read a
//! file that is whole on disk, and check only the cache's CRCs. So `auto` gives a driver only files that need no other
//! check, and falls back to nogds if the driver fails. Under any backend, nogds takes over a file that fails its CRCs.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::block_check;
use super::outcome::Outcome;
use super::shard_plan::plan_shard;
use crate::backend::choice::ASKED_FOR;
use crate::backend::device::{BackendChoice, DeviceBackends};
use crate::backend::nogds::Readers;
use crate::backend::staged::{AnyDriver, Failure, FileOutcome, FileRead, SpanCheck};
use crate::base::runtime::{blocking, stoppable};
use crate::context::Context;
use crate::file::announce_reading;
use crate::memory::region::Memory;
use crate::memory::target::Target;
use crate::memory::window::PendingMemory;
use crate::read::loaded::Route;
use crate::read::reader::ModelReader;
use crate::read::request::TensorRequest;
use crate::transfer::{self, Goal, Plan};
use crate::{Backend, Error, Result};

/// The reason that is reported for nogds where no driver could make the same checks.
const CHECKS_EVERY_BLOCK: &str = "it checks every block";
/// A driver needs a descriptor of its own for each file, so it is given only this many at a time.
const FILES_AT_ONCE: usize = 64;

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
    /// Set if a driver has read it first, and its bytes have failed their check.
    suspicion: Option<Suspicion>,
}

impl ByNoGds {
    fn new(shard: usize, reason: impl Into<String>) -> Self {
        Self { shard, reason: reason.into(), suspicion: None }
    }
}

/// Either the cache's copy of a shard is damaged, or a driver gives wrong bytes. nogds fetches only in the first case.
struct Suspicion {
    backend: Backend,
    error: Error,
    /// How many requests had been made for the shard before nogds took over.
    requests: u64,
}

/// Who is to read a shard.
enum Assignment {
    NoGds(ByNoGds),
    Driver(DriverOrder),
}

/// A shard that a driver is to read.
struct DriverOrder {
    shard: usize,
    engine: Arc<dyn AnyDriver>,
    backend: Backend,
    reason: &'static str,
    file: File,
    path: PathBuf,
    check: Option<SpanCheck>,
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
    memories: Vec<(usize, Memory)>,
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
        plans.push(plan_shard(reader, *shard, targets(&mut slots, *shard), destination.uploader.clone()));
    }
    outcome.fetched |= transfer::run(context, plans, Goal::Memory).await?.fetched;
    if let Some(gpu) = destination.gpu() {
        let copies = context.reporter.meters.copies.clone();
        blocking(move || copies.attempt(0, || gpu.finish_copies())).await?;
    }
    let backend = if context.options.backend == Backend::Unified { Backend::Unified } else { Backend::NoGds };
    for ByNoGds { shard, reason, suspicion } in by_nogds {
        if let Some(Suspicion { backend, error, requests }) = suspicion
            && shards[shard].file.request_count.load(Relaxed) == requests
        {
            warn_of_fallback(reader, shard, backend, &error);
        }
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
    for shards in shards.chunks(FILES_AT_ONCE) {
        let assignments = assign_all(reader.clone(), shards.into(), destination.clone()).await?;
        by_nogds.extend(run_assignments(reader, assignments, slots, destination, &just_cached, outcome).await?);
    }
    if let Some(refusal) = destination.refusal_to_register() {
        let message = format!("copying from mapped pages that are not registered, which is slower: {refusal}");
        context.reporter.warn("register", message);
    }
    Ok(by_nogds)
}

/// Has the drivers read the shards that they are assigned, and returns those that are left to nogds. The shards
/// `just_cached` do not count as served by the cache.
async fn run_assignments(
    reader: &ModelReader,
    assignments: Vec<Assignment>,
    slots: &mut Slots,
    destination: &DeviceBackends,
    just_cached: &HashSet<usize>,
    outcome: &mut Outcome,
) -> Result<Vec<ByNoGds>> {
    let context = reader.context();
    let file = |shard: usize| &reader.model.shards[shard].file;
    let mut by_nogds = Vec::new();
    let mut batches = Vec::<DriverBatch>::new();
    for assignment in assignments {
        match assignment {
            Assignment::NoGds(shard) => by_nogds.push(shard),
            Assignment::Driver(DriverOrder { shard, engine, backend, reason, file, path, check }) => {
                let batch = match batches.iter().position(|batch| Arc::ptr_eq(&batch.engine, &engine)) {
                    Some(known) => &mut batches[known],
                    None => batches.push_mut(DriverBatch { engine, backend, reason, shards: vec![], orders: vec![] }),
                };
                batch.shards.push(shard);
                batch.orders.push(FileRead { file, path, targets: targets(slots, shard), check });
            }
        }
    }

    for DriverBatch { engine, backend, reason, shards, orders } in batches {
        let size = |order: &FileRead| order.targets.iter().map(|target| target.window.len() as u64).sum::<u64>();
        let sizes: Vec<_> = orders.iter().map(size).collect();
        let results = run_driver(context.clone(), engine, orders, sizes.iter().sum()).await;
        for ((shard, size), result) in shards.into_iter().zip(sizes).zip(results) {
            file(shard).check_unwritten()?;
            if let Err(failure) = result {
                by_nogds.push(match failure {
                    Failure::Driver(error) => fall_back(reader, shard, backend, error.into())?,
                    Failure::Check(error) => ByNoGds {
                        shard,
                        reason: format!("under {backend}, {error}"),
                        suspicion: Some(Suspicion {
                            backend,
                            error,
                            requests: file(shard).request_count.load(Relaxed),
                        }),
                    },
                });
                continue;
            }
            if file(shard).is_remote() && !just_cached.contains(&shard) {
                context.reporter.add_from_cache(size);
            }
            let gds_mode = if backend == Backend::Gds { Some(destination.gds()?.driver.mode()) } else { None };
            let route = Route { gds_mode, ..Route::new(&file(shard).label, backend, reason) };
            if file(shard).is_remote() {
                outcome.add_checked(shard, route);
            } else {
                outcome.add_unchecked(shard, route);
            }
        }
    }
    Ok(by_nogds)
}

async fn assign_all(
    reader: Arc<ModelReader>,
    shards: Vec<usize>,
    destination: Arc<DeviceBackends>,
) -> Result<Vec<Assignment>> {
    blocking(move || shards.into_iter().map(|shard| assign(&reader, shard, &destination)).collect()).await
}

/// Decides who reads `shard`, and starts its driver. It blocks, and can take long.
fn assign(reader: &ModelReader, shard: usize, destination: &DeviceBackends) -> Result<Assignment> {
    let by_nogds = |reason: &str| Ok(Assignment::NoGds(ByNoGds::new(shard, reason)));
    let source = &reader.model.shards[shard].file;
    let wanted = reader.context().options.backend;
    source.check_not_rejected()?;
    if wanted == Backend::Auto && !may_go_to_driver(reader, shard, destination) {
        return by_nogds(CHECKS_EVERY_BLOCK);
    }
    let has_other_readers = || announce_reading(source) == Readers::Several;
    let choose = |whole: &File, path: &Path| (destination.choose(whole, path, has_other_readers), path.into());
    let (choice, path) = match source.with_whole(choose) {
        Ok(chosen) => chosen,
        Err(error) if wanted.needs_whole_files() => return Err(error),
        Err(_) => return by_nogds(if wanted == Backend::Auto { CHECKS_EVERY_BLOCK } else { ASKED_FOR }),
    };
    let (backend, engine, file, reason) = match choice {
        BackendChoice::Driver(backend, engine, file, reason) => (backend, engine, file, reason),
        BackendChoice::NoGds(reason) => return by_nogds(&reason),
        BackendChoice::Unusable(backend, error) => {
            return fall_back(reader, shard, backend, error).map(Assignment::NoGds);
        }
    };
    match source.is_remote().then(|| block_check::for_file(source, destination, backend)).transpose() {
        Ok(check) => Ok(Assignment::Driver(DriverOrder { shard, engine, backend, reason, file, path, check })),
        // Even a backend that was asked for gives way, rather than hand out cached bytes unchecked.
        Err(error) => {
            warn_of_fallback(reader, shard, backend, &error);
            by_nogds(&format!("what {backend} reads cannot be checked: {error}"))
        }
    }
}

/// Whether `auto` may give `shard` to a driver, because that would leave out no check that nogds makes.
fn may_go_to_driver(reader: &ModelReader, shard: usize, destination: &DeviceBackends) -> bool {
    let (file, checker) = (&reader.model.shards[shard].file, &reader.checkers[shard]);
    if file.is_local() {
        return file.block_checksums().is_none() && !checker.has_checksums();
    }
    // The cache's CRCs stand for the checksums that its copy has passed.
    destination.may_use_drivers() && !checker.has_unmarked_checksums()
}

/// Has `engine` carry out `orders`, which are `size` bytes in all, and reports its progress. Returns each order's
/// result.
async fn run_driver(
    context: Arc<Context>,
    engine: Arc<dyn AnyDriver>,
    orders: Vec<FileRead>,
    size: u64,
) -> Vec<FileOutcome> {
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
    if reader.context().options.backend != Backend::Auto {
        let file = &reader.model.shards[shard].file.label;
        return Err(error.with_suffix(&format!(" (reading `{file}` by {backend})")));
    }
    warn_of_fallback(reader, shard, backend, &error);
    Ok(ByNoGds::new(shard, format!("{backend} is unusable: {error}")))
}

/// Warns that nogds reads `shard` in place of `backend`. Only the first warning for each backend is shown.
fn warn_of_fallback(reader: &ModelReader, shard: usize, backend: Backend, error: &Error) {
    let file = &reader.model.shards[shard].file.label;
    let advice = "`mega doctor` says more, and asking for nogds silences this";
    let message = format!("reading `{file}` by nogds, not {backend}: {error}; {advice}");
    reader.context().reporter.warn(&backend.to_string(), message);
}

//! Serves the tensors that their file does not hold as they will lie in memory. For each [`Assembly`], what is needed
//! of the storage is read into host memory and decoded, and the tensors are gathered from it.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use super::outcome::Outcome;
use super::shard_plan::plan_shard;
use crate::base::os;
use crate::base::ranges::length;
use crate::base::runtime::{all, blocking};
use crate::format::View;
use crate::memory::host::Buffer;
use crate::memory::region::Memory;
use crate::memory::target::Target;
use crate::memory::window::{PendingMemory, Window};
use crate::model::TensorId;
use crate::read::checksums::{Fault, decode};
use crate::read::loaded::Route;
use crate::read::plan::{Assembly, into_batches};
use crate::read::reader::ModelReader;
use crate::read::request::TensorRequest;
use crate::transfer::{self, Goal};
use crate::{Backend, Result};

/// So that one batch is decoded while the next is read. Each may take a quarter of the memory budget.
const BATCHES_AT_ONCE: usize = 3;

/// An assembly, with the memory of its results.
struct AssemblyJob {
    assembly: Assembly,
    /// One of the tensors that view the storage.
    tensor: TensorId,
    outputs: Vec<Output>,
    /// Whether the storage itself may become a result, in place of that result's own memory.
    may_replace_memory: bool,
}

struct Output {
    position: usize,
    view: View,
    memory: Memory,
}

/// A job, with the host memory that it takes on the way.
struct RunningJob {
    job: AssemblyJob,
    /// The range `assembly.held` of the storage.
    storage: PendingMemory,
    /// The stored bytes of each encoded extent.
    encoded: Vec<PendingMemory>,
}

/// The numbers of a shard and of an extent of it that has passed its checksum.
type Passed = (usize, usize);

/// Fills `memories`, which are by position, and gives them back. With `may_replace_memory`, other host memory with the
/// right bytes may come back instead, which saves a copy.
pub(super) async fn assemble(
    reader: &Arc<ModelReader>,
    requests: &[TensorRequest],
    assemblies: Vec<Assembly>,
    mut memories: BTreeMap<usize, Memory>,
    may_replace_memory: bool,
) -> Result<(Vec<(usize, Memory)>, Outcome)> {
    let mut batches = Vec::new();
    for batch in into_batches(assemblies, reader.context().budget / 4) {
        let mut jobs = Vec::new();
        for assembly in batch {
            let output = |&position: &usize| {
                let memory = memories.remove(&position).expect("each request has its memory");
                Output { position, view: requests[position].view.clone(), memory }
            };
            let outputs = assembly.positions.iter().map(output).collect();
            jobs.push(AssemblyJob {
                tensor: requests[assembly.positions[0]].id,
                assembly,
                outputs,
                may_replace_memory,
            });
        }
        batches.push(run_batch(reader, jobs));
    }
    let mut filled = Vec::new();
    let mut outcome = Outcome::default();
    for (batch_filled, batch_outcome) in all(batches, BATCHES_AT_ONCE).await? {
        filled.extend(batch_filled);
        outcome.merge(batch_outcome);
    }
    Ok((filled, outcome))
}

async fn run_batch(reader: &Arc<ModelReader>, jobs: Vec<AssemblyJob>) -> Result<(Vec<(usize, Memory)>, Outcome)> {
    let shards = &reader.model.shards;

    // Read.
    let mut running = Vec::new();
    let mut targets = BTreeMap::<usize, Vec<Target>>::new();
    for job in jobs {
        let shard = job.tensor.shard;
        let (job, job_targets) = start(reader, job)?;
        running.push(job);
        targets.entry(shard).or_default().extend(job_targets);
    }
    let mut outcome = Outcome::default();
    let mut plans = Vec::new();
    for (shard, targets) in targets {
        plans.push(plan_shard(reader, shard, targets, None));
        outcome.add_checked(shard, Route::new(&shards[shard].file.label, Backend::NoGds, "put together on the host"));
    }
    outcome.fetched = transfer::run(reader.context(), plans, Goal::Memory).await?.fetched;

    // Decode.
    let to_check: HashSet<_> =
        outcome.routes.keys().copied().filter(|shard| !outcome.is_known_good(reader, *shard)).collect();
    let mut decodings = Vec::new();
    for job in &mut running {
        let check = to_check.contains(&job.job.tensor.shard);
        decodings.extend(decode_extents(reader, job, check));
    }
    outcome.passed.extend(all(decodings, os::cores()).await?.into_iter().flatten());

    // Gather.
    let mut gatherings = Vec::new();
    for job in running {
        let (reader, check) = (reader.clone(), to_check.contains(&job.job.tensor.shard));
        gatherings.push(blocking(move || gather(&reader, job, check)));
    }
    let mut filled = Vec::new();
    for gathered in all(gatherings, os::cores()).await? {
        filled.extend(gathered.filled);
        outcome.passed.extend(gathered.passed);
    }
    Ok((filled, outcome))
}

/// Allocates what `job` takes on the way, and returns where each range of its file goes.
fn start(reader: &ModelReader, job: AssemblyJob) -> Result<(RunningJob, Vec<Target>)> {
    let host_memory = |size: u64| Buffer::with_len(size).map(|buffer| PendingMemory::new(Memory::Host(buffer)));
    let header = &reader.model.shards[job.tensor.shard].header;
    let assembly = &job.assembly;
    let mut storage = host_memory(length(&assembly.held))?;
    let mut targets = Vec::new();
    if let Some(plain) = header.plain_extent(&header.tensors[job.tensor.tensor]) {
        let windows = windows(&mut storage, &assembly.held, assembly.spans.iter().cloned());
        for (span, window) in assembly.spans.iter().zip(windows) {
            targets.push(Target { offset: plain.range.start + span.start, window });
        }
    }
    let mut encoded = Vec::new();
    for &extent in &assembly.encoded {
        let range = &header.extents[extent].range;
        let memory = encoded.push_mut(host_memory(length(range))?);
        targets.push(Target { offset: range.start, window: memory.window() });
    }
    Ok((RunningJob { job, storage, encoded }, targets))
}

/// Windows on `ranges`, which are in order and apart, of the `memory` that holds the range `held` of a storage.
fn windows(memory: &mut PendingMemory, held: &Range<u64>, ranges: impl Iterator<Item = Range<u64>>) -> Vec<Window> {
    let mut rest = memory.window();
    let mut rest_starts_at = held.start;
    let mut windows = Vec::new();
    for range in ranges {
        let _gap = rest.take((range.start - rest_starts_at) as usize);
        windows.push(rest.take(length(&range) as usize));
        rest_starts_at = range.end;
    }
    windows
}

/// A task for each encoded extent of `job`, which decodes it into the storage, and with `check` checks it.
fn decode_extents(
    reader: &Arc<ModelReader>,
    job: &mut RunningJob,
    check: bool,
) -> Vec<impl Future<Output = Result<Option<Passed>>> + use<>> {
    let (shard, assembly) = (job.job.tensor.shard, &job.job.assembly);
    let extents = &reader.model.shards[shard].header.extents;
    let decoded_ranges = assembly.encoded.iter().map(|extent| extents[*extent].decoded());
    let windows = windows(&mut job.storage, &assembly.held, decoded_ranges);
    let mut tasks = Vec::new();
    for ((&number, mut window), stored) in assembly.encoded.iter().zip(windows).zip(job.encoded.drain(..)) {
        let reader = reader.clone();
        tasks.push(blocking(move || {
            let extent = &reader.model.shards[shard].header.extents[number];
            if let Some(fault) = decode(extent, &stored.finish().into_host(), window.host(), check)? {
                return Err(reader.checkers[shard].reject(number, fault));
            }
            Ok((check && extent.checksum.is_some()).then_some((shard, number)))
        }));
    }
    tasks
}

struct Gathered {
    /// The memory of each result, with its position.
    filled: Vec<(usize, Memory)>,
    /// Set if the storage is one plain extent, which was read whole and has passed its checksum.
    passed: Option<Passed>,
}

/// Fills the results of `job` from its storage.
fn gather(reader: &ModelReader, job: RunningJob, check: bool) -> Result<Gathered> {
    let storage = job.storage.finish().into_host();
    let AssemblyJob { assembly: Assembly { spans, held, .. }, tensor, mut outputs, may_replace_memory } = job.job;
    let header = &reader.model.shards[tensor.shard].header;
    let layout = &header.tensors[tensor.tensor];

    let mut passed = None;
    if check
        && let Some(extent) = header.plain_extent(layout)
        && let Some(checksum) = extent.checksum
        && spans == [extent.decoded()]
    {
        if !checksum.matches(&storage) {
            return Err(reader.checkers[tensor.shard].reject(layout.extents.start, Fault::BadChecksum));
        }
        passed = Some((tensor.shard, layout.extents.start));
    }

    // A result that is all of the storage takes the storage over, once the others have been gathered from it.
    let is_whole_storage = |output: &Output| may_replace_memory && output.view.contiguous() == Some(held.clone());
    let takes_storage = outputs.iter().position(is_whole_storage).map(|at| outputs.swap_remove(at).position);
    let mut filled = Vec::new();
    for Output { position, view, mut memory } in outputs {
        match (&mut memory, view.contiguous()) {
            (Memory::Host(buffer), _) => view.gather(&storage, held.start, buffer),
            (_, Some(range)) => memory.write(&storage[(range.start - held.start) as usize..][..memory.len()])?,
            (_, None) => {
                let mut buffer = Buffer::with_len(memory.len() as u64)?;
                view.gather(&storage, held.start, &mut buffer);
                memory.write(&buffer)?;
            }
        }
        filled.push((position, memory));
    }
    if let Some(position) = takes_storage {
        filled.push((position, Memory::Host(storage)));
    }
    Ok(Gathered { filled, passed })
}

//! Runs a [`Driver`] that reads into staging memory of its own, as those for cuFile, mappings and 3FS do.
//!
//! The wanted ranges of each file are cut into *spans* of the size and alignment that the driver takes. Spans are
//! grouped into *batches*, one for each call of the driver. Threads take batches from a shared queue, each with its own
//! *lane*, which is the driver's state and staging memory for one thread. From there the bytes are copied to their
//! tensors. If a file is to be checked, its spans cover whole blocks of the cache, and each is shown to the check
//! first.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::BLOCK_SIZE;
use mega_drivers::{Driver, Error, Result, Staged, StagingLayout};

use crate::base::ranges::{length, merge};
use crate::base::runtime::locked;
use crate::memory::target::{Target, overlaps, scatter};
use crate::memory::upload::GpuUploader;

/// Reading through a gap of up to this many bytes is cheaper than another request.
const LARGEST_GAP: u64 = 256 << 10;

/// What is to be read from one file.
pub(crate) struct FileRead {
    pub file: File,
    pub path: PathBuf,
    /// They are in the order of their offsets, and do not overlap.
    pub targets: Vec<Target>,
    pub check: Option<SpanCheck>,
}

/// Has each block that holds a wanted byte read whole, and shown to `inspect`, which fails if it is wrong.
pub(crate) struct SpanCheck {
    pub file_size: u64,
    /// It gets each span once, from any thread and in any order. A span is whole blocks, or else lies within one.
    pub inspect: Box<Inspect>,
}

type Inspect = dyn Fn(&Range<u64>, Staged<'_>) -> crate::Result<()> + Send + Sync;

/// Why a file was not read.
pub(crate) enum Failure {
    Driver(Error),
    /// Its bytes have failed their check, or could not be checked.
    Check(crate::Error),
}

pub(crate) type FileOutcome = std::result::Result<(), Failure>;

/// A [`DriverPool`] of any driver.
pub(crate) trait AnyDriver: Send + Sync {
    /// Carries out `reads`, and returns how each went. It calls `progress` with the number of bytes that each batch has
    /// delivered. Once `stop` is set it starts no more batches, which is not reported as an error.
    fn read(&self, reads: Vec<FileRead>, stop: &AtomicBool, progress: &(dyn Fn(u64) + Sync)) -> Vec<FileOutcome>;
}

/// A driver and its lanes, which are kept between runs because they are slow to set up.
pub(crate) struct DriverPool<D: Driver> {
    /// It is locked for the whole of a run, so that runs take turns and their staging memory does not add up.
    lanes: Mutex<Vec<D::Lane>>,
    pub driver: D,
    /// For a GPU, this keeps the threads near it.
    uploader: Option<Arc<GpuUploader>>,
}

/// The spans of one file that one call of the driver reads, and the targets that they fill.
struct Batch {
    /// The file's index in the run.
    file: usize,
    spans: Vec<Range<u64>>,
    targets: Vec<Target>,
}

/// One file of a run.
struct OpenFile<F> {
    /// What the driver made of it, or why it could not open it.
    handle: Result<F>,
    check: Option<SpanCheck>,
    /// The first failure in reading it, after which its other batches are skipped.
    failure: OnceLock<Failure>,
}

impl<F> OpenFile<F> {
    /// Checks the `staged` bytes of `span`, and copies them to the `targets` that want them. A failed check is recorded
    /// instead of returned, since the driver is not at fault.
    fn deliver(&self, targets: &mut [Target], span: &Range<u64>, staged: Staged<'_>) -> Result<()> {
        if let Some(check) = &self.check
            && let Err(error) = (check.inspect)(span, staged)
        {
            let _ = self.failure.set(Failure::Check(error));
            return Ok(());
        }
        copy_to_targets(targets, span, staged)
    }

    fn into_outcome(self) -> FileOutcome {
        self.handle.map_err(Failure::Driver)?;
        self.failure.into_inner().map_or(Ok(()), Err)
    }
}

impl<D: Driver> DriverPool<D> {
    pub fn new(driver: D, uploader: Option<Arc<GpuUploader>>) -> Arc<Self> {
        Arc::new(Self { lanes: Mutex::default(), driver, uploader })
    }

    /// Calls `work` for each of `items`, on up to as many threads as the driver has lanes. `work` also gets its
    /// thread's lane, if that has one yet, to pass to [`DriverPool::with_lane`].
    pub(super) fn run_in_parallel<T: Send>(&self, items: Vec<T>, work: impl Fn(&mut Option<D::Lane>, T) + Sync) {
        let mut kept_lanes = locked(&self.lanes);
        let threads = self.driver.shape().lanes.min(items.len());
        let idle_lanes = Mutex::new(std::mem::take(&mut *kept_lanes));
        let queue = Mutex::new(items.into_iter());
        // As a function, it releases the lock before the item is worked on.
        let next_item = || locked(&queue).next();
        let run = || {
            let _near_gpu = self.uploader.as_ref().and_then(|uploader| uploader.run_near_gpu());
            let mut lane = locked(&idle_lanes).pop();
            while let Some(item) = next_item() {
                work(&mut lane, item);
            }
            if let Some(lane) = lane {
                locked(&idle_lanes).push(lane);
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..threads {
                // A thread that cannot be started leaves its share to the others.
                let _ = std::thread::Builder::new().name("mega".into()).spawn_scoped(scope, run);
            }
            run();
        });
        kept_lanes.append(&mut locked(&idle_lanes));
    }

    /// Runs `work` on the lane in `slot`, which is first made if there is none. After a failure the lane is dropped.
    pub(super) fn with_lane(
        &self,
        slot: &mut Option<D::Lane>,
        work: impl FnOnce(&mut D::Lane) -> Result<()>,
    ) -> Result<()> {
        let mut lane = match slot.take() {
            Some(lane) => lane,
            None => self.driver.lane()?,
        };
        work(&mut lane)?;
        *slot = Some(lane);
        Ok(())
    }
}

impl<D: Driver> AnyDriver for DriverPool<D> {
    fn read(&self, reads: Vec<FileRead>, stop: &AtomicBool, progress: &(dyn Fn(u64) + Sync)) -> Vec<FileOutcome> {
        let mut files = Vec::new();
        let mut batches = Vec::new();
        let layout = self.driver.shape();
        for (index, FileRead { file, path, mut targets, check }) in reads.into_iter().enumerate() {
            targets.retain(|target| target.window.len() > 0);
            let spans = match &check {
                Some(check) => spans_of_blocks(&targets, check.file_size, layout),
                None => tight_spans(&targets, layout),
            };
            batches.extend(into_batches(index, &spans, targets, layout));
            files.push(OpenFile { handle: self.driver.open(file, &path), check, failure: OnceLock::new() });
        }
        self.run_in_parallel(batches, |lane, Batch { file, spans, mut targets }| {
            let file = &files[file];
            let Ok(handle) = &file.handle else { return };
            if file.failure.get().is_some() || stop.load(Relaxed) {
                return;
            }
            let mut deliver = |index: usize, staged: Staged<'_>| file.deliver(&mut targets, &spans[index], staged);
            match self.with_lane(lane, |lane| self.driver.read(lane, handle, &spans, &mut deliver)) {
                Ok(()) => progress(targets.iter().map(|target| target.window.len() as u64).sum()),
                Err(error) => drop(file.failure.set(Failure::Driver(error))),
            }
        });
        let outcomes: Vec<_> = files.into_iter().map(OpenFile::into_outcome).collect();
        if outcomes.iter().any(FileOutcome::is_err) {
            // Free the staging memory, which the backend that takes over may need.
            locked(&self.lanes).clear();
        }
        outcomes
    }
}

/// Copies the `staged` bytes of `span` to the targets that want them, and waits until they have arrived.
fn copy_to_targets(targets: &mut [Target], span: &Range<u64>, staged: Staged<'_>) -> Result<()> {
    match staged {
        Staged::Host(bytes) => scatter(targets, span.start, bytes),
        Staged::Device(slice) => {
            let started = overlaps(targets, span.start, length(span) as usize)
                .try_for_each(|(destination, part)| destination.fill(Staged::Device(slice.part(part))));
            // Even after a failure, wait for the copies that were started.
            let finished = slice.gpu().finish_copies();
            started.and(finished)
        }
    }
}

/// Spans that fit `layout`, and cover `targets` and little else. No target may be empty.
fn tight_spans(targets: &[Target], layout: StagingLayout) -> Vec<Range<u64>> {
    let mut spans: Vec<Range<u64>> = Vec::new();
    for target in targets {
        let mut offset = target.offset;
        while offset < target.end() {
            let span = match spans.last_mut() {
                Some(last) if offset <= last.end + LARGEST_GAP && offset < last.start + layout.span => last,
                _ => spans.push_mut(offset / layout.alignment * layout.alignment..offset),
            };
            span.end = target.end().min(span.start + layout.span);
            offset = span.end;
        }
    }
    spans
}

/// Spans that fit `layout`, and cover all of each block that `targets` touch. Each is whole blocks, or lies within one.
fn spans_of_blocks(targets: &[Target], file_size: u64, layout: StagingLayout) -> Vec<Range<u64>> {
    fn cut(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
        range.clone().step_by(step as usize).map(move |start| start..range.end.min(start + step))
    }
    let widen = |target: &Target| {
        target.offset / BLOCK_SIZE * BLOCK_SIZE..target.end().next_multiple_of(BLOCK_SIZE).min(file_size)
    };
    let runs = merge(targets.iter().map(widen).collect(), 0);
    let whole_blocks = (layout.span / BLOCK_SIZE).max(1) * BLOCK_SIZE;
    runs.into_iter().flat_map(|run| cut(run, whole_blocks)).flat_map(|blocks| cut(blocks, layout.span)).collect()
}

/// Groups the `spans` of one file into batches, and gives each its part of the `targets` that they cover.
fn into_batches(file: usize, spans: &[Range<u64>], targets: Vec<Target>, layout: StagingLayout) -> Vec<Batch> {
    let mut unassigned = VecDeque::from(targets);
    let mut batches = Vec::new();
    for spans in spans.chunks(layout.batch) {
        let end = spans[spans.len() - 1].end;
        let mut targets = Vec::new();
        while let Some(mut target) = unassigned.pop_front_if(|target| target.offset < end) {
            if target.end() > end {
                let first_part = target.window.take((end - target.offset) as usize);
                unassigned
                    .push_front(Target { offset: end, window: std::mem::replace(&mut target.window, first_part) });
            }
            targets.push(target);
        }
        batches.push(Batch { file, spans: spans.to_vec(), targets });
    }
    assert!(unassigned.is_empty(), "the spans cover the targets");
    batches
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::host::Buffer;
    use crate::memory::region::Memory;
    use crate::memory::window::PendingMemory;

    #[test]
    fn spans_fit_the_layout_and_cover_each_wanted_byte_once() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..300 {
            let layout =
                StagingLayout { lanes: 1, batch: rng.usize(1..5), span: 4096 * rng.u64(1..20), alignment: 4096 };
            let (mut end, mut wanted, mut targets) = (0, 0, Vec::new());
            for _ in 0..rng.usize(..12) {
                let (offset, size) =
                    (end + [0, 0, 3, 2 * LARGEST_GAP][rng.usize(..4)], rng.u64(..3) * rng.u64(..50_000));
                let window = PendingMemory::new(Memory::Host(Buffer::with_len(size).unwrap())).window();
                targets.push(Target { offset, window });
                (end, wanted) = (offset + size, wanted + size);
            }
            let (mut covered, mut read) = (0, 0);
            targets.retain(|target| target.window.len() > 0);
            let spans = tight_spans(&targets, layout);
            for Batch { spans, mut targets, .. } in into_batches(0, &spans, targets, layout) {
                assert!((1..=layout.batch).contains(&spans.len()));
                for span in spans {
                    let len = length(&span);
                    assert!(span.start % 4096 == 0 && (1..=layout.span).contains(&len) && span.end <= end);
                    covered +=
                        overlaps(&mut targets, span.start, len as usize).map(|(_, part)| part.len()).sum::<usize>();
                    read += len;
                }
            }
            assert_eq!(covered as u64, wanted);
            assert!(read <= wanted + 12 * 4100);
        }
    }

    #[test]
    fn checked_spans_cover_each_wanted_block_once_and_cross_no_boundary_midway() {
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..100 {
            let layout = StagingLayout { lanes: 1, batch: 1, span: 4096 * rng.u64(64..4000), alignment: 4096 };
            let (mut end, mut targets, mut blocks) = (0, Vec::new(), std::collections::BTreeSet::new());
            for _ in 0..rng.usize(1..5) {
                let offset = end + rng.u64(..3) * rng.u64(..2 * BLOCK_SIZE);
                end = offset + rng.u64(1..2 * BLOCK_SIZE);
                let window = PendingMemory::new(Memory::Host(Buffer::with_len(end - offset).unwrap())).window();
                targets.push(Target { offset, window });
                blocks.extend(mega_cache::blocks_of(&(offset..end)));
            }
            let size = end + rng.u64(..2) * rng.u64(..2 * BLOCK_SIZE);
            let spans = spans_of_blocks(&targets, size, layout);
            for span in &spans {
                assert!(span.start % 4096 == 0 && (1..=layout.span).contains(&length(span)));
                let is_whole_blocks = span.start % BLOCK_SIZE == 0 && (span.end % BLOCK_SIZE == 0 || span.end == size);
                assert!(is_whole_blocks || mega_cache::blocks_of(span).len() == 1, "{span:?}");
            }
            assert!(spans.is_sorted_by(|first, next| first.end <= next.start));
            let wanted = blocks.into_iter().map(|block| mega_cache::block_range(size, block)).collect();
            assert_eq!(merge(spans, 0), merge(wanted, 0));
        }
    }
}

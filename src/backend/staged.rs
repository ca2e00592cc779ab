//! Runs a [`Driver`] that reads into staging memory of its own, as those for cuFile, mappings and 3FS do.
//!
//! The wanted ranges of each file are cut into *spans* of the size and alignment that the driver takes. Spans are
//! grouped into *batches*, one for each call of the driver. Threads take batches from a shared queue, each with its own
//! *lane*, which is the driver's state and staging memory for one thread. From there the bytes are copied to their
//! tensors.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_drivers::{Driver, Error, Result, Staged, StagingLayout};

use crate::base::ranges::length;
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
}

/// A [`DriverPool`] of any driver.
pub(crate) trait AnyDriver: Send + Sync {
    /// Carries out `reads`, and returns how each went. It calls `progress` with the number of bytes that each batch has
    /// delivered. Once `stop` is set it starts no more batches, which is not reported as an error.
    fn read(&self, reads: Vec<FileRead>, stop: &AtomicBool, progress: &(dyn Fn(u64) + Sync)) -> Vec<Result<()>>;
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
    /// The first error in reading it, after which its other batches are skipped.
    error: OnceLock<Error>,
}

impl<F> OpenFile<F> {
    fn into_outcome(self) -> Result<()> {
        self.handle?;
        self.error.into_inner().map_or(Ok(()), Err)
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
    fn read(&self, reads: Vec<FileRead>, stop: &AtomicBool, progress: &(dyn Fn(u64) + Sync)) -> Vec<Result<()>> {
        let mut files = Vec::new();
        let mut batches = Vec::new();
        for (index, FileRead { file, path, targets }) in reads.into_iter().enumerate() {
            files.push(OpenFile { handle: self.driver.open(file, &path), error: OnceLock::new() });
            batches.extend(plan_batches(index, targets, self.driver.shape()));
        }
        self.run_in_parallel(batches, |lane, Batch { file, spans, mut targets }| {
            let file = &files[file];
            let Ok(handle) = &file.handle else { return };
            if file.error.get().is_some() || stop.load(Relaxed) {
                return;
            }
            let mut deliver = |index: usize, staged: Staged<'_>| copy_to_targets(&mut targets, &spans[index], staged);
            match self.with_lane(lane, |lane| self.driver.read(lane, handle, &spans, &mut deliver)) {
                Ok(()) => progress(targets.iter().map(|target| target.window.len() as u64).sum()),
                Err(error) => drop(file.error.set(error)),
            }
        });
        let outcomes: Vec<_> = files.into_iter().map(OpenFile::into_outcome).collect();
        if outcomes.iter().any(Result::is_err) {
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

/// Covers the `targets` of one file with spans that fit `layout`, in batches. A target that does not fit in one span is
/// split.
fn plan_batches(file: usize, targets: Vec<Target>, layout: StagingLayout) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    for Target { mut offset, mut window } in targets {
        while window.len() > 0 {
            let last_span = batches.last().and_then(|batch| batch.spans.last());
            let extends_last_span =
                last_span.is_some_and(|span| offset <= span.end + LARGEST_GAP && offset < span.start + layout.span);
            if !extends_last_span && batches.last().is_none_or(|batch| batch.spans.len() == layout.batch) {
                batches.push(Batch { file, spans: Vec::new(), targets: Vec::new() });
            }
            let batch = batches.last_mut().expect("one was there or was just added");
            if !extends_last_span {
                batch.spans.push(offset / layout.alignment * layout.alignment..offset);
            }
            let span = batch.spans.last_mut().expect("one was there or was just added");
            let len = (span.start + layout.span - offset).min(window.len() as u64);
            batch.targets.push(Target { offset, window: window.take(len as usize) });
            offset += len;
            span.end = offset;
        }
    }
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
            for Batch { spans, mut targets, .. } in plan_batches(0, targets, layout) {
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
}

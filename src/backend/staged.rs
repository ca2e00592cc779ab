//! Runs a [`Driver`]: cuts what is wanted of whole files into aligned spans, and places tensors from its staging memory.

use std::fs::File;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_drivers::{Driver, Error, Result, Shape, Staged};

use crate::base::ranges::length;
use crate::base::runtime::locked;
use crate::memory::target::{Target, overlaps, scatter};
use crate::memory::upload::Uplink;

/// Reading past a gap this small is cheaper than another request.
const LARGEST_GAP: u64 = 256 << 10;

/// What is wanted of one file.
pub(crate) struct Order {
    pub file: File,
    pub path: PathBuf,
    /// In file order, and apart.
    pub targets: Vec<Target>,
}

/// A driver of any type.
pub(crate) trait Engine: Send + Sync {
    /// Returns how each order went. `count` is told of bytes as they arrive. After `stop`, nothing more is started.
    fn read(&self, orders: Vec<Order>, stop: &AtomicBool, count: &(dyn Fn(u64) + Sync)) -> Vec<Result<()>>;
}

/// A driver and its lanes, which are kept because they are slow to set up.
pub(crate) struct Pool<D: Driver> {
    /// Locked for the whole of a run, so that runs take turns and share one staging area.
    lanes: Mutex<Vec<D::Lane>>,
    pub driver: D,
    uplink: Option<Arc<Uplink>>,
}

/// Spans of one file, which one call can take.
struct Batch {
    order: usize,
    spans: Vec<Range<u64>>,
    targets: Vec<Target>,
}

impl<D: Driver> Pool<D> {
    pub fn new(driver: D, uplink: Option<Arc<Uplink>>) -> Arc<Self> {
        Arc::new(Self { lanes: Mutex::default(), driver, uplink })
    }

    /// Gives each of `items` to `work` on some thread, with that thread's place for a lane.
    pub fn share<T: Send>(&self, items: Vec<T>, work: impl Fn(&mut Option<D::Lane>, T) + Sync) {
        let (mut kept, threads) = (locked(&self.lanes), self.driver.shape().lanes.min(items.len()));
        let (idle, items) = (Mutex::new(std::mem::take(&mut *kept)), Mutex::new(items.into_iter()));
        let run = || {
            let _near = self.uplink.as_ref().and_then(|uplink| uplink.go_near());
            let (mut lane, next) = (locked(&idle).pop(), || locked(&items).next());
            std::iter::from_fn(next).for_each(|item| work(&mut lane, item));
            locked(&idle).extend(lane);
        };
        std::thread::scope(|scope| {
            // A thread that cannot be started leaves its share to the others.
            (1..threads).for_each(|_| drop(std::thread::Builder::new().name("mega".into()).spawn_scoped(scope, run)));
            run();
        });
        kept.append(&mut locked(&idle));
    }

    /// Runs `work` on the lane in `place`, which is made if need be, and is not kept after a failure.
    pub fn on_lane(&self, place: &mut Option<D::Lane>, work: impl FnOnce(&mut D::Lane) -> Result<()>) -> Result<()> {
        let mut lane = place.take().map_or_else(|| self.driver.lane(), Ok)?;
        work(&mut lane).map(|()| *place = Some(lane))
    }
}

impl<D: Driver> Engine for Pool<D> {
    fn read(&self, orders: Vec<Order>, stop: &AtomicBool, count: &(dyn Fn(u64) + Sync)) -> Vec<Result<()>> {
        let (mut files, mut batches) = (Vec::new(), Vec::new());
        for (order, Order { file, path, targets }) in orders.into_iter().enumerate() {
            files.push((self.driver.open(file, &path), OnceLock::<Error>::new()));
            batches.extend(cut(order, targets, self.driver.shape()));
        }
        self.share(batches, |lane, Batch { order, spans, mut targets }| {
            let (Ok(file), failure) = &files[order] else { return };
            if failure.get().is_none() && !stop.load(Relaxed) {
                let mut place = |number: usize, staged: Staged<'_>| place(&mut targets, &spans[number], staged);
                match self.on_lane(lane, |lane| self.driver.read(lane, file, &spans, &mut place)) {
                    Ok(()) => count(targets.iter().map(|target| target.window.len() as u64).sum()),
                    Err(error) => drop(failure.set(error)),
                }
            }
        });
        let outcomes = files.into_iter().map(|(file, failure)| file.and(failure.into_inner().map_or(Ok(()), Err)));
        let outcomes: Vec<_> = outcomes.collect();
        if outcomes.iter().any(Result::is_err) {
            // Whatever takes over may need the memory.
            locked(&self.lanes).clear();
        }
        outcomes
    }
}

fn place(targets: &mut [Target], span: &Range<u64>, staged: Staged<'_>) -> Result<()> {
    match staged {
        Staged::Host(bytes) => scatter(targets, span.start, bytes),
        Staged::Device(slice) => overlaps(targets, span.start, length(span) as usize)
            .try_for_each(|(room, part)| room.fill(Staged::Device(slice.part(part))))
            .and(slice.gpu().finish_copies()),
    }
}

fn cut(order: usize, targets: Vec<Target>, shape: Shape) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    for Target { mut offset, mut window } in targets {
        while window.len() > 0 {
            let fits = |span: &Range<u64>| offset <= span.end + LARGEST_GAP && offset < span.start + shape.span;
            let extends = batches.last().and_then(|batch| batch.spans.last()).is_some_and(fits);
            if !extends && batches.last().is_none_or(|batch| batch.spans.len() == shape.batch) {
                batches.push(Batch { order, spans: Vec::new(), targets: Vec::new() });
            }
            let Batch { spans, targets, .. } = batches.last_mut().expect("one was there or was just added");
            let start = spans.pop_if(|_| extends).map_or(offset / shape.alignment * shape.alignment, |span| span.start);
            let len = (start + shape.span - offset).min(window.len() as u64);
            targets.push(Target { offset, window: window.take(len as usize) });
            offset += len;
            spans.push(start..offset);
        }
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::host::Buffer;
    use crate::memory::region::{Filling, Memory};

    #[test]
    fn spans_fit_the_shape_and_cover_each_wanted_byte_once() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..300 {
            let shape = Shape { lanes: 1, batch: rng.usize(1..5), span: 4096 * rng.u64(1..20), alignment: 4096 };
            let (mut end, mut wanted, mut targets) = (0, 0, Vec::new());
            for _ in 0..rng.usize(..12) {
                let (offset, size) =
                    (end + [0, 0, 3, 2 * LARGEST_GAP][rng.usize(..4)], rng.u64(..3) * rng.u64(..50_000));
                let window = Filling::new(Memory::Host(Buffer::with_len(size).unwrap())).window();
                targets.push(Target { offset, window });
                (end, wanted) = (offset + size, wanted + size);
            }
            let (mut covered, mut read) = (0, 0);
            for Batch { spans, mut targets, .. } in cut(0, targets, shape) {
                assert!((1..=shape.batch).contains(&spans.len()));
                for span in spans {
                    let len = length(&span);
                    assert!(span.start % 4096 == 0 && (1..=shape.span).contains(&len) && span.end <= end);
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

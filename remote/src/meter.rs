//! Counting and timing one kind of operation, such as requests or disk writes.
//!
//! A meter takes no lock, unless it also keeps each single operation for a trace.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::util::locked;

/// How many low bits of [`Meter::busy`] count microseconds. That is enough for 200 days of work.
const CLOCK_BITS: u32 = 44;
const CLOCK: u64 = (1 << CLOCK_BITS) - 1;
/// The most operations that are kept for a trace. At 256 KiB each, this covers 250 GB.
const MOST_SPANS: usize = 1 << 20;

/// The totals of one kind of operation.
#[derive(Debug)]
pub struct Meter {
    began: Instant,
    operations: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
    /// The operations' durations added up, in microseconds.
    work: AtomicU64,
    /// Two numbers in one, so that they change together. The high bits count the operations under way. The low bits add
    /// up the periods in which there was at least one: a period's start is subtracted, and its end is added.
    busy: AtomicU64,
    spans: Option<Mutex<Vec<Span>>>,
    observer: Option<Box<dyn Observer>>,
}

/// Is told of each operation as it happens, as a profiler wants to be.
pub trait Observer: std::fmt::Debug + Send + Sync {
    /// An operation starts, which may have a `label`. Returns an id for it.
    fn start(&self, label: Option<&str>) -> u64;

    /// The operation `id` has ended, perhaps on another thread.
    fn end(&self, id: u64);
}

/// A meter's totals at one time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    /// How many operations have been started.
    pub operations: u64,
    /// How many bytes they have moved.
    pub bytes: u64,
    /// How many of them have failed.
    pub errors: u64,
    /// The time during which at least one was under way.
    pub busy: Duration,
    /// The sum of their durations.
    pub work: Duration,
}

/// One operation that has ended.
#[derive(Clone, Debug)]
pub struct Span {
    /// When it started, in microseconds since the meter began.
    pub start: u64,
    /// When it ended, in microseconds since the meter began.
    pub end: u64,
    /// What it was about, where that is known.
    pub label: Option<Box<str>>,
}

/// An operation that is under way. It ends when this is dropped.
#[derive(Debug)]
pub struct Operation {
    meter: Arc<Meter>,
    start: u64,
    label: Option<Box<str>>,
    /// What the meter's observer calls it.
    id: Option<u64>,
}

impl Meter {
    /// A meter whose times count from `began`. With `keeps_spans`, it keeps each operation for [`Meter::spans`].
    pub fn new(began: Instant, keeps_spans: bool) -> Arc<Self> {
        Self::observed(began, keeps_spans, None)
    }

    /// A [new](Self::new) meter that tells `observer` of each operation.
    pub fn observed(began: Instant, keeps_spans: bool, observer: Option<Box<dyn Observer>>) -> Arc<Self> {
        let (operations, bytes, errors, work, busy) = Default::default();
        Arc::new(Self {
            began,
            operations,
            bytes,
            errors,
            work,
            busy,
            spans: keeps_spans.then(Mutex::default),
            observer,
        })
    }

    fn now(&self) -> u64 {
        self.began.elapsed().as_micros() as u64
    }

    /// Counts one more or one fewer operation as under way, and returns the time.
    fn count_under_way(&self, is_start: bool) -> u64 {
        let mut now = 0;
        let _ = self.busy.fetch_update(Relaxed, Relaxed, |state| {
            now = self.now();
            let (count, clock) = match (state >> CLOCK_BITS, is_start) {
                (0, true) => (1, state.wrapping_sub(now)),
                (1, false) => (0, state.wrapping_add(now)),
                (count, true) => (count + 1, state),
                (count, false) => (count - 1, state),
            };
            Some(count << CLOCK_BITS | clock & CLOCK)
        });
        now
    }

    /// Starts an operation on `bytes`.
    pub fn start(self: &Arc<Self>, bytes: u64) -> Operation {
        self.add_bytes(bytes);
        self.begin(None)
    }

    /// Starts an operation that a trace shows as `label`.
    pub fn start_named(self: &Arc<Self>, label: &str) -> Operation {
        self.begin(Some(label))
    }

    fn begin(self: &Arc<Self>, label: Option<&str>) -> Operation {
        self.operations.fetch_add(1, Relaxed);
        let id = self.observer.as_ref().map(|observer| observer.start(label));
        let label = label.filter(|_| self.spans.is_some()).map(Into::into);
        Operation { meter: self.clone(), start: self.count_under_way(true), label, id }
    }

    /// Runs `work` as an operation on `bytes`.
    pub fn time<T>(self: &Arc<Self>, bytes: usize, work: impl FnOnce() -> T) -> T {
        let _operation = self.start(bytes as u64);
        work()
    }

    /// Runs `work` as an operation. It counts `bytes` if that succeeds, and an error if not.
    pub fn attempt<T, E>(self: &Arc<Self>, bytes: usize, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        self.time(0, work).inspect(|_| self.add_bytes(bytes as u64)).inspect_err(|_| self.add_error())
    }

    /// Counts bytes that were not known when their operation started.
    pub fn add_bytes(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    /// Counts a failure.
    pub fn add_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    /// The totals so far.
    pub fn read(&self) -> Reading {
        let state = self.busy.load(Relaxed);
        let is_idle = state >> CLOCK_BITS == 0;
        // A period that has not ended counts up to now.
        let busy = CLOCK & if is_idle { state } else { state.wrapping_add(self.now()) };
        Reading {
            operations: self.operations.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            errors: self.errors.load(Relaxed),
            busy: Duration::from_micros(busy),
            work: Duration::from_micros(self.work.load(Relaxed)),
        }
    }

    /// The first million operations that have ended, if the meter keeps them.
    pub fn spans(&self) -> Vec<Span> {
        self.spans.as_ref().map(|spans| locked(spans).clone()).unwrap_or_default()
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let start = self.start;
        let end = self.meter.count_under_way(false);
        self.meter.work.fetch_add(end - start, Relaxed);
        if let Some((observer, id)) = self.meter.observer.as_ref().zip(self.id) {
            observer.end(id);
        }
        if let Some(spans) = &self.meter.spans {
            let mut spans = locked(spans);
            if spans.len() < MOST_SPANS {
                spans.push(Span { start, end, label: self.label.take() });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_time_counts_overlaps_once_and_gaps_not_at_all() {
        let (meter, pause) = (Meter::new(Instant::now(), true), || std::thread::sleep(Duration::from_millis(2)));
        meter.time(1, || meter.time(2, pause));
        pause();
        assert!(meter.attempt(4, || Err::<(), _>(()).inspect_err(|()| pause())).is_err());
        let lengths: Vec<_> = meter.spans().iter().map(|span| Duration::from_micros(span.end - span.start)).collect();
        let Reading { operations, bytes, errors, busy, work } = meter.read();
        assert_eq!((operations, bytes, errors), (3, 3, 1));
        assert_eq!((busy, work), (lengths[1] + lengths[2], lengths.iter().sum()));
    }
}

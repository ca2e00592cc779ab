//! Counting and timing one kind of operation. It takes no lock, unless it keeps each operation for a trace.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::locked;

/// The low bits of [`Meter::busy`] that count microseconds, which lasts for 200 days of work.
const CLOCK_BITS: u32 = 44;
const CLOCK: u64 = (1 << CLOCK_BITS) - 1;
/// At a piece of 256 KiB each, this covers 250 GB.
const MOST_SPANS: usize = 1 << 20;

/// The totals of one kind of operation.
#[derive(Debug)]
pub struct Meter {
    began: Instant,
    operations: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
    /// Microseconds, summed over operations.
    work: AtomicU64,
    /// How many are under way, above the ends of the busy stretches less their starts.
    busy: AtomicU64,
    spans: Option<Mutex<Vec<Span>>>,
}

/// What a meter shows.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    /// How many have been started.
    pub operations: u64,
    /// What they moved.
    pub bytes: u64,
    /// How many failed.
    pub errors: u64,
    /// The time during which at least one was under way.
    pub busy: Duration,
    /// The sum of their times.
    pub work: Duration,
}

/// One operation that has ended.
#[derive(Clone, Debug)]
pub struct Span {
    /// In microseconds since the meter began.
    pub start: u64,
    /// The same.
    pub end: u64,
    /// What it was about, where that is known.
    pub label: Option<Box<str>>,
}

/// One that is under way, until this is dropped.
#[derive(Debug)]
pub struct Operation {
    meter: Arc<Meter>,
    start: u64,
    label: Option<Box<str>>,
}

impl Meter {
    /// Its times count from `began`.
    pub fn new(began: Instant, keeps_spans: bool) -> Arc<Self> {
        let (operations, bytes, errors, work, busy) = Default::default();
        Arc::new(Self { began, operations, bytes, errors, work, busy, spans: keeps_spans.then(Mutex::default) })
    }

    fn now(&self) -> u64 {
        self.began.elapsed().as_micros() as u64
    }

    /// Counts one more or one fewer as under way, and returns the time.
    fn turn(&self, is_start: bool) -> u64 {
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
        self.operations.fetch_add(1, Relaxed);
        self.add_bytes(bytes);
        Operation { meter: self.clone(), start: self.turn(true), label: None }
    }

    /// Starts one that a trace shows as `label`.
    pub fn start_named(self: &Arc<Self>, label: &str) -> Operation {
        let mut operation = self.start(0);
        operation.label = self.spans.as_ref().map(|_| label.into());
        operation
    }

    /// Runs `work` as an operation on `bytes`.
    pub fn time<T>(self: &Arc<Self>, bytes: usize, work: impl FnOnce() -> T) -> T {
        let _operation = self.start(bytes as u64);
        work()
    }

    /// The same, for work that can fail.
    pub fn attempt<T, E>(self: &Arc<Self>, bytes: usize, work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
        self.time(0, work).inspect(|_| self.add_bytes(bytes as u64)).inspect_err(|_| self.add_error())
    }

    /// For bytes that are not known at the start.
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
        let busy = if state >> CLOCK_BITS == 0 { state } else { state.wrapping_add(self.now()) } & CLOCK;
        Reading {
            operations: self.operations.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            errors: self.errors.load(Relaxed),
            busy: Duration::from_micros(busy),
            work: Duration::from_micros(self.work.load(Relaxed)),
        }
    }

    /// The first million operations to end, if it keeps them.
    pub fn spans(&self) -> Vec<Span> {
        self.spans.as_ref().map(|spans| locked(spans).clone()).unwrap_or_default()
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        let (start, end) = (self.start, self.meter.turn(false));
        self.meter.work.fetch_add(end - start, Relaxed);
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

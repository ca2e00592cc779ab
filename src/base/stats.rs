//! What a loader has done and where its time went: totals for each stage, and the stage that was the bottleneck.
//!
//! Work adds to the [`Meters`] as it runs, and [`Stats`] is a reading of them.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use mega_remote::{Meter, Reading};
use serde::Serialize;

use super::{os, profiler, trace};
use crate::Result;

/// If local work takes more than this share of the cores' time during a download, that work is the bottleneck.
const SATURATED: f64 = 0.6;
/// The same is true if one local stage is busy for more than this share of the download.
const NEARLY_ALWAYS: f64 = 0.9;

/// What a [`Loader`](crate::Loader) has done since it was made.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes of files received from stores.
    pub bytes_fetched: u64,
    /// Bytes that were wanted and that the cache had.
    pub bytes_from_cache: u64,
    /// Bytes that did not have to be fetched, because patches or packs stood in for them.
    pub bytes_saved: u64,
    /// Requests sent, redirects and retries included.
    pub requests: u64,
    /// Requests that were sent again.
    pub retries: u64,
    /// Time since the loader was made.
    pub seconds: f64,
    /// What the caller asked for, and the bytes that it got. A load is an open and a read.
    pub calls: Activity,
    /// Requests, each from its start to the end of its reply.
    pub network: Activity,
    /// Reads of local files and the cache, from the disk or the page cache.
    pub disk_reads: Activity,
    /// Writes to the cache, including the time to compute their CRCs and to wait for the disk.
    pub disk_writes: Activity,
    /// Checks of CRCs and hashes.
    pub hashing: Activity,
    /// Decoding of patches and packs.
    pub decoding: Activity,
    /// Copies into tensors, on the host or to a GPU.
    pub copies: Activity,
    /// The stage that was the bottleneck. `None` if no work was done.
    pub limit: Option<Stage>,
}

/// Operations of one kind.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Activity {
    /// How many.
    pub operations: u64,
    /// The bytes that they moved.
    pub bytes: u64,
    /// How many failed, whether or not a retry made up for it.
    pub errors: u64,
    /// The time during which at least one was under way.
    pub busy_seconds: f64,
    /// `bytes` divided by `busy_seconds`.
    pub busy_bandwidth: f64,
    /// The sum of their durations, in which operations that overlap each count in full.
    pub work_seconds: f64,
}

/// A step on the way from a store to a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stage {
    /// See [`Stats::network`].
    Network,
    /// See [`Stats::disk_reads`].
    DiskReads,
    /// See [`Stats::disk_writes`].
    DiskWrites,
    /// See [`Stats::hashing`].
    Hashing,
    /// See [`Stats::decoding`].
    Decoding,
    /// See [`Stats::copies`].
    Copies,
}

impl From<Reading> for Activity {
    fn from(Reading { operations, bytes, errors, busy, work }: Reading) -> Self {
        let busy_bandwidth = if busy.is_zero() { 0.0 } else { (bytes as f64 / busy.as_secs_f64()).round() };
        Self {
            operations,
            bytes,
            errors,
            busy_seconds: busy.as_secs_f64(),
            busy_bandwidth,
            work_seconds: work.as_secs_f64(),
        }
    }
}

impl Stats {
    /// The operations of `stage`.
    pub fn of(&self, stage: Stage) -> Activity {
        match stage {
            Stage::Network => self.network,
            Stage::DiskReads => self.disk_reads,
            Stage::DiskWrites => self.disk_writes,
            Stage::Hashing => self.hashing,
            Stage::Decoding => self.decoding,
            Stage::Copies => self.copies,
        }
    }

    /// Fills in [`Stats::limit`].
    pub(crate) fn with_limit(self) -> Self {
        Self { limit: self.bottleneck(os::cores()), ..self }
    }

    /// A request stays open while its bytes are worked on, so the network is busy throughout any download. It is the
    /// bottleneck only if the local work left the cores time to spare, and no local stage was busy nearly as long.
    fn bottleneck(&self, cores: usize) -> Option<Stage> {
        let local = [Stage::DiskReads, Stage::DiskWrites, Stage::Hashing, Stage::Decoding, Stage::Copies];
        let work = |stage: &Stage| self.of(*stage).work_seconds;
        let download = self.network.busy_seconds;
        let cores_had_time = local.iter().map(work).sum::<f64>() < SATURATED * download * cores as f64;
        let stages_kept_up = local.iter().all(|stage| self.of(*stage).busy_seconds < NEARLY_ALWAYS * download);
        if cores_had_time && stages_kept_up {
            return Some(Stage::Network);
        }
        local.into_iter().filter(|stage| work(stage) > 0.0).max_by(|a, b| work(a).total_cmp(&work(b)))
    }
}

/// A meter for each [`Activity`] in [`Stats`].
#[derive(Clone)]
pub(crate) struct Meters {
    pub calls: Arc<Meter>,
    pub network: Arc<Meter>,
    pub disk_reads: Arc<Meter>,
    pub disk_writes: Arc<Meter>,
    pub hashing: Arc<Meter>,
    pub decoding: Arc<Meter>,
    pub copies: Arc<Meter>,
}

impl Meters {
    /// Meters that count time from `began`. With `is_traced`, they also keep the times of each operation.
    pub fn new(began: Instant, is_traced: bool) -> Arc<Self> {
        let meter = |stage| Meter::observed(began, is_traced, profiler::observer(stage));
        Arc::new(Self {
            calls: meter("calls"),
            network: meter("network"),
            disk_reads: meter("disk reads"),
            disk_writes: meter("disk writes"),
            hashing: meter("hashing"),
            decoding: meter("decoding"),
            copies: meter("copies"),
        })
    }

    /// Counts `work` as one call with this `name`, which lasts from now until the result is ready or dropped.
    pub fn call<T, F: Future<Output = Result<T>>>(
        &self,
        name: &str,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let calls = self.calls.clone();
        let operation = self.calls.start_named(name);
        async move {
            let _operation = operation;
            work.await.inspect_err(|_| calls.add_error())
        }
    }

    /// Writes the timeline of all meters in Chrome's trace format.
    pub fn write_trace(&self, to: &mut impl Write) -> io::Result<()> {
        let stages = [
            ("calls", &*self.calls),
            ("network", &*self.network),
            ("disk reads", &*self.disk_reads),
            ("disk writes", &*self.disk_writes),
            ("hashing", &*self.hashing),
            ("decoding", &*self.decoding),
            ("copies", &*self.copies),
        ];
        trace::write(&stages, to)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn activity(busy_seconds: f64, work_seconds: f64) -> Activity {
        Activity { operations: 1, bytes: 0, errors: 0, busy_seconds, busy_bandwidth: 0.0, work_seconds }
    }

    fn stats(network: Activity, hashing: Activity) -> Stats {
        let idle = activity(0.0, 0.0);
        Stats {
            bytes_fetched: 0,
            bytes_from_cache: 0,
            bytes_saved: 0,
            requests: 0,
            retries: 0,
            seconds: 10.0,
            calls: idle,
            network,
            disk_reads: idle,
            disk_writes: idle,
            hashing,
            decoding: idle,
            copies: idle,
            limit: None,
        }
    }

    #[test]
    fn the_network_is_the_bottleneck_only_while_local_work_keeps_up() {
        let download = activity(10.0, 80.0);
        assert_eq!(stats(download, activity(5.0, 15.0)).bottleneck(8), Some(Stage::Network));
        assert_eq!(stats(download, activity(5.0, 15.0)).bottleneck(2), Some(Stage::Hashing));
        assert_eq!(stats(download, activity(9.5, 9.5)).bottleneck(8), Some(Stage::Hashing));
        assert_eq!(stats(activity(0.0, 0.0), activity(0.0, 0.0)).bottleneck(8), None);
    }
}

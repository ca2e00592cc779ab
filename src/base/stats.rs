//! What a loader has done and where its time went: totals, the stage that was the limit, and a timeline.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::Instant;

use mega_remote::{Meter, Reading, Span};
use serde::Serialize;
use serde_json::json;

use super::os;
use crate::Result;

/// Past this share of the cores' time, the work on what arrives is what holds a download back.
const SATURATED: f64 = 0.6;

/// What a [`Loader`](crate::Loader) has done since it was made.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes of files received from stores.
    pub bytes_fetched: u64,
    /// Bytes that were wanted and that the cache had.
    pub bytes_from_cache: u64,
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
    /// Writes to the cache, with the making of their CRCs, and waits for the disk.
    pub disk_writes: Activity,
    /// Checks of CRCs and hashes.
    pub hashing: Activity,
    /// Copies into tensors, on the host or to a GPU.
    pub copies: Activity,
    /// What held the work back, if there was any.
    pub limit: Option<Stage>,
}

/// Operations of one kind.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Activity {
    /// How many.
    pub operations: u64,
    /// What they moved.
    pub bytes: u64,
    /// How many failed, whether or not a retry made up for it.
    pub errors: u64,
    /// The time during which at least one was under way.
    pub busy_seconds: f64,
    /// Bytes for each second of that.
    pub busy_bandwidth: f64,
    /// The sum of their times.
    pub work_seconds: f64,
}

/// A step on the way of the bytes.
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
            Stage::Copies => self.copies,
        }
    }

    /// A request stays open while its bytes are worked on, so the network is busy throughout any download. It is the
    /// limit only if that work left the cores room, and took no longer.
    pub(crate) fn with_limit(self) -> Self {
        let local = [Stage::DiskReads, Stage::DiskWrites, Stage::Hashing, Stage::Copies];
        let (work, waited) = (|stage: &Stage| self.of(*stage).work_seconds, self.network.busy_seconds);
        let has_room = local.iter().map(work).sum::<f64>() < SATURATED * waited * os::cores() as f64;
        let is_network = has_room && local.iter().all(|stage| self.of(*stage).busy_seconds < 0.9 * waited);
        let heaviest = local.into_iter().filter(|stage| work(stage) > 0.0).max_by(|a, b| work(a).total_cmp(&work(b)));
        Self { limit: if is_network { Some(Stage::Network) } else { heaviest }, ..self }
    }
}

#[derive(Clone)]
pub(crate) struct Meters {
    pub calls: Arc<Meter>,
    pub network: Arc<Meter>,
    pub disk_reads: Arc<Meter>,
    pub disk_writes: Arc<Meter>,
    pub hashing: Arc<Meter>,
    pub copies: Arc<Meter>,
}

impl Meters {
    pub fn new(began: Instant, is_traced: bool) -> Arc<Self> {
        let [calls, network, disk_reads, disk_writes, hashing, copies] = [(); 6].map(|()| Meter::new(began, is_traced));
        Arc::new(Self { calls, network, disk_reads, disk_writes, hashing, copies })
    }

    /// Counts `work` as one call.
    pub fn call<T, F: Future<Output = Result<T>>>(
        &self,
        name: &str,
        work: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (calls, operation) = (self.calls.clone(), self.calls.start_named(name));
        async move {
            let _operation = operation;
            work.await.inspect_err(|_| calls.add_error())
        }
    }

    /// In Chrome's trace format, which Perfetto opens. Each stage is a process, with a track for each operation that was
    /// under way at once.
    pub fn write_trace(&self, to: &mut impl Write) -> io::Result<()> {
        let Self { calls, network, disk_reads, disk_writes, hashing, copies } = self;
        let stages = ["calls", "network", "disk reads", "disk writes", "hashing", "copies"];
        write!(to, r#"{{"traceEvents":["#)?;
        for ((stage, meter), pid) in
            stages.into_iter().zip([calls, network, disk_reads, disk_writes, hashing, copies]).zip(1..)
        {
            let name = json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": stage}});
            write!(to, "{}\n{name}", if pid == 1 { "" } else { "," })?;
            let (mut spans, mut tracks) = (meter.spans(), BinaryHeap::<Reverse<(u64, usize)>>::new());
            spans.sort_by_key(|span| span.start);
            for Span { start, end, label } in spans {
                let is_free = tracks.peek().is_some_and(|Reverse((until, _))| *until <= start);
                let track = is_free.then(|| tracks.pop()).flatten().map_or(tracks.len(), |Reverse((_, track))| track);
                tracks.push(Reverse((end, track)));
                // Perfetto takes a thread's id to be unique among all processes.
                let (name, tid, length) =
                    (json!(label.as_deref().unwrap_or(stage)), pid * 100_000 + track, end - start);
                write!(
                    to,
                    r#",{}{{"ph":"X","name":{name},"pid":{pid},"tid":{tid},"ts":{start},"dur":{length}}}"#,
                    '\n'
                )?;
            }
        }
        writeln!(to, "\n]}}")
    }
}

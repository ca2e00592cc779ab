//! What a loader and its models share: settings, the cache, the client, and what they report.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mega_cache::{Cache, Counts, Hold, ModelId};
use mega_remote::{Client, Meter, Settings};

use crate::backends::destination::Destination;
use crate::read_log::ReadLog;
use crate::runtime::{Process, Task, blocking, locked};
use crate::stats::Meters;
use crate::{Device, Error, Options, Result, Stats, os};

/// Enough to fill 100 Gbit/s at the 50 MB/s of a poor connection to S3.
const MOST_REQUESTS: usize = 256;
/// What one connection's receive buffers can grow to.
const BYTES_PER_REQUEST: u64 = 1 << 20;

const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// How far a [`Loader`](crate::Loader) is.
///
/// While there is a `phase`, the numbers are that phase's alone, and start from zero with it. Otherwise they cover all
/// that the loader has been asked for, and never fall.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes dealt with.
    pub done: u64,
    /// Bytes known to be needed.
    pub total: u64,
    /// The step that a push, or the writing of a manifest, is at.
    pub phase: Option<Phase>,
}

/// A step of work that goes over its bytes more than once. It displays as one word in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Reading files to work out their checksums.
    Hashing,
    /// Reading the destination's files, to see whether they are what they should be.
    Comparing,
    /// Uploading or copying files.
    Sending,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Hashing => "hashing",
            Self::Comparing => "comparing",
            Self::Sending => "sending",
        })
    }
}

/// Ends the last phase when it is dropped.
pub(crate) struct PhasedWork<'a>(&'a Context);

impl Drop for PhasedWork<'_> {
    fn drop(&mut self) {
        *locked(&self.0.phase_start) = None;
    }
}

pub(crate) struct Context {
    pub options: Options,
    /// Half is for connections, half for buffers of disk reads.
    pub budget: u64,
    pub cache: Cache,
    pub client: Client,
    pub process: &'static Process,
    pub meters: Arc<Meters>,
    /// See [`Context::tentative`].
    pub is_tentative: bool,
    /// The store that was last found to be down, and when.
    pub outage: Mutex<Option<(String, Instant)>>,
    pub from_cache: AtomicU64,
    /// Damaged blocks that have been fetched again, and that the cache's counters lack.
    pub repairs: AtomicU64,
    pub done: AtomicU64,
    pub total: AtomicU64,
    /// The current phase, with `done` and `total` as they were when it began.
    phase_start: Mutex<Option<Progress>>,
    pub reads: Mutex<ReadLog>,
    /// The bytes from the cache and from stores that its counters have.
    reported: Mutex<[u64; 2]>,
    destinations: tokio::sync::Mutex<HashMap<Device, Arc<Destination>>>,
    began: Instant,
    warnings: Mutex<Warnings>,
}

#[derive(Default)]
struct Warnings {
    topics: HashSet<String>,
    /// Each with its topic.
    unread: Vec<(String, String)>,
    announcements: Vec<String>,
}

impl Context {
    pub fn new(options: Options) -> Result<Self> {
        let budget = options.resolved_budget()?;
        let affordable = (budget / 2 / BYTES_PER_REQUEST) as usize;
        // A request has a connection, and keeps the two files of an entry open.
        os::allow_open_files(4 * MOST_REQUESTS);
        let affordable = affordable.min(mega_cache::open_file_limit() / 4).max(1);
        let began = Instant::now();
        let meters = Meters::new(began, options.trace);
        let settings = Settings {
            endpoint_url: options.endpoint_url.clone(),
            anonymous: options.anonymous,
            requester_pays: options.requester_pays,
            max_concurrency: options.concurrency.unwrap_or(MOST_REQUESTS).min(affordable),
            max_bandwidth: options.max_bandwidth,
            stall_timeout: options.stall_timeout,
            retry_timeout: options.retry_timeout.unwrap_or(RETRY_TIMEOUT),
            connect_timeout: options.retry_timeout.unwrap_or(Duration::from_secs(3)),
        };
        let cache = Cache::new(
            &options.resolved_cache_dir()?,
            options.cache_limit,
            options.cache_public,
            options.stall_timeout,
        );
        let client = Client::new(settings, meters.network.clone());
        let context = Self::with(options, budget, cache, client, Process::current()?, meters, began);
        context.options.tuning.warnings.iter().for_each(|warning| context.warn(warning, warning));
        Ok(context)
    }

    fn with(
        options: Options,
        budget: u64,
        cache: Cache,
        client: Client,
        process: &'static Process,
        meters: Arc<Meters>,
        began: Instant,
    ) -> Self {
        Self {
            options,
            budget,
            cache,
            client,
            process,
            meters,
            is_tentative: false,
            outage: Mutex::default(),
            from_cache: AtomicU64::new(0),
            repairs: AtomicU64::new(0),
            reported: Mutex::default(),
            done: AtomicU64::new(0),
            total: AtomicU64::new(0),
            phase_start: Mutex::default(),
            reads: Mutex::default(),
            destinations: Default::default(),
            began,
            warnings: Mutex::default(),
        }
    }

    /// For work on the version that was cached last, which may turn out not to be wanted. It is offline, mends nothing,
    /// and keeps its calls, progress and warnings to itself until it is [adopted](Self::adopt).
    pub fn tentative(&self) -> Self {
        let options = Options { offline: true, ..self.options.clone() };
        let meters = Arc::new(Meters { calls: Meter::new(self.began, false), ..Meters::clone(&self.meters) });
        let (cache, client) = (self.cache.clone(), self.client.clone());
        Self { is_tentative: true, ..Self::with(options, self.budget, cache, client, self.process, meters, self.began) }
    }

    /// Takes over what `tentative` has read and warned of.
    pub fn adopt(&self, tentative: &Self) {
        self.from_cache.fetch_add(tentative.from_cache.load(Relaxed), Relaxed);
        self.meters.calls.add_bytes(tentative.meters.calls.read().bytes);
        locked(&tentative.warnings).unread.iter().for_each(|(topic, message)| self.warn(topic, message));
    }

    /// The backends for `device`, which are started on first use.
    pub async fn destination(&self, device: Device) -> Result<Arc<Destination>> {
        let mut known = self.destinations.lock().await;
        if let Some(destination) = known.get(&device) {
            return Ok(destination.clone());
        }
        let (options, budget) = (self.options.clone(), self.budget);
        let destination = blocking(move || Destination::new(&options, budget, device)).await?;
        Ok(known.entry(device).or_insert(Arc::new(destination)).clone())
    }

    /// Starts `work` on this crate's threads.
    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Result<Task<T>> {
        self.check_process().map(|()| self.process.spawn(work))
    }

    /// Runs `work`, which a caller has asked for by `name`, on this crate's threads.
    pub async fn call<T: Send + 'static>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.check_process()?;
        self.process.spawn(self.meters.call(name, work)).await
    }

    /// Fails in a forked child, which has none of the threads.
    pub fn check_process(&self) -> Result<()> {
        if self.process.id != std::process::id() {
            let hint = "open the model in the child, or start children with `spawn`";
            return Err(Error::argument("a model that was opened before a fork cannot be used after it", hint));
        }
        Ok(())
    }

    pub async fn hold(&self, id: &ModelId) -> Hold {
        let (cache, id) = (self.cache.clone(), id.clone());
        blocking(move || cache.hold(&id)).await
    }

    /// Charges the small files that have been written to the cache's limit.
    pub async fn settle(&self) {
        if self.cache.is_unsettled() && !self.options.offline {
            let cache = self.cache.clone();
            // The next survey finds them anyway.
            let _ = blocking(move || cache.settle()).await;
        }
    }

    /// Adds `counts` to the cache's counters, with the bytes and repairs since the last time.
    pub fn report(&self, counts: Counts) {
        if self.is_tentative {
            return;
        }
        let mut reported = locked(&self.reported);
        let now = [self.from_cache.load(Relaxed), self.client.link().traffic().bytes];
        let [read_bytes, fetched_bytes] = [0, 1].map(|kind| now[kind] - reported[kind]);
        *reported = now;
        self.cache.count(Counts { read_bytes, fetched_bytes, repairs: self.repairs.swap(0, Relaxed), ..counts });
    }

    pub fn retry_timeout(&self) -> Duration {
        self.options.retry_timeout.unwrap_or(RETRY_TIMEOUT)
    }

    /// Tells the user something, once for each `topic`.
    pub fn warn(&self, topic: &str, message: impl AsRef<str>) {
        let mut warnings = locked(&self.warnings);
        if warnings.topics.insert(topic.into()) {
            let message = crate::error::printable(message.as_ref());
            if !self.is_tentative {
                tracing::warn!("{message}");
            }
            warnings.unread.push((topic.into(), message));
        }
    }

    /// Tells the user why nothing seems to happen, once for each `topic`. Unlike a warning, it is of no use afterwards.
    pub fn announce(&self, topic: &str, message: String) {
        let mut warnings = locked(&self.warnings);
        if warnings.topics.insert(format!("announced {topic}")) {
            let message = crate::error::printable(&message);
            tracing::warn!("{message}");
            warnings.announcements.push(message);
        }
    }

    pub fn take_announcements(&self) -> Vec<String> {
        std::mem::take(&mut locked(&self.warnings).announcements)
    }

    /// For a loader that runs for days: what goes wrong again is said again, and work that failed is no longer pending.
    #[cfg(feature = "cli")]
    pub fn start_afresh(&self) {
        locked(&self.warnings).topics.clear();
        self.done.fetch_max(self.total.load(Relaxed), Relaxed);
    }

    /// For what the caller reports in its own way.
    pub fn mute(&self, topic: &str) {
        locked(&self.warnings).topics.insert(topic.into());
    }

    pub fn warn_uncached(&self, error: &Error) {
        self.warn("cache", format!("going on without caching: {error}; {}", error.hint()));
    }

    pub fn take_warnings(&self) -> Vec<String> {
        locked(&self.warnings).unread.drain(..).map(|(_, message)| message).collect()
    }

    pub fn stats(&self) -> Stats {
        let traffic = self.client.link().traffic();
        Stats {
            bytes_fetched: traffic.bytes,
            bytes_from_cache: self.from_cache.load(Relaxed),
            requests: traffic.requests,
            retries: traffic.retries,
            seconds: self.began.elapsed().as_secs_f64(),
            calls: self.meters.calls.read().into(),
            network: self.meters.network.read().into(),
            disk_reads: self.meters.disk_reads.read().into(),
            disk_writes: self.meters.disk_writes.read().into(),
            hashing: self.meters.hashing.read().into(),
            copies: self.meters.copies.read().into(),
            limit: None,
        }
        .with_limit()
    }

    /// Keep the result for as long as the work that calls [`Context::begin_phase`] lasts.
    pub fn phased_work(&self) -> PhasedWork<'_> {
        PhasedWork(self)
    }

    /// What is added to `done` and `total` from now on counts towards `phase`.
    pub fn begin_phase(&self, phase: Phase) {
        let (done, total) = (self.done.load(Relaxed), self.total.load(Relaxed));
        *locked(&self.phase_start) = Some(Progress { done, total, phase: Some(phase) });
    }

    pub fn progress(&self) -> Progress {
        let start = locked(&self.phase_start).unwrap_or(Progress { done: 0, total: 0, phase: None });
        let done = self.done.load(Relaxed).saturating_sub(start.done);
        let total = self.total.load(Relaxed).saturating_sub(start.total);
        Progress { done, total: total.max(done), phase: start.phase }
    }
}

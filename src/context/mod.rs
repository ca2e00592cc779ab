//! What all the work of one loader shares: its settings, the cache, the client for stores, and the reporter.
//!
//! A context belongs to the process that made it. A forked child has none of its threads, so every call fails there.

pub(crate) mod unpacked;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use mega_cache::{Cache, Counts, Hold, ModelId};
use mega_remote::{Client, Settings};

use self::unpacked::Unpacked;
use crate::backend::device::DeviceBackends;
use crate::backend::nogds::Reader;
use crate::base::reporter::Reporter;
use crate::base::runtime::{Process, Task, blocking, locked};
use crate::base::{os, profiler};
use crate::format::HeaderCache;
use crate::{Device, Error, Options, Result, Stats};

/// Enough to fill 100 Gbit/s at the 50 MB/s of a poor connection to S3.
const MOST_REQUESTS: usize = 256;
/// What one connection's receive buffers can grow to.
const BYTES_PER_REQUEST: u64 = 1 << 20;

const RETRY_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Context {
    pub options: Options,
    /// The bytes of memory that work in flight may take. Half is for connections, half for buffers of disk reads.
    pub budget: u64,
    pub cache: Cache,
    pub client: Client,
    pub process: &'static Process,
    /// Kept here, since looking it up takes a lock, which a worker thread could be holding at a fork.
    pub headers: &'static HeaderCache,
    pub reporter: Arc<Reporter>,
    /// See [`speculative`](Self::speculative). A read that finds a damaged entry then fails, instead of replacing it.
    pub is_speculative: bool,
    /// The store that was last found to be down, and when.
    pub outage: Mutex<Option<(String, Instant)>>,
    counted: Mutex<CountedBytes>,
    destinations: tokio::sync::Mutex<HashMap<Device, Arc<DeviceBackends>>>,
}

/// The bytes that have been added to the cache's counters so far.
#[derive(Default)]
struct CountedBytes {
    from_cache: u64,
    fetched: u64,
}

/// `client`, with its announcements going to `reporter`.
fn announcing_to(reporter: &Arc<Reporter>, client: &Client) -> Client {
    let reporter = reporter.clone();
    client.with_announcer(move |message| reporter.announce(message, message.into()))
}

impl Context {
    pub fn new(options: Options) -> Result<Self> {
        let budget = options.resolved_budget()?;
        let affordable = (budget / 2 / BYTES_PER_REQUEST) as usize;
        // A request has a connection, and keeps the two files of an entry open.
        os::allow_open_files(4 * MOST_REQUESTS);
        let affordable = affordable.min(mega_cache::open_file_limit() / 4).max(1);
        let reporter = Arc::new(Reporter::new(options.trace));
        for warning in options.tuning.warnings.iter().chain(&profiler::warning()) {
            reporter.warn(warning, warning);
        }
        let cache_dir = options.resolved_cache_dir()?;
        let cache = Cache::new(&cache_dir, options.cache_limit, options.cache_public, options.stall_timeout);
        let settings = Settings {
            endpoint_url: options.endpoint_url.clone(),
            anonymous: options.anonymous,
            requester_pays: options.requester_pays,
            s3_writes: options.s3.clone(),
            max_concurrency: options.concurrency.unwrap_or(MOST_REQUESTS).min(affordable),
            max_bandwidth: options.max_bandwidth,
            stall_timeout: options.stall_timeout,
            retry_timeout: options.retry_timeout.unwrap_or(RETRY_TIMEOUT),
            connect_timeout: options.retry_timeout.unwrap_or(Duration::from_secs(3)),
            unpack_cache: Some(Arc::new(Unpacked(cache.clone()))),
        };
        Ok(Self {
            budget,
            cache,
            client: announcing_to(&reporter, &Client::new(settings, reporter.meters.network.clone())),
            process: Process::current()?,
            headers: HeaderCache::current(),
            options,
            reporter,
            is_speculative: false,
            outage: Mutex::default(),
            counted: Mutex::default(),
            destinations: Default::default(),
        })
    }

    /// A context for reading a cached version that may turn out not to be wanted. It is offline, repairs nothing, and
    /// has a [buffered](Reporter::buffered) reporter.
    pub fn speculative(&self) -> Self {
        let options = Options { offline: true, ..self.options.clone() };
        Self { is_speculative: true, ..self.derive(options, self.client.clone(), Arc::new(self.reporter.buffered())) }
    }

    /// A context for work beside this one's. It shares the connections and the limit on bandwidth, but has its own
    /// requests in flight, progress and warnings.
    #[cfg(feature = "cli")]
    pub fn sibling(&self) -> Self {
        let reporter = Arc::new(Reporter::new(false));
        let client = announcing_to(&reporter, &self.client.with_own_link(reporter.meters.network.clone()));
        self.derive(self.options.clone(), client, reporter)
    }

    /// A context with this one's cache and budget.
    fn derive(&self, options: Options, client: Client, reporter: Arc<Reporter>) -> Self {
        Self {
            options,
            budget: self.budget,
            cache: self.cache.clone(),
            client,
            process: self.process,
            headers: self.headers,
            reporter,
            is_speculative: false,
            outage: Mutex::default(),
            counted: Mutex::default(),
            destinations: Default::default(),
        }
    }

    /// The state for reading one local file or entry by nogds.
    pub fn file_reader(&self) -> Reader {
        Reader::new(self.options.direct_io, &self.reporter.meters, self.cache.descriptors())
    }

    /// The backends for `device`, which are started on first use.
    pub async fn destination(&self, device: Device) -> Result<Arc<DeviceBackends>> {
        let mut known = self.destinations.lock().await;
        if let Some(destination) = known.get(&device) {
            return Ok(destination.clone());
        }
        let options = self.options.clone();
        let budget = self.budget;
        let destination = blocking(move || DeviceBackends::new(&options, budget, device)).await?;
        Ok(known.entry(device).or_insert(Arc::new(destination)).clone())
    }

    /// Starts `work` on this crate's threads.
    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Result<Task<T>> {
        self.check_process()?;
        Ok(self.process.spawn(work))
    }

    /// Runs `work`, which a caller has asked for by `name`, on this crate's threads.
    pub async fn call<T: Send + 'static>(
        &self,
        name: &str,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.check_process()?;
        self.process.spawn(self.reporter.meters.call(name, work)).await
    }

    /// Fails in a forked child, which has none of the threads.
    pub fn check_process(&self) -> Result<()> {
        if self.process.id != std::process::id() {
            let hint = "open the model in the child, or start children with `spawn`";
            return Err(Error::argument("a model that was opened before a fork cannot be used after it", hint));
        }
        Ok(())
    }

    /// Keeps the version `id` from eviction while the result lives.
    pub async fn hold(&self, id: &ModelId) -> Hold {
        let (cache, id) = (self.cache.clone(), id.clone());
        blocking(move || cache.hold(&id)).await
    }

    /// Charges the small files that have been written to the cache's limit.
    pub async fn charge_small_files(&self) {
        if self.cache.has_uncharged_writes() && !self.options.offline {
            let cache = self.cache.clone();
            // If this fails, the next inventory of the cache finds them anyway.
            let _ = blocking(move || cache.charge_writes()).await;
        }
    }

    /// Adds `counts` to the cache's counters, along with the bytes and repairs since the last call.
    pub fn update_cache_counters(&self, counts: Counts) {
        let mut counted = locked(&self.counted);
        let now =
            CountedBytes { from_cache: self.reporter.bytes_from_cache(), fetched: self.client.link().traffic().bytes };
        self.cache.count(Counts {
            read_bytes: now.from_cache - counted.from_cache,
            fetched_bytes: now.fetched - counted.fetched,
            repairs: self.reporter.take_repairs(),
            ..counts
        });
        *counted = now;
    }

    pub fn retry_timeout(&self) -> Duration {
        self.options.retry_timeout.unwrap_or(RETRY_TIMEOUT)
    }

    pub fn stats(&self) -> Stats {
        let traffic = self.client.link().traffic();
        let meters = &self.reporter.meters;
        Stats {
            bytes_fetched: traffic.bytes,
            bytes_from_cache: self.reporter.bytes_from_cache(),
            bytes_saved: self.reporter.bytes_saved(),
            requests: traffic.requests,
            retries: traffic.retries,
            seconds: self.reporter.began.elapsed().as_secs_f64(),
            calls: meters.calls.read().into(),
            network: meters.network.read().into(),
            disk_reads: meters.disk_reads.read().into(),
            disk_writes: meters.disk_writes.read().into(),
            hashing: meters.hashing.read().into(),
            decoding: meters.decoding.read().into(),
            copies: meters.copies.read().into(),
            limit: None,
        }
        .with_limit()
    }
}

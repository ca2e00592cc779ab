//! The network link that all requests of a client share: how many go at once, how large they are, and what is slow.
//!
//! Every range request first waits for a [`Slot`]. The [`ConnectionWindow`] says how many slots there are, and a limit
//! on bandwidth spaces them out in time.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use super::window::{BASE_LIMIT, ConnectionWindow, Traffic};
use crate::meter::{Meter, Operation};
use crate::util::locked;

/// Larger requests save little, and AWS advises against them.
const LARGEST_REQUEST: u64 = 32 << 20;
/// The size of a request until a connection's speed is known.
const FIRST_REQUEST: u64 = 8 << 20;
/// A request up to this size puts no load on the link.
const SMALL_REQUEST: u64 = 64 << 10;
/// A large model gets this many slots from the start. With fewer, the cores wait whenever several replies end together.
const LARGE_MODEL_SLOTS: u64 = 48;
/// A model needs this many bytes for each of those slots, so that what a kill loses in the socket buffers stays a small
/// part of it.
const BYTES_PER_SLOT: u64 = 24 << 20;
/// A window is wider than this only if each connection is slow.
const WIDE_WINDOW: usize = 4 * BASE_LIMIT;
/// If this many slots are free, a wave of requests is about to start together.
const WAVE: usize = BASE_LIMIT / 2;
/// A connection that is this many times slower than usual is a straggler.
const STRAGGLER_RATIO: f64 = 5.0;
/// A connection is watched for at least this many seconds before it counts as a straggler. A healthy TCP connection can
/// pause for 0.2, and giving one up wastes what its buffers hold.
const SHORTEST_WATCH: f64 = 0.3;
/// How often a request that waits for a slot tries again, if no slot is released meanwhile.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Paces the requests of a client. The path that each piece of a body takes touches only atomic counters.
#[derive(Debug)]
pub struct Link {
    max_concurrency: usize,
    /// The most bytes a second to ask for.
    max_bandwidth: Option<u64>,
    /// Under that limit, the time by which all that was asked for so far is allowed to have arrived. Links that share
    /// the limit share this.
    paid_until: Arc<Mutex<Option<Instant>>>,
    /// The bytes of objects that were received.
    bytes: AtomicU64,
    pub(crate) meter: Arc<Meter>,
    /// How many pieces of large uploads have been handed to connections.
    pub(super) pieces_sent: AtomicU64,
    state: Mutex<State>,
    slot_released: Notify,
}

#[derive(Debug, Default)]
struct State {
    traffic: Traffic,
    /// How many slots are taken.
    active: usize,
    /// It is made when the first slot is asked for, by which time the latency is usually known.
    window: Option<ConnectionWindow>,
    /// The seconds from a request to the head of its reply.
    latencies: RecentSamples,
    /// The bytes a second of single connections.
    rates: RecentSamples,
    /// The highest that the median of `rates` has been.
    best_rate: f64,
}

impl State {
    fn latency(&self) -> Duration {
        Duration::from_secs_f64(self.latencies.median.unwrap_or_default())
    }
}

/// The last 32 samples of something, and their median.
#[derive(Debug, Default)]
struct RecentSamples {
    samples: VecDeque<f64>,
    median: Option<f64>,
}

impl RecentSamples {
    fn add(&mut self, sample: f64) {
        self.samples.truncate(31);
        self.samples.push_front(sample);
        let mut sorted = Vec::from(self.samples.clone());
        let middle = sorted.len() / 2;
        self.median = Some(*sorted.select_nth_unstable_by(middle, f64::total_cmp).1);
    }
}

/// What a slot is for. Each kind gets a number of slots whatever the window says, until a store throttles a request.
#[derive(Clone, Copy)]
enum Demand {
    /// A request that is too small to say anything about the link. It gets [`Link::SMALL_AT_ONCE`] slots.
    Small,
    /// A range of data, which gets `least` slots.
    Bulk { least: usize },
}

/// The right to have one request in flight, until this is dropped.
#[derive(Debug)]
pub struct Slot(Arc<Link>);

impl Slot {
    /// Says that the request asks for `bytes`. Under a limit on bandwidth, that delays the next slots.
    ///
    /// Requests are paced, rather than the reading of their replies. Otherwise socket buffers would take in more than
    /// the limit, and connections would look slow.
    pub fn charge(&self, bytes: u64) {
        self.0.charge(bytes);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.state().active -= 1;
        self.0.slot_released.notify_one();
    }
}

/// How long each thread of the current runtime has been at work, on average.
pub fn busy_time() -> Duration {
    let Ok(metrics) = tokio::runtime::Handle::try_current().map(|runtime| runtime.metrics()) else {
        return Duration::ZERO;
    };
    let workers = metrics.num_workers();
    (0..workers).map(|worker| metrics.worker_total_busy_duration(worker)).sum::<Duration>() / workers as u32
}

impl Link {
    /// How many small requests, such as those for headers, go at once from the start.
    pub const SMALL_AT_ONCE: usize = 4 * BASE_LIMIT;

    pub(crate) fn new(max_concurrency: usize, max_bandwidth: Option<u64>, meter: Arc<Meter>) -> Arc<Self> {
        Arc::new(Self::unused(max_concurrency, max_bandwidth, meter))
    }

    fn unused(max_concurrency: usize, max_bandwidth: Option<u64>, meter: Arc<Meter>) -> Self {
        Self {
            max_concurrency: max_concurrency.max(1),
            max_bandwidth: max_bandwidth.map(|limit| limit.max(1)),
            paid_until: Arc::default(),
            bytes: AtomicU64::new(0),
            meter,
            pieces_sent: AtomicU64::new(0),
            state: Mutex::default(),
            slot_released: Notify::new(),
        }
    }

    /// A link with its own slots and totals, which shares only the limit on bandwidth with this one.
    pub(crate) fn sibling(&self, meter: Arc<Meter>) -> Arc<Self> {
        let unused = Self::unused(self.max_concurrency, self.max_bandwidth, meter);
        Arc::new(Self { paid_until: self.paid_until.clone(), ..unused })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    /// The totals so far.
    pub fn traffic(&self) -> Traffic {
        Traffic { bytes: self.bytes(), ..self.state().traffic }
    }

    /// Waits for a slot for one range of a model that has `total` bytes. It is safe to cancel.
    pub async fn slot(self: &Arc<Self>, total: u64) -> Slot {
        self.wait_for_slot(Demand::Bulk { least: (total / BYTES_PER_SLOT).min(LARGE_MODEL_SLOTS) as usize }).await
    }

    /// Waits for a slot for a request of `bytes`. Small ones, such as those for headers, get more slots. It is safe to
    /// cancel.
    pub async fn slot_for(self: &Arc<Self>, bytes: u64) -> Slot {
        self.wait_for_slot(if bytes <= SMALL_REQUEST { Demand::Small } else { Demand::Bulk { least: 0 } }).await
    }

    async fn wait_for_slot(self: &Arc<Self>, demand: Demand) -> Slot {
        while !self.take_slot(demand) {
            let _ = tokio::time::timeout(POLL_INTERVAL, self.slot_released.notified()).await;
        }
        Slot(self.clone())
    }

    /// Takes a slot if one is free, and returns whether it did.
    fn take_slot(&self, demand: Demand) -> bool {
        let traffic = self.traffic();
        let mut state = self.state();
        let now = Instant::now();
        let latency = state.latency();
        let active = state.active;
        let window = state.window.get_or_insert_with(|| ConnectionWindow::new(self.max_concurrency, latency, now));
        let (least, steers_window) = match demand {
            _ if traffic.throttled > 0 => (0, true),
            Demand::Small => (Self::SMALL_AT_ONCE.min(self.max_concurrency), false),
            Demand::Bulk { least } => (least.min(self.max_concurrency), true),
        };
        if steers_window && active >= window.limit().max(least) {
            window.observe(now, Traffic { busy: busy_time(), ..traffic }, latency, least);
        }
        let is_within_bandwidth = locked(&self.paid_until).is_none_or(|until| until <= now);
        let is_free = active < window.limit().max(least) && is_within_bandwidth;
        if is_free {
            state.active += 1;
        }
        is_free
    }

    /// Says that what arrives has had to wait for the disk, so that more requests would only take more memory.
    pub fn hold_back(&self) {
        if let Some(window) = &mut self.state().window {
            window.hold_back(Instant::now());
        }
    }

    /// Counts `bytes` against the limit on bandwidth, if there is one. Returns the time by which they may have arrived.
    fn charge(&self, bytes: u64) -> Option<Instant> {
        let time = Duration::from_secs_f64(bytes as f64 / self.max_bandwidth? as f64);
        let now = Instant::now();
        let mut paid_until = locked(&self.paid_until);
        // Unused bandwidth is not saved up, except to make up for the delay of polling for a slot.
        let earliest = now.checked_sub(POLL_INTERVAL * 2).unwrap_or(now);
        let from = paid_until.map_or(now, |until| until.max(earliest));
        Some(*paid_until.insert(from + time))
    }

    /// Waits until `bytes` more may be read under the limit on bandwidth. It is for a file that has to come in one
    /// reply, so that pacing the requests does not help.
    pub(crate) async fn keep_pace(&self, bytes: u64) {
        if let Some(until) = self.charge(bytes) {
            tokio::time::sleep_until(until.into()).await;
        }
    }

    /// How many blocks of `block_size` bytes the next request should ask for, when `remaining` are not yet asked for.
    pub fn request_size(&self, remaining: usize, block_size: u64) -> usize {
        let state = self.state();
        let limit = state.window.as_ref().map_or(1, ConnectionWindow::limit);
        // This counts the caller's own.
        let free_slots = limit.saturating_sub(state.active) + 1;
        // Requests shrink towards the end, so that all connections finish together. The share is rounded up, or what
        // was rounded off would take another whole round of slow replies.
        let fair_share = remaining.div_ceil(limit);
        let share = if limit > WIDE_WINDOW && free_slots >= WAVE {
            // The wave shares out all that is left if it nearly can, since a few leftovers would take a round of slow
            // replies by themselves.
            remaining.div_ceil(free_slots).min(fair_share + 1)
        } else {
            // A few connections take at most half of the rest between them, because whatever has been asked for may be
            // lost in socket buffers at a kill.
            fair_share.min(remaining / (2 * BASE_LIMIT))
        };
        // No request takes so long that a later rise in concurrency leaves it running alone.
        let seconds = (8.0 * state.latency().as_secs_f64()).max(1.0);
        let in_that_time = state.rates.median.map_or(FIRST_REQUEST, |rate| (rate * seconds) as u64);
        let bytes = in_that_time.min(LARGEST_REQUEST).min(self.max_bandwidth.map_or(u64::MAX, |limit| limit / 20));
        share.min((bytes / block_size) as usize).max(1)
    }

    /// How long a reply may take to begin before a new connection is the better bet. `None` until the latency is known.
    pub(crate) fn late_after(&self) -> Option<Duration> {
        let state = self.state();
        (state.latencies.samples.len() >= 8).then(|| (state.latency() * 10).max(Duration::from_secs(1)))
    }

    /// Whether a request that got `bytes` in `time` would get its `remaining` bytes much sooner on a new connection.
    /// `link_bytes` is what all requests got in that time. `None` while it is too early to tell.
    pub(crate) fn is_straggler(&self, bytes: u64, link_bytes: u64, time: Duration, remaining: u64) -> Option<bool> {
        let mut state = self.state();
        let seconds = time.as_secs_f64();
        let latency = state.latency().as_secs_f64();
        if seconds < (2.0 * latency).max(SHORTEST_WATCH) {
            return None;
        }
        let Some(median) = state.rates.median else { return (bytes > 0).then_some(false) };
        let are_few_left = state.active * 4 <= state.window.as_ref().map_or(0, ConnectionWindow::limit);
        let usual_rate = if are_few_left {
            // The median is that of a link that was crowded, or of the stragglers themselves.
            state.best_rate.max(median)
        } else {
            // If all connections pause together, new ones would do no better, and would waste what the old ones hold.
            median.min(link_bytes as f64 / seconds / state.active.max(1) as f64)
        };
        // Bytes come in bursts, so wait until a usual connection would have had several.
        if usual_rate * seconds < f64::from(3 << 20) && seconds < 5.0 {
            return None;
        }
        let rate = bytes as f64 / seconds;
        let remaining = remaining as f64;
        let seconds_if_reissued = latency + remaining / usual_rate;
        let is_straggler = rate * STRAGGLER_RATIO < usual_rate && remaining > rate * 2.0 * seconds_if_reissued;
        if is_straggler && usual_rate > median {
            // If the whole link has slowed down, this soon puts an end to the reissuing.
            state.best_rate *= 0.95;
        }
        Some(is_straggler)
    }

    /// Notes that one connection got `bytes` in `time`.
    pub(crate) fn note_rate(&self, bytes: u64, time: Duration) {
        let mut state = self.state();
        state.rates.add(bytes as f64 / time.as_secs_f64().max(1e-3));
        state.best_rate = state.best_rate.max(state.rates.median.unwrap_or_default());
    }

    /// The bytes of objects that were received so far.
    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn note_bytes(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Relaxed);
        self.meter.add_bytes(bytes as u64);
    }

    /// Notes a reply that shows its store to be up, and began after `latency`.
    pub(crate) fn note_answer(&self, latency: Duration) {
        let mut state = self.state();
        state.traffic.answers += 1;
        state.latencies.add(latency.as_secs_f64());
    }

    /// Notes a request for `subject`, which lasts until the result is dropped.
    pub(crate) fn note_request(&self, subject: &str) -> Operation {
        self.state().traffic.requests += 1;
        self.meter.start_named(subject)
    }

    pub(crate) fn note_retry(&self) {
        self.state().traffic.retries += 1;
    }

    pub(crate) fn note_throttled(&self) {
        self.state().traffic.throttled += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn note_rates(link: &Link, megabytes: u64) {
        (0..32).for_each(|_| link.note_rate(megabytes << 20, SECOND));
    }

    #[tokio::test]
    async fn only_a_large_model_on_a_willing_store_starts_with_more_requests() {
        for (total, most, is_refused, expected) in
            [(800 << 20, 256, false, 33), (2 << 30, 256, false, 48), (2 << 30, 40, false, 40), (2 << 30, 256, true, 32)]
        {
            let link = Link::new(most, None, Meter::new(Instant::now(), false));
            if is_refused {
                link.note_throttled();
            }
            let mut slots = Vec::new();
            while let Ok(slot) = tokio::time::timeout(Duration::ZERO, link.slot(total)).await {
                slots.push(slot);
            }
            assert_eq!(slots.len(), expected);
        }
    }

    #[test]
    fn many_connections_round_their_share_up_and_few_round_it_down() {
        for (latency_ms, remaining, expected) in [(120, 483, 2), (120, 256, 1), (30, 483, 7), (30, 127, 1), (30, 5, 1)]
        {
            let link = Link::new(256, None, Meter::new(Instant::now(), false));
            note_rates(&link, 90);
            link.state().window = Some(ConnectionWindow::new(256, Duration::from_millis(latency_ms), Instant::now()));
            assert_eq!(link.request_size(remaining, 4 << 20), expected);
        }
    }

    #[test]
    fn many_connections_that_start_together_take_a_model_in_one_round() {
        let link = Link::new(256, None, Meter::new(Instant::now(), false));
        link.note_answer(Duration::from_millis(120));
        let mut remaining = 483;
        while remaining > 0 && link.take_slot(Demand::Bulk { least: 0 }) {
            remaining -= link.request_size(remaining, 4 << 20);
        }
        assert_eq!((remaining, link.state().active), (0, 256));
    }

    #[test]
    fn a_pause_of_the_whole_link_makes_no_stragglers() {
        let link = Link::new(32, None, Meter::new(Instant::now(), false));
        note_rates(&link, 50);
        while link.take_slot(Demand::Bulk { least: 0 }) {}
        assert_eq!(link.is_straggler(0, 31 * (50 << 20), SECOND, 20 << 20), Some(true));
        assert_ne!(link.is_straggler(0, 1 << 20, SECOND, 20 << 20), Some(true));
    }

    #[test]
    fn the_last_stragglers_are_held_to_the_pace_of_an_uncrowded_link() {
        let link = Link::new(32, None, Meter::new(Instant::now(), false));
        note_rates(&link, 50);
        note_rates(&link, 4);
        let crawls = || link.is_straggler(2 << 20, 128 << 20, SECOND, 20 << 20);
        while link.take_slot(Demand::Bulk { least: 0 }) {}
        assert_eq!(crawls(), Some(false));
        link.state().active = 2;
        assert_eq!(crawls(), Some(true));
        assert!((0..50).any(|_| crawls() == Some(false)), "a link that stays slow is accepted in the end");
    }
}

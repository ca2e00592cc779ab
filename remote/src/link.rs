//! What all requests of a client share: their number, their size, and what counts as slow.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::window::{FEW, Window};
use crate::{Meter, Operation, locked};

/// Larger requests save little, and AWS advises against them.
const LARGEST_REQUEST: u64 = 32 << 20;
/// The request size until a connection's speed is known.
const FIRST_REQUEST: u64 = 8 << 20;
const SMALL_REQUEST: u64 = 64 << 10;
/// A large model gets this many requests at once. With fewer, its cores wait whenever several replies end together.
const MANY: u64 = 48;
/// It needs this much for each, so that what a kill loses in their socket buffers stays a small part of it.
const BYTES_PER_SLOT: u64 = 24 << 20;
/// A connection this many times slower than the median is a straggler.
const STRAGGLER_RATIO: f64 = 5.0;
/// Seconds. A healthy TCP connection can pause for 0.2, and giving one up wastes what its buffers hold.
const SHORTEST_WATCH: f64 = 0.3;

/// How often a request that waits for room looks at the clock.
const LOOK_EVERY: Duration = Duration::from_millis(20);

/// Totals since the client was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Bytes of objects received.
    pub bytes: u64,
    /// Requests sent, redirects and retries included.
    pub requests: u64,
    /// Attempts after the first.
    pub retries: u64,
    /// Replies that show the store to be up.
    pub answers: u64,
    pub(crate) throttled: u64,
    /// How long each of the threads that receive has been at work, on average.
    pub(crate) busy: Duration,
}

/// The pace of a client's requests. Only the byte counter is touched for each piece of a body.
#[derive(Debug)]
pub struct Link {
    most: usize,
    /// The most bytes a second to ask for.
    cap: Option<u64>,
    bytes: AtomicU64,
    pub(crate) meter: Arc<Meter>,
    /// How many pieces of large bodies have been handed to connections.
    pub(crate) sent: AtomicU64,
    state: Mutex<State>,
    freed: Notify,
}

#[derive(Debug, Default)]
struct State {
    traffic: Traffic,
    active: usize,
    window: Option<Window>,
    /// Seconds to the head of a reply.
    latencies: Recent,
    /// Bytes per second of one connection.
    rates: Recent,
    /// The highest that their median has been.
    best_rate: f64,
    /// Under a cap, when all that has been asked for will have had its time.
    paid_until: Option<Instant>,
}

impl State {
    fn latency(&self) -> Duration {
        Duration::from_secs_f64(self.latencies.median.unwrap_or_default())
    }
}

#[derive(Debug, Default)]
struct Recent {
    samples: VecDeque<f64>,
    median: Option<f64>,
}

impl Recent {
    fn add(&mut self, sample: f64) {
        self.samples.truncate(31);
        self.samples.push_front(sample);
        let mut sorted = Vec::from(self.samples.clone());
        let middle = sorted.len() / 2;
        self.median = Some(*sorted.select_nth_unstable_by(middle, f64::total_cmp).1);
    }
}

/// How many requests go at once whatever the window says, until the store refuses one.
#[derive(Clone, Copy)]
enum Demand {
    /// These say nothing of the link.
    Small,
    Bulk {
        least: usize,
    },
}

/// The right to have one request in flight.
#[derive(Debug)]
pub struct Slot(Arc<Link>);

impl Slot {
    /// Says how much its request asks for, which holds the next ones back under a cap. Pacing the requests rather than
    /// their replies keeps socket buffers from taking in more, and connections from looking slow.
    pub fn charge(&self, bytes: u64) {
        self.0.charge(bytes);
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.state().active -= 1;
        self.0.freed.notify_one();
    }
}

fn busy_time() -> Duration {
    let Ok(metrics) = tokio::runtime::Handle::try_current().map(|runtime| runtime.metrics()) else {
        return Duration::ZERO;
    };
    let workers = metrics.num_workers();
    (0..workers).map(|worker| metrics.worker_total_busy_duration(worker)).sum::<Duration>() / workers as u32
}

impl Link {
    /// How many small requests, such as for headers, go at once from the start.
    pub const SMALL_AT_ONCE: usize = 4 * FEW;

    pub(crate) fn new(most: usize, cap: Option<u64>, meter: Arc<Meter>) -> Arc<Self> {
        Arc::new(Self {
            most: most.max(1),
            cap: cap.map(|cap| cap.max(1)),
            bytes: AtomicU64::new(0),
            meter,
            sent: AtomicU64::new(0),
            state: Mutex::default(),
            freed: Notify::new(),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        locked(&self.state)
    }

    /// Totals so far.
    pub fn traffic(&self) -> Traffic {
        Traffic { bytes: self.bytes.load(Relaxed), ..self.state().traffic }
    }

    /// Waits for room for one more range request for a model of `total` bytes. Safe to cancel.
    pub async fn slot(self: &Arc<Self>, total: u64) -> Slot {
        self.slot_by(Demand::Bulk { least: (total / BYTES_PER_SLOT).min(MANY) as usize }).await
    }

    /// The same for a request of a known size. Small ones, such as for headers, load no link, and more go at once.
    pub async fn slot_for(self: &Arc<Self>, bytes: u64) -> Slot {
        self.slot_by(if bytes <= SMALL_REQUEST { Demand::Small } else { Demand::Bulk { least: 0 } }).await
    }

    async fn slot_by(self: &Arc<Self>, demand: Demand) -> Slot {
        while !self.take_slot(demand) {
            let _ = tokio::time::timeout(LOOK_EVERY, self.freed.notified()).await;
        }
        Slot(self.clone())
    }

    fn take_slot(&self, demand: Demand) -> bool {
        let traffic = self.traffic();
        let mut state = self.state();
        let (now, latency, active) = (Instant::now(), state.latency(), state.active);
        let window = state.window.get_or_insert_with(|| Window::new(self.most, latency, now));
        let (least, is_telling) = match demand {
            _ if traffic.throttled > 0 => (0, true),
            Demand::Small => (Self::SMALL_AT_ONCE.min(self.most), false),
            Demand::Bulk { least } => (least.min(self.most), true),
        };
        if active >= window.limit().max(least) && is_telling {
            window.observe(now, Traffic { busy: busy_time(), ..traffic }, latency, least);
        }
        let free = active < window.limit().max(least) && state.paid_until.is_none_or(|until| until <= now);
        state.active += usize::from(free);
        free
    }

    /// Says that what arrives has had to wait for the disk, so that more requests would only take more memory.
    pub fn hold_back(&self) {
        self.state().window.iter_mut().for_each(|window| window.hold_back(Instant::now()));
    }

    /// Returns when `bytes` more will have had their time, if there is a cap.
    fn charge(&self, bytes: u64) -> Option<Instant> {
        let time = Duration::from_secs_f64(bytes as f64 / self.cap? as f64);
        let (now, mut state) = (Instant::now(), self.state());
        // The wait for the next look at the clock is made up for.
        let from = state.paid_until.map_or(now, |until| until.max(now.checked_sub(LOOK_EVERY * 2).unwrap_or(now)));
        Some(*state.paid_until.insert(from + time))
    }

    /// Holds a reply to the cap, where a file has to come in one.
    pub(crate) async fn keep_pace(&self, bytes: u64) {
        if let Some(until) = self.charge(bytes) {
            tokio::time::sleep_until(until.into()).await;
        }
    }

    /// How many blocks of `block_size` bytes to ask for next, with `remaining` ones not yet asked for.
    ///
    /// Requests shrink towards the end, so that all connections finish together, and none is so long that a later rise
    /// in concurrency leaves it running alone. Few connections take at most half of the rest between them: whatever has
    /// been asked for may be in socket buffers when a kill comes.
    /// The share of each of many is rounded up, or a whole round of slow replies would follow for what was rounded off.
    pub fn request_size(&self, remaining: usize, block_size: u64) -> usize {
        let state = self.state();
        let share = remaining.div_ceil(state.window.as_ref().map_or(1, Window::limit)).min(remaining / (2 * FEW));
        let seconds = (8.0 * state.latency().as_secs_f64()).max(1.0);
        let affordable = state.rates.median.map_or(FIRST_REQUEST, |rate| (rate * seconds) as u64);
        let bytes = affordable.min(LARGEST_REQUEST).min(self.cap.map_or(u64::MAX, |cap| cap / 20));
        share.min((bytes / block_size) as usize).max(1)
    }

    /// How long a reply may take to begin before a new connection is the better bet.
    pub(crate) fn late_after(&self) -> Option<Duration> {
        let state = self.state();
        (state.latencies.samples.len() >= 8).then(|| (state.latency() * 10).max(Duration::from_secs(1)))
    }

    /// Whether a request that got `bytes` in `time` would get its `remaining` bytes much sooner on a new connection.
    /// `all` is what the link got meanwhile. `None` while it is too early to tell.
    pub(crate) fn is_straggler(&self, bytes: u64, all: u64, time: Duration, remaining: u64) -> Option<bool> {
        let mut state = self.state();
        let (seconds, latency) = (time.as_secs_f64(), state.latency().as_secs_f64());
        if seconds < (2.0 * latency).max(SHORTEST_WATCH) {
            return None;
        }
        let Some(median) = state.rates.median else { return (bytes > 0).then_some(false) };
        // When few requests are left, the median is that of a crowded link, or of the stragglers themselves.
        let has_room = state.active * 4 <= state.window.as_ref().map_or(0, Window::limit);
        // When all pause together, new connections would do no better, and would waste what the old ones hold.
        let now = all as f64 / seconds / state.active.max(1) as f64;
        let usual = if has_room { state.best_rate.max(median) } else { median.min(now) };
        // Bytes come in bursts: wait until a usual connection would have had several.
        if usual * seconds < f64::from(3 << 20) && seconds < 5.0 {
            return None;
        }
        let (rate, remaining) = (bytes as f64 / seconds, remaining as f64);
        let slow = rate * STRAGGLER_RATIO < usual && remaining > rate * 2.0 * (latency + remaining / usual);
        if slow && usual > median {
            // If the whole link has slowed down, this soon stops the reissuing.
            state.best_rate *= 0.95;
        }
        Some(slow)
    }

    pub(crate) fn note_rate(&self, bytes: u64, time: Duration) {
        let mut state = self.state();
        state.rates.add(bytes as f64 / time.as_secs_f64().max(1e-3));
        state.best_rate = state.best_rate.max(state.rates.median.unwrap_or_default());
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub(crate) fn note_bytes(&self, bytes: usize) {
        self.bytes.fetch_add(bytes as u64, Relaxed);
        self.meter.add_bytes(bytes as u64);
    }

    pub(crate) fn note_answer(&self, latency: Duration) {
        let mut state = self.state();
        state.traffic.answers += 1;
        state.latencies.add(latency.as_secs_f64());
    }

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
            is_refused.then(|| link.note_throttled());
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
            link.state().window = Some(Window::new(256, Duration::from_millis(latency_ms), Instant::now()));
            assert_eq!(link.request_size(remaining, 4 << 20), expected);
        }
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

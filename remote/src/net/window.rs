//! The connection window: how many requests to keep in flight. It is pure, and is told the time and the totals.
//!
//! It measures the throughput for a short while, adjusts its limit, waits for that to take effect, and repeats:
//!
//! - While raising the limit raises the throughput, it goes on raising it, by up to double at a time.
//! - When a rise gains too little, it goes back to the limit before, and tries again later.
//! - When the store throttles a real share of the requests, it halves the limit.
//! - While this machine cannot take in what arrives, it lowers the limit. More requests would only fill socket buffers,
//!   whose content is lost at a kill or when a request is sent again.

use std::time::{Duration, Instant};

/// A higher limit is kept only if it multiplies the throughput by this much.
const WORTHWHILE: f64 = 1.15;
/// If the receiving threads are busy for more than this share of their time, they are what limits the throughput.
const SATURATED: f64 = 0.8;
/// A rise aims to keep them busy for this share of their time. It is lower, because the runtime reports work late.
const COMFORTABLE: f64 = 0.6;
/// The limit to start with for a near store. Saturated threads do not lower the limit below this.
pub(crate) const BASE_LIMIT: usize = 32;
/// A store counts as near up to this latency.
const NEAR: Duration = Duration::from_millis(30);
/// How long saturation or starvation must last to lower the limit. Shorter spells are normal, since replies that began
/// together come in waves, and new connections start slowly.
const LASTING: Duration = Duration::from_secs(1);
/// Connections that each get fewer bytes a second than this only crowd a thin link.
const STARVED: f64 = 250e3;
/// How long to stay at a limit that a rise did not beat.
const HOLD: Duration = Duration::from_secs(3);
/// After this long without demand, a measurement in progress says nothing about the link.
const IDLE: Duration = Duration::from_millis(300);

/// Totals of a client's requests, since it was made.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// Bytes of objects that were received.
    pub bytes: u64,
    /// Requests that were sent, including redirects and retries.
    pub requests: u64,
    /// Attempts after the first.
    pub retries: u64,
    /// Replies that show a store to be up.
    pub answers: u64,
    /// Replies that asked for fewer requests.
    pub(crate) throttled: u64,
    /// How long each of the receiving threads has been at work, on average.
    pub(crate) busy: Duration,
}

/// The limit on the number of requests in flight, and the measurements that steer it.
#[derive(Debug)]
pub(crate) struct ConnectionWindow {
    limit: usize,
    /// The limit never rises above this.
    most: usize,
    /// If the last change was a rise: the limit before it, and the bytes a second that this gave.
    before_rise: Option<(usize, f64)>,
    /// The next measurement starts at this time, once new connections have had time to speed up.
    settled_at: Instant,
    /// When the measurement in progress started, and the totals then.
    measuring: Option<(Instant, Traffic)>,
    no_growth_until: Instant,
    /// When the receiving threads last had time to spare while the connections were not starved.
    last_healthy: Instant,
    last_observed: Instant,
}

/// The traffic during one measurement.
struct Measurement {
    /// Bytes a second.
    rate: f64,
    requests: u64,
    throttled: u64,
    /// The share of their time that the receiving threads were at work.
    busy: f64,
}

impl ConnectionWindow {
    /// A window for a store with this `latency`. It starts wider for a far store, where each connection is slower and
    /// also waits longer between replies.
    pub fn new(most: usize, latency: Duration, now: Instant) -> Self {
        let for_latency = (BASE_LIMIT as f64 * latency.div_duration_f64(NEAR).powf(1.5)) as usize;
        Self {
            limit: for_latency.max(BASE_LIMIT).min(most),
            most,
            before_rise: None,
            settled_at: now + settling_time(latency),
            measuring: None,
            no_growth_until: now,
            last_healthy: now,
            last_observed: now,
        }
    }

    /// How many requests may be in flight.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Keeps the limit from rising for a while, because something other than the link has held the receiver up. The
    /// threads' busy time would show that too late.
    pub fn hold_back(&mut self, now: Instant) {
        self.no_growth_until = self.no_growth_until.max(now + LASTING);
    }

    /// Takes in the `totals` so far, and perhaps changes the limit. Call it often while there is more work than the
    /// limit lets through. `least` is how many requests the caller sends whatever the limit says.
    pub fn observe(&mut self, now: Instant, totals: Traffic, latency: Duration, least: usize) {
        let was_idle = now - self.last_observed > IDLE;
        self.last_observed = now;
        if was_idle {
            self.before_rise = None;
            self.last_healthy = now;
            self.restart_measurement(now, latency);
        }
        if now < self.settled_at {
            return;
        }
        let (began, start) = *self.measuring.get_or_insert((now, totals));
        let elapsed = now - began;
        if elapsed < latency.max(Duration::from_millis(120)) {
            return;
        }
        let measurement = Measurement {
            rate: (totals.bytes - start.bytes) as f64 / elapsed.as_secs_f64(),
            requests: totals.requests - start.requests,
            throttled: totals.throttled - start.throttled,
            busy: totals.busy.saturating_sub(start.busy).div_duration_f64(elapsed),
        };
        self.adjust(now, measurement, least);
        self.restart_measurement(now, latency);
    }

    fn restart_measurement(&mut self, now: Instant, latency: Duration) {
        self.measuring = None;
        self.settled_at = now + settling_time(latency);
    }

    fn adjust(&mut self, now: Instant, Measurement { rate, requests, throttled, busy }: Measurement, least: usize) {
        tracing::debug!("{} requests at once: {:.0} MB/s, threads {:.0}% busy", self.limit, rate / 1e6, busy * 100.0);
        let is_throttled = throttled >= 2 && throttled * 5 > requests;
        let is_saturated = busy > SATURATED;
        let is_starved = rate > 0.0 && rate < STARVED * self.limit as f64 && self.limit > 2 * BASE_LIMIT;
        let is_healthy = !is_saturated && !is_starved;
        if is_healthy {
            self.last_healthy = now;
        }
        let before_rise = self.before_rise.take();
        let growth = (COMFORTABLE / busy).min(2.0);

        if is_throttled {
            self.limit = self.limit.div_ceil(2);
            self.no_growth_until = now + HOLD / 3;
        } else if !is_healthy && now - self.last_healthy < LASTING {
            // Wait and see whether it lasts.
        } else if is_saturated {
            self.limit = (self.limit * 3 / 4).max(BASE_LIMIT).min(self.limit);
        } else if let Some((earlier_limit, earlier_rate)) = before_rise
            && rate < earlier_rate * WORTHWHILE
        {
            self.limit = earlier_limit;
            self.no_growth_until = now + HOLD;
        } else if is_starved {
            self.limit /= 2;
            self.no_growth_until = now + HOLD;
        } else if rate > 0.0 && growth > WORTHWHILE && now >= self.no_growth_until && self.limit < self.most {
            self.before_rise = Some((self.limit, rate));
            self.limit = self.most.min((self.limit.max(least) as f64 * growth).ceil() as usize);
        }
    }
}

/// How long it takes for a change of the limit to show in the throughput.
fn settling_time(latency: Duration) -> Duration {
    latency * 3 / 2 + Duration::from_millis(20)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit at each 10 ms step, with a store that serves `rate(limit)` MB/s and refuses requests past `accepts`.
    fn run(latency_ms: u64, steps: u32, accepts: usize, rate: impl Fn(u64) -> u64) -> Vec<usize> {
        let (start, latency) = (Instant::now(), Duration::from_millis(latency_ms));
        let (mut window, mut totals) = (ConnectionWindow::new(256, latency, start), Traffic::default());
        let step = |step| {
            totals.bytes += rate(window.limit().min(accepts) as u64) * 10_000;
            totals.requests += window.limit() as u64;
            totals.throttled += window.limit().saturating_sub(accepts) as u64;
            window.observe(start + Duration::from_millis(10) * step, totals, latency, 0);
            window.limit()
        };
        (1..=steps).map(step).collect()
    }

    #[test]
    fn a_far_store_gets_past_128_connections_within_a_few_round_trips() {
        let limits = run(60, 100, usize::MAX, |connections| connections * 10);
        assert!(limits[30] > 128, "{limits:?}");
        assert_eq!(limits[99], 256);
    }

    #[test]
    fn a_full_link_is_only_probed() {
        let limits = run(30, 1000, usize::MAX, |connections| (connections * 90).min(625));
        assert_eq!(limits.iter().max(), Some(&64));
        assert!(limits.iter().filter(|limit| **limit == 32).count() > 900);
    }

    #[test]
    fn a_saturated_receiver_gets_no_more_connections() {
        let (start, latency) = (Instant::now(), Duration::from_millis(60));
        let (mut window, mut totals) = (ConnectionWindow::new(256, latency, start), Traffic::default());
        for step in 1..300 {
            // Throughput that rises for other reasons must not be taken for the limit's doing.
            (totals.bytes, totals.busy) = (totals.bytes + u64::from(step * step), Duration::from_millis(10) * step);
            window.observe(start + totals.busy, totals, latency, 0);
            assert!(window.limit() <= 90);
        }
        assert_eq!(window.limit(), BASE_LIMIT);
    }

    #[test]
    fn a_receiver_that_waits_for_its_disk_gets_no_more_connections_until_that_is_over() {
        let (start, latency) = (Instant::now(), Duration::from_millis(30));
        let (mut window, mut totals) = (ConnectionWindow::new(256, latency, start), Traffic::default());
        for step in 1..400 {
            let now = start + Duration::from_millis(10) * step;
            if step % 50 == 1 && step < 200 {
                window.hold_back(now);
            }
            totals.bytes += window.limit() as u64 * 100_000;
            window.observe(now, totals, latency, 0);
            assert!(step > 250 || window.limit() == BASE_LIMIT);
        }
        assert_eq!(window.limit(), 256);
    }

    #[test]
    fn a_thin_link_to_a_far_store_ends_with_few_connections() {
        let limits = run(150, 250, usize::MAX, |_| 12);
        assert_eq!((limits[0], limits[249]), (256, 64));
    }

    #[test]
    fn the_first_limit_grows_with_the_latency_up_to_the_users_own() {
        let first = |most, latency| ConnectionWindow::new(most, Duration::from_millis(latency), Instant::now()).limit();
        assert_eq!([0, 30, 60, 500].map(|latency| first(256, latency)), [32, 32, 90, 256]);
        assert_eq!(first(8, 0), 8);
    }

    #[test]
    fn a_rise_is_not_judged_by_a_pause_in_demand() {
        let (start, latency) = (Instant::now(), Duration::from_millis(30));
        let mut window = ConnectionWindow::new(256, latency, start);
        let mut observe = |ms, megabytes: u64| {
            let totals = Traffic { bytes: megabytes << 20, ..Traffic::default() };
            window.observe(start + Duration::from_millis(ms), totals, latency, 0);
            window.limit()
        };
        assert_eq!([observe(100, 0), observe(300, 100), observe(400, 200)], [32, 64, 64]);
        // Little has arrived in this second, but little was asked for.
        assert_eq!(observe(1400, 220), 64);
    }

    #[test]
    fn refusals_lower_the_limit() {
        let limits = run(30, 100, 4, |connections| connections * 90);
        assert_eq!(limits[99], 4, "{limits:?}");
    }
}

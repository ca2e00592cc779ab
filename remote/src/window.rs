//! How many requests to keep in flight. A pure controller: it is told the time and the totals.
//!
//! It raises the limit, by up to double, for as long as that raises throughput, steps back when it does not, and tries again later.
//! It halves the limit when the store refuses a real share of the requests. While this machine cannot take in what it
//! gets, it lowers the limit: more requests would only fill socket buffers, which a kill or a reissue throws away.

use std::time::{Duration, Instant};

use crate::Traffic;

/// A rise has to gain this much to be kept.
const WORTHWHILE: f64 = 1.15;
/// The share of their time at work past which the receiving threads are what limits the throughput.
const SATURATED: f64 = 0.8;
/// Growth aims at this share. It is lower, because the runtime reports work late.
const COMFORTABLE: f64 = 0.6;
/// The least limit to start with, or to come down to for their sake.
pub(crate) const FEW: usize = 32;
/// The latency up to which that is the start.
const NEAR: Duration = Duration::from_millis(30);
/// Replies that began together come in waves, and new connections start slowly. So trouble must last this long.
const LASTING: Duration = Duration::from_secs(1);
/// Bytes a second. Connections that get less only crowd a thin link.
const STARVED: f64 = 250e3;
/// How long to stay at a limit that a rise did not beat.
const HOLD: Duration = Duration::from_secs(3);
/// After this long without demand, a measurement in progress says nothing about the link.
const IDLE: Duration = Duration::from_millis(300);

#[derive(Debug)]
pub(crate) struct Window {
    limit: usize,
    most: usize,
    /// The limit before the last rise, and the bytes per second that it gave.
    before: Option<(usize, f64)>,
    /// Measuring starts here, once new connections have had time to speed up.
    settled: Instant,
    measuring: Option<(Instant, Traffic)>,
    no_growth_until: Instant,
    /// When last the receiving threads had time to spare, and the connections were not starved.
    was_well: Instant,
    last_seen: Instant,
}

impl Window {
    /// The start follows the latency: from a far store each connection is slower, and also waits longer between replies.
    pub fn new(most: usize, latency: Duration, now: Instant) -> Self {
        let limit = ((FEW as f64 * latency.div_duration_f64(NEAR).powf(1.5)) as usize).max(FEW).min(most);
        let settled = now + Self::settling(latency);
        Self {
            limit,
            most,
            before: None,
            settled,
            measuring: None,
            no_growth_until: now,
            was_well: now,
            last_seen: now,
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Something other than the link has held the receiver up. Its threads report that time too late.
    pub fn hold_back(&mut self, now: Instant) {
        self.no_growth_until = self.no_growth_until.max(now + LASTING);
    }

    fn settling(latency: Duration) -> Duration {
        latency * 3 / 2 + Duration::from_millis(20)
    }

    /// Call this often while there is more work than the limit lets through. At least `least` go anyway.
    pub fn observe(&mut self, now: Instant, totals: Traffic, latency: Duration, least: usize) {
        if now - std::mem::replace(&mut self.last_seen, now) > IDLE {
            (self.before, self.measuring, self.settled) = (None, None, now + Self::settling(latency));
            self.was_well = now;
        }
        if now < self.settled {
            return;
        }
        let (since, start) = *self.measuring.get_or_insert((now, totals));
        if now - since < latency.max(Duration::from_millis(120)) {
            return;
        }
        let rate = (totals.bytes - start.bytes) as f64 / (now - since).as_secs_f64();
        let (throttled, requests) = (totals.throttled - start.throttled, totals.requests - start.requests);
        let busy = totals.busy.saturating_sub(start.busy).div_duration_f64(now - since);
        let growth = (COMFORTABLE / busy).min(2.0);
        tracing::debug!("{} requests at once: {:.0} MB/s, threads {:.0}% busy", self.limit, rate / 1e6, busy * 100.0);
        let is_starved = rate > 0.0 && rate < STARVED * self.limit as f64 && self.limit > 2 * FEW;
        self.was_well = if busy > SATURATED || is_starved { self.was_well } else { now };
        match self.before.take() {
            _ if throttled >= 2 && throttled * 5 > requests => {
                (self.limit, self.no_growth_until) = (self.limit.div_ceil(2), now + HOLD / 3);
            }
            _ if (busy > SATURATED || is_starved) && now - self.was_well < LASTING => {}
            _ if busy > SATURATED => self.limit = (self.limit * 3 / 4).max(FEW).min(self.limit),
            Some((limit, earlier)) if rate < earlier * WORTHWHILE => {
                (self.limit, self.no_growth_until) = (limit, now + HOLD);
            }
            _ if is_starved => (self.limit, self.no_growth_until) = (self.limit / 2, now + HOLD),
            _ if rate > 0.0 && growth > WORTHWHILE && now >= self.no_growth_until && self.limit < self.most => {
                self.before = Some((self.limit, rate));
                self.limit = self.most.min((self.limit.max(least) as f64 * growth).ceil() as usize);
            }
            _ => {}
        }
        (self.measuring, self.settled) = (None, now + Self::settling(latency));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit at each 10 ms step, against a store that serves `rate(limit)` MB/s and refuses requests past `accepts`.
    fn run(latency_ms: u64, steps: u32, accepts: usize, rate: impl Fn(u64) -> u64) -> Vec<usize> {
        let (start, latency) = (Instant::now(), Duration::from_millis(latency_ms));
        let (mut window, mut totals) = (Window::new(256, latency, start), Traffic::default());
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
        let (mut window, mut totals) = (Window::new(256, latency, start), Traffic::default());
        for step in 1..300 {
            // Throughput that rises for other reasons must not be taken for the limit's doing.
            (totals.bytes, totals.busy) = (totals.bytes + u64::from(step * step), Duration::from_millis(10) * step);
            window.observe(start + totals.busy, totals, latency, 0);
            assert!(window.limit() <= 90);
        }
        assert_eq!(window.limit(), FEW);
    }

    #[test]
    fn a_receiver_that_waits_for_its_disk_gets_no_more_connections_until_that_is_over() {
        let (start, latency) = (Instant::now(), Duration::from_millis(30));
        let (mut window, mut totals) = (Window::new(256, latency, start), Traffic::default());
        for step in 1..400 {
            let now = start + Duration::from_millis(10) * step;
            (step % 50 == 1 && step < 200).then(|| window.hold_back(now));
            totals.bytes += window.limit() as u64 * 100_000;
            window.observe(now, totals, latency, 0);
            assert!(step > 250 || window.limit() == FEW);
        }
        assert_eq!(window.limit(), 256);
    }

    #[test]
    fn a_thin_link_to_a_far_store_ends_with_few_connections() {
        let limits = run(150, 250, usize::MAX, |_| 12);
        assert_eq!((limits[0], limits[249]), (256, 64));
    }

    #[test]
    fn refusals_lower_the_limit() {
        let limits = run(30, 100, 4, |connections| connections * 90);
        assert_eq!(limits[99], 4, "{limits:?}");
    }
}

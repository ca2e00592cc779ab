//! Chooses where the bytes of a missing block come from.
//!
//! A block tries the cheapest route first, and the next one each time that a route fails it:
//!
//! | route | a file with an object of its own | a file without |
//! |---|---|---|
//! | 1 | patches on what the cache has | the same |
//! | 2 | its pack, unless the cores are the limit | its pack, or patches on an earlier version's pack |
//! | 3 | its own object | patches on an earlier version's whole object |
//!
//! A file without an object goes round three times, since a failure may be damage on the way.

use std::time::{Duration, Instant};

use mega_cache::BLOCK_SIZE;

use crate::file::encoded::Start;
use crate::transfer::job::Job;

const ROUTES: u8 = 3;
const ROUNDS: u8 = 3;
/// A transfer takes this many blocks from packs before it asks whether that pays. A shorter one is over before a
/// measurement would mean much, and decoding so few costs little.
const BLOCKS_ON_TRUST: usize = (512 << 20) / BLOCK_SIZE as usize;
/// Packs are given up if the threads that take the replies are at work for more than this share of the time.
const SATURATED: f64 = 0.9;
/// Below this share, they have the time to decode.
const SPARE: f64 = 0.75;
/// Replies come in waves, so a shorter time would show either a wave or a gap.
const MEASURING_TIME: Duration = Duration::from_millis(300);
/// Once the link has proved too slow for plain bytes, packs are kept for this long, even if they fill the cores.
const HOLD: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// The file's own object.
    File,
    /// The file's own pack, which is decoded as it arrives.
    Pack,
    /// Patches, applied to a version that is there in full.
    Patches(Start),
}

impl Route {
    /// The next route for `job`, and the job's `routes_tried` once that has failed it. `None` if none is left.
    /// `is_pack_worthwhile` says whether a pack is better than the file's own object.
    pub(super) fn next(job: &Job, is_pack_worthwhile: bool) -> Option<(Self, u8)> {
        let Some(encoded) = job.file.encoded() else { return Some((Self::File, ROUTES)) };
        // A server that ignores ranges would send a patch or a pack from its start for each request.
        if job.file.needs_one_stream() {
            return Some((Self::File, ROUTES));
        }
        let is_patch_only = encoded.is_patch_only;
        let route = |number: u8| match number % ROUTES {
            0 => encoded.cost(Start::Cache).map(|_| Self::Patches(Start::Cache)),
            1 if is_patch_only => match encoded.pack() {
                Some((pack, _)) if !pack.partial => Some(Self::Pack),
                _ => Some(Self::Patches(Start::Packs)),
            },
            1 => (is_pack_worthwhile && encoded.pack().is_some()).then_some(Self::Pack),
            _ => Some(if is_patch_only { Self::Patches(Start::WholeObjects) } else { Self::File }),
        };
        let first = if is_patch_only { job.routes_tried } else { job.routes_tried.min(ROUTES - 1) };
        (first..ROUTES * ROUNDS).find_map(|number| Some((route(number)?, number + 1)))
    }
}

/// Tells whether packs pay. They spare the link a third of the bytes, at the price of decoding them.
pub(super) struct PackPolicy {
    packed_blocks: usize,
    /// When the current measurement began, and how long the threads had been at work by then.
    since: (Instant, Duration),
    are_cores_the_limit: bool,
    held_until: Instant,
}

impl PackPolicy {
    /// `busy` is how long the threads have been at work, up to `now`.
    pub fn new(now: Instant, busy: Duration) -> Self {
        Self { packed_blocks: 0, since: (now, busy), are_cores_the_limit: false, held_until: now }
    }

    /// Whether the next request should be for a pack.
    pub fn is_worthwhile(&mut self, now: Instant, busy: Duration) -> bool {
        let (began, busy_before) = self.since;
        if now - began >= MEASURING_TIME {
            let share = busy.saturating_sub(busy_before).div_duration_f64(now - began);
            if self.are_cores_the_limit && share < SPARE {
                self.are_cores_the_limit = false;
                self.held_until = now + HOLD;
            } else if share > SATURATED && now >= self.held_until {
                self.are_cores_the_limit = true;
            }
            self.since = (now, busy);
        }
        self.packed_blocks < BLOCKS_ON_TRUST || !self.are_cores_the_limit
    }

    /// Notes that so many `blocks` have been requested from a pack.
    pub fn note_request(&mut self, blocks: usize) {
        self.packed_blocks += blocks;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of 100 requests, one for each measurement, how many are for packs if each kind keeps the threads so busy.
    fn packed_requests(with_packs: f64, without: f64) -> usize {
        let (mut now, mut busy) = (Instant::now(), Duration::ZERO);
        let mut policy = PackPolicy::new(now, busy);
        policy.note_request(BLOCKS_ON_TRUST);
        let request = |_: &usize| {
            let is_packed = policy.is_worthwhile(now, busy);
            now += MEASURING_TIME;
            busy += MEASURING_TIME.mul_f64(if is_packed { with_packs } else { without });
            is_packed
        };
        (0..100).filter(request).count()
    }

    #[test]
    fn packs_are_used_unless_plain_bytes_would_fill_the_cores_too() {
        assert_eq!(packed_requests(0.5, 0.3), 100);
        assert_eq!(packed_requests(1.0, 0.6), 97);
        assert_eq!(packed_requests(1.0, 0.85), 1);
    }
}

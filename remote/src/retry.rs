//! The one retry policy: jittered backoff, until a stretch of time passes with no progress.

use std::time::{Duration, Instant};

use crate::error::Retry;
use crate::outage::FAILING_FOR;
use crate::{Client, Error, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);

pub(crate) struct Patience<'a> {
    client: &'a Client,
    since: Instant,
    failures: u32,
    /// When the first failure since the last progress came, not counting silence.
    failing_since: Option<Instant>,
}

impl<'a> Patience<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, since: Instant::now(), failures: 0, failing_since: None }
    }

    pub fn note_progress(&mut self) {
        *self = Self::new(self.client);
    }

    /// Failed attempts since the last progress.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Pauses before the next attempt, or gives up with `error`.
    pub async fn wait(&mut self, mut error: Error) -> Result<()> {
        let (settings, link) = (self.client.settings(), self.client.link());
        let budget = match error.retry {
            Retry::Never => return Err(error),
            Retry::Unconnected if link.traffic().answers == 0 => settings.connect_timeout,
            _ => settings.retry_timeout,
        };
        link.meter.add_error();
        let waited = self.since.elapsed();
        if waited >= budget {
            error.message += &format!("; gave up after {waited:.1?} without progress");
            return Err(error);
        }
        tracing::debug!("retrying: {}", crate::printable(&error.message));
        // The first retry of a broken connection, or after a mend, has nothing to wait for.
        let free = if error.retry == Retry::Now { 3 } else { u32::from(error.kind != crate::ErrorKind::Throttled) };
        let pause = self.failures.checked_sub(free).map_or(Duration::ZERO, |doublings| {
            let longest = (FIRST_PAUSE * (1 << doublings.min(10))).min(LONGEST_PAUSE);
            longest.mul_f64(0.5 + fastrand::f64() / 2.0).min(budget - waited)
        });
        let next_try = Instant::now() + pause;
        if let Some(down_at) = self.counts_as_down_at(&error).filter(|time| *time <= next_try) {
            sleep_until(down_at).await;
            self.client.report_outage(&error);
        }
        sleep_until(next_try).await;
        self.failures += 1;
        link.note_retry();
        Ok(())
    }

    /// When the store counts as down, unless an attempt succeeds before then.
    fn counts_as_down_at(&mut self, error: &Error) -> Option<Instant> {
        match error.retry {
            Retry::Never | Retry::Now => None,
            Retry::Silent => Some(self.since + self.client.settings().stall_timeout),
            Retry::Later | Retry::Unconnected => {
                Some(*self.failing_since.get_or_insert_with(Instant::now) + FAILING_FOR)
            }
        }
    }
}

/// Unlike a timer, this does not wait for the next tick if `time` has passed.
async fn sleep_until(time: Instant) {
    if time > Instant::now() {
        tokio::time::sleep_until(time.into()).await;
    }
}

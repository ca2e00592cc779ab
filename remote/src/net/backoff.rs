//! The one retry policy: exponential backoff with jitter, until too much time has passed without progress.
//!
//! The time in a [pause](super::pause) that the service has asked for does not count, and has a limit of its own.

use std::time::{Duration, Instant};

use humantime::format_duration;

use super::link::Link;
use super::outage::{FAILING_FOR, OutageAlarm};
use super::pause::LONGEST_WAIT;
use crate::error::{Error, ErrorKind, Result, Retry};
use crate::printable::printable;
use crate::settings::Settings;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// How often an operation looks whether a service's pause has ended early. That sends no request.
const PAUSE_POLL: Duration = Duration::from_millis(250);

/// The retry state of one operation.
pub(crate) struct Backoff<'a> {
    settings: &'a Settings,
    link: &'a Link,
    alarm: Option<&'a OutageAlarm>,
    /// When the operation began, or last made progress. It is moved on by the time in `held_back`.
    last_progress: Instant,
    /// How long the service's pauses have held it back since then.
    held_back: Duration,
    /// How many attempts have failed since then.
    failures: u32,
    /// When the first of those failed, not counting those that only met silence.
    failing_since: Option<Instant>,
}

impl<'a> Backoff<'a> {
    pub fn new(settings: &'a Settings, link: &'a Link, alarm: Option<&'a OutageAlarm>) -> Self {
        Self {
            settings,
            link,
            alarm,
            last_progress: Instant::now(),
            held_back: Duration::ZERO,
            failures: 0,
            failing_since: None,
        }
    }

    /// Starts the count of failures and the time limit afresh.
    pub fn note_progress(&mut self) {
        *self = Self::new(self.settings, self.link, self.alarm);
    }

    /// How many attempts have failed since the last progress.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// Pauses before the next attempt, after one has failed with `error`. Returns the error if it is time to give up.
    pub async fn wait(&mut self, mut error: Error) -> Result<()> {
        if let Retry::Paused { next_try, seconds_left } = error.retry {
            return self.wait_as_asked(error, next_try, seconds_left).await;
        }
        let has_had_answer = self.link.traffic().answers > 0;
        let Some(time_limit) = time_limit(error.retry, has_had_answer, self.settings) else { return Err(error) };
        self.link.meter.add_error();
        let waited = self.last_progress.elapsed();
        if waited >= time_limit {
            error.message += &format!("; gave up after {waited:.1?} without progress");
            return Err(error);
        }
        tracing::debug!("retrying: {}", printable(&error.message));
        let jitter = 0.5 + fastrand::f64() / 2.0;
        let pause = longest_pause(&error, self.failures).mul_f64(jitter).min(time_limit - waited);
        let next_attempt = Instant::now() + pause;
        if let Some(down_at) = self.counts_as_down_at(&error).filter(|time| *time <= next_attempt) {
            sleep_until(down_at).await;
            if let Some(alarm) = self.alarm {
                alarm.raise(&error);
            }
        }
        sleep_until(next_attempt).await;
        self.failures += 1;
        self.link.note_retry();
        Ok(())
    }

    /// Waits for a part of a pause that has `seconds_left`, and lets no request through before `next_try`.
    async fn wait_as_asked(&mut self, mut error: Error, next_try: Instant, seconds_left: u32) -> Result<()> {
        let began = Instant::now();
        let was_sent = error.refusal.is_some();
        if was_sent {
            self.link.meter.add_error();
        }
        let in_all = Duration::from_secs(self.held_back.as_secs() + u64::from(seconds_left));
        if in_all > LONGEST_WAIT {
            let (asked, longest) = (format_duration(in_all), format_duration(LONGEST_WAIT));
            error.message += &format!("; it asks for a wait of {asked}, and mega waits for at most {longest}");
            return Err(error);
        }
        if self.counts_as_down_at(&error).is_some_and(|time| time <= next_try)
            && let Some(alarm) = self.alarm
        {
            alarm.raise(&error);
        }
        sleep_until(next_try.min(began + PAUSE_POLL)).await;
        let waited = began.elapsed();
        self.held_back += waited;
        self.last_progress += waited;
        if was_sent {
            self.link.note_retry();
        }
        Ok(())
    }

    /// When the store counts as down, unless an attempt succeeds before then.
    fn counts_as_down_at(&mut self, error: &Error) -> Option<Instant> {
        match error.retry {
            Retry::Never | Retry::Now => None,
            Retry::Silent => Some(self.last_progress + self.settings.stall_timeout),
            Retry::Later | Retry::Unconnected | Retry::Paused { .. } => {
                Some(*self.failing_since.get_or_insert_with(Instant::now) + FAILING_FOR)
            }
        }
    }
}

/// How long an operation that fails in this way is retried without progress. `None` if it is not retried at all.
fn time_limit(retry: Retry, has_had_answer: bool, settings: &Settings) -> Option<Duration> {
    match retry {
        Retry::Never => None,
        // If nothing has ever answered, the address is probably wrong.
        Retry::Unconnected if !has_had_answer => Some(settings.connect_timeout),
        _ => Some(settings.retry_timeout),
    }
}

/// The pause after `error`, before jitter shortens it, if so many attempts have failed before this one.
fn longest_pause(error: &Error, earlier_failures: u32) -> Duration {
    let immediate_retries = if error.retry == Retry::Now {
        // The cause is mended, so there is nothing to wait for.
        3
    } else if error.kind == ErrorKind::Throttled {
        0
    } else {
        // One broken connection says little about the next.
        1
    };
    match earlier_failures.checked_sub(immediate_retries) {
        Some(doublings) => (FIRST_PAUSE * (1 << doublings.min(10))).min(LONGEST_PAUSE),
        None => Duration::ZERO,
    }
}

/// Sleeps until `time`. If that has passed, it returns at once, where tokio's timer would wait for its next tick.
async fn sleep_until(time: Instant) {
    if time > Instant::now() {
        tokio::time::sleep_until(time.into()).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pauses_in_ms(kind: ErrorKind, retry: Retry) -> Vec<u128> {
        let error = Error::new(kind, "", "").with_retry(retry);
        [0, 1, 2, 3, 4, 8, 1000].map(|failures| longest_pause(&error, failures).as_millis()).into()
    }

    #[test]
    fn pauses_double_up_to_a_limit_and_only_throttling_starts_with_one() {
        assert_eq!(pauses_in_ms(ErrorKind::Throttled, Retry::Later), [50, 100, 200, 400, 800, 4000, 4000]);
        assert_eq!(pauses_in_ms(ErrorKind::Unreachable, Retry::Later), [0, 50, 100, 200, 400, 4000, 4000]);
        assert_eq!(pauses_in_ms(ErrorKind::AccessDenied, Retry::Now), [0, 0, 0, 50, 100, 1600, 4000]);
    }

    #[test]
    fn an_endpoint_that_has_never_answered_is_given_up_sooner() {
        let settings = Settings {
            unpack_cache: None,
            endpoint_url: None,
            anonymous: true,
            requester_pays: false,
            s3_writes: Default::default(),
            max_concurrency: 1,
            max_bandwidth: None,
            stall_timeout: Duration::from_secs(10),
            retry_timeout: Duration::from_secs(60),
            connect_timeout: Duration::from_secs(5),
        };
        assert_eq!(time_limit(Retry::Unconnected, false, &settings), Some(settings.connect_timeout));
        assert_eq!(time_limit(Retry::Unconnected, true, &settings), Some(settings.retry_timeout));
        assert_eq!(time_limit(Retry::Silent, false, &settings), Some(settings.retry_timeout));
        assert_eq!(time_limit(Retry::Never, true, &settings), None);
    }
}

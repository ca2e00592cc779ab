//! Waiting for as long as a service has asked, by `Retry-After` or `RateLimit`.
//!
//! A refusal with such a header starts one pause for all requests of the client to that origin. They fail here without
//! being sent, and the [backoff](super::backoff) repeats them without using up its time. The pause is over once a
//! request that was sent after the last refusal has been answered.
//!
//! A long `Retry-After` is often a constant, and not a forecast: MinIO says 60 s after a moment's overload. So during
//! such a pause, a single request is let through now and then.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use http::HeaderMap;
use http::header::RETRY_AFTER;
use humantime::format_duration;

use super::reply::{date, header, time_header};
use crate::error::{Error, Result, Retry};
use crate::util::locked;

/// The most that one operation waits in pauses without making progress. The hub's limits last for five minutes.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(6 * 60);
/// A `Retry-After` up to this long is followed to the letter.
const LONGEST_TRUSTED: Duration = Duration::from_secs(10);
/// The time before the first request that is let through early. It doubles up to [`LONGEST_GAP`].
const FIRST_GAP: Duration = Duration::from_secs(1);
const LONGEST_GAP: Duration = Duration::from_secs(60);
/// The user is told of a pause that lasts at least this long.
const NOTICEABLE: Duration = Duration::from_secs(2);

/// How long a service has asked to be left alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AskedWait {
    time: Duration,
    /// Whether no request is to be let through early.
    is_strict: bool,
}

impl AskedWait {
    /// The wait that the headers of a refusal ask for, if any.
    pub fn parse(reply: &HeaderMap) -> Option<Self> {
        let until_reset = time_until_reset(reply);
        let time = retry_after(reply).max(until_reset).filter(|time| !time.is_zero())?;
        let longest_trusted = if until_reset.is_some() { LONGEST_WAIT } else { LONGEST_TRUSTED };
        // The bound keeps sums of times from overflowing.
        Some(Self { time: time.min(Duration::from_secs(u32::MAX.into())), is_strict: time <= longest_trusted })
    }
}

/// The time in `Retry-After`, which is either seconds or a date by the server's clock.
fn retry_after(reply: &HeaderMap) -> Option<Duration> {
    match header(reply, RETRY_AFTER)?.trim().parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => time_header(reply, RETRY_AFTER)?.duration_since(date(reply)).ok(),
    }
}

/// The time until every quota that is used up has been renewed. `RateLimit` has an item like `"api";r=0;t=55` for each
/// quota, with the requests that remain and the whole seconds until its reset.
fn time_until_reset(reply: &HeaderMap) -> Option<Duration> {
    let items =
        reply.get_all("ratelimit").iter().filter_map(|line| line.to_str().ok()).flat_map(|line| line.split(','));
    let seconds_if_used_up = |item: &str| {
        let parameter = |wanted: &str| {
            let mut pairs = item.split(';').filter_map(|pair| pair.split_once('='));
            pairs.find(|(name, _)| name.trim() == wanted)?.1.trim().parse::<u64>().ok()
        };
        if parameter("r")? == 0 { parameter("t") } else { None }
    };
    // One more second, since the server may have rounded down.
    Some(Duration::from_secs(items.filter_map(seconds_if_used_up).max()?.saturating_add(1)))
}

/// The pauses of a client, by the origin of each service.
#[derive(Default)]
pub(crate) struct Pauses(Mutex<HashMap<String, Pause>>);

struct Pause {
    /// The refusal that started it.
    cause: Error,
    began: Instant,
    last_refused: Instant,
    /// When the service has said that it takes requests again.
    until: Instant,
    /// When the next request is let through, which is no later than `until`.
    next_try: Instant,
    /// The time between the last request that was let through early and `next_try`.
    gap: Duration,
    is_announced: bool,
}

impl Pause {
    fn seconds_left(&self, now: Instant) -> u32 {
        (self.until - now).as_secs_f64().ceil() as u32
    }

    fn retry(&self, now: Instant) -> Retry {
        Retry::Paused { next_try: self.next_try, seconds_left: self.seconds_left(now) }
    }
}

impl Pauses {
    /// Starts or prolongs the pause of `service`, whose refusal `cause` has asked for `wait`. Returns how to retry.
    pub fn note_refusal(&self, service: &str, wait: AskedWait, cause: &Error, now: Instant) -> Retry {
        let mut pauses = locked(&self.0);
        // A refusal that comes just after a pause continues it, so that a run of short ones is announced too.
        pauses.retain(|_, pause| now < pause.until + NOTICEABLE);
        let pause = pauses.entry(service.into()).or_insert_with(|| Pause {
            cause: cause.clone(),
            began: now,
            last_refused: now,
            until: now,
            next_try: now,
            gap: FIRST_GAP,
            is_announced: false,
        });
        pause.last_refused = now;
        pause.until = pause.until.max(now + wait.time);
        let silence = if wait.is_strict { wait.time } else { pause.gap };
        pause.next_try = pause.next_try.max(now + silence).min(pause.until);
        pause.retry(now)
    }

    /// Ends the pause of `service`, if the request that it has answered was sent after the last refusal.
    pub fn note_answer(&self, service: &str, sent: Instant) {
        let mut pauses = locked(&self.0);
        if pauses.get(service).is_some_and(|pause| sent > pause.last_refused) {
            pauses.remove(service);
        }
    }

    /// Fails if a request to `service` may not be sent `now`. Calls `announce` once for a pause that is noticeable.
    pub fn admit(&self, service: &str, now: Instant, announce: impl FnOnce(&str)) -> Result<()> {
        let mut pauses = locked(&self.0);
        let Some(pause) = pauses.get_mut(service).filter(|pause| now < pause.until) else { return Ok(()) };
        if now >= pause.next_try {
            pause.gap = (pause.gap * 2).min(LONGEST_GAP);
            pause.next_try = (now + pause.gap).min(pause.until);
            return Ok(());
        }
        let error = pause.cause.clone().with_retry(pause.retry(now));
        let time_left = Duration::from_secs(pause.seconds_left(now).into());
        let is_noticeable = pause.next_try - pause.began >= NOTICEABLE;
        if is_noticeable && !pause.is_announced && time_left <= LONGEST_WAIT {
            pause.is_announced = true;
            drop(pauses);
            announce(&format!("{error}; waiting for up to {}, as it asks", format_duration(time_left)));
        }
        Err(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn asked(lines: &[(&'static str, &str)]) -> Option<AskedWait> {
        let mut reply = HeaderMap::new();
        for (name, value) in lines {
            reply.append(*name, value.parse().unwrap());
        }
        AskedWait::parse(&reply)
    }

    #[test]
    fn the_wait_is_read_from_either_header() {
        let date = ("date", "Wed, 21 Oct 2015 07:28:00 GMT");
        for (lines, expected) in [
            (&[("retry-after", "8")][..], Some((8, true))),
            (&[("retry-after", "60")], Some((60, false))),
            (&[("retry-after", "Wed, 21 Oct 2015 07:28:05 GMT"), date], Some((5, true))),
            (&[("retry-after", "Wed, 21 Oct 2015 07:27:00 GMT"), date], None),
            (&[("retry-after", "0")], None),
            (&[("retry-after", "-1")], None),
            (&[("retry-after", "18446744073709551615")], Some((u32::MAX.into(), false))),
            (&[("ratelimit", r#""resolvers";r=0;t=200"#)], Some((201, true))),
            (&[("ratelimit", r#""day";r=7;t=9000, "minute"; r=0; t=20"#), ("retry-after", "3")], Some((21, true))),
            (&[("ratelimit", r#""day";r=0;t=9000"#)], Some((9001, false))),
            (&[("ratelimit", r#""api";r=5;t=200"#)], None),
        ] {
            assert_eq!(asked(lines).map(|wait| (wait.time.as_secs(), wait.is_strict)), expected, "{lines:?}");
        }
    }

    /// The seconds at which requests get through to a service that refuses each with `line`, and the announcements.
    fn sent_in_a_minute(line: (&'static str, &str)) -> (Vec<u64>, usize) {
        let (pauses, start) = (Pauses::default(), Instant::now());
        let (mut sent, mut announcements) = (Vec::new(), 0);
        for tenth in 0..600 {
            let now = start + Duration::from_millis(100) * tenth;
            assert!(pauses.admit("another", now, |_| {}).is_ok());
            if pauses.admit("service", now, |_| announcements += 1).is_ok() {
                sent.push((now - start).as_secs());
                pauses.note_refusal("service", asked(&[line]).unwrap(), &Error::argument("", ""), now);
            }
        }
        (sent, announcements)
    }

    #[test]
    fn only_a_long_retry_after_is_tried_early() {
        assert_eq!(sent_in_a_minute(("retry-after", "10")), (vec![0, 10, 20, 30, 40, 50], 1));
        assert_eq!(sent_in_a_minute(("ratelimit", "api;r=0;t=200")), (vec![0], 1));
        assert_eq!(sent_in_a_minute(("retry-after", "60")), (vec![0, 1, 3, 7, 15, 31], 1));
        assert_eq!(sent_in_a_minute(("retry-after", "1")).1, 1);
    }

    #[test]
    fn only_the_answer_to_a_later_request_ends_a_pause() {
        let (pauses, start) = (Pauses::default(), Instant::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        pauses.note_refusal("service", asked(&[("retry-after", "60")]).unwrap(), &Error::argument("", ""), at(1));
        pauses.note_answer("service", at(0));
        let is_admitted = || pauses.admit("service", at(2), |_| {}).is_ok();
        assert_eq!([is_admitted(), is_admitted()], [true, false]);
        pauses.note_answer("service", at(2));
        assert_eq!([is_admitted(), is_admitted()], [true, true]);
    }
}

//! Telling a store that is down from one that is slow, for a caller that has something to fall back on.

use std::sync::OnceLock;
use std::time::Duration;

use tokio::sync::Notify;

use crate::error::Error;

/// A store counts as down once every attempt at some request has failed, or been refused or throttled, for this long.
pub(crate) const FAILING_FOR: Duration = Duration::from_secs(2);

/// Goes off when a request finds its store down: it keeps failing, or has had no answer for the stall timeout.
///
/// The request goes on being retried. Neither an answer that is only slow nor a wait for credentials sets it off.
#[derive(Default)]
pub struct OutageAlarm {
    cause: OnceLock<Error>,
    raised: Notify,
}

impl OutageAlarm {
    pub(crate) fn raise(&self, cause: &Error) {
        self.cause.get_or_init(|| cause.clone());
        self.raised.notify_one();
    }

    /// Waits until the alarm goes off, and returns the failure that set it off. Only one task may wait.
    pub async fn wait(&self) -> Error {
        loop {
            if let Some(cause) = self.cause.get() {
                return cause.clone();
            }
            self.raised.notified().await;
        }
    }
}

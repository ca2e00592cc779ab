//! Telling a store that is down from one that is slow, for a caller that has something to fall back on.

use std::sync::OnceLock;
use std::time::Duration;

use tokio::sync::Notify;

use crate::Error;

/// A request that has been refused, failed or throttled at every try for this long shows its store to be down.
pub(crate) const FAILING_FOR: Duration = Duration::from_secs(2);

/// Goes off when a request shows its store to be down: it keeps failing, or has had no answer for the stall time.
/// The request goes on being retried. An answer that is only slow, and a wait for credentials, do not set it off.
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

    /// Waits until it goes off, and returns the failure that did it. It is for one waiter.
    pub async fn wait(&self) -> Error {
        loop {
            if let Some(cause) = self.cause.get() {
                return cause.clone();
            }
            self.raised.notified().await;
        }
    }
}

//! The settings of a client, and those that come from the environment.

use std::time::Duration;

/// How to talk to stores. Endpoints and credentials that are not named here are read where each store's own tools read
/// them.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The S3 endpoint. It overrides any that AWS's settings name.
    pub endpoint_url: Option<String>,
    /// Send no credentials to any store.
    pub anonymous: bool,
    /// Agree to pay for requests, in buckets whose owners ask for that.
    pub requester_pays: bool,
    /// The most requests in flight at once.
    pub max_concurrency: usize,
    /// The most bytes a second to ask for.
    pub max_bandwidth: Option<u64>,
    /// How long a request may be silent before it is sent again.
    pub stall_timeout: Duration,
    /// How long to retry without progress before giving up.
    pub retry_timeout: Duration,
    /// How long to retry connecting before giving up, if no request has been answered yet.
    pub connect_timeout: Duration,
}

/// The environment variable `name` without surrounding spaces, unless it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

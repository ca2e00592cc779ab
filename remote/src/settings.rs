//! The settings of a client, and those that come from the environment.

use std::sync::Arc;
use std::time::Duration;

use crate::unpack_cache::UnpackCache;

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
    /// How S3 is to protect the objects that are written.
    pub s3_writes: S3WriteOptions,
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
    /// Where the files of a registry's archives go as those are read.
    pub unpack_cache: Option<Arc<dyn UnpackCache>>,
}

/// How S3 is to protect the objects that are written. What is left unset is up to the bucket.
///
/// A customer's own key (SSE-C) is a secret, so like other credentials it is read from the environment alone:
/// `MEGA_S3_SSE_C_KEY`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct S3WriteOptions {
    /// The server-side encryption: `AES256`, `aws:kms` or `aws:kms:dsse`.
    pub sse: Option<String>,
    /// The id, ARN or alias of the KMS key. Without `sse`, it implies `aws:kms`.
    pub sse_kms_key_id: Option<String>,
    /// A canned ACL, such as `bucket-owner-full-control`.
    pub acl: Option<String>,
}

/// The environment variable `name` without surrounding spaces, unless it is unset or blank.
pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

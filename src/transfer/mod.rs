//! Moves the bytes of files: from the cache where it has them, from the store where it does not.
//!
//! A [`Plan`] cuts what is wanted of a file into one job per block. [`run`] takes each job to a disk reader or into a
//! request, and returns when all are done. Dropping it cancels the work and keeps what has reached the cache.

mod crowd;
mod digest;
mod donors;
mod edges;
mod feed;
mod fetch;
mod file;
mod listed;
mod plan;
mod proof;
mod read;
mod relay;
mod room;
mod scan;
mod schedule;
mod seal;
mod trail;

pub(crate) use self::crowd::{crowd, fetch_crowd};
pub(crate) use self::digest::DigestCheck;
pub(crate) use self::edges::{HEADERS_AT_ONCE, forget_header, read_document, read_header, read_range};
pub(crate) use self::file::{ModelFile, is_within_limit};
pub(crate) use self::listed::TRIES;
pub(crate) use self::plan::Plan;
pub(crate) use self::proof::{CHECKSUMS, Proof, table};
pub(crate) use self::relay::reserve_whole;
pub(crate) use self::scan::{files_at_once, scan};
pub(crate) use self::schedule::run;
pub(crate) use self::seal::store;
pub(crate) use self::trail::Trail;
use crate::context::Context;
use crate::{Error, ErrorKind, Result};

/// What a transfer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// Fill the plans' targets. The cache gets a copy if it can take one.
    Memory,
    /// Fill the cache, or fail. With `verify`, sealed files are read and checked too.
    Cache { verify: bool },
    /// Fill the targets and the cache, or fail, for a load that follows. Nothing waits for the disk.
    Early,
}

impl Goal {
    /// Turns a failure of the cache into a warning, if the transfer can do without it.
    fn tolerate<T>(self, context: &Context, result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
        match result.map_err(Into::into) {
            Err(error) if self == Self::Memory => {
                context.warn_uncached(&error);
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

/// How a transfer went.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Report {
    /// Some bytes came from the store.
    pub fetched: bool,
    /// A file has a published hash that these bytes were not checked against.
    pub unverified: bool,
}

/// Whether `error` is the cache's rather than the store's or the model's.
pub(crate) fn is_cache_failure(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Io | ErrorKind::NoSpace)
}

pub(crate) fn offline<S: AsRef<str>>(missing: impl IntoIterator<Item = S>) -> Error {
    let names = crate::error::some_of(missing);
    let message = format!("mega is offline, and the cache lacks some or all of {names}");
    Error::new(ErrorKind::Offline, message, "unset MEGA_OFFLINE and run again, or `mega prefetch` the model first")
}

//! Moves the bytes of files: from the cache where it has them, from the store where it does not.
//!
//! A [`Plan`] cuts what is wanted of a file into one job per block. [`run`] takes each job to a disk reader or into a
//! request, and returns when all are done. Dropping it cancels the work and keeps what has reached the cache.

mod copies;
mod crowd;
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
mod verify;

pub(crate) use self::copies::is_intact_copy;
pub(crate) use self::crowd::{crowd, fetch_crowd};
pub(crate) use self::edges::{
    HEADERS_AT_ONCE, forget_header, may_be_foreign, read_document, read_header, read_range, reread_document,
    reread_header,
};
pub(crate) use self::file::{SourceFile, is_within_limit};
pub(crate) use self::listed::TRIES;
pub(crate) use self::plan::Plan;
pub(crate) use self::proof::{Proof, table};
pub(crate) use self::relay::reserve_whole;
pub(crate) use self::scan::{Block, files_at_once, scan, scan_twice};
pub(crate) use self::schedule::run;
pub(crate) use self::seal::store;
pub(crate) use self::trail::Trail;
pub use self::verify::CheckedBy;
pub(crate) use self::verify::conclude::{compare_at_source, published_checksum, with_true_parts};
pub(crate) use self::verify::{Evidence, FileHasher, Verdict};
use crate::context::Context;
use crate::{Error, ErrorKind, Result};

/// What a transfer is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// Fill the plans' targets. The cache gets a copy if it can take one.
    Memory,
    /// Fill the cache, or fail.
    Cache(Recheck),
    /// Fill the targets and the cache, or fail, for a load that follows. Nothing waits for the disk.
    Early,
}

/// Which of the blocks that are on disk already a transfer reads, though no target wants them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recheck {
    /// Those of files that are not sealed. A sealed one is taken on its size and time.
    Unsealed,
    /// Those that were not written or checked since the file was opened.
    Unseen,
    All,
}

impl Goal {
    /// Turns a failure of the cache into a warning, if the transfer can do without it.
    fn tolerate<T>(self, context: &Context, result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
        match result.map_err(Into::into) {
            Err(error) if self == Self::Memory => {
                context.reporter.warn_uncached(&error);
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
}

/// Whether `error` is the cache's rather than the store's or the model's.
pub(crate) fn is_cache_failure(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Io | ErrorKind::NoSpace)
}

pub(crate) fn offline<S: AsRef<str>>(missing: impl IntoIterator<Item = S>) -> Error {
    let names = crate::base::error::some_of(missing);
    let message = format!("mega is offline, and the cache lacks some or all of {names}");
    Error::new(ErrorKind::Offline, message, "unset MEGA_OFFLINE and run again, or `mega prefetch` the model first")
}

//! What a transfer is for, which decides whether it can do without the cache, and what it reports.

use crate::context::Context;
use crate::{Error, ErrorKind, Result};

/// What a transfer must achieve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Goal {
    /// Fill the plans' targets. The cache gets a copy if it can take one.
    Memory,
    /// Fill the cache, or fail.
    Cache(Recheck),
    /// Fill both the targets and the cache, or fail. This is for a load that follows at once, so no writeback is
    /// started.
    MemoryAndCache,
}

/// Which of the blocks that are on disk already a transfer reads and checks, although no target wants them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Recheck {
    /// Like `Unseen`, except that a sealed file is trusted on its size and time.
    Unsealed,
    /// Those that have not been written or checked since the file was opened.
    Unseen,
    All,
}

impl Goal {
    pub(super) fn recheck(self) -> Recheck {
        match self {
            Self::Cache(recheck) => recheck,
            Self::Memory | Self::MemoryAndCache => Recheck::Unsealed,
        }
    }

    /// Whether a failure of the cache fails the transfer.
    pub(super) fn needs_cache(self) -> bool {
        self != Self::Memory
    }

    /// Takes the `result` of an operation on the cache. If it has failed, and the transfer can do without the cache,
    /// this warns and returns `None`.
    pub(super) fn tolerate<T>(self, context: &Context, result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
        match result.map_err(Into::into) {
            Ok(value) => Ok(Some(value)),
            Err(error) if self.needs_cache() => Err(error),
            Err(error) => {
                context.reporter.warn_uncached(&error);
                Ok(None)
            }
        }
    }
}

/// What a transfer has done.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Report {
    /// Whether any bytes came from the store.
    pub fetched: bool,
}

/// Whether `error` is the cache's fault rather than the store's or the model's.
pub(crate) fn is_cache_failure(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Io | ErrorKind::NoSpace)
}

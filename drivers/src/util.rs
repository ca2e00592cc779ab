//! Small helpers that several modules need.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The number of bytes in `span`.
pub(crate) fn length(span: &Range<u64>) -> usize {
    (span.end - span.start) as usize
}

/// Locks `mutex`, even if a thread has panicked while holding it.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

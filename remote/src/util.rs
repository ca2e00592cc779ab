//! Small helpers that several modules need.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, even if a thread has panicked while holding it.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Text that no other call returns. It includes the process id, because a forked child inherits the state of the random
/// generator.
pub(crate) fn nonce() -> String {
    format!("{}-{:032x}", std::process::id(), fastrand::u128(..))
}

//! Keeps a forked child from closing what its parent still uses.

use std::ops::Deref;

/// A value that only the process that made it drops. A forked child leaks it instead.
///
/// Its sockets are registered with a poller that parent and child share, so dropping it in the child would unregister
/// them for the parent too.
pub(crate) struct ProcessOwned<T> {
    /// `None` only during `drop`.
    value: Option<T>,
    process_id: u32,
}

impl<T> ProcessOwned<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), process_id: std::process::id() }
    }
}

impl<T> Deref for ProcessOwned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only `drop` takes the value")
    }
}

impl<T> Drop for ProcessOwned<T> {
    fn drop(&mut self) {
        if self.process_id != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}

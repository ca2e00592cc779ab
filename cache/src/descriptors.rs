//! Keeping the open files of a model within `ulimit -n`, however many shards it has.
//!
//! A file stays open while there is room. Past that, those that were opened longest ago and are not being used are
//! closed, and opened again when they are next needed.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::os;

/// How many descriptors all pools of this process hold.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Half of a low limit, and this much of a high one, is left for connections and for the rest of the program.
const LEFT_FREE: usize = 1024;

/// Open files that may be closed. Each cache has its own, so that a forked child waits for no lock of its parent's.
#[derive(Debug, Default)]
pub struct DescriptorPool(Mutex<VecDeque<Weak<dyn Closable>>>);

/// One or more open files, which their pool may close while nobody is using them.
#[derive(Debug)]
pub struct Pooled<T> {
    pool: Arc<DescriptorPool>,
    slot: Arc<Slot<T>>,
}

#[derive(Debug)]
struct Slot<T> {
    files: Mutex<Option<Arc<T>>>,
    descriptors: usize,
}

trait Closable: Debug + Send + Sync {
    /// False if it is in use.
    fn close(&self) -> bool;
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: Debug + Send + Sync> Closable for Slot<T> {
    fn close(&self) -> bool {
        let Ok(mut files) = self.files.try_lock() else { return false };
        if files.take_if(|files| Arc::strong_count(files) == 1).is_some() {
            OPEN.fetch_sub(self.descriptors, Relaxed);
        }
        files.is_none()
    }
}

impl<T> Drop for Slot<T> {
    fn drop(&mut self) {
        if locked(&self.files).is_some() {
            OPEN.fetch_sub(self.descriptors, Relaxed);
        }
    }
}

impl DescriptorPool {
    fn add(&self, slot: Weak<dyn Closable>) {
        let limit = os::open_file_limit();
        let room = limit - LEFT_FREE.min(limit / 2);
        let mut slots = locked(&self.0);
        for _ in 0..slots.len() {
            let Some(oldest) = slots.pop_front_if(|_| OPEN.load(Relaxed) > room) else { break };
            if oldest.upgrade().is_some_and(|oldest| !oldest.close()) {
                slots.push_back(oldest);
            }
        }
        if slots.len() > 2 * OPEN.load(Relaxed) + 64 {
            slots.retain(|slot| slot.strong_count() > 0);
        }
        slots.push_back(slot);
    }
}

impl<T: Debug + Send + Sync + 'static> Pooled<T> {
    /// For a `T` that takes so many `descriptors`. It starts closed.
    pub fn new(pool: &Arc<DescriptorPool>, descriptors: usize) -> Self {
        Self { pool: pool.clone(), slot: Arc::new(Slot { files: Mutex::new(None), descriptors }) }
    }

    /// The files, from `open` if they are closed. They stay open for as long as the result lives.
    pub fn get(&self, open: impl FnOnce() -> io::Result<T>) -> io::Result<Arc<T>> {
        let mut slot = locked(&self.slot.files);
        if let Some(files) = &*slot {
            return Ok(files.clone());
        }
        let files = slot.insert(Arc::new(open()?)).clone();
        OPEN.fetch_add(self.slot.descriptors, Relaxed);
        drop(slot);
        self.pool.add(Arc::downgrade(&self.slot) as _);
        Ok(files)
    }

    /// Whether `files` came from this.
    pub fn holds(&self, files: &Arc<T>) -> bool {
        locked(&self.slot.files).as_ref().is_some_and(|ours| Arc::ptr_eq(ours, files))
    }
}

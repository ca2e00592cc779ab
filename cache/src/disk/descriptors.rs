//! Keeping the open files of a model within `ulimit -n`, however many shards it has.
//!
//! A file stays open while there is room. Past that, those that were opened longest ago and are not being used are
//! closed, and opened again when they are next needed.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::os;

/// How many descriptors all pools of this process hold.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// This many descriptors, or half the limit if that is less, are left for connections and the rest of the program.
const LEFT_FREE: usize = 1024;

/// A set of open files that may be closed when descriptors run short.
///
/// Each cache has its own pool, so that a forked child never waits for a mutex that its parent's threads held.
#[derive(Debug, Default)]
pub struct DescriptorPool(Mutex<VecDeque<Weak<dyn Closable>>>);

/// One or more open files, which their pool may close while nobody is using them.
#[derive(Debug)]
pub struct Pooled<T> {
    pool: Arc<DescriptorPool>,
    member: Arc<Member<T>>,
}

/// The part of a [`Pooled`] that its pool can reach.
#[derive(Debug)]
struct Member<T> {
    files: Mutex<Option<Arc<T>>>,
    descriptors: usize,
}

trait Closable: Debug + Send + Sync {
    /// Closes the files, unless they are in use. Returns whether they are closed.
    fn close(&self) -> bool;
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T: Debug + Send + Sync> Closable for Member<T> {
    fn close(&self) -> bool {
        let Ok(mut files) = self.files.try_lock() else { return false };
        if files.take_if(|files| Arc::strong_count(files) == 1).is_some() {
            OPEN.fetch_sub(self.descriptors, Relaxed);
        }
        files.is_none()
    }
}

impl<T> Drop for Member<T> {
    fn drop(&mut self) {
        if locked(&self.files).is_some() {
            OPEN.fetch_sub(self.descriptors, Relaxed);
        }
    }
}

impl DescriptorPool {
    /// Adds `member`, which has just been opened, and closes the oldest others while too many are open.
    fn add(&self, member: Weak<dyn Closable>) {
        let limit = os::open_file_limit();
        let room = limit - LEFT_FREE.min(limit / 2);
        let mut members = locked(&self.0);
        for _ in 0..members.len() {
            let Some(oldest) = members.pop_front_if(|_| OPEN.load(Relaxed) > room) else { break };
            if oldest.upgrade().is_some_and(|oldest| !oldest.close()) {
                members.push_back(oldest);
            }
        }
        // Forget the members that have been dropped, but only now and then, since that takes a pass over all.
        if members.len() > 2 * OPEN.load(Relaxed) + 64 {
            members.retain(|member| member.strong_count() > 0);
        }
        members.push_back(member);
    }
}

impl<T: Debug + Send + Sync + 'static> Pooled<T> {
    /// Adds a `T` to `pool` that takes this many `descriptors` while it is open. It starts closed.
    pub fn new(pool: &Arc<DescriptorPool>, descriptors: usize) -> Self {
        Self { pool: pool.clone(), member: Arc::new(Member { files: Mutex::new(None), descriptors }) }
    }

    /// Returns the files, calling `open` if they are closed. They stay open for as long as the result lives.
    pub fn get(&self, open: impl FnOnce() -> io::Result<T>) -> io::Result<Arc<T>> {
        let mut open_files = locked(&self.member.files);
        if let Some(files) = &*open_files {
            return Ok(files.clone());
        }
        let files = open_files.insert(Arc::new(open()?)).clone();
        OPEN.fetch_add(self.member.descriptors, Relaxed);
        drop(open_files);
        self.pool.add(Arc::downgrade(&self.member) as _);
        Ok(files)
    }

    /// Whether `files` came from this value's [`Pooled::get`].
    pub fn holds(&self, files: &Arc<T>) -> bool {
        locked(&self.member.files).as_ref().is_some_and(|ours| Arc::ptr_eq(ours, files))
    }
}

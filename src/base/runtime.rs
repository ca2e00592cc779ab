//! This crate's threads, started on first use and again after a fork.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake};
use std::thread::Thread;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt};
use tokio::runtime::Runtime;
use tokio::task::{JoinError, JoinHandle};

use super::os;
use crate::format::Header;
use crate::{Error, Result};

/// What all loaders in a process share. A forked child leaks its parent's: the threads behind it are gone.
pub(crate) struct Process {
    pub id: u32,
    runtime: Runtime,
    /// Parsed headers, by cache key and the CRC of their bytes.
    pub headers: moka::sync::Cache<(mega_cache::Key, u32), Arc<Header>>,
}

impl Process {
    pub fn current() -> Result<&'static Self> {
        static CURRENT: Mutex<Option<&'static Process>> = Mutex::new(None);
        let (mut current, id) = (locked(&CURRENT), std::process::id());
        if let Some(process) = current.filter(|process| process.id == id) {
            return Ok(process);
        }
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(os::cores().clamp(2, 32)).thread_name("mega").enable_all().build();
        let runtime = runtime.map_err(|error| Error::io("start", "worker threads", &error))?;
        let weigh = |_: &_, header: &Arc<Header>| header.weight().try_into().unwrap_or(u32::MAX);
        let headers = moka::sync::Cache::builder().max_capacity(64 << 20).weigher(weigh).build();
        // For the connections and a thousand shards, if the limit allows; done while the first request is under way.
        runtime.spawn_blocking(|| [4000, 1000].into_iter().any(os::grow_descriptor_table));
        Ok(current.insert(Box::leak(Box::new(Self { id, runtime, headers }))))
    }

    /// Starts `work` at once.
    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> Task<T> {
        Task(self.runtime.spawn(work))
    }
}

/// Work in progress, which is cancelled when this is dropped.
pub(crate) struct Task<T>(JoinHandle<T>);

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        Pin::new(&mut self.0).poll(context).map(joined)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Passes a task's panic on. Tasks are cancelled only by dropping what would join them.
pub(crate) fn joined<T>(result: Result<T, JoinError>) -> T {
    result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Runs `work`, which waits for a disk or takes long, off the threads that serve connections.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work).await)
}

/// Like [`blocking`], for work that watches a flag, which is set when its result is no longer wanted.
pub(crate) async fn stoppable<T: Send + 'static>(work: impl FnOnce(&AtomicBool) -> T + Send + 'static) -> T {
    struct Stop(Arc<AtomicBool>);
    impl Drop for Stop {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stop = Stop(Arc::default());
    let flag = stop.0.clone();
    blocking(move || work(&flag)).await
}

/// The results of `work`, in order, with up to `at_once` items under way. It stops at the first failure in that order.
pub(crate) async fn all<T>(work: Vec<impl Future<Output = Result<T>>>, at_once: usize) -> Result<Vec<T>> {
    futures_util::stream::iter(work).buffered(at_once).try_collect().await
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for one of this crate's futures on the calling thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let Ok(output) = block_on_with(future, || Ok::<_, std::convert::Infallible>(()));
    output
}

/// Like [`block_on`], but calls `tick` about every 50 ms, to draw progress or look for signals. An error from it
/// cancels the work.
pub fn block_on_with<T, E>(future: impl Future<Output = T>, mut tick: impl FnMut() -> Result<(), E>) -> Result<T, E> {
    const TICK: Duration = Duration::from_millis(50);
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unpark(std::thread::current())).into();
    let (mut future, mut context, mut due) = (pin!(future), Context::from_waker(&waker), Instant::now() + TICK);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut context) {
            return Ok(output);
        }
        std::thread::park_timeout(due.saturating_duration_since(Instant::now()));
        if Instant::now() >= due {
            tick()?;
            due = Instant::now() + TICK;
        }
    }
}

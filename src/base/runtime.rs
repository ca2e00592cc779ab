//! This crate's threads, and the ways to run work on them and to wait for it.
//!
//! All loaders in a process share one tokio runtime, which is started on first use and again after a fork. Work is
//! cancelled by dropping what waits for it.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake};
use std::thread::Thread;
use std::time::{Duration, Instant};

use futures_util::stream::FuturesOrdered;
use futures_util::{StreamExt, TryStreamExt};
use tokio::runtime::Runtime;
use tokio::task::{JoinError, JoinHandle};

use super::os;
use crate::{Error, Result};

/// A value for a `static`, of which each process has its own.
///
/// A forked child has none of its parent's threads, and a lock that one of them held stays locked. So the child leaks
/// its parent's value and makes a new one.
pub(crate) struct PerProcess<T: 'static>(Mutex<Option<(u32, &'static T)>>);

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// This process's value, which `make` makes on first use.
    pub fn get_or_try_init<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&'static T, E> {
        let mut current = locked(&self.0);
        let process_id = std::process::id();
        if let Some((owner, value)) = *current
            && owner == process_id
        {
            return Ok(value);
        }
        let value: &'static T = Box::leak(Box::new(make()?));
        *current = Some((process_id, value));
        Ok(value)
    }
}

/// The threads that all loaders in a process share.
pub(crate) struct Process {
    /// The id of the process that started them.
    pub id: u32,
    runtime: Runtime,
}

impl Process {
    /// This process's threads, which are started on first use.
    pub fn current() -> Result<&'static Self> {
        static CURRENT: PerProcess<Process> = PerProcess::new();
        CURRENT.get_or_try_init(Self::start)
    }

    fn start() -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(os::cores().clamp(2, 32))
            // By default, tokio looks at sockets and timers once in 61 polls of tasks. Here a poll can move 512 KiB.
            .event_interval(16)
            .thread_name("mega")
            .on_thread_start(os::block_sigpipe_on_this_thread)
            .enable_all()
            .build()
            .map_err(|error| Error::io("start", "worker threads", &error))?;
        // Make space for the descriptors of the connections and a thousand shards, or for fewer if the limit is lower.
        // It is done in the background, while the first request is under way.
        runtime.spawn_blocking(|| os::grow_descriptor_table(4000).or_else(|_| os::grow_descriptor_table(1000)));
        Ok(Self { id: std::process::id(), runtime })
    }

    /// Starts `work` at once, without waiting for the result to be polled.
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

/// The output of a finished task. If the task panicked, the panic continues here.
///
/// The task cannot have been cancelled, since that is done only by dropping what waits for it.
pub(crate) fn joined<T>(result: Result<T, JoinError>) -> T {
    result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// Runs `work`, which waits for a disk or takes long, on another thread than those that serve connections.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work).await)
}

/// Runs `work` as [`blocking`] does, and gives it a flag that is set when this future is dropped. A thread cannot be
/// cancelled, so `work` should check the flag and return early.
pub(crate) async fn stoppable<T: Send + 'static>(work: impl FnOnce(&AtomicBool) -> T + Send + 'static) -> T {
    struct SetOnDrop(Arc<AtomicBool>);
    impl Drop for SetOnDrop {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let guard = SetOnDrop(Arc::default());
    let stop = guard.0.clone();
    blocking(move || work(&stop)).await
}

/// The results of `work`, in order, with up to `at_once` items under way. It stops at the first failure in that order.
pub(crate) async fn all<T>(work: Vec<impl Future<Output = Result<T>>>, at_once: usize) -> Result<Vec<T>> {
    futures_util::stream::iter(work).buffered(at_once).try_collect().await
}

/// Like [`all`], but after a failure it waits for the items that are under way. It starts no others.
pub(crate) async fn all_without_cancelling<T>(
    work: Vec<impl Future<Output = Result<T>>>,
    at_once: usize,
) -> Result<Vec<T>> {
    let mut waiting = work.into_iter();
    let mut under_way: FuturesOrdered<_> = waiting.by_ref().take(at_once).collect();
    let mut results = Vec::new();
    while let Some(result) = under_way.next().await {
        match result {
            Ok(value) => results.push(value),
            Err(error) => {
                while under_way.next().await.is_some() {}
                return Err(error);
            }
        }
        under_way.extend(waiting.next());
    }
    Ok(results)
}

/// Locks `mutex`, even if a thread has panicked while holding it.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for one of this crate's futures on the calling thread.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let Ok(output) = block_on_with(future, || Ok::<_, std::convert::Infallible>(()));
    output
}

/// Waits for one of this crate's futures on the calling thread, and calls `tick` about every 50 ms meanwhile, to draw
/// progress or look for signals. An error from `tick` cancels the work.
pub fn block_on_with<T, E>(future: impl Future<Output = T>, mut tick: impl FnMut() -> Result<(), E>) -> Result<T, E> {
    const TICK: Duration = Duration::from_millis(50);
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unpark(std::thread::current())).into();
    let mut context = Context::from_waker(&waker);
    let mut future = pin!(future);
    let mut next_tick = Instant::now() + TICK;
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut context) {
            return Ok(output);
        }
        std::thread::park_timeout(next_tick.saturating_duration_since(Instant::now()));
        if Instant::now() >= next_tick {
            tick()?;
            next_tick = Instant::now() + TICK;
        }
    }
}

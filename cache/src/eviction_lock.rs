//! The lock that one process at a time holds while it reserves space, evicts, pins or adds a model to the catalog.
//!
//! A process that is stopped while it holds the lock must not stop all the others. So the holder keeps changing a
//! heartbeat in the [`SharedState`], and a waiter goes on without the lock once the heartbeat has stood still for the
//! timeout. That can cost space or a refetch, but never a wrong byte.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::disk::dir::CacheDir;
use crate::error::Result;
use crate::shared_state::SharedState;

/// The longest wait for a holder that is still running. Deleting terabytes takes minutes, but after this long the disk
/// is taken to hang.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// The eviction lock of one cache, as one process sees it.
#[derive(Debug)]
pub(crate) struct EvictionLock {
    /// How long the heartbeat may stand still before the holder counts as stopped.
    timeout: Duration,
    /// The heartbeat of the last holder that counted as stopped, so that it is waited for only once.
    stopped_heartbeat: AtomicU64,
}

/// Holds the [`EvictionLock`] until it is dropped.
pub(crate) struct EvictionGuard {
    state: Arc<SharedState>,
    /// Dropping this ends the thread that keeps the heartbeat going.
    _stop_heartbeat: mpsc::Sender<()>,
}

impl EvictionLock {
    pub fn new(timeout: Duration) -> Self {
        Self { timeout, stopped_heartbeat: AtomicU64::default() }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Waits until the lock is free, or until its holder counts as stopped.
    pub fn acquire(&self, dir: &CacheDir) -> Result<EvictionGuard> {
        let state = Arc::new(SharedState::open(dir)?);
        let began = Instant::now();
        loop {
            let heartbeat = state.heartbeat();
            let is_known_to_be_stopped = heartbeat == self.stopped_heartbeat.load(Relaxed);
            let timeout = if is_known_to_be_stopped { Duration::ZERO } else { self.timeout };
            if state.wait_for_eviction_lock(timeout) {
                state.beat();
                break;
            }
            if state.heartbeat() == heartbeat || began.elapsed() > LONGEST_WAIT {
                self.stopped_heartbeat.store(heartbeat, Relaxed);
                break;
            }
        }
        let stop_heartbeat = start_heartbeat(&state, self.timeout / 4);
        Ok(EvictionGuard { state, _stop_heartbeat: stop_heartbeat })
    }
}

impl EvictionGuard {
    /// The shared state, whose usage the lock protects.
    pub fn state(&self) -> &SharedState {
        &self.state
    }
}

/// Starts a thread that changes the heartbeat at each `interval`, until the result is dropped.
fn start_heartbeat(state: &Arc<SharedState>, interval: Duration) -> mpsc::Sender<()> {
    let (stop, stopped) = mpsc::channel();
    // The thread must not keep the file open, or the lock would outlast its guard.
    let state = Arc::downgrade(state);
    let _ = std::thread::Builder::new().spawn(move || {
        while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            if let Some(state) = state.upgrade() {
                state.beat();
            }
        }
    });
    stop
}

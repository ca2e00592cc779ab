//! Spacing out the writes to one object, in stores that ask for it.
//!
//! Google Cloud Storage and Cloudflare R2 allow one write a second to each object, and answer 429 to more. A push
//! writes its journal several times in a row. Other stores have no such limit, so writes are spaced out only after a
//! 429.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::util::locked;

/// The least time between two writes to one object.
const INTERVAL: Duration = Duration::from_secs(1);

/// Remembers the recent writes to the files of one folder.
#[derive(Default)]
pub(super) struct WritePacer {
    is_needed: AtomicBool,
    /// When each file may next be written, by its name.
    free_at: Mutex<HashMap<String, Instant>>,
}

impl WritePacer {
    /// Waits until the store will take another write to the file `name`.
    pub async fn wait(&self, name: &str) {
        let free_at = locked(&self.free_at).get(name).copied();
        if let Some(free_at) = free_at.filter(|_| self.is_needed.load(Relaxed)) {
            tokio::time::sleep_until(free_at.into()).await;
        }
    }

    /// Notes that the store has just written or deleted the file `name`.
    pub fn note_write(&self, name: &str) {
        let now = Instant::now();
        let mut free_at = locked(&self.free_at);
        free_at.retain(|_, time| *time > now);
        free_at.insert(name.into(), now + INTERVAL);
    }

    /// Notes that the store has answered 429 to a write of the file `name`.
    pub fn note_refusal(&self, name: &str) {
        if locked(&self.free_at).contains_key(name) {
            self.is_needed.store(true, Relaxed);
        }
    }
}

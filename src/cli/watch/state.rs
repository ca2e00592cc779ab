//! What a watch knows about each of its models, and when each is due.
//!
//! The watching thread is the only writer. The server reads the same state, so the lock is never held during a
//! prefetch.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use mega_cache::Key;

use crate::HeldFolder;
use crate::base::runtime::locked;
use crate::cli::model_list::ListedModel;

/// The wait after a first failure. It doubles with each further one, up to the interval.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
/// How often a version that does not change is read against its CRCs again.
const VERIFY_INTERVAL: Duration = Duration::from_secs(86_400);

/// The watched models, shared with the server.
pub(super) type SharedModels = Arc<Mutex<Vec<WatchedModel>>>;

pub(super) struct WatchedModel {
    pub listed: ListedModel,
    /// Its latest complete version, which is safe from eviction while it is held.
    pub held: Option<HeldFolder>,
    /// When the store last confirmed that the held version is the latest.
    pub confirmed_at: Option<SystemTime>,
    /// When the held version was last read against its CRCs.
    verified_at: Option<Instant>,
    /// Whether its last prefetch found it in the store, but found no room for it in the cache.
    pub lacks_room: bool,
    /// How many of its prefetches have failed.
    pub failures: u64,
    /// The wait after the next failure.
    backoff: Duration,
    /// When it is next prefetched.
    due: Instant,
}

impl WatchedModel {
    fn new(listed: ListedModel) -> Self {
        Self {
            listed,
            held: None,
            confirmed_at: None,
            verified_at: None,
            lacks_room: false,
            failures: 0,
            backoff: FIRST_BACKOFF,
            due: Instant::now(),
        }
    }

    /// The held version, unless it is time to read that against its CRCs again.
    pub fn recently_verified_version(&self, now: Instant) -> Option<Key> {
        let held = self.held.as_ref()?;
        let is_recent = now - self.verified_at? < VERIFY_INTERVAL;
        is_recent.then(|| held.version.clone())
    }

    /// Whether a prefetch with `--pin` has pinned it. A version that the store has not confirmed is pinned only
    /// offline.
    pub fn is_pinned(&self, is_offline: bool) -> bool {
        self.held.is_some() && (self.confirmed_at.is_some() || is_offline)
    }

    /// Whether the held version is the one in `folder`.
    pub fn holds(&self, folder: &Path) -> bool {
        self.held.as_ref().is_some_and(|held| held.path() == folder)
    }

    /// Holds `folder` in place of the previous version. `was_verified` says whether the prefetch read it against its
    /// CRCs.
    pub fn record_success(&mut self, folder: HeldFolder, was_verified: bool, interval: Duration) {
        if was_verified {
            self.verified_at = Some(Instant::now());
        }
        if !folder.is_stale() {
            self.confirmed_at = Some(SystemTime::now());
        }
        self.held = Some(folder);
        self.backoff = FIRST_BACKOFF;
        self.schedule_after(interval);
    }

    /// Counts a failed prefetch. The held version is kept, unless someone has removed its folder.
    pub fn record_failure(&mut self, interval: Duration) {
        self.held.take_if(|folder| !folder.path().exists());
        self.failures += 1;
        let wait = self.backoff.min(interval);
        self.backoff = wait * 2;
        self.schedule_after(wait);
    }

    fn schedule_after(&mut self, wait: Duration) {
        // Vary the wait by 10%, so that nodes that started together do not keep asking the store at the same moment.
        self.due = Instant::now() + wait.mul_f64(0.9 + fastrand::f64() / 5.0);
    }
}

/// The index of the model that is due first, and the time until then. `None` if there are no models.
pub(super) fn next_due(models: &SharedModels) -> Option<(usize, Duration)> {
    let (due, index) = locked(models).iter().enumerate().map(|(index, model)| (model.due, index)).min()?;
    Some((index, due.saturating_duration_since(Instant::now())))
}

/// Whether the model at `index` lacks room, and every other model is either cached or lacks only room too.
pub(super) fn needs_only_room(models: &SharedModels, index: usize) -> bool {
    let models = locked(models);
    models[index].lacks_room && models.iter().all(|model| model.held.is_some() || model.lacks_room)
}

/// Releases the models that are not in `list`, and adds those of `list` that are new.
pub(super) fn sync_with_list(models: &SharedModels, list: &[ListedModel]) {
    let mut models = locked(models);
    models.retain(|model| list.contains(&model.listed));
    for listed in list {
        if !models.iter().any(|model| model.listed == *listed) {
            models.push(WatchedModel::new(listed.clone()));
        }
    }
}

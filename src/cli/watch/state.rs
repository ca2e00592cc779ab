//! What a watch knows about each of its models, and when each is due.
//!
//! The main loop, the checks and the server share this state, so its lock is never held during a prefetch.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use mega_cache::Key;

use crate::base::runtime::locked;
use crate::cli::model_list::ListedModel;
use crate::{HeldFolder, Loader};

/// The wait after a first failure. It doubles with each further one, up to the interval.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
/// How often a version that does not change is read against its CRCs again.
const VERIFY_INTERVAL: Duration = Duration::from_secs(86_400);

/// The watched models, shared with the server.
pub(super) type SharedModels = Arc<Mutex<Vec<WatchedModel>>>;

pub(super) struct WatchedModel {
    pub listed: ListedModel,
    /// Its [store](ListedModel::store).
    pub store: String,
    /// The loader of its checks.
    pub loader: Loader,
    /// Whether a check is prefetching it.
    pub is_fetching: bool,
    /// Its latest complete version, which is safe from eviction while it is held.
    pub held: Option<HeldFolder>,
    /// When the store last confirmed that the held version is the latest.
    pub confirmed_at: Option<SystemTime>,
    /// When the held version was last read against its CRCs.
    verified_at: Option<Instant>,
    /// Whether any check has pinned it. A check during an outage pins nothing.
    was_pinned: bool,
    /// Whether its last prefetch found it in the store, but found no room for it in the cache.
    pub lacks_room: bool,
    /// How many of its prefetches have failed.
    pub failures: u64,
    /// Whether the command of `--on-change` has yet to succeed for the held version.
    pub owes_command: bool,
    /// How often that command has failed.
    pub command_failures: u64,
    /// The wait after the next failure.
    backoff: Duration,
    /// When it is next prefetched.
    pub due: Instant,
}

impl WatchedModel {
    fn new(listed: ListedModel, loader: Loader) -> Self {
        Self {
            store: listed.store(),
            listed,
            loader,
            is_fetching: false,
            held: None,
            confirmed_at: None,
            verified_at: None,
            was_pinned: false,
            lacks_room: false,
            failures: 0,
            owes_command: false,
            command_failures: 0,
            backoff: FIRST_BACKOFF,
            due: Instant::now(),
        }
    }

    /// The held version's files, unless it is time to read them against their CRCs again.
    pub fn recently_verified_files(&self, now: Instant) -> Option<Key> {
        let held = self.held.as_ref()?;
        let is_recent = now - self.verified_at? < VERIFY_INTERVAL;
        is_recent.then(|| held.files_key.clone())
    }

    pub fn is_pinned(&self) -> bool {
        self.held.is_some() && self.was_pinned
    }

    /// Holds `folder` in place of the previous version, which it returns. `was_verified` says whether the prefetch read
    /// it against its CRCs.
    pub fn record_success(&mut self, folder: HeldFolder, was_verified: bool, interval: Duration) -> Option<HeldFolder> {
        if was_verified {
            self.verified_at = Some(Instant::now());
        }
        if !folder.is_stale() {
            self.confirmed_at = Some(SystemTime::now());
        }
        self.was_pinned |= folder.is_pinned;
        self.owes_command |= is_change(self.held.as_ref(), &folder);
        self.backoff = FIRST_BACKOFF;
        self.schedule_after(interval);
        self.held.replace(folder)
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
        self.is_fetching = false;
        // Vary the wait by 10%, so that nodes that started together do not keep asking the store at the same moment.
        self.due = Instant::now() + wait.mul_f64(0.9 + fastrand::f64() / 5.0);
    }
}

/// Whether `folder` is another folder, or has another version, than the one that was held `before`.
pub(super) fn is_change(before: Option<&HeldFolder>, folder: &HeldFolder) -> bool {
    before.is_none_or(|before| before.path() != folder.path() || before.version() != folder.version())
}

/// Whether every model is either cached or lacks only room.
pub(super) fn needs_only_room(models: &SharedModels) -> bool {
    locked(models).iter().all(|model| model.held.is_some() || model.lacks_room)
}

/// Releases the models that are not in `list`, and adds those of `list` that are new. One whose revision has changed is
/// due at once, and keeps the version that it holds until it has the other.
pub(super) fn sync_with_list(models: &SharedModels, list: &[ListedModel], loader: &Loader) {
    let mut models = locked(models);
    let mut unlisted: Vec<_> = models.extract_if(.., |model| !list.contains(&model.listed)).collect();
    for listed in list {
        if models.iter().any(|model| model.listed == *listed) {
            continue;
        }
        let earlier = unlisted.extract_if(.., |model| model.listed.is_same_model(listed)).next();
        models.push(match earlier {
            Some(model) => WatchedModel { listed: listed.clone(), is_fetching: false, due: Instant::now(), ..model },
            None => WatchedModel::new(listed.clone(), loader.sibling()),
        });
    }
}

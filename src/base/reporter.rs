//! What work reports to its caller while it runs: progress, warnings and measurements.
//!
//! A warning is given once for each topic. It goes to `tracing` at once, and waits here for the caller to take it.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use mega_remote::Meter;

use super::error::{Error, printable};
use super::runtime::locked;
use super::stats::Meters;

/// How far a [`Loader`](crate::Loader) is.
///
/// While there is a `phase`, the numbers are that phase's alone, and start from zero with it. Otherwise they cover all
/// that the loader has been asked for, and never fall.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes dealt with.
    pub done: u64,
    /// Bytes known to be needed.
    pub total: u64,
    /// The step that a push, or the writing of a manifest, is at.
    pub phase: Option<Phase>,
}

/// A step of work that goes over its bytes more than once. It displays as one word in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Phase {
    /// Reading files to work out their checksums.
    Hashing,
    /// Reading the destination's files, to see whether they are what they should be.
    Comparing,
    /// Uploading or copying files.
    Sending,
    /// Making and uploading patches and packs.
    Encoding,
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Hashing => "hashing",
            Self::Comparing => "comparing",
            Self::Sending => "sending",
            Self::Encoding => "encoding",
        })
    }
}

/// Collects the progress, warnings and measurements of one loader. Any thread may report to it.
pub(crate) struct Reporter {
    pub meters: Arc<Meters>,
    /// When the loader was made. The meters count time from here.
    pub began: Instant,
    /// Whether warnings are kept from `tracing`. See [`Reporter::buffered`].
    is_buffered: bool,
    done: AtomicU64,
    total: AtomicU64,
    /// The current phase, with `done` and `total` as they were when it began.
    phase_start: Mutex<Option<Progress>>,
    bytes_from_cache: AtomicU64,
    bytes_saved: AtomicU64,
    /// Damaged blocks that were fetched again, since the last [`Reporter::take_repairs`].
    repairs: AtomicU64,
    has_used_stale_version: AtomicBool,
    /// The first source that was opened, and the id of the version that it was last opened at.
    version: Mutex<Option<(String, String)>>,
    messages: Mutex<Messages>,
}

#[derive(Default)]
struct Messages {
    /// The topics that have had their message.
    topics: HashSet<String>,
    warnings: Vec<Warning>,
    announcements: Vec<String>,
}

struct Warning {
    topic: String,
    text: String,
}

/// Ends the last phase when it is dropped.
pub(crate) struct PhasedWork<'a>(&'a Reporter);

impl Drop for PhasedWork<'_> {
    fn drop(&mut self) {
        *locked(&self.0.phase_start) = None;
    }
}

impl Reporter {
    /// Starts the clock. With `is_traced`, the meters also keep a timeline.
    pub fn new(is_traced: bool) -> Self {
        let began = Instant::now();
        Self::with_meters(Meters::new(began, is_traced), began)
    }

    fn with_meters(meters: Arc<Meters>, began: Instant) -> Self {
        Self {
            meters,
            began,
            is_buffered: false,
            done: AtomicU64::new(0),
            total: AtomicU64::new(0),
            phase_start: Mutex::default(),
            bytes_from_cache: AtomicU64::new(0),
            bytes_saved: AtomicU64::new(0),
            repairs: AtomicU64::new(0),
            has_used_stale_version: AtomicBool::new(false),
            version: Mutex::default(),
            messages: Mutex::default(),
        }
    }

    /// A reporter for work whose result may be thrown away. It keeps its calls, progress and warnings to itself until
    /// this one [absorbs](Self::absorb) it. The disk and the hashing are measured as usual, since that work is real.
    pub fn buffered(&self) -> Self {
        let meters = Meters { calls: Meter::new(self.began, false), ..Meters::clone(&self.meters) };
        Self { is_buffered: true, ..Self::with_meters(Arc::new(meters), self.began) }
    }

    /// Takes over the bytes that a [buffered](Self::buffered) reporter has counted, and its warnings.
    pub fn absorb(&self, buffered: &Self) {
        self.add_from_cache(buffered.bytes_from_cache());
        self.meters.calls.add_bytes(buffered.meters.calls.read().bytes);
        for warning in &locked(&buffered.messages).warnings {
            self.warn(&warning.topic, &warning.text);
        }
    }

    /// Tells the user something, unless there has been a warning on this `topic`.
    pub fn warn(&self, topic: &str, message: impl AsRef<str>) {
        let mut messages = locked(&self.messages);
        if messages.topics.insert(topic.into()) {
            let text = printable(message.as_ref());
            if !self.is_buffered {
                tracing::warn!("{text}");
            }
            messages.warnings.push(Warning { topic: topic.into(), text });
        }
    }

    /// Warns that the cache has failed with `error`, and that the work goes on without it.
    pub fn warn_uncached(&self, error: &Error) {
        self.warn("cache", format!("going on without caching: {error}; {}", error.hint()));
    }

    /// Drops all warnings on `topic` from now on, for a caller that reports the matter in its own way.
    pub fn mute(&self, topic: &str) {
        locked(&self.messages).topics.insert(topic.into());
    }

    /// The warnings since the last call.
    pub fn take_warnings(&self) -> Vec<String> {
        locked(&self.messages).warnings.drain(..).map(|warning| warning.text).collect()
    }

    /// Tells the user what the work is waiting for, once for each `topic`. Unlike a warning, it is of no use
    /// afterwards.
    pub fn announce(&self, topic: &str, message: String) {
        let mut messages = locked(&self.messages);
        if messages.topics.insert(format!("announced {topic}")) {
            let text = printable(&message);
            tracing::warn!("{text}");
            messages.announcements.push(text);
        }
    }

    /// The announcements since the last call.
    pub fn take_announcements(&self) -> Vec<String> {
        std::mem::take(&mut locked(&self.messages).announcements)
    }

    /// Begins another round of a loader that runs for days. Every topic may get a warning again, and the bytes of work
    /// that failed count as done, so that progress can reach its total.
    #[cfg(feature = "cli")]
    pub fn start_afresh(&self) {
        locked(&self.messages).topics.clear();
        self.done.fetch_max(self.total.load(Relaxed), Relaxed);
    }

    /// Adds to the bytes that the work is known to need.
    pub fn add_total(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    /// Adds to the bytes that have been dealt with.
    pub fn add_done(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }

    /// A guard for work that calls [`Reporter::begin_phase`]. Dropping it ends the last phase, even if the work fails.
    pub fn phased_work(&self) -> PhasedWork<'_> {
        PhasedWork(self)
    }

    /// Ends the current phase, and counts further progress towards `phase`.
    pub fn begin_phase(&self, phase: Phase) {
        let done = self.done.load(Relaxed);
        let total = self.total.load(Relaxed);
        *locked(&self.phase_start) = Some(Progress { done, total, phase: Some(phase) });
    }

    /// The progress of the current phase, or of all work if there is none.
    pub fn progress(&self) -> Progress {
        let start = locked(&self.phase_start).unwrap_or(Progress { done: 0, total: 0, phase: None });
        let done = self.done.load(Relaxed).saturating_sub(start.done);
        let total = self.total.load(Relaxed).saturating_sub(start.total);
        Progress { done, total: total.max(done), phase: start.phase }
    }

    /// Counts bytes that were wanted and that the cache had.
    pub fn add_from_cache(&self, bytes: u64) {
        self.bytes_from_cache.fetch_add(bytes, Relaxed);
    }

    pub fn bytes_from_cache(&self) -> u64 {
        self.bytes_from_cache.load(Relaxed)
    }

    /// Counts bytes that a patch or a pack has spared the network.
    pub fn add_saved(&self, bytes: u64) {
        self.bytes_saved.fetch_add(bytes, Relaxed);
    }

    pub fn bytes_saved(&self) -> u64 {
        self.bytes_saved.load(Relaxed)
    }

    /// Counts a damaged block that was fetched again.
    pub fn add_repair(&self) {
        self.repairs.fetch_add(1, Relaxed);
    }

    /// The number of repairs since the last call.
    pub fn take_repairs(&self) -> u64 {
        self.repairs.swap(0, Relaxed)
    }

    /// Notes that a cached version was opened without the store confirming it as the latest.
    pub fn note_stale_version(&self) {
        self.has_used_stale_version.store(true, Relaxed);
    }

    /// Notes that `source` was opened at the version `id`. Any source but the first, such as an adapter's base, is
    /// passed over.
    pub fn note_version(&self, source: String, id: String) {
        let mut version = locked(&self.version);
        if version.as_ref().is_none_or(|(first, _)| *first == source) {
            *version = Some((source, id));
        }
    }

    pub fn version(&self) -> Option<String> {
        locked(&self.version).as_ref().map(|(_, id)| id.clone())
    }

    pub fn has_used_stale_version(&self) -> bool {
        self.has_used_stale_version.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_topic_gets_one_warning() {
        let reporter = Reporter::new(false);
        reporter.warn("a", "first");
        reporter.warn("a", "second");
        reporter.mute("b");
        reporter.warn("b", "muted");
        assert_eq!(reporter.take_warnings(), ["first"]);
        assert!(reporter.take_warnings().is_empty());
    }

    #[test]
    fn an_announcement_is_made_once_and_leaves_its_topic_free_for_a_warning() {
        let reporter = Reporter::new(false);
        reporter.announce("lock", "waiting".into());
        reporter.announce("lock", "still waiting".into());
        reporter.warn("lock", "gave up");
        assert_eq!(reporter.take_announcements(), ["waiting"]);
        assert_eq!(reporter.take_warnings(), ["gave up"]);
    }

    #[test]
    fn a_buffered_reporter_shows_nothing_until_it_is_absorbed() {
        let reporter = Reporter::new(false);
        let buffered = reporter.buffered();
        buffered.warn("a", "held back");
        buffered.add_from_cache(7);
        assert!(reporter.take_warnings().is_empty());
        assert_eq!(reporter.bytes_from_cache(), 0);

        reporter.absorb(&buffered);
        assert_eq!(reporter.take_warnings(), ["held back"]);
        assert_eq!(reporter.bytes_from_cache(), 7);
    }

    #[test]
    fn a_phase_counts_from_zero_and_the_whole_comes_back_after_it() {
        let reporter = Reporter::new(false);
        reporter.add_total(10);
        reporter.add_done(10);
        let work = reporter.phased_work();
        reporter.begin_phase(Phase::Sending);
        reporter.add_total(4);
        reporter.add_done(1);
        let during = reporter.progress();
        assert_eq!((during.done, during.total, during.phase), (1, 4, Some(Phase::Sending)));

        drop(work);
        let after = reporter.progress();
        assert_eq!((after.done, after.total, after.phase), (11, 14, None));
    }
}

//! The one file through which all of a cache's processes coordinate. On disk it is named `ledger`.
//!
//! It holds three groups of numbers: the space in use, the counters and the heartbeat of the eviction lock. Each group
//! is followed by its CRC. The numbers are only shortcuts and statistics: if they are lost, they are measured again or
//! start from zero.
//!
//! It also carries locks, each on one byte: the eviction lock, the lock on the counters, and a lock for each model.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::time::{Duration, SystemTime};

use crate::disk::dir::CacheDir;
use crate::disk::fork::CloseOnFork;
use crate::disk::layout::SHARED_STATE;
use crate::disk::os::{self, Lock};
use crate::error::{At, Result};
use crate::key::{Key, ModelId};
use crate::table::Crc;

/// The offset of the [`Usage`]. The lock on this byte is the eviction lock.
const USAGE: u64 = 0;
/// The offset of the [`Counts`], which are written under a lock on this byte.
const COUNTS: u64 = 64;
/// The offset of a number that keeps changing while the holder of the eviction lock is running.
const HEARTBEAT: u64 = 192;
/// From this offset on, each model has a byte to lock.
const MODELS: u64 = 1 << 20;
/// A process that keeps the counters locked for longer than this has been stopped.
const COUNTS_TIMEOUT: Duration = Duration::from_millis(200);

/// A cache's counters, or amounts to add to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Models that were read with nothing fetched.
    pub hits: u64,
    /// Models of which something was fetched.
    pub misses: u64,
    /// Wanted bytes that the cache had.
    pub read_bytes: u64,
    /// Bytes that came from stores.
    pub fetched_bytes: u64,
    /// Models that were evicted.
    pub evictions: u64,
    /// Bytes that eviction freed.
    pub evicted_bytes: u64,
    /// Damaged blocks that were fetched again.
    pub repairs: u64,
}

impl Counts {
    fn to_stored(self) -> [u64; 7] {
        let Self { hits, misses, read_bytes, fetched_bytes, evictions, evicted_bytes, repairs } = self;
        [hits, misses, read_bytes, fetched_bytes, evictions, evicted_bytes, repairs]
    }

    fn from_stored(stored: [u64; 7]) -> Self {
        let [hits, misses, read_bytes, fetched_bytes, evictions, evicted_bytes, repairs] = stored;
        Self { hits, misses, read_bytes, fetched_bytes, evictions, evicted_bytes, repairs }
    }
}

/// The totals of every process that could write to the cache.
pub(crate) fn read_counts(dir: &CacheDir) -> Counts {
    let Some(state) = SharedState::open_read_only(dir) else { return Counts::default() };
    state.wait_for_lock(Lock::Shared, COUNTS, COUNTS_TIMEOUT);
    Counts::from_stored(state.read(COUNTS).unwrap_or_default())
}

/// Adds `more` to the totals, if the cache exists and can be written.
pub(crate) fn add_counts(dir: &CacheDir, more: Counts) {
    if more == Counts::default() || dir.access_if_present().is_err() {
        return;
    }
    let Ok(state) = SharedState::open(dir) else { return };
    state.wait_for_lock(Lock::Exclusive, COUNTS, COUNTS_TIMEOUT);
    let mut totals: [u64; 7] = state.read(COUNTS).unwrap_or_default();
    for (total, more) in totals.iter_mut().zip(more.to_stored()) {
        *total = total.wrapping_add(more);
    }
    let _ = state.write(COUNTS, &totals);
}

/// The space that a cache takes: what the last inventory found, plus all that has been charged since.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub bytes: u64,
    /// When that inventory ended, in milliseconds since 1970.
    measured_at: u64,
    /// For how many milliseconds it is relied on.
    valid_for: u64,
}

impl Usage {
    /// The result of an inventory that has just ended, and `took` so long.
    ///
    /// Kills, power cuts and earlier releases all leave bytes uncharged, so the total drifts. It is therefore measured
    /// again as often as 1% of the time allows, and at least every ten minutes.
    pub fn measured(bytes: u64, took: Duration) -> Self {
        let valid_for = (took * 100).min(Duration::from_secs(600));
        Self { bytes, measured_at: since_1970().as_millis() as u64, valid_for: valid_for.as_millis() as u64 }
    }

    pub fn plus(self, more: u64) -> Self {
        Self { bytes: self.bytes.saturating_add(more), ..self }
    }

    /// Whether the last inventory took under 20 ms, so that a warm start would not notice another.
    pub fn is_quick_to_measure(self) -> bool {
        self.valid_for < 2000
    }

    /// Whether the last inventory is recent enough to rely on.
    pub fn is_fresh(self) -> bool {
        let now = since_1970().as_millis() as u64;
        now.checked_sub(self.measured_at).is_some_and(|age| age < self.valid_for)
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// The shared file, open. The locks that are taken through it end when it is dropped.
#[derive(Debug)]
pub(crate) struct SharedState(CloseOnFork);

impl SharedState {
    /// Opens the file for writing, and creates it if need be.
    pub fn open(dir: &CacheDir) -> Result<Self> {
        dir.access()?;
        let path = dir.path(SHARED_STATE);
        let open = || File::options().read(true).write(true).open(&path);
        let opened = match open() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let (scratch, access) = dir.scratch()?;
                let created =
                    access.create_file(&scratch.path).and_then(|_| os::rename_no_replace(&scratch.path, &path));
                // If another process has created it first, this opens that one.
                open().map_err(|error| created.err().unwrap_or(error))
            }
            other => other,
        };
        Ok(Self(opened.at("open", &path)?.into()))
    }

    /// Opens the file for reading, which is enough to read the numbers, to hold models, and to see which are held.
    pub fn open_read_only(dir: &CacheDir) -> Option<Self> {
        let file = File::open(dir.path(SHARED_STATE)).ok()?;
        Some(Self(file.into()))
    }

    /// Keeps this file's locks alive across an `exec`.
    pub fn keep_through_exec(&self) -> io::Result<()> {
        os::keep_through_exec(&self.0)
    }

    /// Waits up to `timeout` for the eviction lock, and returns whether it got it.
    pub fn wait_for_eviction_lock(&self, timeout: Duration) -> bool {
        self.wait_for_lock(Lock::Exclusive, USAGE, timeout)
    }

    /// The current heartbeat of the eviction lock. It is never 0, and is 1 if it cannot be read.
    pub fn heartbeat(&self) -> u64 {
        self.read(HEARTBEAT).map_or(1, |[heartbeat]| heartbeat)
    }

    /// Changes the heartbeat. If that fails, other processes take a slow holder of the lock for a stopped one.
    pub fn beat(&self) {
        let _ = self.write(HEARTBEAT, &[since_1970().as_nanos() as u64]);
    }

    /// Holds the model `id`. It waits up to `timeout` for an eviction of that model that has already begun.
    pub fn hold(&self, id: &ModelId, timeout: Duration) {
        self.wait_for_lock(Lock::Shared, lock_offset(id), timeout);
    }

    /// Whether any other open copy of this file holds the model `id`.
    pub fn is_held(&self, id: &ModelId) -> bool {
        let offset = lock_offset(id);
        os::is_locked(&self.0, offset..offset + 1)
    }

    /// Makes whoever wants to hold `id` wait until this is dropped. Returns false if the model is held already.
    pub fn try_block_holds(&self, id: &ModelId) -> bool {
        self.wait_for_lock(Lock::Exclusive, lock_offset(id), Duration::ZERO)
    }

    pub fn usage(&self) -> Option<Usage> {
        let [bytes, measured_at, valid_for] = self.read(USAGE)?;
        Some(Usage { bytes, measured_at, valid_for })
    }

    /// Stores the usage. If that fails, the total is too low until the next inventory.
    pub fn set_usage(&self, usage: Usage) {
        let _ = self.write(USAGE, &[usage.bytes, usage.measured_at, usage.valid_for]);
    }

    /// Waits up to `timeout` for a lock on the byte at `offset`, and returns whether it got it.
    ///
    /// Time is counted by adding up the pauses, not by the clock: if this process is frozen too, that must not count
    /// against the lock's holder.
    fn wait_for_lock(&self, lock: Lock, offset: u64, timeout: Duration) -> bool {
        let mut waited = Duration::ZERO;
        while !os::try_lock(&self.0, lock, offset..offset + 1) {
            if waited >= timeout {
                return false;
            }
            let pause = (waited / 8).clamp(Duration::from_micros(200), Duration::from_millis(20));
            std::thread::sleep(pause);
            waited += pause;
        }
        true
    }

    /// Reads the group of `N` numbers at `offset`. `None` if it is missing or fails its CRC.
    fn read<const N: usize>(&self, offset: u64) -> Option<[u64; N]> {
        let mut words = vec![[0; 8]; N + 1];
        os::read_at(&self.0, words.as_flattened_mut(), offset).ok()?;
        let is_intact = u64::from_le_bytes(words[N]) == u64::from(Crc::of(words[..N].as_flattened()));
        is_intact.then(|| std::array::from_fn(|word| u64::from_le_bytes(words[word])))
    }

    /// Writes a group of numbers at `offset`, followed by their CRC.
    fn write(&self, offset: u64, numbers: &[u64]) -> io::Result<()> {
        let mut bytes: Vec<_> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
        bytes.extend(u64::from(Crc::of(&bytes)).to_le_bytes());
        os::write_at(&self.0, &bytes, offset)
    }
}

/// The offset of the byte whose lock stands for the model `id`.
fn lock_offset(id: &ModelId) -> u64 {
    let key = Key::of([id.source.as_str(), id.version.as_str()]);
    MODELS + u64::from_str_radix(&key.as_str()[..15], 16).expect("a key is hexadecimal")
}

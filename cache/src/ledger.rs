//! The one file that all of a cache's processes meet in: for the space in use, the counters, and locks on models.
//!
//! Its numbers are only shortcuts and statistics. If they are lost, they are measured again or start from zero.

use std::fs::File;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use crate::fork::Unshared;
use crate::os::{self, Lock};
use crate::{At, Cache, Crc, Key, ModelId, Result};

const LEDGER: &str = "ledger";
/// Where the two groups of numbers are. Each is written under a lock on its first byte.
const USAGE: u64 = 0;
const COUNTS: u64 = 64;
/// A number that keeps changing while the process whose turn it is runs.
const PULSE: u64 = 192;
/// Deleting terabytes takes minutes. After this, the disk is taken to hang.
const LONGEST_TURN: Duration = Duration::from_secs(600);
/// Each model has a byte to lock, from here on.
const MODELS: u64 = 1 << 20;
/// A process that keeps the counters locked for longer has been stopped.
const COUNTS_DEADLINE: Duration = Duration::from_millis(200);

/// What has happened to a cache, or what to add to that.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Models that were read with nothing fetched.
    pub hits: u64,
    /// Models of which something was fetched.
    pub misses: u64,
    /// Bytes that the cache had.
    pub read_bytes: u64,
    /// Bytes that came from stores.
    pub fetched_bytes: u64,
    /// Models evicted.
    pub evictions: u64,
    /// The room that it made.
    pub evicted_bytes: u64,
    /// Damaged blocks that were fetched again.
    pub repairs: u64,
}

impl Counts {
    /// In their stored order.
    fn each(&mut self) -> [&mut u64; 7] {
        let Self { hits, misses, read_bytes, fetched_bytes, evictions, evicted_bytes, repairs } = self;
        [hits, misses, read_bytes, fetched_bytes, evictions, evicted_bytes, repairs]
    }
}

/// What a survey found, plus all that has been charged since.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    pub bytes: u64,
    /// When the survey ended, and for how long it is relied on, in milliseconds.
    surveyed: [u64; 2],
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

impl Usage {
    /// Kills, power cuts and earlier releases all leave bytes uncharged. So surveys are repeated as often as a
    /// small share of the time allows.
    pub fn surveyed(bytes: u64, took: Duration) -> Self {
        Self { bytes, surveyed: [now(), (took * 100).min(Duration::from_secs(600)).as_millis() as u64] }
    }

    pub fn plus(self, more: u64) -> Self {
        Self { bytes: self.bytes.saturating_add(more), ..self }
    }

    /// Whether a survey took so little time that a warm start would not notice one.
    pub fn is_quick_to_check(self) -> bool {
        self.surveyed[1] < 2000
    }

    pub fn is_fresh(self) -> bool {
        now().checked_sub(self.surveyed[0]).is_some_and(|age| age < self.surveyed[1])
    }
}

/// An open ledger. Its locks end with it.
#[derive(Debug)]
pub(crate) struct Ledger(Unshared);

/// The sole right to change what the cache may hold.
pub(crate) struct Turn {
    pub ledger: Arc<Ledger>,
    _stop: mpsc::Sender<()>,
}

/// Keeps a model from being evicted, until it is dropped or its process ends.
#[derive(Debug)]
pub struct Hold {
    cache: Cache,
    id: ModelId,
    ledger: Option<Ledger>,
}

impl Hold {
    /// The model that it keeps.
    pub fn id(&self) -> &ModelId {
        &self.id
    }

    /// Makes the hold outlast an `exec`, for as long as the new program keeps the descriptors that it is given.
    pub fn bequeath(&self) -> std::io::Result<()> {
        self.ledger.as_ref().map_or(Ok(()), |ledger| os::keep_through_exec(&ledger.0))
    }
}

impl Drop for Hold {
    /// A model that has been served for a month was last used now.
    fn drop(&mut self) {
        self.cache.note_use(&self.id);
    }
}

impl Cache {
    pub(crate) fn ledger(&self) -> Result<Ledger> {
        let (path, _) = (self.area(LEDGER), self.access()?);
        let open = || File::options().read(true).write(true).open(&path);
        let opened = match open() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let scratch = self.scratch()?;
                let made = scratch.access.create_file(&scratch.path).and_then(|_| os::rename_new(&scratch.path, &path));
                open().map_err(|error| made.err().unwrap_or(error))
            }
            other => other,
        };
        opened.map(|file| Ledger(file.into())).at("open", &path)
    }

    /// Enough to read the numbers, to hold models, and to see which are held.
    pub(crate) fn ledger_to_read(&self) -> Option<Ledger> {
        File::open(self.area(LEDGER)).ok().map(|file| Ledger(file.into()))
    }

    /// Waits until no other process is reserving, evicting or pinning. One that has been stopped in the middle of that
    /// is waited for once. Going on without it can cost space or a refetch, but no wrong byte.
    pub(crate) fn take_turn(&self) -> Result<Turn> {
        let (ledger, patience, began) = (Arc::new(self.ledger()?), self.0.patience, Instant::now());
        let pulse = || ledger.read(PULSE).map_or(1, |[pulse]| pulse);
        loop {
            let before = pulse();
            let deadline = if before == self.0.stopped_pulse.load(Relaxed) { Duration::ZERO } else { patience };
            if ledger.wait_for(Lock::Sole, USAGE, deadline) {
                ledger.beat();
                break;
            } else if pulse() == before || began.elapsed() > LONGEST_TURN {
                self.0.stopped_pulse.store(before, Relaxed);
                break;
            }
        }
        let ((stop, stopped), beating) = (mpsc::channel(), Arc::downgrade(&ledger));
        let beat = move || {
            while stopped.recv_timeout(patience / 4) == Err(RecvTimeoutError::Timeout) {
                beating.upgrade().inspect(|ledger| ledger.beat());
            }
        };
        let _ = std::thread::Builder::new().spawn(beat);
        Ok(Turn { ledger, _stop: stop })
    }

    /// Holds the model `id`, whether or not it is cached yet. It may wait for an eviction that has begun.
    pub fn hold(&self, id: &ModelId) -> Hold {
        let ledger = self.ledger_to_read().or_else(|| self.ledger().ok());
        ledger.as_ref().map(|ledger| ledger.wait_for(Lock::Shared, byte_of(id), self.0.patience));
        Hold { cache: self.clone(), id: id.clone(), ledger }
    }

    /// The totals of every process that could write here.
    pub fn counts(&self) -> Counts {
        let ledger = self.ledger_to_read();
        ledger.as_ref().map(|ledger| ledger.wait_for(Lock::Shared, COUNTS, COUNTS_DEADLINE));
        ledger.map(|ledger| ledger.counts()).unwrap_or_default()
    }

    /// Adds to them, if the cache can be written.
    pub fn count(&self, mut more: Counts) {
        if more != Counts::default()
            && let Ok(ledger) = self.access_if_present().and_then(|_| self.ledger())
        {
            ledger.wait_for(Lock::Sole, COUNTS, COUNTS_DEADLINE);
            let mut counts = ledger.counts();
            counts.each().into_iter().zip(more.each()).for_each(|(total, more)| *total = total.wrapping_add(*more));
            let _ = ledger.write(COUNTS, &counts.each().map(|total| *total));
        }
    }
}

fn byte_of(id: &ModelId) -> u64 {
    MODELS + u64::from_str_radix(&Key::of([&id.source.0, &id.version.0]).0[..15], 16).expect("a key is hexadecimal")
}

impl Ledger {
    /// Time is counted in the pauses that were asked for: if this process is frozen too, that is not the holder's fault.
    fn wait_for(&self, lock: Lock, byte: u64, deadline: Duration) -> bool {
        let mut waited = Duration::ZERO;
        while !os::try_lock(&self.0, lock, byte..byte + 1) {
            if waited >= deadline {
                return false;
            }
            let pause = (waited / 8).clamp(Duration::from_micros(200), Duration::from_millis(20));
            std::thread::sleep(pause);
            waited += pause;
        }
        true
    }

    fn beat(&self) {
        // If this fails, a long turn is taken for a stopped one.
        let _ = self.write(PULSE, &[SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64]);
    }

    pub fn is_held(&self, id: &ModelId) -> bool {
        os::is_locked(&self.0, byte_of(id)..byte_of(id) + 1)
    }

    /// Makes whoever wants to hold `id` wait until this ledger is dropped. False if it is held.
    pub fn shut_out(&self, id: &ModelId) -> bool {
        self.wait_for(Lock::Sole, byte_of(id), Duration::ZERO)
    }

    fn read<const N: usize>(&self, offset: u64) -> Option<[u64; N]> {
        let mut words = vec![[0; 8]; N + 1];
        os::read_at(&self.0, words.as_flattened_mut(), offset).ok()?;
        let is_whole = u64::from_le_bytes(words[N]) == u64::from(Crc::of(words[..N].as_flattened()));
        is_whole.then(|| std::array::from_fn(|word| u64::from_le_bytes(words[word])))
    }

    fn write(&self, offset: u64, numbers: &[u64]) -> std::io::Result<()> {
        let mut bytes: Vec<_> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
        bytes.extend(u64::from(Crc::of(&bytes)).to_le_bytes());
        os::write_at(&self.0, &bytes, offset)
    }

    fn counts(&self) -> Counts {
        let (mut counts, stored) = (Counts::default(), self.read::<7>(COUNTS).unwrap_or_default());
        counts.each().into_iter().zip(stored).for_each(|(total, stored)| *total = stored);
        counts
    }

    pub fn usage(&self) -> Option<Usage> {
        self.read(USAGE).map(|[bytes, at, span]| Usage { bytes, surveyed: [at, span] })
    }

    /// If this fails, the count is too low until the next survey.
    pub fn set_usage(&self, Usage { bytes, surveyed: [at, span] }: Usage) {
        let _ = self.write(USAGE, &[bytes, at, span]);
    }
}

//! Lets processes that read the same files notice each other.
//!
//! Each reader keeps a shared lock on one byte of a folder. The byte's offset is made of a key for what is being read,
//! and the second in which the reader was last at work. A reader looks for others by asking for locks near its own.
//!
//! - A folder cannot be locked exclusively, so these locks hold nobody up, and nobody waits for them.
//! - They need only the right to list the folder, so they work for other users, in read-only mounts, and between
//!   containers that mount the same folder.
//! - A killed reader's lock goes with it. A stopped or idle reader's falls behind the clock, and is overlooked.
//!
//! The answer is only a hint. Where the folder cannot be opened or locks do nothing, every reader seems to be alone.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::descriptors::{DescriptorPool, Pooled};
use super::os::{self, Lock};
use crate::key::Key;

/// A reader counts for this many seconds after it was last at work. It may be busy with what it has read meanwhile.
const SECONDS_REMEMBERED: u64 = 30;
/// An answer is reused for this long, in which a fast disk reads only a few blocks.
const ANSWER_LIFETIME: Duration = Duration::from_millis(2);
/// The low bits of a lock's offset, which hold the second. The key takes 28 bits above them.
const TIME_BITS: u32 = 34;

/// One reader's sign that it is reading some files. It is withdrawn when this is dropped.
#[derive(Debug)]
pub struct Presence {
    path: PathBuf,
    folder: Pooled<File>,
    /// The offset that stands for this key at the start of 1970.
    first_offset: u64,
    last: Mutex<Option<Announcement>>,
}

#[derive(Clone, Copy, Debug)]
struct Announcement {
    /// Since 1970. This is the one clock that all containers have in common.
    time: Duration,
    has_peers: bool,
}

impl Presence {
    /// For the files that `key` stands for. Their readers must all name the same `folder`, by whatever path. Nothing is
    /// opened or shown to others before the first [`announce`](Self::announce).
    pub fn new(folder: &Path, key: &Key, descriptors: &Arc<DescriptorPool>) -> Self {
        let key_bits = u64::from_str_radix(&key.as_str()[..7], 16).expect("a key is hexadecimal");
        Self {
            path: folder.into(),
            folder: Pooled::new(descriptors, 1),
            first_offset: key_bits << TIME_BITS,
            last: Mutex::default(),
        }
    }

    /// Shows that this reader is at work. Returns whether another one is too.
    pub fn announce(&self) -> bool {
        self.announce_at(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
    }

    fn announce_at(&self, time: Duration) -> bool {
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(last) = *last
            && time.abs_diff(last.time) < ANSWER_LIFETIME
        {
            return last.has_peers;
        }
        let has_peers = self.folder.get(|| File::open(&self.path)).is_ok_and(|folder| {
            // The lock comes before the question, so that of two readers who start at once, one at least sees the
            // other.
            let own = self.offsets_around(time, 0);
            os::try_lock(&folder, Lock::Shared, own.clone());
            if let Some(earlier) = last.map(|last| self.offsets_around(last.time, 0))
                && earlier != own
            {
                os::unlock(&folder, earlier);
            }
            os::is_locked(&folder, self.offsets_around(time, SECONDS_REMEMBERED))
        });
        *last = Some(Announcement { time, has_peers });
        has_peers
    }

    /// The offsets that stand for the second of `time`, and for `margin` seconds before and after it.
    fn offsets_around(&self, time: Duration, margin: u64) -> Range<u64> {
        let second = time.as_secs() % (1 << TIME_BITS);
        self.first_offset + second.saturating_sub(margin)..self.first_offset + second + margin + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reader(folder: &Path, model: &str) -> Presence {
        Presence::new(folder, &Key::of([model]), &Arc::default())
    }

    fn at(second: u64) -> Duration {
        Duration::from_secs(1_800_000_000 + second)
    }

    #[test]
    fn only_readers_of_the_same_files_see_each_other_and_only_while_they_live() {
        let folder = tempfile::tempdir().unwrap();
        let first = reader(folder.path(), "a");
        let second = reader(folder.path(), "a");
        assert!(!first.announce_at(at(0)));
        assert!(!first.announce_at(at(1)));
        assert!(!reader(folder.path(), "b").announce_at(at(1)));
        assert!(second.announce_at(at(1)));
        assert!(first.announce_at(at(2)));
        drop(second);
        assert!(!first.announce_at(at(3)));
    }

    #[test]
    fn a_reader_that_has_stopped_is_overlooked_until_it_goes_on() {
        let folder = tempfile::tempdir().unwrap();
        let stopped = reader(folder.path(), "a");
        let working = reader(folder.path(), "a");
        stopped.announce_at(at(0));
        assert!(working.announce_at(at(SECONDS_REMEMBERED)));
        assert!(!working.announce_at(at(SECONDS_REMEMBERED + 1)));
        assert!(stopped.announce_at(at(SECONDS_REMEMBERED + 2)));
        assert!(working.announce_at(at(SECONDS_REMEMBERED + 3)));
    }

    #[test]
    fn without_the_folder_each_reader_is_alone() {
        let folder = tempfile::tempdir().unwrap();
        let readers = [(); 2].map(|()| reader(&folder.path().join("absent"), "a"));
        assert!(readers.iter().all(|reader| !reader.announce_at(at(0))));
    }
}

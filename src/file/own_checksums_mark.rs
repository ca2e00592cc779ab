//! Remembers that a cached file has passed the checksums that it holds itself, as a MEGA or ZIP file does.
//!
//! The mark is the list of the CRCs that the blocks had then, kept as a note in the cache's entry. While the entry's
//! table has the same CRCs, the cheap CRC check of each read stands in for the costly checksums.

use std::sync::Mutex;

use mega_cache::Entry;

use crate::base::runtime::locked;

const NOTE: &str = "checksums";

/// The CRCs of an entry's blocks, as a mark stores them. `None` unless the entry is complete.
pub(crate) fn block_crcs(entry: &Entry) -> Option<Vec<u8>> {
    entry.is_complete().then(|| entry.fills().iter().flat_map(|fill| fill.crc.to_le_bytes()).collect())
}

/// The mark of one file.
#[derive(Default)]
pub(crate) struct OwnChecksumsMark {
    /// `None` until the mark has been set or read from the note.
    crcs: Mutex<Option<Vec<u8>>>,
}

impl OwnChecksumsMark {
    /// Whether `entry` has exactly the blocks that passed, in this run or an earlier one.
    pub fn holds_for(&self, entry: &Entry) -> bool {
        let Some(current) = block_crcs(entry) else { return false };
        let mut marked = locked(&self.crcs);
        if marked.is_none() {
            *marked = entry.note(NOTE);
        }
        *marked == Some(current)
    }

    /// Records that the blocks with these [`crcs`](block_crcs) have passed. An empty list invalidates the mark.
    pub fn set(&self, crcs: Vec<u8>, entry: Option<&Entry>) {
        if let Some(entry) = entry {
            // Without the note, the next run checks again.
            let _ = entry.set_note(NOTE, &crcs);
        }
        *locked(&self.crcs) = Some(crcs);
    }

    /// Invalidates the mark that `entry` keeps for later runs, if the cache can be changed.
    pub fn invalidate_note(entry: &Entry) {
        let _ = entry.set_note(NOTE, &[]);
    }
}

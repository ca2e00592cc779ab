//! Remembers that a cached file has passed the checksums that it has of itself.
//!
//! The proof is the list of its blocks' CRCs. While the cache's table equals it, the CRC check of each read stands for
//! the costly one.

use std::sync::Mutex;

use mega_cache::Entry;

use crate::base::runtime::locked;

/// The note for the checksums that a file holds.
pub(super) const CHECKSUMS: &str = "checksums";

#[derive(Default)]
pub(crate) struct Proof {
    table: Mutex<Option<Vec<u8>>>,
}

/// The CRCs of a complete entry's blocks.
pub(crate) fn table(entry: &Entry) -> Option<Vec<u8>> {
    entry.is_complete().then(|| entry.fills().iter().flat_map(|fill| fill.crc.to_le_bytes()).collect())
}

impl Proof {
    pub fn holds_for(&self, entry: &Entry) -> bool {
        let Some(now) = table(entry) else { return false };
        let mut then = locked(&self.table);
        if then.is_none() {
            *then = entry.note(CHECKSUMS);
        }
        *then == Some(now)
    }

    /// Records that the bytes with these CRCs have passed.
    pub fn set(&self, table: Vec<u8>, entry: Option<&Entry>) {
        if let Some(entry) = entry {
            // Without it, the next run checks again.
            let _ = entry.set_note(CHECKSUMS, &table);
        }
        *locked(&self.table) = Some(table);
    }
}

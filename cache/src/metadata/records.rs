//! Records: small documents, one for each version of a source that the cache has seen.
//!
//! Their content is the caller's. A record's modification time says when that version was last the source's current
//! one.

use std::cmp::Reverse;
use std::fs;

use crate::disk::dir::CacheDir;
use crate::disk::layout::{RECORDS, record_name};
use crate::error::Result;
use crate::key::Key;

/// The record of one version of `source`.
pub(crate) fn get(dir: &CacheDir, source: &Key, version: &Key) -> Option<Vec<u8>> {
    fs::read(dir.path(&record_name(source, version))).ok()
}

/// All records of `source`, the most recently stored first.
pub(crate) fn list(dir: &CacheDir, source: &Key) -> Vec<Vec<u8>> {
    let Ok(listing) = fs::read_dir(dir.key_path(RECORDS, source)) else { return Vec::new() };
    let mut found = Vec::new();
    for file in listing.flatten() {
        if let Ok(modified) = file.metadata().and_then(|meta| meta.modified())
            && let Ok(bytes) = fs::read(file.path())
        {
            found.push((modified, bytes));
        }
    }
    found.sort_by_key(|(modified, _)| Reverse(*modified));
    found.into_iter().map(|(_, bytes)| bytes).collect()
}

/// Stores a record, and makes it the most recent of its source. With `durable`, waits until it is on disk.
pub(crate) fn put(dir: &CacheDir, source: &Key, version: &Key, bytes: &[u8], durable: bool) -> Result<()> {
    let path = dir.path(&record_name(source, version));
    if get(dir, source, version).is_none_or(|stored| stored != bytes) {
        dir.put_file(&path, bytes)?;
    }
    dir.touch(&path);
    if durable { dir.sync(&path) } else { Ok(()) }
}

/// Removes a record, if it is there and the cache can be written.
pub(crate) fn remove(dir: &CacheDir, source: &Key, version: &Key) {
    if dir.access_if_present().is_ok() {
        let _ = fs::remove_file(dir.path(&record_name(source, version)));
    }
}

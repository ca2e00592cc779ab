//! Items: the pieces in which things leave the cache.

use std::collections::HashMap;
use std::fmt::Display;
use std::fs::{File, Metadata};
use std::time::SystemTime;

use crate::disk::dir::CacheDir;
use crate::disk::layout::{DATA, PARTIAL, SEALED};
use crate::disk::os;
use crate::entry::handle::IN_USE;

/// Starts the name of an item that is an entry, whichever area it is in.
const ENTRY_PREFIX: &str = "entry/";

/// Items by name. An entry is named `entry/KEY`, and anything else by its path in the cache.
pub(crate) type Items = HashMap<String, Item>;

/// Something that is removed in one piece: an entry, a model's folder, or a small file.
#[derive(Debug)]
pub(crate) struct Item {
    /// The disk space that it takes or has reserved.
    pub bytes: u64,
    pub modified: SystemTime,
    /// How many models need it.
    pub users: usize,
    /// For an entry, the names of the folders and links that lead to it, and are removed with it.
    pub dependents: Vec<String>,
    /// Whether it is removed only together with some entry, and never evicted by itself.
    pub is_dependent: bool,
    /// For an entry that is incomplete, how many bytes it has. It is 0 for a folder that has outlived one of its
    /// entries, and `None` for everything that is complete.
    pub unfinished: Option<u64>,
}

impl Item {
    /// An item that consists of the one file or folder that `meta` describes.
    pub fn new(meta: &Metadata) -> Self {
        Self {
            bytes: os::allocated(meta),
            modified: meta.modified().unwrap_or(SystemTime::UNIX_EPOCH),
            users: 0,
            dependents: Vec::new(),
            is_dependent: false,
            unfinished: None,
        }
    }

    /// A complete item that was last modified `modified` seconds after 1970.
    #[cfg(test)]
    pub fn example(bytes: u64, users: usize, modified: u64) -> Self {
        let modified = SystemTime::UNIX_EPOCH + std::time::Duration::from_secs(modified);
        Self { bytes, modified, users, dependents: Vec::new(), is_dependent: false, unfinished: None }
    }
}

/// The name of the item that is the entry `key`.
pub(crate) fn entry_name(key: impl Display) -> String {
    format!("{ENTRY_PREFIX}{key}")
}

/// The key of the entry that the item `name` is, if it is an entry.
pub(crate) fn entry_key(name: &str) -> Option<&str> {
    name.strip_prefix(ENTRY_PREFIX)
}

/// Opens the data file of the entry `key` in `area`, without marking it as in use.
pub(crate) fn open_data(dir: &CacheDir, area: &str, key: &str) -> Option<File> {
    File::open(dir.path(area).join(key).join(DATA)).ok()
}

/// Whether the item `name` is an entry that some process has open or mapped, so that removing it would free nothing.
pub(crate) fn is_open(dir: &CacheDir, name: &str) -> bool {
    let Some(key) = entry_key(name) else { return false };
    let is_open_in = |area| open_data(dir, area, key).is_some_and(|data| os::is_locked(&data, IN_USE));
    is_open_in(PARTIAL) || is_open_in(SEALED)
}

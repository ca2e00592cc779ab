//! The options of a prefetch.

use std::path::PathBuf;

use mega_cache::{Key, PreviousVersion};

use crate::resolve::{FileChoice, Pattern, Purpose};

/// How to prefetch. Start from the default, and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PrefetchOptions {
    /// Copy the files to this folder too, and return it. Changes made there cannot reach the cache.
    pub to: Option<PathBuf>,
    /// With `to`: replace files there that mega did not write, or that have been edited since.
    pub force: bool,
    /// Which files of the folder, if not the default ones.
    pub choice: FileChoice,
    /// Fetch only the blocks of tensors that match one of these. The folder then lacks the shards that are not whole.
    pub include: Vec<Pattern>,
    /// Read what is cached already, and fetch again what fails its CRC. This is the default. Without it, a cached file
    /// is checked only by its size and time.
    pub verify: bool,
    /// Keep the model from eviction, until it is unpinned.
    pub pin: bool,
    /// Leave the shards out of the folder, and fetch only their headers. For an engine that is going to stream them.
    #[doc(hidden)]
    pub without_shards: bool,
    /// Set if nothing is about to read the files, so they need not stay in the page cache.
    pub(crate) is_for_later: bool,
    /// Overrides whether the store must confirm the version as the latest, which by default `pin` and `to` demand. A
    /// stale version is never pinned.
    pub(crate) needs_latest: Option<bool>,
    /// For a watch: the [files](super::HeldFolder::files_key) that have been verified lately, and need not be again.
    pub(crate) verified: Option<Key>,
    /// With `pin`: what becomes of the version that was pinned before.
    pub(crate) previous_version: PreviousVersion,
}

impl Default for PrefetchOptions {
    fn default() -> Self {
        Self {
            to: None,
            force: false,
            choice: FileChoice::default(),
            include: Vec::new(),
            verify: true,
            pin: false,
            without_shards: false,
            is_for_later: false,
            needs_latest: None,
            verified: None,
            previous_version: PreviousVersion::Release,
        }
    }
}

impl PrefetchOptions {
    /// What the source is opened for. A pin or a copy outlasts an outage, so it must not be of a stale version.
    pub(crate) fn purpose(&self) -> Purpose {
        let is_lasting = self.pin || self.to.is_some();
        if self.needs_latest.unwrap_or(is_lasting) { Purpose::LatestFolder } else { Purpose::Folder }
    }
}

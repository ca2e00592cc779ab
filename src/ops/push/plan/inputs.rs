//! The facts that a push is planned from. They are plain values, and are the same for a bucket and for a local folder.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::weights::Indexes;
use crate::FileChoice;
use crate::format::manifest::{FileChecksums, Journal, Manifest, Sha};

/// The model that is pushed.
pub(crate) struct SourceSummary {
    /// The files that are pushed, by name.
    pub files: BTreeMap<String, NewFile>,
    /// The names that are not pushed. A subfolder that was skipped as a whole ends in a slash.
    pub left_out: BTreeSet<String>,
    pub choice: FileChoice,
}

/// A file that is pushed.
pub(crate) struct NewFile {
    pub size: u64,
    /// May be `None` only if the destination has no file of this name and size.
    pub sha256: Option<Sha>,
    /// Whether it is a weight file that mega can read.
    pub has_header: bool,
}

impl SourceSummary {
    /// Whether the file `name` is pushed.
    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    /// Whether the file `name` is left out, or would be left out by a pattern if the folder had it.
    pub fn leaves_out(&self, name: &str) -> bool {
        let mut folders = name.match_indices('/').map(|(slash, _)| &name[..=slash]);
        self.left_out.contains(name)
            || folders.any(|folder| self.left_out.contains(folder))
            || !self.choice.takes(name, true)
    }
}

/// What the destination holds.
pub(crate) struct DestinationState {
    /// The destination's path or URL.
    pub label: String,
    pub manifest: Option<Manifest>,
    /// The files in the top folder, and in each folder that the source, the manifest or the journal has a file in.
    pub files: BTreeMap<String, ExistingFile>,
    /// The indexes in the folders where the push brings weights and other weights are present.
    pub indexes: Indexes,
}

/// A file at the destination.
pub(crate) struct ExistingFile {
    /// Its ETag, or a local file's inode, size and time.
    pub version: String,
    /// Its hash, if it matches the source's file, the manifest's entry or a killed push's upload.
    pub sha256: Option<Sha>,
    pub journal_status: JournalStatus,
    /// Whether it must never be deleted, because it is part of the source or is reached through a link.
    pub is_protected: bool,
    /// Whether it has no object of its own, and is only decoded. Its version is then empty, unless a killed push has
    /// left an object of this name, which is to be deleted.
    pub is_patch_only: bool,
}

/// What the journal of a killed push says about the current version of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum JournalStatus {
    Unmentioned,
    /// That push put it there.
    Placed,
    /// That push was going to delete it.
    Stale,
    /// That push was going to delete a file of this name, but its journal records no versions. The releases that wrote
    /// such journals deleted every file that the source lacked, so this alone is no reason to delete the file.
    MaybeStale,
}

impl JournalStatus {
    /// Looks up `version` of the file `name`. `is_older` says whether it was written before the killed push committed.
    pub fn of(journal: &Journal, name: &str, version: &str, is_older: bool) -> Self {
        let stale_version = journal.stale_versions.get(name);
        if journal.placed.get(name).is_some_and(|versions| versions.contains(version)) {
            Self::Placed
        } else if stale_version.is_some_and(|stale| stale == version) {
            Self::Stale
        } else if stale_version.is_none() && journal.stale.contains(name) && is_older {
            Self::MaybeStale
        } else {
            Self::Unmentioned
        }
    }
}

impl DestinationState {
    /// The manifest's entry for `name`, whether or not the file still matches it.
    pub fn entry(&self, name: &str) -> Option<&Arc<FileChecksums>> {
        self.manifest.as_ref()?.files.get(name)
    }

    /// The manifest's entry for `name`, if the file still matches it.
    pub fn matching_entry(&self, name: &str) -> Option<&Arc<FileChecksums>> {
        self.entry(name).filter(|sums| self.has_content(name, sums.sha256))
    }

    /// Whether the file `name` exists and is known to have the hash `sha256`.
    pub fn has_content(&self, name: &str, sha256: Sha) -> bool {
        self.files.get(name).is_some_and(|existing| existing.sha256 == Some(sha256))
    }

    /// Whether a killed push put the file `name` in place.
    pub fn is_placed(&self, name: &str) -> bool {
        self.files.get(name).is_some_and(|existing| existing.journal_status == JournalStatus::Placed)
    }
}

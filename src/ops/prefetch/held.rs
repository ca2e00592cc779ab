//! The result of a prefetch.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use mega_cache::{Hold, Key, PinScope};

use crate::file::SourceFile;
use crate::format::layout;
use crate::resolve::Snapshot;

/// A model's local folder, which is not evicted while this or a clone of it lives.
#[derive(Clone, Debug)]
pub struct HeldFolder {
    path: PathBuf,
    /// This and the next three are paths below the folder.
    shards: Vec<String>,
    indexes: Vec<String>,
    first_weights: Option<String>,
    left_out: Vec<String>,
    hold: Option<Arc<Hold>>,
    is_stale: bool,
    version: String,
    /// Whether the prefetch has pinned it, or would have if it were in the cache.
    #[cfg_attr(not(feature = "cli"), allow(dead_code))]
    pub(crate) is_pinned: bool,
    /// What a pin of it keeps.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) pin_scope: PinScope,
    /// Identifies the versions of its files together. Unlike `version`, it covers exactly the files that it has.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) files_key: Key,
}

impl HeldFolder {
    /// The folder at `path`, which holds `snapshot` apart from the paths `left_out`.
    pub(super) fn new(path: PathBuf, snapshot: &Snapshot, files_key: Key, mut left_out: Vec<String>) -> Self {
        let names = |files: &[Arc<SourceFile>]| Vec::from_iter(files.iter().map(|file| file.name.clone()));
        let first_weights = names(&snapshot.weight_files()).into_iter().min_by_key(|name| !layout::holds_weights(name));
        left_out.sort();
        Self {
            path,
            shards: names(&snapshot.files.shards),
            indexes: names(&snapshot.files.indexes),
            first_weights,
            left_out,
            hold: snapshot.hold(),
            is_stale: snapshot.is_stale(),
            version: snapshot.files.version.clone(),
            is_pinned: false,
            pin_scope: snapshot.pin_scope,
            files_key,
        }
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The id of the version that it holds, which [`Source::revision`](crate::Source::revision) takes.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// Whether it holds a cached version that the store has not confirmed as the latest.
    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// The first of its weight files, for tools that take a file. The folder itself if it has none.
    pub fn first_weights(&self) -> PathBuf {
        self.first_weights.as_ref().map_or(self.path.clone(), |name| self.path.join(name))
    }

    /// The weight files that were chosen, and their indexes, by their paths below the folder.
    #[doc(hidden)]
    pub fn weights(&self) -> (&[String], &[String]) {
        (&self.shards, &self.indexes)
    }

    /// The paths below the source that it lacks. One that ends in a slash stands for a whole folder.
    pub fn left_out(&self) -> &[String] {
        &self.left_out
    }

    /// What the cache calls its version. `None` for a local folder, which is read in place.
    #[cfg(feature = "cli")]
    pub(crate) fn cache_id(&self) -> Option<mega_cache::ModelId> {
        self.hold.as_ref().map(|hold| hold.id().clone())
    }

    /// Makes the hold outlast an `exec`, for as long as the new program keeps the descriptors that it is given.
    pub fn bequeath(&self) -> std::io::Result<()> {
        self.hold.as_ref().map_or(Ok(()), |hold| hold.keep_through_exec())
    }
}

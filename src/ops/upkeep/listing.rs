//! Describes what a cache holds, and what was removed from it. The field names are part of the JSON output.

use std::path::PathBuf;
use std::time::SystemTime;

use mega_cache::ModelVersion;
use serde::Serialize;

/// One version of a model in the cache.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CachedModel {
    /// Its URL or path, without secrets.
    pub source: String,
    /// The variant that was asked for.
    pub variant: Option<String>,
    /// Its id, which [`Source::revision`](crate::Source::revision) takes.
    pub version: String,
    /// The size in bytes of its weights, and of the companion files that are cached.
    pub size: u64,
    /// How many of those bytes are in the cache.
    pub cached: u64,
    /// When it was last used, in seconds since 1970.
    pub last_used: f64,
    /// Whether it is pinned against eviction.
    pub pinned: bool,
    /// Whether a process has it open or mapped.
    pub in_use: bool,
    /// Whether a later version has replaced it.
    pub old: bool,
    /// Whether a watch keeps it for a rollback, while there is room.
    pub previous: bool,
}

/// What a cache holds.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CacheListing {
    /// The bytes that the cache takes on disk, or has reserved.
    pub used: u64,
    /// The most that it may take: the configured limit, or what its disk allows.
    pub limit: u64,
    /// The cached versions, the most recently used first.
    pub models: Vec<CachedModel>,
}

/// What was removed from a cache.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Removal {
    /// The models that were removed.
    pub removed: Vec<CachedModel>,
    /// The bytes that were freed. Files that other models share do not count.
    pub freed: u64,
}

/// The version of `model` as users see and type it.
pub(super) fn version_id(model: &ModelVersion) -> String {
    model.catalog_entry.version.clone().unwrap_or_else(|| model.id.version.short().into())
}

/// Whether `model` is only what a failed read left of a version that is also among `all`, whole. A read that meets a
/// push half done leaves one: new files under the old manifest, and so under the old id.
pub(super) fn is_remnant(model: &ModelVersion, all: &[ModelVersion]) -> bool {
    let is_twin = |other: &ModelVersion| {
        other.id.source == model.id.source
            && other.catalog_entry.choice == model.catalog_entry.choice
            && version_id(other) == version_id(model)
    };
    !model.is_whole && !model.is_pinned && all.iter().any(|other| other.is_whole && is_twin(other))
}

pub(super) fn describe(model: &ModelVersion, in_use: bool) -> CachedModel {
    CachedModel {
        source: model.catalog_entry.source.clone(),
        variant: model.catalog_entry.variant.clone(),
        version: version_id(model),
        size: model.size,
        cached: model.cached,
        last_used: model.last_used.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
        pinned: model.is_pinned,
        in_use,
        old: model.is_old,
        previous: model.is_previous,
    }
}

impl From<mega_cache::Removed> for Removal {
    fn from(gone: mega_cache::Removed) -> Self {
        Self { removed: gone.models.iter().map(|model| describe(model, false)).collect(), freed: gone.bytes }
    }
}

impl CacheListing {
    /// The JSON of `mega cache ls`, for the cache in `folder`.
    #[doc(hidden)]
    pub fn to_json(&self, folder: impl Into<PathBuf>) -> serde_json::Value {
        let path = folder.into().to_string_lossy().into_owned();
        serde_json::json!({"path": path, "used": self.used, "limit": self.limit, "models": self.models})
    }
}

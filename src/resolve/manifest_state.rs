//! What is known of a folder's manifest, and the copy of it that the cache keeps for use offline.

use std::sync::Arc;

use mega_cache::{Key, OwnedPath};

use crate::Result;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::manifest::Manifest;

/// The default is a folder with neither a manifest nor a push's journal.
#[derive(Clone, Default)]
pub(crate) struct ManifestState {
    /// The manifest, if the folder has one that can be used.
    pub parsed: Option<Arc<Manifest>>,
    /// The manifest's file, whether or not it could be used.
    pub(super) file: Option<Arc<SourceFile>>,
    /// Whether `mega push` may be writing to the folder. False if a listing showed neither a manifest nor a journal.
    pub(super) may_be_pushed: bool,
    /// Whether the manifest was deliberately not looked for.
    pub(super) is_ignored: bool,
}

/// The cache keeps all manifests as records under this key, each named by its checksum.
fn records_key() -> Key {
    Key::of(["manifests"])
}

impl ManifestState {
    /// The state for work that replaces the manifest, and so must not rely on it.
    pub(super) fn ignored() -> Self {
        Self { may_be_pushed: true, is_ignored: true, ..Self::default() }
    }

    pub fn exists(&self) -> bool {
        self.parsed.is_some()
    }

    /// Whether the manifest has an entry for the file at `path`.
    pub fn lists(&self, path: &str) -> bool {
        self.parsed.as_ref().is_some_and(|manifest| manifest.files.contains_key(path))
    }

    /// The manifest's checksum, which identifies it.
    pub(super) fn checksum(&self) -> Option<String> {
        self.parsed.as_ref().map(|manifest| manifest.checksum.to_string())
    }

    /// The manifest's own file, if it stays in the cache. One without a version is discarded once it has been read.
    pub(super) fn cached_file(&self) -> Option<&Arc<SourceFile>> {
        self.file.as_ref().filter(|file| !file.lacks_etag())
    }

    /// Writes the manifest to the cache, and returns the checksum to [load](Self::load) it by.
    pub(super) fn save(&self, context: &Context, durable: bool) -> Result<Option<String>> {
        let Some(manifest) = &self.parsed else { return Ok(None) };
        let checksum = manifest.checksum.to_string();
        context.cache.put_record(&records_key(), &Key::of([&checksum]), &manifest.to_bytes(), durable)?;
        Ok(Some(checksum))
    }

    /// Where [`save`](Self::save) writes it, so that eviction removes it along with the model.
    pub(super) fn saved_path(&self) -> Option<OwnedPath> {
        self.checksum().map(|checksum| OwnedPath::record(&records_key(), &Key::of([checksum])))
    }

    /// Reads a saved manifest. `None` if it is lost or damaged.
    pub(super) fn load(context: &Context, checksum: &str) -> Option<Self> {
        let key = Key::of([checksum]);
        let bytes = context.cache.record(&records_key(), &key)?;
        match Manifest::parse(&bytes, "") {
            Ok(manifest) => Some(Self { parsed: Some(Arc::new(manifest)), ..Self::default() }),
            Err(_) => {
                context.cache.remove_record(&records_key(), &key);
                None
            }
        }
    }
}

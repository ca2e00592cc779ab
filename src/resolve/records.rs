//! What the cache remembers of a remote source: a record for each version that it has met, which lists the files.
//!
//! A record is enough to open that version with no request to the store.

use std::sync::Arc;

use mega_cache::{CatalogEntry, CatalogFile, Key, ModelId};
use mega_remote::ObjectInfo;
use serde::{Deserialize, Serialize};

use super::file_set::{FileSet, version_key};
use super::find::{published_version, short_id};
use super::manifest_state::ManifestState;
use super::source::{Address, Need, Purpose, Revision, Selection};
use crate::Result;
use crate::base::os;
use crate::context::Context;
use crate::context::unpacked::listing_path;
use crate::file::SourceFile;
use crate::format::layout;

/// How many ids one record remembers.
const MOST_VERSIONS: usize = 64;

/// The stored form, which is fixed. `docs/cache.md` describes it.
#[derive(Serialize, Deserialize)]
struct Record {
    source: String,
    /// Whether `source` names a file rather than a folder.
    beside: bool,
    /// Whether the store gave a listing.
    listed: bool,
    index: Option<ObjectInfo>,
    shards: Vec<ObjectInfo>,
    companions: Option<Vec<ObjectInfo>>,
    confirmed: bool,
    /// For a pipeline, the indexes of its components.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pipeline: Option<Vec<ObjectInfo>>,
    /// The checksum of its manifest, which is a record of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    manifest: Option<String>,
    /// Whether the store has said since that it has no such model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    withdrawn: bool,
    /// Whether it has no shards, and the companions are the model.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    plain: bool,
    /// The choice of files, unless that was the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    choice: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    left_out: Vec<String>,
    /// The ids that the source has had while it had these files, the latest first. There are several if other files of
    /// the folder have changed, or if commits have left these alone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    versions: Vec<String>,
}

impl Record {
    fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec_pretty(self).expect("a record is plain data")
    }
}

/// A version as its record has it.
pub(super) struct CachedVersion {
    pub files: FileSet,
    /// Whether [revalidation](super::revalidate) has shown the files to belong together.
    pub is_confirmed: bool,
    /// Whether the model has been deleted from its store since, so that this version must not be used.
    pub is_withdrawn: bool,
    /// The ids that these files have had before the one in `files`.
    earlier_ids: Vec<String>,
}

impl CachedVersion {
    /// This version under the id that `revision` means, if it has had such an id.
    pub fn named(mut self, revision: &Revision) -> Option<Self> {
        if is_called(&self.files, revision) {
            return Some(self);
        }
        self.files.version = self.earlier_ids.iter().find(|id| revision.matches(id))?.clone();
        Some(self)
    }
}

/// Whether `revision` means `files`: by their id, their commit, or the name of their record.
pub(super) fn is_called(files: &FileSet, revision: &Revision) -> bool {
    revision.matches(&files.version)
        || files.commit().is_some_and(|commit| revision.matches(commit))
        || revision.as_str() == record_name(files).short()
}

/// The records of one source.
#[derive(Clone)]
pub(super) struct VersionRecords {
    context: Arc<Context>,
    source: mega_remote::StorePath,
    variant: Option<String>,
    /// The name of the choice of files that is wanted. All choices share one key, so that a load finds its weights.
    choice: Option<String>,
    key: Key,
}

/// The name of the record of `files`.
fn record_name(files: &FileSet) -> Key {
    let mut name = version_key(&files.needed(Need::Everything));
    for more in [files.manifest.checksum(), files.choice.clone()].into_iter().flatten() {
        name = Key::of([name.to_string(), more]);
    }
    name
}

impl VersionRecords {
    pub fn new(context: &Arc<Context>, source: &mega_remote::StorePath, selection: &Selection) -> Self {
        // Each selection is a model of its own. What makes no difference to this source is left out of the key.
        let weight_file = source.split().map(|(_, name)| name).filter(|name| layout::is_weight_file(name));
        let variant = if weight_file.is_some() { None } else { selection.variant.clone() };
        let mut key_parts: Vec<String> = source.identity().into_iter().collect();
        if let Some(variant) = &variant {
            key_parts.push(format!("variant {variant}"));
        }
        if weight_file.is_some_and(|name| selection.is_in_list && layout::gguf_parts(name).len() > 1) {
            key_parts.push("alone".into());
        }
        if weight_file.is_some() && selection.has_neighbours {
            key_parts.push("neighbours".into());
        }
        if selection.purpose == Purpose::RawFile {
            key_parts.push("raw".into());
        }
        Self { variant, choice: selection.choice.name(), ..Self::with_key(context, source, &Key::of(key_parts)) }
    }

    /// The records under `key`, read as those of `source`.
    pub fn with_key(context: &Arc<Context>, source: &mega_remote::StorePath, key: &Key) -> Self {
        Self { context: context.clone(), source: source.clone(), variant: None, choice: None, key: key.clone() }
    }

    pub fn source(&self) -> &mega_remote::StorePath {
        &self.source
    }

    /// What the cache calls this version of this source.
    pub fn id(&self, files: &FileSet) -> ModelId {
        ModelId { source: self.key.clone(), version: record_name(files) }
    }

    /// What eviction and `mega cache` need to know of `files`.
    pub fn catalog_entry(&self, files: &FileSet, confirmed: bool) -> CatalogEntry {
        // Each file, with whether the model is useless without it.
        let weights = files.needed(Need::Weights);
        let companions = files.companions.iter().flatten().map(|file| (file, files.is_plain));
        let manifest = files.manifest.cached_file().map(|file| (file, false));
        let is_companion = |file: &SourceFile| files.companions.iter().flatten().any(|it| it.key == file.key);
        let signature = files.signature.cached_file.iter().filter(|file| !is_companion(file)).map(|file| (file, false));
        let all = weights.iter().map(|file| (file, true)).chain(companions).chain(manifest).chain(signature);
        let describe = |(file, is_needed): (&Arc<SourceFile>, _)| CatalogFile {
            name: file.name.clone(),
            size: file.size,
            entry: file.entry_key().clone(),
            is_needed,
        };
        CatalogEntry {
            source: self.source.to_string(),
            place: Key::of(self.source.identity()),
            variant: self.variant.clone(),
            version: Some(files.version.clone()),
            confirmed,
            has_companions: files.companions.is_some(),
            choice: files.choice.clone(),
            belongings: all
                .clone()
                .filter_map(|(file, _)| file.first_version_link())
                .chain(files.manifest.saved_path())
                .chain(self.source.unpacked_listings().iter().map(|name| listing_path(name)))
                .chain(files.signature.saved_path(&self.id(files)))
                .collect(),
            files: all.map(describe).collect(),
        }
    }

    /// The record called `name`. `None` also if this source's files would have other keys, as at another endpoint.
    pub fn get(&self, name: &Key) -> Option<CachedVersion> {
        let version = self.decode(&self.context.cache.record(&self.key, name)?)?;
        (record_name(&version.files) == *name).then_some(version)
    }

    /// All versions, the most recent first. A record that cannot be read is passed over.
    pub fn all(&self) -> impl Iterator<Item = CachedVersion> {
        self.context.cache.records(&self.key).into_iter().filter_map(|bytes| self.decode(&bytes))
    }

    /// The versions whose choice of files includes those that are wanted, the most recent first.
    pub fn with_wanted_files(&self, need: Need) -> impl Iterator<Item = CachedVersion> {
        self.all().filter(move |version| need == Need::Weights || version.files.covers_choice(self.choice.as_deref()))
    }

    /// The most recent version that can be loaded without the store: confirmed, not withdrawn, and wholly cached.
    pub fn newest_usable(&self, need: Need) -> Option<CachedVersion> {
        self.with_wanted_files(need)
            .find(|version| version.is_confirmed && !version.is_withdrawn && version.files.are_on_disk(need))
    }

    pub fn is_confirmed(&self, files: &FileSet) -> bool {
        self.stored(&record_name(files)).is_some_and(|record| record.confirmed)
    }

    fn stored(&self, name: &Key) -> Option<Record> {
        serde_json::from_slice(&self.context.cache.record(&self.key, name)?).ok()
    }

    /// Records `files` as the source's most recent version. With `durable`, waits for the disk.
    pub fn put(&self, files: &FileSet, confirmed: bool, durable: bool) -> Result<()> {
        let infos = |files: &Vec<Arc<SourceFile>>| files.iter().filter_map(|file| file.info().cloned()).collect();
        let name = record_name(files);
        let mut versions = self.stored(&name).map(|record| record.versions).unwrap_or_default();
        versions.retain(|id| *id != files.version);
        versions.insert(0, files.version.clone());
        versions.truncate(MOST_VERSIONS);
        files.signature.save(&self.context, &self.id(files), durable)?;
        let record = Record {
            source: self.source.to_string(),
            beside: files.is_named_file,
            listed: files.listings.first().is_some_and(|listing| listing.is_from_store),
            index: files.indexes.first().filter(|_| !files.is_pipeline).and_then(|file| file.info().cloned()),
            pipeline: files.is_pipeline.then(|| infos(&files.indexes)),
            shards: infos(&files.shards),
            companions: files.companions.as_ref().map(infos),
            confirmed,
            manifest: files.manifest.save(&self.context, durable)?,
            withdrawn: false,
            plain: files.is_plain,
            choice: files.choice.clone(),
            left_out: files.left_out.clone(),
            versions,
        };
        Ok(self.context.cache.put_record(&self.key, &name, &record.to_bytes(), durable)?)
    }

    pub fn remove(&self, files: &FileSet) {
        self.context.cache.remove_record(&self.key, &record_name(files));
    }

    /// Marks the versions as deleted from the store, after the files for `need` were not found there. `is_all_gone`
    /// says that the store has no file there at all. A version that turns up again is [put](Self::put) afresh.
    pub fn withdraw(&self, need: Need, is_all_gone: bool) {
        // The oldest is rewritten first, so that they keep their order.
        for bytes in self.context.cache.records(&self.key).into_iter().rev() {
            let (Ok(record), Some(version)) = (serde_json::from_slice::<Record>(&bytes), self.decode(&bytes)) else {
                continue;
            };
            // Finding nothing says little about a version that was not looked for: a load finds no weights in a plain
            // folder, and a pattern may match no file, though all is still there.
            let has_same_choice = self.choice == version.files.choice;
            let was_looked_for = if version.files.is_plain {
                has_same_choice && need == Need::Everything
            } else {
                has_same_choice || self.choice.is_none()
            };
            if version.is_withdrawn || !(was_looked_for || is_all_gone) {
                continue;
            }
            let name = record_name(&version.files);
            let bytes = Record { withdrawn: true, ..record }.to_bytes();
            if self.context.cache.put_record(&self.key, &name, &bytes, true).is_err() {
                // On a full disk, a record can still be removed.
                self.context.cache.remove_record(&self.key, &name);
            }
        }
    }

    /// Removes the versions before `current` that have files without an ETag. Such a file gets a new entry in the cache
    /// each time it is opened, so once `current` is whole, the earlier entries only take space.
    pub fn drop_earlier_unversioned(&self, current: &FileSet) {
        if !current.needed(Need::Everything).iter().any(|file| file.lacks_etag()) {
            return;
        }
        let current = record_name(current);
        let earlier = self.all().skip_while(|version| record_name(&version.files) != current).skip(1);
        for CachedVersion { files, .. } in earlier {
            let mut unversioned = files.needed(Need::Everything);
            unversioned.retain(|file| file.lacks_etag());
            if !unversioned.is_empty() && self.context.cache.forget(&self.id(&files)) {
                for file in unversioned {
                    file.discard();
                }
            }
        }
    }

    fn decode(&self, bytes: &[u8]) -> Option<CachedVersion> {
        let record: Record = serde_json::from_slice(bytes).ok()?;
        let folder = if record.beside { self.source.split()?.0 } else { self.source.clone() };
        os::allow_open_files(3 * record.shards.len());
        let manifest = match &record.manifest {
            Some(checksum) => ManifestState::load(&self.context, checksum)?,
            None => ManifestState::default(),
        };
        if record.shards.is_empty() && record.companions.as_ref().is_none_or(Vec::is_empty) {
            return None;
        }
        let open = |info| SourceFile::remote(&self.context, &folder, info, manifest.parsed.as_deref()).ok();
        let open_all = |infos: Vec<ObjectInfo>| infos.into_iter().map(open).collect::<Option<Vec<_>>>();
        let mut files = FileSet {
            is_named_file: record.beside,
            is_pipeline: record.pipeline.is_some(),
            is_plain: record.plain,
            indexes: open_all(record.pipeline.unwrap_or_else(|| record.index.into_iter().collect()))?,
            shards: open_all(record.shards)?,
            companions: match record.companions {
                Some(infos) => Some(open_all(infos)?),
                None => None,
            },
            choice: record.choice,
            left_out: record.left_out,
            ..FileSet::empty(Address::Remote(folder.clone()), manifest.clone())
        };
        // A record of the first release has no ids, and no listing to make one from.
        let mut ids = record.versions.into_iter();
        files.version =
            ids.next().or_else(|| published_version(&files)).unwrap_or_else(|| short_id(record_name(&files)));
        let earlier_ids = ids.collect();
        Some(CachedVersion { files, is_confirmed: record.confirmed, is_withdrawn: record.withdrawn, earlier_ids })
    }
}

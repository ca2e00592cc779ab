//! What the cache remembers of a remote source: the files of each version that it has met.

use std::sync::Arc;

use mega_cache::{Card, CardFile, Key, ModelId};
use mega_remote::{ObjectInfo, Place as Remote};
use serde::{Deserialize, Serialize};

use super::Need;
use super::files::Files;
use super::publication::{self, Publication};
use super::source::{Place, Selection};
use crate::Result;
use crate::context::Context;
use crate::format::layout;
use crate::transfer::SourceFile;

/// This is stored, so its serialised form is fixed. `docs/cache.md` describes it.
#[derive(Serialize, Deserialize)]
struct Record {
    source: String,
    beside: bool,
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
}

/// The records of one source.
#[derive(Clone)]
pub(super) struct Records {
    context: Arc<Context>,
    source: Remote,
    variant: Option<String>,
    /// The name of the choice of files that is wanted. All choices share one key, so that a load finds its weights.
    choice: Option<String>,
    key: Key,
}

/// A version out of the records.
pub(super) struct Recalled {
    pub files: Files,
    /// Whether a second look at the source has shown the files to belong together.
    pub confirmed: bool,
    /// Whether the model has been deleted from its store since, so that it is not to be used.
    pub withdrawn: bool,
}

/// Names `files` together, whatever their order.
pub(super) fn version_key(files: &[Arc<SourceFile>]) -> Key {
    let mut parts: Vec<_> = files.iter().map(|file| format!("{} {}", file.key, file.name)).collect();
    parts.sort();
    Key::of(parts)
}

impl Records {
    pub fn new(context: &Arc<Context>, source: &Remote, selection: &Selection) -> Self {
        // Each selection is a model of its own. What makes no difference to this source is left out of the key.
        let file = source.split().map(|(_, name)| name).filter(|name| layout::is_weight_file(name));
        let variant = selection.variant.clone().filter(|_| file.is_none());
        let alone = file.filter(|name| selection.is_in_list && layout::parts(name).len() > 1).map(|_| "alone".into());
        let neighbours = file.filter(|_| selection.has_neighbours).map(|_| "neighbours".into());
        let named = variant.as_ref().map(|name| format!("variant {name}"));
        let raw = selection.is_raw.then(|| "raw".into());
        let key = Key::of(source.identity().into_iter().chain(named).chain(alone).chain(neighbours).chain(raw));
        Self { variant, choice: selection.choice.name(), ..Self::at(context, source, &key) }
    }

    /// The records under `key`, if they are of `source`.
    pub fn at(context: &Arc<Context>, source: &Remote, key: &Key) -> Self {
        Self { context: context.clone(), source: source.clone(), variant: None, choice: None, key: key.clone() }
    }

    /// The URL that the record `id` names.
    pub fn source_of(context: &Context, id: &ModelId) -> Option<String> {
        let bytes = (id.source != publication::records()).then(|| context.cache.record(&id.source, &id.version))??;
        serde_json::from_slice::<Record>(&bytes).ok().map(|record| record.source)
    }

    pub fn source(&self) -> &Remote {
        &self.source
    }

    pub fn id(&self, files: &Files) -> ModelId {
        ModelId { source: self.key.clone(), version: Self::version(files) }
    }

    /// What eviction and `mega cache` need to know of `files`.
    pub fn card(&self, files: &Files, confirmed: bool) -> Card {
        let weights = files.needed(Need::Weights);
        let companions = files.companions.iter().flatten().map(|file| (file, files.is_plain));
        let manifest = files.publication.cached_file().map(|file| (file, false));
        let all = weights.iter().map(|file| (file, true)).chain(companions).chain(manifest);
        let describe = |(file, is_needed): (&Arc<SourceFile>, _)| CardFile {
            name: file.name.clone(),
            size: file.size,
            entry: file.entry_key().clone(),
            is_needed,
        };
        Card {
            source: self.source.to_string(),
            place: Key::of(self.source.identity()),
            variant: self.variant.clone(),
            confirmed,
            has_companions: files.companions.is_some(),
            choice: files.choice.clone(),
            belongings: all.clone().filter_map(|(file, _)| file.link()).chain(files.publication.belonging()).collect(),
            files: all.map(describe).collect(),
        }
    }

    /// `None` too if this source's files would have other keys, as at another endpoint.
    pub fn get(&self, version: &Key) -> Option<Recalled> {
        let found = self.decode(&self.context.cache.record(&self.key, version)?);
        found.filter(|found| Self::version(&found.files) == *version)
    }

    fn version(files: &Files) -> Key {
        let key = version_key(&files.needed(Need::Everything));
        let manifest = files.publication.manifest.iter().map(|manifest| manifest.checksum.to_string());
        manifest.chain(files.choice.clone()).fold(key, |key, more| Key::of([key.to_string(), more]))
    }

    pub fn is_confirmed(&self, files: &Files) -> bool {
        let stored = self.context.cache.record(&self.key, &Self::version(files));
        stored.and_then(|bytes| serde_json::from_slice::<Record>(&bytes).ok()).is_some_and(|record| record.confirmed)
    }

    /// Makes `files` the source's most recent version. With `durable`, waits for the disk.
    pub fn put(&self, files: &Files, confirmed: bool, durable: bool) -> Result<()> {
        let infos = |files: &Vec<Arc<SourceFile>>| files.iter().filter_map(|file| file.info().cloned()).collect();
        let record = Record {
            source: self.source.to_string(),
            beside: files.beside,
            listed: files.looks.first().is_some_and(|look| look.listed),
            index: files.indexes.first().filter(|_| !files.is_pipeline).and_then(|file| file.info().cloned()),
            pipeline: files.is_pipeline.then(|| infos(&files.indexes)),
            shards: infos(&files.shards),
            companions: files.companions.as_ref().map(infos),
            confirmed,
            manifest: files.publication.remember(&self.context, durable)?,
            withdrawn: false,
            plain: files.is_plain,
            choice: files.choice.clone(),
            left_out: files.left_out.clone(),
        };
        let bytes = serde_json::to_vec_pretty(&record).expect("a record is plain data");
        Ok(self.context.cache.put_record(&self.key, &Self::version(files), &bytes, durable)?)
    }

    /// Marks the versions as deleted from the store, after a look for `need` has failed. `is_gone` says that the
    /// store has no file there at all. A version that turns up again is [put](Self::put) afresh.
    pub fn withdraw(&self, need: Need, is_gone: bool) {
        // The oldest first, so that they keep their order.
        for bytes in self.context.cache.records(&self.key).into_iter().rev() {
            let (Ok(record), Some(version)) = (serde_json::from_slice::<Record>(&bytes), self.decode(&bytes)) else {
                continue;
            };
            // A load finds nothing in a plain folder, nor a pattern that matches no file, though all is still there.
            let is_other_choice = self.choice.is_some() && self.choice != version.files.choice;
            let is_out_of_sight =
                version.files.is_plain && (need != Need::Everything || self.choice != version.files.choice);
            if version.withdrawn || (is_other_choice || is_out_of_sight) && !is_gone {
                continue;
            }
            let bytes =
                serde_json::to_vec_pretty(&Record { withdrawn: true, ..record }).expect("a record is plain data");
            let key = Self::version(&version.files);
            // On a full disk, a record can still be removed.
            if self.context.cache.put_record(&self.key, &key, &bytes, true).is_err() {
                self.context.cache.remove_record(&self.key, &key);
            }
        }
    }

    pub fn remove(&self, files: &Files) {
        self.context.cache.remove_record(&self.key, &Self::version(files));
    }

    /// The most recent first. A record that cannot be read is passed over.
    pub fn all(&self) -> impl Iterator<Item = Recalled> {
        self.context.cache.records(&self.key).into_iter().filter_map(|bytes| self.decode(&bytes))
    }

    /// The most recent version that can be loaded with no word from the store.
    pub fn newest_whole(&self, need: Need) -> Option<Recalled> {
        self.serving(need).find(|version| version.confirmed && !version.withdrawn && version.files.are_on_disk(need))
    }

    /// The same as [`Records::all`], without those that lack wanted files by another choice.
    pub fn serving(&self, need: Need) -> impl Iterator<Item = Recalled> {
        self.all().filter(move |version| need == Need::Weights || version.files.is_chosen_by(self.choice.as_deref()))
    }

    fn decode(&self, bytes: &[u8]) -> Option<Recalled> {
        let record: Record = serde_json::from_slice(bytes).ok()?;
        let folder = if record.beside { self.source.split()?.0 } else { self.source.clone() };
        crate::base::os::allow_open_files(3 * record.shards.len());
        let publication = Publication::recall(&self.context, record.manifest)?;
        let file =
            |info: ObjectInfo| SourceFile::remote(&self.context, &folder, info, publication.manifest.as_deref()).ok();
        let each = |infos: Vec<ObjectInfo>| infos.into_iter().map(file).collect::<Option<Vec<_>>>();
        let has_companions = record.companions.as_ref().is_some_and(|companions| !companions.is_empty());
        let files = Files {
            beside: record.beside,
            is_pipeline: record.pipeline.is_some(),
            indexes: each(record.pipeline.unwrap_or_else(|| record.index.into_iter().collect()))?,
            is_plain: record.plain,
            choice: record.choice,
            left_out: record.left_out,
            folders: Vec::new(),
            looks: Vec::new(),
            head_start: Vec::new(),
            since_last_part: None,
            shards: each(record.shards).filter(|shards| !shards.is_empty() || has_companions)?,
            companions: record.companions.map_or(Some(None), |infos| each(infos).map(Some))?,
            folder: Place::Remote(folder.clone()),
            publication: publication.clone(),
        };
        Some(Recalled { files, confirmed: record.confirmed, withdrawn: record.withdrawn })
    }

    /// Each look at an unpinned file makes a new entry. Once `current` is whole, the earlier ones only take space.
    pub fn drop_earlier_unpinned(&self, current: &Files) {
        let (version, current) = (Self::version(current), current.needed(Need::Everything));
        if !current.iter().any(|file| file.is_unpinned()) {
            return;
        }
        let earlier = self.all().skip_while(|old| Self::version(&old.files) != version).skip(1);
        for Recalled { files, .. } in earlier {
            let unpinned: Vec<_> = files.needed(Need::Everything).into_iter().filter(|f| f.is_unpinned()).collect();
            if !unpinned.is_empty() && self.context.cache.forget(&self.id(&files)) {
                unpinned.iter().for_each(|file| file.discard());
            }
        }
    }
}

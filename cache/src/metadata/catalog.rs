//! The catalog, which has a file for each cached version of a model that lists what belongs to it.
//!
//! The file's modification time is the model's last use.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::context::CacheContext;
use crate::disk::dir::CacheDir;
use crate::disk::layout::{FOLDERS, LINKS, PINS, catalog_name, record_name};
use crate::error::Result;
use crate::key::{Key, ModelId};

/// What the catalog says about one version of a model. It is stored as JSON, so the names of its fields are fixed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CatalogEntry {
    /// The model's URL or path, without secrets.
    pub source: String,
    /// A hash of the endpoint and the path, which tells the same URL at two endpoints apart.
    pub place: Key,
    /// Which of the source's sets of weights this is.
    pub variant: Option<String>,
    /// The id by which users know this version. The first release wrote none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    /// Whether all its files are known to be of one version.
    pub confirmed: bool,
    /// Whether its companion files, such as the config, were looked for. If they were not, and another catalog entry
    /// has the same weights and companions too, the two count as one model.
    pub has_companions: bool,
    /// Which files of its folder were chosen, unless that was the default choice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub choice: Option<String>,
    /// Its files, whether they are cached or not.
    pub files: Vec<CatalogFile>,
    /// The records, links and folders that are removed with it.
    pub belongings: BTreeSet<OwnedPath>,
}

/// One file of a model, in its [`CatalogEntry`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CatalogFile {
    /// The path below the model's folder.
    pub name: String,
    /// The size in bytes.
    pub size: u64,
    /// The key of the cache entry that holds its bytes.
    pub entry: Key,
    /// Whether the model is incomplete without it, as it is without its weights.
    pub is_needed: bool,
}

/// The path in the cache of something that belongs to a model.
///
/// It is only ever compared with the paths that an inventory finds, so a forged one cannot get anything else deleted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OwnedPath(pub(crate) String);

impl OwnedPath {
    /// The path of a record that [`Cache::put_record`](crate::Cache::put_record) has stored.
    pub fn record(source: &Key, version: &Key) -> Self {
        Self(record_name(source, version))
    }

    /// The path of a link that [`Cache::set_link`](crate::Cache::set_link) has stored.
    pub fn link(from: &Key) -> Self {
        Self(format!("{LINKS}/{from}"))
    }

    /// The path of a folder that [`Cache::link_folder`](crate::Cache::link_folder) has made.
    pub fn folder(key: &Key) -> Self {
        Self(format!("{FOLDERS}/{key}"))
    }
}

pub(crate) fn path(dir: &CacheDir, id: &ModelId) -> PathBuf {
    dir.path(&catalog_name(id))
}

/// The catalog entry of `id`, unless it is missing or damaged.
pub(crate) fn get(dir: &CacheDir, id: &ModelId) -> Option<CatalogEntry> {
    serde_json::from_slice(&fs::read(path(dir, id)).ok()?).ok()
}

/// Stores `entry`, adding the owned paths of the one that it replaces, and notes a use of the model.
pub(crate) fn put(context: &CacheContext, id: &ModelId, mut entry: CatalogEntry, durable: bool) -> Result<()> {
    let dir = &context.dir;
    let path = path(dir, id);
    let stored = get(dir, id);
    if let Some(stored) = &stored {
        entry.belongings.extend(stored.belongings.iter().cloned());
    }
    if stored.as_ref() != Some(&entry) {
        // An eviction that is under way does not know which files a new model shares, so it has to end first.
        let _guard = if stored.is_none() { Some(context.lock_eviction()?) } else { None };
        let json = serde_json::to_vec(&entry).expect("a catalog entry is plain data");
        // A pin protects nothing if a power cut empties the catalog entry.
        if dir.key_path(PINS, &id.source).exists() {
            dir.put_file_synced(&path, &json)?;
        } else {
            dir.put_file(&path, &json)?;
        }
    }
    dir.touch(&path);
    if durable { dir.sync(&path) } else { Ok(()) }
}

/// Makes now the last use of the model `id`.
pub(crate) fn note_use(dir: &CacheDir, id: &ModelId) {
    dir.touch(&path(dir, id));
}

//! Adding catalog entries for versions that have only a record, as a cache from before the catalog has.

use std::fs;
use std::path::PathBuf;

use crate::cache::Cache;
use crate::disk::layout::{RECORDS, record_name};
use crate::error::{At, Result};
use crate::key::{Key, ModelId};
use crate::metadata::catalog::{self, CatalogEntry};

impl Cache {
    /// The versions that have a record but no catalog entry.
    pub fn uncatalogued(&self) -> Vec<ModelId> {
        let dir = &self.context.dir;
        let keys = |folder: PathBuf| {
            let children = fs::read_dir(folder).into_iter().flatten().flatten();
            children.filter_map(|child| Key::parse(child.path().file_stem()?.to_str()?))
        };
        let versions = |source: Key| {
            keys(dir.key_path(RECORDS, &source)).map(move |version| ModelId { source: source.clone(), version })
        };
        keys(dir.path(RECORDS)).flat_map(versions).filter(|id| catalog::get(dir, id).is_none()).collect()
    }

    /// Stores the catalog entry of a version that has only a record. The record's time becomes its last use.
    pub fn adopt(&self, id: &ModelId, entry: CatalogEntry) -> Result<()> {
        let dir = &self.context.dir;
        catalog::put(&self.context, id, entry, false)?;
        let path = catalog::path(dir, id);
        let record = fs::metadata(dir.path(&record_name(&id.source, &id.version)));
        record.and_then(|record| fs::File::open(&path)?.set_modified(record.modified()?)).at("write", &path)
    }
}

//! Finds the block CRCs that mega's cache has for the files of a folder.
//!
//! A prefetched folder holds links to cache entries, and `prefetch --to` writes copies of them. Either way, the entry's
//! CRCs say what the file should contain. This is best effort: a file whose entry cannot be found is skipped.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use mega_cache::{Cache, CatalogFile, Entry, Key};
use serde::Deserialize;

use super::walk::RealPaths;
use crate::base::os;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::resolve::cached_files;

/// The names of files, each with the CRCs that its blocks should have.
type BlockCrcs = BTreeMap<String, Vec<u32>>;

/// A file that `prefetch --to` wrote.
struct CopiedFile {
    name: String,
    size: u64,
    /// Identifies the version of the file that it was copied from.
    key: Key,
}

/// The CRCs of the files that are links to cache entries or unmodified copies of them.
pub(super) async fn find(context: &Arc<Context>, root: &Path, real_paths: &RealPaths) -> BlockCrcs {
    let (cache, root, real_paths) = (context.cache.clone(), root.to_owned(), real_paths.clone());
    let (mut crcs, copies) =
        blocking(move || (of_links(&cache, &real_paths), untouched_copies(&root, &real_paths))).await;
    let entries = entries_of(context, &copies).await;
    for copy in copies {
        if let Some(entry) = entries.get(&copy.key).filter(|entry| entry.is_complete()) {
            crcs.insert(copy.name, entry.fills().iter().map(|fill| fill.crc).collect());
        }
    }
    crcs
}

/// The CRCs of the files that are links to entries, in `cache` or in any other cache that they point into.
fn of_links(cache: &Cache, real_paths: &RealPaths) -> BlockCrcs {
    let mut roots: BTreeSet<_> = real_paths.values().filter_map(|target| Cache::root_above(target)).collect();
    roots.insert(cache.root());
    let paths: Vec<_> = real_paths.values().cloned().collect();
    let mut found = BlockCrcs::new();
    for root in roots {
        for (name, crcs) in real_paths.keys().zip(Cache::crcs_of_links(root, &paths)) {
            if let Some(crcs) = crcs {
                found.insert(name.clone(), crcs);
            }
        }
    }
    found
}

/// The files that `prefetch --to` wrote and that are unchanged, according to the record that it keeps in the folder.
fn untouched_copies(root: &Path, real_paths: &RealPaths) -> Vec<CopiedFile> {
    #[derive(Default, Deserialize)]
    struct WrittenFiles {
        files: BTreeMap<String, WrittenFile>,
    }
    #[derive(Deserialize)]
    struct WrittenFile {
        key: String,
        stamp: String,
    }
    let bytes = fs::read(root.join(".mega-files.json")).unwrap_or_default();
    let written: WrittenFiles = serde_json::from_slice(&bytes).unwrap_or_default();
    let untouched = |(name, file): (String, WrittenFile)| {
        let meta = fs::metadata(real_paths.get(&name)?).ok().filter(|meta| os::stamp(meta) == file.stamp)?;
        Some(CopiedFile { name, size: meta.len(), key: Key::try_from(file.key).ok()? })
    };
    written.files.into_iter().filter_map(untouched).collect()
}

/// The cache entries that `copies` were made from, by key.
async fn entries_of(context: &Arc<Context>, copies: &[CopiedFile]) -> HashMap<Key, Arc<Entry>> {
    let mut entries = HashMap::new();
    let mut missing = Vec::new();
    for copy in copies {
        if let Ok(Some(entry)) = context.cache.find(&copy.key, copy.size) {
            entries.insert(copy.key.clone(), entry);
        } else {
            missing.push(copy);
        }
    }
    if missing.is_empty() {
        return entries;
    }
    // If a manifest lists a file, its entry is stored under the hash of its content and not under its key. The only way
    // to that entry is through the record of its model.
    let cache = context.cache.clone();
    let Ok(inventory) = blocking(move || cache.inventory()).await else { return entries };
    let may_be_missing =
        |file: &CatalogFile| missing.iter().any(|copy| copy.name == file.name && copy.size == file.size);
    for model in inventory.models.iter().filter(|model| model.catalog_entry.files.iter().any(may_be_missing)) {
        for file in cached_files(context, model, None).await.unwrap_or_default() {
            if missing.iter().any(|copy| copy.key == file.key)
                && let Some(entry) = file.entry()
            {
                entries.insert(file.key.clone(), entry);
            }
        }
    }
    entries
}

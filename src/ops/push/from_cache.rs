//! Finds the cache entries that a folder's files came from, since those have a CRC for each block.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use mega_cache::{Cache, CardFile, Entry, Key};
use serde::Deserialize;

use super::source::{SourceFolder, Targets};
use crate::base::os;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::model::recall_files;

/// The names of files, each with the CRCs that its blocks should have.
type Crcs = BTreeMap<String, Vec<u32>>;

/// A file that `prefetch --to` wrote.
struct CopiedFile {
    name: String,
    size: u64,
    /// Of the version that it was copied from.
    key: Key,
}

/// For the files that are links to entries or copies of them, have not been saved since, and are still in the cache.
pub(super) async fn block_crcs(context: &Arc<Context>, source: &SourceFolder) -> Crcs {
    let (cache, root, targets) = (context.cache.clone(), source.root.clone(), source.targets.clone());
    let (mut crcs, copies) = blocking(move || (of_links(&cache, &targets), untouched_copies(&root, &targets))).await;
    let entries = entries_of(context, &copies).await;
    for copy in copies {
        if let Some(entry) = entries.get(&copy.key).filter(|entry| entry.is_complete()) {
            crcs.insert(copy.name, entry.fills().iter().map(|fill| fill.crc).collect());
        }
    }
    crcs
}

/// A prefetched folder may be in another cache than this run's.
fn of_links(cache: &Cache, targets: &Targets) -> Crcs {
    let mut roots: BTreeSet<_> = targets.values().filter_map(|target| Cache::root_above(target)).collect();
    roots.insert(cache.root());
    let paths: Vec<_> = targets.values().cloned().collect();
    let mut found = Crcs::new();
    for root in roots {
        for (name, crcs) in targets.keys().zip(Cache::crcs_of_links(root, &paths)) {
            if let Some(crcs) = crcs {
                found.insert(name.clone(), crcs);
            }
        }
    }
    found
}

/// Going by the record that `prefetch --to` keeps in the folder.
fn untouched_copies(root: &Path, targets: &Targets) -> Vec<CopiedFile> {
    #[derive(Default, Deserialize)]
    struct Ledger {
        files: BTreeMap<String, Row>,
    }
    #[derive(Deserialize)]
    struct Row {
        key: String,
        stamp: String,
    }
    let bytes = fs::read(root.join(".mega-files.json")).unwrap_or_default();
    let ledger: Ledger = serde_json::from_slice(&bytes).unwrap_or_default();
    let untouched = |(name, row): (String, Row)| {
        let meta = fs::metadata(targets.get(&name)?).ok().filter(|meta| os::stamp(meta) == row.stamp)?;
        Some(CopiedFile { name, size: meta.len(), key: Key::try_from(row.key).ok()? })
    };
    ledger.files.into_iter().filter_map(untouched).collect()
}

/// The entries of `copies`, by their keys.
async fn entries_of(context: &Arc<Context>, copies: &[CopiedFile]) -> HashMap<Key, Arc<Entry>> {
    let (mut entries, mut missing) = (HashMap::new(), Vec::new());
    for copy in copies {
        match context.cache.find(&copy.key, copy.size) {
            Ok(Some(entry)) => _ = entries.insert(copy.key.clone(), entry),
            _ => missing.push(copy),
        }
    }
    if missing.is_empty() {
        return entries;
    }
    // The entry of a file that a manifest lists is named by its content. Only its model's record leads there.
    let cache = context.cache.clone();
    let Ok(survey) = blocking(move || cache.survey()).await else { return entries };
    let is_alike = |file: &CardFile| missing.iter().any(|copy| copy.name == file.name && copy.size == file.size);
    for model in survey.models.iter().filter(|model| model.card.files.iter().any(is_alike)) {
        for file in recall_files(context, model, None).await.unwrap_or_default() {
            if missing.iter().any(|copy| copy.key == file.key)
                && let Some(entry) = file.entry()
            {
                entries.insert(file.key.clone(), entry);
            }
        }
    }
    entries
}

//! Finds the earlier contents in the cache from which a chain of patches leads to a file.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use mega_cache::{Cache, Entry, Key, blocks_of};

use crate::file::CachedBlocks;
use crate::format::manifest::{Encodings, MAX_CHAIN_LENGTH};

/// It keeps their entries open, so they cannot be evicted.
#[derive(Default)]
pub(super) struct CachedBases {
    entries: BTreeMap<Key, (Arc<Entry>, CachedBlocks)>,
    /// The contents whose patches lie between those entries and the file.
    pub patched: BTreeSet<Key>,
    /// The size of those patches, as a share of the file's. `None` if the cache has no base.
    pub share: Option<f64>,
    /// Whether every chain ends in a complete entry.
    pub are_complete: bool,
}

impl CachedBases {
    /// Follows the patches back from `content`, one version at a time, until each chain meets a complete entry or ends.
    pub fn find(cache: &Cache, list: &Encodings, content: &Key) -> Self {
        let mut found = Self { are_complete: true, ..Self::default() };
        let mut seen = BTreeSet::from([content]);
        let mut patched = Vec::new();
        let mut share = 0.0;
        let mut level = vec![content];
        for _ in 0..MAX_CHAIN_LENGTH {
            let mut bases = Vec::new();
            let mut level_share = 0.0f64;
            for key in level.drain(..) {
                let Some((content, patch)) = list.contents.get(key).and_then(|it| Some((it, it.patch.as_ref()?)))
                else {
                    found.are_complete = false;
                    continue;
                };
                found.are_complete &= !patch.partial;
                patched.push(key.clone());
                level_share = level_share.max(content.share_of(patch));
                bases.extend(patch.bases.iter().filter(|base| seen.insert(*base)));
            }
            share += level_share;
            for base in bases {
                let size = list.contents[base].size;
                let is_of_use =
                    |entry: &Arc<Entry>| entry.metadata().is_ok_and(|data| data.len() == size) && entry.filled() > 0;
                let entry = cache.find_any(base).filter(is_of_use);
                if !entry.as_ref().is_some_and(|entry| entry.is_complete()) {
                    level.push(base);
                }
                if let Some(entry) = entry {
                    let blocks = CachedBlocks::new(size, entry.fills());
                    found.entries.insert(base.clone(), (entry, blocks));
                    found.patched.extend(patched.drain(..));
                    found.share = Some(share);
                }
            }
            if level.is_empty() {
                break;
            }
        }
        found
    }

    /// The entry of `content`, if it has all of `range`.
    pub fn covering(&self, content: &Key, range: &Range<u64>) -> Option<&Arc<Entry>> {
        let (entry, cached) = self.entries.get(content)?;
        blocks_of(range).all(|block| cached.contains(block)).then_some(entry)
    }
}

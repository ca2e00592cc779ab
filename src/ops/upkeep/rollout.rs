//! The cache's part in `mega prefetch --pin --unpin-others`, which makes a list of sources the only pinned ones.

use std::collections::{HashMap, HashSet};

use mega_cache::{Inventory, Key, ModelId, ModelVersion, PinScope, PreviousVersion};

use super::cache::Cache;
use super::select::is_version_of;
use crate::resolve::CacheName;
use crate::{Result, Source};

fn is_listed(model: &ModelVersion, listed: &[CacheName]) -> bool {
    listed.iter().any(|name| is_version_of(model, name))
}

/// The pinned sources that are not `listed`.
fn other_pins(inventory: &Inventory, listed: &[CacheName]) -> HashSet<Key> {
    let others = inventory.models.iter().filter(|model| model.is_pinned && !is_listed(model, listed));
    others.map(|model| model.id.source.clone()).collect()
}

/// The bytes that the models which have to stay will take: those in use, and the `listed` ones once they are complete.
fn room_needed(inventory: &Inventory, listed: &[CacheName]) -> u64 {
    let stays = |model: &&ModelVersion| {
        inventory.is_held(model) || is_listed(model, listed) && (model.is_pinned || !model.is_old)
    };
    let files = inventory.models.iter().filter(stays).flat_map(|model| &model.catalog_entry.files);
    let sizes: HashMap<_, _> = files.filter(|file| file.is_needed).map(|file| (&file.entry, file.size)).collect();
    sizes.into_values().fold(0, u64::saturating_add)
}

impl Cache {
    /// Pins each of `versions`.
    pub(crate) async fn pin_versions(&self, versions: Vec<(ModelId, PinScope)>) -> Result<()> {
        let pin = move |cache: &mega_cache::Cache, _| {
            for (id, scope) in &versions {
                cache.pin_with(id, *scope, PreviousVersion::Release)?;
            }
            Ok(())
        };
        self.run_blocking(Vec::new(), pin).await
    }

    /// Unpins every source that is neither `listed` nor that of one of the `held` versions.
    pub(crate) async fn unpin_others(&self, listed: Vec<Source>, held: Vec<ModelId>) -> Result<()> {
        let unpin = move |cache: &mega_cache::Cache, listed: Vec<CacheName>| {
            for source in other_pins(&cache.inventory()?, &listed) {
                if !held.iter().any(|id| id.source == source) {
                    cache.unpin(&source)?;
                }
            }
            Ok(())
        };
        self.run_blocking(listed, unpin).await
    }

    /// The pinned sources that may be evicted to make room for the `listed` ones. Empty if the listed ones would not
    /// all fit even then.
    pub(crate) async fn evictable_pins(&self, listed: Vec<Source>) -> Result<HashSet<Key>> {
        let find = |cache: &mega_cache::Cache, listed: Vec<CacheName>| {
            let inventory = cache.inventory()?;
            let would_fit = room_needed(&inventory, &listed) <= inventory.limit;
            Ok(if would_fit { other_pins(&inventory, &listed) } else { HashSet::new() })
        };
        self.run_blocking(listed, find).await
    }
}

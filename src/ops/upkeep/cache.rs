//! The public handle to a loader's cache, and listing, removing, pruning and pinning through it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use mega_cache::{Inventory, Key, ModelVersion, PinScope, PreviousVersion, Pruning};

use super::listing::{CacheListing, CachedModel, Removal, describe, is_remnant};
use super::select::{has_revision, is_version_of, not_cached, select};
use crate::base::options::{invalid_setting, parse_cache_size, parse_duration};
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::resolve::CacheName;
use crate::{Error, ErrorKind, Result, Source};

/// A loader's cache on local disk.
///
/// Where a method takes models, each is either a source, which means all its cached versions, or the `version` of a
/// [`CachedModel`]. Only repairs use the network.
#[derive(Clone)]
pub struct Cache {
    pub(crate) context: Arc<Context>,
}

/// Options for [`Cache::prune`]. Start from the default, and set fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PruneOptions {
    /// Evict down to this many bytes, instead of the cache's limit.
    pub to: Option<u64>,
    /// Also remove what has not been used for this long.
    pub older_than: Option<Duration>,
    /// Remove nothing, and report what would be removed.
    pub dry_run: bool,
}

impl PruneOptions {
    /// Parses a size such as `100GB` and an age such as `30d`.
    pub fn parse(to: Option<&str>, older_than: Option<&str>, dry_run: bool) -> Result<Self> {
        let size = |text| {
            parse_cache_size(text)
                .ok_or_else(|| invalid_setting("the size to prune to", text, "a size with its unit, such as 100GB"))
        };
        // A unit is required: a bare number would mean seconds, where the user more likely means days.
        let age = |text: &str| {
            let span = parse_duration(text.trim()).filter(|_| text.contains(char::is_alphabetic));
            span.ok_or_else(|| invalid_setting("the age", text, "a time with its unit, such as 30d or 12h"))
        };
        Ok(Self { to: to.map(size).transpose()?, older_than: older_than.map(age).transpose()?, dry_run })
    }
}

impl Cache {
    /// The cache's folder, which may not exist yet.
    pub fn dir(&self) -> &Path {
        self.context.cache.root()
    }

    /// Resolves `models` to names, and runs `work` with them on a thread that may block on the disk.
    pub(super) async fn run_blocking<T: Send + 'static>(
        &self,
        models: Vec<Source>,
        work: impl FnOnce(&mega_cache::Cache, Vec<CacheName>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let context = self.context.clone();
        let work = async move {
            let mut names = Vec::new();
            for model in models {
                names.push(CacheName::of(&context, model).await?);
            }
            blocking(move || work(&context.cache, names)).await
        };
        self.context.spawn(work)?.await
    }

    /// Lists what the cache holds.
    pub async fn list(&self) -> Result<CacheListing> {
        let list = |cache: &mega_cache::Cache, _| {
            let inventory = cache.inventory()?;
            let listed = inventory.models.iter().filter(|model| !is_remnant(model, &inventory.models));
            let models = listed.map(|model| describe(model, inventory.is_in_use(model))).collect();
            Ok(CacheListing { used: inventory.used, limit: inventory.limit, models })
        };
        self.run_blocking(Vec::new(), list).await
    }

    /// Lists the cached versions of `source` from the endpoint that is configured, the most recently used first.
    pub async fn versions(&self, source: impl Into<Source>) -> Result<Vec<CachedModel>> {
        let find = |cache: &mega_cache::Cache, names: Vec<CacheName>| {
            let inventory = cache.inventory()?;
            let name = &names[0];
            let found = inventory.models.iter().filter(|model| is_version_of(model, name) && has_revision(model, name));
            let listed = found.filter(|model| !is_remnant(model, &inventory.models));
            Ok(listed.map(|model| describe(model, inventory.is_in_use(model))).collect())
        };
        self.run_blocking(vec![source.into()], find).await
    }

    /// Removes `models`. Without `force`, it removes nothing if any of them is pinned or open. Tensors that were loaded
    /// from them stay valid.
    pub async fn remove(&self, models: Vec<Source>, force: bool) -> Result<Removal> {
        let remove = move |cache: &mega_cache::Cache, names: Vec<CacheName>| {
            cache.remove(|inventory| {
                let mut ids = HashSet::new();
                for (model, _) in select(inventory, &names)? {
                    if !force {
                        check_removable(inventory, model)?;
                    }
                    ids.insert(model.id.clone());
                }
                Ok(ids)
            })
        };
        self.run_blocking(models, remove).await.map(Into::into)
    }

    /// Removes old versions and partly cached models, and evicts down to the limit. What is pinned or in use is kept.
    pub async fn prune(&self, PruneOptions { to, older_than, dry_run }: PruneOptions) -> Result<Removal> {
        let unused_since = older_than.and_then(|age| SystemTime::now().checked_sub(age));
        let pruning = Pruning { size: to, unused_since, dry_run };
        self.run_blocking(Vec::new(), move |cache, _| Ok(cache.prune(pruning)?.into())).await
    }

    /// Pins `models` against eviction, and returns the versions that are pinned as a result.
    ///
    /// Naming an old version pins that version alone. A source has one pin, so a new one replaces the one that it had.
    pub async fn pin(&self, models: Vec<Source>) -> Result<Vec<CachedModel>> {
        self.set_pins(models, true).await
    }

    /// Unpins the sources of `models`, and returns their versions.
    pub async fn unpin(&self, models: Vec<Source>) -> Result<Vec<CachedModel>> {
        self.set_pins(models, false).await
    }

    async fn set_pins(&self, models: Vec<Source>, pinned: bool) -> Result<Vec<CachedModel>> {
        let set = move |cache: &mega_cache::Cache, names: Vec<CacheName>| {
            let before = cache.inventory()?;
            let mut selected = select(&before, &names)?;
            // The first version of each source decides its pin. An old one is first only if it was named by itself.
            selected.sort_by_key(|(model, _)| (model.is_old, !model.is_whole));
            let mut sources = HashSet::<&Key>::new();
            for (model, _) in selected {
                if !sources.insert(&model.id.source) {
                    continue;
                }
                let scope = if model.is_old { PinScope::Version } else { PinScope::Source };
                let changed = if pinned {
                    cache.pin_with(&model.id, scope, PreviousVersion::Release)
                } else {
                    cache.unpin(&model.id.source)
                };
                match changed {
                    Err(error) if error.is_gone() => return Err(not_cached(&model.catalog_entry.source)),
                    other => other?,
                }
            }
            let after = cache.inventory()?;
            let changed = after.models.iter().filter(|m| sources.contains(&m.id.source) && m.is_pinned == pinned);
            Ok(changed.map(|model| describe(model, after.is_in_use(model))).collect())
        };
        self.run_blocking(models, set).await
    }
}

/// Fails if `model` is pinned, or if a process has it open.
fn check_removable(inventory: &Inventory, model: &ModelVersion) -> Result<()> {
    let refuse = |state, hint| {
        Err(Error::new(ErrorKind::Conflict, format!("`{}` is {state}", model.catalog_entry.source), hint))
    };
    if model.is_pinned {
        return refuse("pinned", "run `mega cache unpin` first, or add --force");
    }
    if inventory.is_held(model) {
        return refuse("in use", "wait until it is closed, or add --force");
    }
    Ok(())
}

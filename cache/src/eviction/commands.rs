//! Removals that the caller asks for, as opposed to those that make room.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use super::order::Candidate;
use super::plan::Plan;
use super::remove::{IfInUse, Removed, add_unless_in_use, candidates, count_evicted, execute};
use crate::context::CacheContext;
use crate::disk::dir::CacheDir;
use crate::disk::scratch;
use crate::error::{Error, Result};
use crate::eviction_lock::EvictionGuard;
use crate::inventory::scan::take_inventory;
use crate::inventory::summary::Inventory;
use crate::key::ModelId;
use crate::metadata::{catalog, pins, records};
use crate::shared_state::SharedState;

/// What [`Cache::prune`](crate::Cache::prune) removes, besides old versions and partly cached models.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pruning {
    /// The size to come down to, instead of the cache's limit.
    pub size: Option<u64>,
    /// Remove whatever was last used before this time.
    pub unused_since: Option<SystemTime>,
    /// Only report what would be removed.
    pub dry_run: bool,
}

/// Takes the eviction lock, if the cache exists and can be written. If it cannot, each removal fails with the reason.
fn lock_if_writable(context: &CacheContext) -> Option<EvictionGuard> {
    context.dir.access_if_present().ok()?;
    context.lock_eviction().ok()
}

/// Removes the models that `choose` picks from a new inventory, even if they are pinned or in use.
pub(crate) fn remove_models<E: From<Error>>(
    context: &Arc<CacheContext>,
    choose: impl FnOnce(&Inventory) -> std::result::Result<HashSet<ModelId>, E>,
) -> std::result::Result<Removed, E> {
    let _guard = lock_if_writable(context);
    let inventory = take_inventory(context)?;
    let chosen = choose(&inventory)?;
    let mut plan = Plan::new(&inventory.items, inventory.used);
    for model in inventory.models.iter().filter(|model| chosen.contains(&model.id)) {
        plan.add(Candidate::Model(model));
    }
    let (removed, failures) = execute(plan, &inventory, IfInUse::Remove);
    failures.into_result()?;
    Ok(removed)
}

/// Removes what is old, unfinished or long unused, and evicts down to a size. It spares what is pinned or in use.
pub(crate) fn prune(context: &Arc<CacheContext>, pruning: Pruning) -> Result<Removed> {
    let guard = if pruning.dry_run { None } else { lock_if_writable(context) };
    if guard.is_some() {
        context.dir.sweep_scratch();
    }
    let inventory = take_inventory(context)?;
    let goal = pruning.size.unwrap_or(inventory.limit);
    let mut plan = Plan::new(&inventory.items, inventory.used);
    for candidate in candidates(&inventory) {
        let is_long_unused = pruning.unused_since.is_some_and(|time| candidate.last_used() < time);
        if !candidate.is_useful() || is_long_unused || plan.used > goal {
            add_unless_in_use(&mut plan, &inventory, candidate);
        }
    }
    if pruning.dry_run {
        let models = plan.steps.iter().filter_map(|step| step.candidate.model().cloned()).collect();
        return Ok(Removed { models, bytes: inventory.used - plan.used });
    }
    let (removed, failures) = execute(plan, &inventory, IfInUse::Keep);
    count_evicted(&context.dir, &removed);
    failures.into_result()?;
    Ok(removed)
}

/// Removes the record and the catalog entry of `id`, unless it is held or is the version that was pinned. Returns
/// whether it did.
pub(crate) fn forget(dir: &CacheDir, id: &ModelId) -> bool {
    let is_unheld = SharedState::open(dir).is_ok_and(|state| !state.is_held(id));
    if !is_unheld || pins::is_pinned_version(dir, id) {
        return false;
    }
    records::remove(dir, &id.source, &id.version);
    scratch::remove(&catalog::path(dir, id)).is_ok()
}

//! Evicting because space is short. The caller holds the eviction lock.
//!
//! Nothing is evicted in vain: if the space that is needed cannot be freed, the cache only comes down to its limit.

use std::sync::Arc;

use super::plan::Plan;
use super::remove::{Failures, IfInUse, add_unless_in_use, candidates, count_evicted, execute};
use crate::context::CacheContext;
use crate::error::Result;
use crate::inventory::scan::take_inventory;
use crate::inventory::summary::Inventory;
use crate::metadata::catalog;

/// The most rounds of one eviction. Each takes an inventory.
const MOST_ROUNDS: usize = 32;

/// The state of the cache after an eviction.
pub(crate) struct AfterEviction {
    pub inventory: Inventory,
    /// If the space could not be freed, the bytes that cannot be evicted.
    pub unevictable: Option<u64>,
}

/// Evicts until `needed` more bytes fit within the limit. They are for a model that takes `footprint` bytes in all,
/// and nothing is evicted for a model that is larger than the limit.
pub(crate) fn make_room(context: &Arc<CacheContext>, needed: u64, footprint: u64) -> Result<AfterEviction> {
    context.dir.sweep_scratch();
    evict(take_inventory(context)?, needed, footprint)
}

/// Evicts `needed` bytes after a write has found the disk full. The disk's own numbers may show free space, since they
/// know nothing of quotas.
pub(crate) fn make_room_on_full_disk(context: &Arc<CacheContext>, needed: u64) -> Result<()> {
    context.dir.sweep_scratch();
    let mut inventory = take_inventory(context)?;
    inventory.limit = inventory.limit.min(inventory.used);
    evict(inventory, needed, 0).map(drop)
}

fn evict(mut inventory: Inventory, needed: u64, footprint: u64) -> Result<AfterEviction> {
    let context = inventory.context.clone();
    // Deleted files can take a while to show as free space, so the first limit stands for all rounds.
    let limit = inventory.limit;
    let could_fit = needed <= limit && footprint <= limit;
    let goal = if could_fit { limit - needed } else { limit };
    let mut failures = Failures::default();
    // A round falls short if its models have come into use meanwhile, or cannot be removed.
    for _ in 0..MOST_ROUNDS {
        if inventory.used <= goal {
            break;
        }
        // A holder that is killed cannot note its last use itself.
        for model in inventory.models.iter().filter(|model| inventory.is_held(model)) {
            catalog::note_use(&context.dir, &model.id);
        }
        let (plan, unevictable) = plan_round(&inventory, goal, &failures);
        if plan.steps.is_empty() {
            failures.into_result()?;
            return Ok(AfterEviction { inventory, unevictable });
        }
        let (removed, failed) = execute(plan, &inventory, IfInUse::Keep);
        count_evicted(&context.dir, &removed);
        failures.0.extend(failed.0);
        inventory = take_inventory(&context)?;
        inventory.limit = limit;
    }
    Ok(AfterEviction { inventory, unevictable: None })
}

/// Plans to bring the cache down to `goal` bytes, leaving out the candidates that have failed before. If the goal is
/// out of reach, this also returns how much cannot be evicted.
fn plan_round<'a>(inventory: &'a Inventory, goal: u64, failures: &Failures) -> (Plan<'a>, Option<u64>) {
    let mut plan = Plan::new(&inventory.items, inventory.used);
    let mut candidates = candidates(inventory).into_iter().filter(|next| !failures.0.contains_key(&next.name()));
    while plan.used > goal
        && let Some(candidate) = candidates.next()
    {
        add_unless_in_use(&mut plan, inventory, candidate);
    }
    if plan.used <= goal {
        // With thousands of models an inventory is slow, so 1% more are evicted to make room for the next ones too.
        for candidate in candidates.take(inventory.models.len() / 100) {
            add_unless_in_use(&mut plan, inventory, candidate);
        }
        return (plan, None);
    }
    let unevictable = plan.used;
    if unevictable <= inventory.limit {
        plan.stop_at(inventory.limit);
    } else {
        // If other files have filled the disk, emptying the cache would not help. Only the user's own limit is kept to.
        plan.stop_at(inventory.context.limit.unwrap_or(u64::MAX));
    }
    (plan, Some(unevictable))
}

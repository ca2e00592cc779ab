//! Carrying out a plan, while other processes may begin to use what it removes.
//!
//! The inventory behind a plan is already out of date. So each step first blocks new holds on its model, and checks
//! again that the model is not held, used, pinned or open.

use std::collections::{HashMap, HashSet};
use std::fs;

use super::order::{Candidate, eviction_order};
use super::plan::{Plan, Step};
use crate::context::CacheContext;
use crate::disk::dir::{CacheDir, Removal};
use crate::disk::layout::{PARTIAL, RECORDS, SEALED};
use crate::disk::os;
use crate::entry::handle::IN_USE;
use crate::error::{Error, Result};
use crate::inventory::item::{entry_key, is_open, open_data};
use crate::inventory::model::ModelVersion;
use crate::inventory::summary::Inventory;
use crate::key::ModelId;
use crate::metadata::{catalog, pins};
use crate::shared_state::{self, Counts, SharedState};

/// What has left the cache.
#[derive(Debug, Default)]
pub struct Removed {
    /// The models, as they were before.
    pub models: Vec<ModelVersion>,
    /// The space that was freed.
    pub bytes: u64,
}

/// What to do about a model or an entry that is in use or pinned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfInUse {
    Keep,
    Remove,
}

/// The errors of candidates that could not be removed, by [`Candidate::name`].
#[derive(Default)]
pub(super) struct Failures(pub HashMap<String, Error>);

impl Failures {
    /// One of the errors, if there is any.
    pub fn into_result(self) -> Result<()> {
        self.0.into_values().next().map_or(Ok(()), Err)
    }
}

/// What may be evicted from `inventory`, in order.
pub(super) fn candidates(inventory: &Inventory) -> Vec<Candidate<'_>> {
    eviction_order(&inventory.models, &inventory.items, |source| inventory.context.is_expendable(source))
}

/// Adds `candidate` to `plan`, unless it is held or a file that would go with it is open.
pub(super) fn add_unless_in_use<'a>(plan: &mut Plan<'a>, inventory: &Inventory, candidate: Candidate<'a>) {
    let is_held = candidate.model().is_some_and(|model| inventory.is_held(model));
    if !is_held && !plan.unshared_items(candidate).iter().any(|name| is_open(&inventory.context.dir, name)) {
        plan.add(candidate);
    }
}

/// Carries out `plan`. A model that stays, because it is in use or cannot be removed, keeps the items that it shares
/// with later steps.
pub(super) fn execute(plan: Plan<'_>, inventory: &Inventory, if_in_use: IfInUse) -> (Removed, Failures) {
    let mut removed = Removed::default();
    let mut failures = Failures::default();
    let mut kept = HashSet::new();
    for mut step in plan.steps {
        step.items.retain(|name| !kept.contains(name));
        let model = step.candidate.model();
        match execute_step(&inventory.context, &step, if_in_use) {
            Ok(Removal::Done) => {
                if let Some(model) = model {
                    removed.models.push(model.clone());
                }
                removed.bytes += step.items.iter().map(|name| inventory.items[*name].bytes).sum::<u64>();
                continue;
            }
            Ok(Removal::InUse) => {}
            Err(error) => _ = failures.0.insert(step.candidate.name(), error),
        }
        if let Some(model) = model {
            kept.extend(model.items.iter().map(String::as_str));
        }
    }
    (removed, failures)
}

/// Adds `removed` to the cache's counters of evictions.
pub(super) fn count_evicted(dir: &CacheDir, removed: &Removed) {
    let counts = Counts { evictions: removed.models.len() as u64, evicted_bytes: removed.bytes, ..Counts::default() };
    shared_state::add_counts(dir, counts);
}

fn execute_step(context: &CacheContext, step: &Step<'_>, if_in_use: IfInUse) -> Result<Removal> {
    let dir = &context.dir;
    // New holds on the model wait until this is dropped.
    let state = SharedState::open(dir).ok();
    let is_wanted = step.candidate.model().is_some_and(|model| {
        let is_held = state.as_ref().is_some_and(|state| !model.ids.iter().all(|id| state.try_block_holds(id)));
        is_held || is_used_or_pinned_since_inventory(context, model)
    });
    if if_in_use == IfInUse::Keep && (is_wanted || step.items.iter().any(|name| is_open(dir, name))) {
        return Ok(Removal::InUse);
    }
    for name in &step.items {
        match entry_key(name) {
            Some(key) => {
                if remove_entry(dir, key, if_in_use)? == Removal::InUse {
                    return Ok(Removal::InUse);
                }
            }
            None => remove_other_item(dir, name)?,
        }
    }
    Ok(Removal::Done)
}

fn is_used_or_pinned_since_inventory(context: &CacheContext, model: &ModelVersion) -> bool {
    let last_used = |id| fs::metadata(catalog::path(&context.dir, id)).and_then(|meta| meta.modified()).ok();
    let is_pinned = |id: &ModelId| pins::is_pinned_version(&context.dir, id) && !context.is_expendable(&id.source);
    model.ids.iter().any(|id| last_used(id).is_some_and(|time| time > model.last_used) || is_pinned(id))
}

/// Removes the entry `key` from both areas.
///
/// Whoever opens an entry locks it first and looks it up second, and this takes it out of sight first and checks the
/// lock second. So either the other process finds it gone, or its lock is seen here and the entry is put back.
fn remove_entry(dir: &CacheDir, key: &str, if_in_use: IfInUse) -> Result<Removal> {
    for area in [PARTIAL, SEALED] {
        let data = if if_in_use == IfInUse::Keep { open_data(dir, area, key) } else { None };
        let is_in_use = || data.as_ref().is_some_and(|data| os::is_locked(data, IN_USE));
        if is_in_use() || dir.remove_unless_in_use(&dir.path(area).join(key), is_in_use)? == Removal::InUse {
            return Ok(Removal::InUse);
        }
    }
    Ok(Removal::Done)
}

/// Removes a folder or a small file.
fn remove_other_item(dir: &CacheDir, name: &str) -> Result<()> {
    let path = dir.path(name);
    dir.remove_atomically(&path)?;
    if name.starts_with(RECORDS)
        && let Some(source_folder) = path.parent()
    {
        // This fails, as it should, while the source has other records.
        let _ = fs::remove_dir(source_folder);
    }
    Ok(())
}

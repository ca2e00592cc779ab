//! Finds the cached models that a user means by a name. It does no I/O.

use std::collections::HashSet;

use mega_cache::{Inventory, ModelVersion};

use super::listing::version_id;
use crate::format::layout;
use crate::resolve::CacheName;
use crate::{Error, ErrorKind, Result};

/// The fewest digits of an id that name a model without its source. Fewer could be the name of a local folder.
const SHORTEST_ID: usize = 8;

/// Whether `digits` are the start of the id of `model`, or the name of its record.
fn has_id(model: &ModelVersion, digits: &str) -> bool {
    version_id(model).starts_with(digits) || digits == model.id.version.short()
}

/// Whether `model` is of the revision that `name` has, if that has one.
pub(super) fn has_revision(model: &ModelVersion, name: &CacheName) -> bool {
    name.revision.as_ref().is_none_or(|revision| has_id(model, &revision.as_str().to_ascii_lowercase()))
}

pub(super) fn not_cached(name: &str) -> Error {
    let hint = "`mega cache ls` lists what is; `mega prefetch` adds to it";
    Error::new(ErrorKind::NotFound, format!("`{name}` is not in the cache"), hint)
}

/// The models that `name` means. Of the ways to read a name, the first that matches any model is used.
fn matching<'a>(inventory: &'a Inventory, name: &CacheName) -> Vec<&'a ModelVersion> {
    let shown = name.shown();
    let wildcard_prefix = shown.strip_suffix("/*").map(|folder| format!("{folder}/"));
    let rules: [&dyn Fn(&ModelVersion) -> bool; 4] = [
        &|model| name.typed.len() >= SHORTEST_ID && has_id(model, &name.typed),
        // If one URL is cached from several endpoints, prefer the endpoint that is configured.
        &|model| name.key == model.catalog_entry.place,
        &|model| shown.trim_end_matches('/') == model.catalog_entry.source.trim_end_matches('/'),
        &|model| wildcard_prefix.as_ref().is_some_and(|prefix| model.catalog_entry.source.starts_with(prefix)),
    ];
    let has_variant = |model: &ModelVersion| name.variant.is_none() || name.variant == model.catalog_entry.variant;
    for rule in rules {
        let mut found: Vec<_> = inventory.models.iter().filter(|model| has_variant(model) && rule(model)).collect();
        if !found.is_empty() {
            found.retain(|model| has_revision(model, name));
            return found;
        }
    }
    Vec::new()
}

/// The models that `names` mean, each once, with the first name that matched it. Fails if a name matches nothing.
pub(super) fn select<'a>(
    inventory: &'a Inventory,
    names: &'a [CacheName],
) -> Result<Vec<(&'a ModelVersion, &'a CacheName)>> {
    let mut selected = Vec::new();
    let mut seen = HashSet::new();
    for name in names {
        let found = matching(inventory, name);
        if found.is_empty() {
            let revision = name.revision.as_ref().map(|revision| format!(" at {revision}")).unwrap_or_default();
            return Err(not_cached(&format!("{}{revision}", name.typed)));
        }
        for model in found {
            if seen.insert(&model.id) {
                selected.push((model, name));
            }
        }
    }
    Ok(selected)
}

/// Whether `model` is a version of what a load of `name` would open.
pub(super) fn is_version_of(model: &ModelVersion, name: &CacheName) -> bool {
    // A single file has no variants, so it matches whichever one is asked for.
    let is_single_file = model.catalog_entry.variant.is_none() && layout::is_weight_file(&model.catalog_entry.source);
    model.catalog_entry.place == name.key && (model.catalog_entry.variant == name.variant || is_single_file)
}

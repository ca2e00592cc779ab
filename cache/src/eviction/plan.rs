//! Working out which items an eviction deletes, and how much space that frees. Nothing here does I/O.
//!
//! Models share items, and an item is deleted only with the last model that needs it. So each step of a plan depends
//! on the steps before it.

use std::collections::{HashMap, HashSet};

use super::order::Candidate;
use crate::disk::layout::{CATALOG, FOLDERS};
use crate::inventory::item::{Items, entry_key};

/// The removal of one candidate.
pub(crate) struct Step<'a> {
    pub candidate: Candidate<'a>,
    /// The items that nothing needs after this step, in the order in which to delete them.
    pub items: Vec<&'a str>,
    /// The space that those take.
    bytes: u64,
}

/// A list of removals, in order.
pub(crate) struct Plan<'a> {
    items: &'a Items,
    /// For each item, how many of the models that need it the steps remove.
    users_removed: HashMap<&'a str, usize>,
    /// The items that the steps delete.
    deleted: HashSet<&'a str>,
    pub steps: Vec<Step<'a>>,
    /// The space that the cache would take after the steps.
    pub used: u64,
}

impl<'a> Plan<'a> {
    /// An empty plan for a cache that holds `items` and takes `used` bytes.
    pub fn new(items: &'a Items, used: u64) -> Self {
        Self { items, users_removed: HashMap::new(), deleted: HashSet::new(), steps: Vec::new(), used }
    }

    /// How many models would still need the item `name` after the steps.
    fn users_left(&self, name: &str) -> usize {
        self.items[name].users - self.users_removed.get(name).unwrap_or(&0)
    }

    /// Those items of `candidate` that nothing else would need after the steps.
    pub fn unshared_items(&self, candidate: Candidate<'a>) -> Vec<&'a str> {
        let mut names = candidate.items();
        names.retain(|name| self.users_left(name) <= 1 && !self.deleted.contains(name));
        names
    }

    /// Adds a step that removes `candidate`.
    pub fn add(&mut self, candidate: Candidate<'a>) {
        let items = self.items;
        let mut names = self.unshared_items(candidate);
        if let Some(model) = candidate.model() {
            for name in &model.items {
                *self.users_removed.entry(name).or_default() += 1;
            }
        }
        let dependents = names.iter().flat_map(|name| &items[*name].dependents).map(String::as_str);
        let unneeded: Vec<_> = dependents.filter(|name| self.users_left(name) == 0).collect();
        names.extend(unneeded);
        names.retain(|name| self.deleted.insert(name));
        names.sort_by_key(|name| deletion_rank(name));
        let bytes = names.iter().map(|name| items[*name].bytes).sum();
        self.used -= bytes;
        self.steps.push(Step { candidate, items: names, bytes });
    }

    /// Drops the last steps, as far as the cache comes down to `size` without them. Add no steps after this.
    pub fn stop_at(&mut self, size: u64) {
        while let Some(step) = self.steps.pop_if(|step| self.used + step.bytes <= size) {
            self.used += step.bytes;
        }
    }
}

/// Sorts the items of one step: folders, entries, other small files, and the catalog entry last. A kill at any point
/// then leaves the catalog entry, which leads the next eviction to the rest.
fn deletion_rank(name: &str) -> u8 {
    if name.starts_with(FOLDERS) {
        0
    } else if entry_key(name).is_some() {
        1
    } else if name.starts_with(CATALOG) {
        3
    } else {
        2
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::inventory::item::Item;
    use crate::inventory::model::ModelVersion;

    fn model(items: &[&str]) -> ModelVersion {
        let mut model = ModelVersion::example("any", 0);
        model.items = items.iter().map(|name| name.to_string()).collect();
        model
    }

    fn items<const N: usize>(items: [(&str, Item); N]) -> Items {
        items.map(|(name, item)| (name.to_owned(), item)).into()
    }

    #[test]
    fn a_shared_entry_goes_with_the_last_model_that_needs_it() {
        let items = items([
            ("entry/a", Item::example(10, 1, 0)),
            ("entry/b", Item::example(20, 1, 0)),
            ("entry/shared", Item::example(100, 2, 0)),
        ]);
        let models = [model(&["entry/a", "entry/shared"]), model(&["entry/b", "entry/shared"])];
        let mut plan = Plan::new(&items, 130);
        plan.add(Candidate::Model(&models[0]));
        assert_eq!((&plan.steps[0].items[..], plan.used), (&["entry/a"][..], 120));
        plan.add(Candidate::Model(&models[1]));
        assert_eq!((&plan.steps[1].items[..], plan.used), (&["entry/b", "entry/shared"][..], 0));

        plan.stop_at(119);
        assert_eq!(plan.steps.len(), 2);
        plan.stop_at(120);
        assert_eq!((plan.steps.len(), plan.used), (1, 120));
    }

    #[test]
    fn folders_go_before_their_entries_and_the_catalog_entry_goes_last() {
        let dependents = vec!["links/l".into(), "folders/f".into()];
        let items = items([
            ("catalog/m", Item::example(1, 1, 0)),
            ("entry/e", Item { dependents, ..Item::example(1, 1, 0) }),
            ("folders/f", Item::example(1, 0, 0)),
            ("links/l", Item::example(1, 0, 0)),
        ]);
        let model = model(&["catalog/m", "entry/e"]);
        let mut plan = Plan::new(&items, 4);
        plan.add(Candidate::Model(&model));
        assert_eq!(plan.steps[0].items, ["folders/f", "entry/e", "links/l", "catalog/m"]);
    }
}

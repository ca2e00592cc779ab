//! The eviction order: what may leave the cache, and what leaves first.
//!
//! `mega cache prune` uses it too, and removes whatever is not [useful](Candidate::is_useful) even if there is room.

use std::time::SystemTime;

use crate::disk::layout::catalog_name;
use crate::inventory::item::{Item, Items};
use crate::inventory::model::ModelVersion;
use crate::key::Key;

/// Something that can be evicted by itself.
#[derive(Clone, Copy)]
pub(crate) enum Candidate<'a> {
    Model(&'a ModelVersion),
    /// An item that no model is known to need, such as an entry whose catalog entry is lost.
    Orphan {
        name: &'a str,
        item: &'a Item,
    },
}

/// Everything that may be evicted, in the order in which it goes:
///
/// 1. old versions, and whatever is only partly cached;
/// 2. everything else that is neither pinned nor kept for a rollback;
/// 3. the versions that are kept for a rollback;
/// 4. the pinned models of the sources that pass `is_expendable`, again with the old and partial ones first.
///
/// Within each group, the least recently used goes first. Other pinned models are left out. Whether something is in
/// use is checked later, since that can change at any moment.
pub(crate) fn eviction_order<'a>(
    models: &'a [ModelVersion],
    items: &'a Items,
    is_expendable: impl Fn(&Key) -> bool,
) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    for model in models {
        if !model.is_pinned || is_expendable(&model.id.source) {
            candidates.push(Candidate::Model(model));
        }
    }
    for (name, item) in items {
        if item.users == 0 && !item.is_dependent {
            candidates.push(Candidate::Orphan { name, item });
        }
    }
    candidates.sort_by_key(|candidate| {
        (candidate.is_pinned(), candidate.is_useful(), candidate.is_previous(), candidate.last_used())
    });
    candidates
}

impl<'a> Candidate<'a> {
    pub fn model(self) -> Option<&'a ModelVersion> {
        match self {
            Self::Model(model) => Some(model),
            Self::Orphan { .. } => None,
        }
    }

    /// A name that identifies the candidate in any inventory.
    pub fn name(self) -> String {
        match self {
            Self::Model(model) => catalog_name(&model.id),
            Self::Orphan { name, .. } => name.into(),
        }
    }

    /// The names of the items that it consists of. Other models may need some of them too.
    pub fn items(self) -> Vec<&'a str> {
        match self {
            Self::Model(model) => model.items.iter().map(String::as_str).collect(),
            Self::Orphan { name, .. } => vec![name],
        }
    }

    fn is_pinned(self) -> bool {
        self.model().is_some_and(|model| model.is_pinned)
    }

    fn is_previous(self) -> bool {
        self.model().is_some_and(|model| model.is_previous)
    }

    /// Whether it is completely cached, and is either the latest version or kept for a rollback.
    pub fn is_useful(self) -> bool {
        match self {
            Self::Model(model) => model.is_whole && (!model.is_old || model.is_previous),
            Self::Orphan { item, .. } => item.unfinished.is_none(),
        }
    }

    pub fn last_used(self) -> SystemTime {
        match self {
            Self::Model(model) => model.last_used,
            Self::Orphan { item, .. } => item.modified,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(name: &str, last_used: u64, change: impl FnOnce(&mut ModelVersion)) -> ModelVersion {
        let mut model = ModelVersion::example(name, last_used);
        change(&mut model);
        model
    }

    fn order(models: &[ModelVersion], items: &Items, expendable: &str) -> Vec<String> {
        let candidates = eviction_order(models, items, |source| *source == Key::of([expendable]));
        let name = |candidate: Candidate| {
            candidate.model().map_or(candidate.name(), |model| model.catalog_entry.source.clone())
        };
        candidates.into_iter().map(name).collect()
    }

    #[test]
    fn old_and_partial_models_go_first_and_then_the_least_recently_used() {
        let models = [
            ModelVersion::example("recent", 20),
            model("old", 40, |model| model.is_old = true),
            model("previous", 5, |model| (model.is_old, model.is_previous) = (true, true)),
            ModelVersion::example("unused", 10),
            model("partial", 30, |model| model.is_whole = false),
        ];
        assert_eq!(order(&models, &Items::new(), ""), ["partial", "old", "unused", "recent", "previous"]);
    }

    #[test]
    fn a_pinned_model_goes_only_if_it_is_expendable_and_then_last() {
        let models = [
            model("kept", 1, |model| model.is_pinned = true),
            model("expendable", 2, |model| model.is_pinned = true),
            ModelVersion::example("unpinned", 3),
        ];
        assert_eq!(order(&models, &Items::new(), ""), ["unpinned"]);
        assert_eq!(order(&models, &Items::new(), "expendable"), ["unpinned", "expendable"]);
    }

    #[test]
    fn items_that_no_model_needs_are_ranked_among_the_models() {
        let items = [
            ("needed", Item::example(1, 1, 1)),
            ("link", Item { is_dependent: true, ..Item::example(1, 0, 1) }),
            ("orphan", Item::example(1, 0, 20)),
            ("unfinished", Item { unfinished: Some(0), ..Item::example(1, 0, 40) }),
        ];
        let items = items.map(|(name, item)| (name.to_owned(), item)).into();
        let models = [ModelVersion::example("earlier", 10), ModelVersion::example("later", 30)];
        assert_eq!(order(&models, &items, ""), ["unfinished", "earlier", "orphan", "later"]);
    }
}

//! The result of an inventory.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::item::{self, Items};
use super::model::ModelVersion;
use crate::context::CacheContext;
use crate::shared_state::SharedState;

/// Everything that a cache held at one time.
#[derive(Debug)]
pub struct Inventory {
    pub(crate) context: Arc<CacheContext>,
    pub(crate) items: Items,
    /// For asking which models are held.
    pub(super) state: Option<SharedState>,
    /// How long the scan took.
    pub(crate) took: Duration,
    /// The bytes that the cache takes on disk or has reserved.
    pub used: u64,
    /// The most that it may take: its own limit, or what its disk allows if that is less.
    pub limit: u64,
    /// The cached versions of all models, the most recently used first.
    pub models: Vec<ModelVersion>,
}

impl Inventory {
    /// Whether some process has a [`Hold`](crate::Hold) on `model` now, because it has it open or is prefetching it.
    pub fn is_held(&self, model: &ModelVersion) -> bool {
        self.state.as_ref().is_some_and(|state| model.ids.iter().any(|id| state.is_held(id)))
    }

    /// Whether `model` is held now, or a file that no other model needs is open or mapped.
    pub fn is_in_use(&self, model: &ModelVersion) -> bool {
        let is_own_and_open = |name: &String| self.items[name].users == 1 && item::is_open(&self.context.dir, name);
        self.is_held(model) || model.items.iter().any(is_own_and_open)
    }

    /// The bytes that pinned models take.
    pub fn pinned(&self) -> u64 {
        let pinned = self.models.iter().filter(|model| model.is_pinned);
        let names: HashSet<_> = pinned.flat_map(|model| &model.items).collect();
        names.into_iter().map(|name| self.items[name].bytes).sum()
    }
}

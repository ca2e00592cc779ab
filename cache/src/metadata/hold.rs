//! Holds, which keep a model from being evicted while a process is using it.
//!
//! A hold is a lock in the kernel, not a file, so it ends with its process however that ends.

use std::sync::Arc;

use super::catalog;
use crate::context::CacheContext;
use crate::key::ModelId;
use crate::shared_state::SharedState;

/// Keeps a model from being evicted, until it is dropped or its process ends.
#[derive(Debug)]
pub struct Hold {
    context: Arc<CacheContext>,
    id: ModelId,
    /// The open file that carries the lock. `None` if it could be neither opened nor created.
    state: Option<SharedState>,
}

impl Hold {
    pub(crate) fn new(context: &Arc<CacheContext>, id: &ModelId) -> Self {
        let state = SharedState::open_read_only(&context.dir).or_else(|| SharedState::open(&context.dir).ok());
        if let Some(state) = &state {
            state.hold(id, context.eviction_lock.timeout());
        }
        Self { context: context.clone(), id: id.clone(), state }
    }

    /// The model that is held.
    pub fn id(&self) -> &ModelId {
        &self.id
    }

    /// Makes the hold outlast an `exec`, for as long as the new program keeps the descriptors that it inherits.
    pub fn keep_through_exec(&self) -> std::io::Result<()> {
        self.state.as_ref().map_or(Ok(()), SharedState::keep_through_exec)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // A model that has been served for a month was last used now, not a month ago.
        catalog::note_use(&self.context.dir, &self.id);
    }
}

//! What a read returns: the tensors, and how each file's bytes got there.

use serde_json::{Value, json};

use crate::model::OpenModel;
use crate::{Backend, CheckedBy, GdsMode, Tensor};

/// The result of a read.
#[derive(Debug)]
#[non_exhaustive]
pub struct Loaded {
    /// In the order they were asked for.
    pub tensors: Vec<Tensor>,
    /// How each file that holds some of them was read.
    pub routes: Vec<Route>,
    /// The backend that most files took.
    pub backend: Backend,
    /// Whether every byte was compared with a checksum that its source publishes: as it arrived, and by the cache's CRC
    /// since. Each route says whose.
    pub verified: bool,
    /// Whether they are of a cached version that the store has not confirmed as the latest.
    pub stale: bool,
    /// The id of their version.
    pub version: String,
}

impl Loaded {
    pub(super) fn new(tensors: Vec<Tensor>, routes: Vec<Route>, model: &OpenModel) -> Self {
        Self {
            tensors,
            backend: commonest_backend(&routes),
            verified: are_verified(&routes),
            routes,
            stale: model.is_stale(),
            version: model.version(),
        }
    }
}

/// How one file was read.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Route {
    /// Its path or URL.
    pub file: String,
    /// What brought its bytes into memory.
    pub backend: Backend,
    /// Why, in words for people.
    pub reason: String,
    /// For the `gds` backend, whether that was by DMA.
    pub gds_mode: Option<GdsMode>,
    /// Whose checksums the bytes that were read from it were compared with.
    pub checked_by: CheckedBy,
}

impl Route {
    /// A route whose bytes have yet to be checked.
    pub(super) fn new(file: &str, backend: Backend, reason: impl Into<String>) -> Self {
        Self { file: file.into(), backend, reason: reason.into(), gds_mode: None, checked_by: CheckedBy::None }
    }

    pub(crate) fn to_json(&self) -> Value {
        let Self { file, backend, reason, gds_mode, checked_by } = self;
        let mode = gds_mode.map(|mode| format!("{mode:?}").to_lowercase());
        json!({"file": file, "backend": backend.to_string(), "reason": reason, "gds_mode": mode, "checked_by": checked_by})
    }
}

/// Whether something was read, and each file's verifier has named a checksum that covers it.
pub(super) fn are_verified(routes: &[Route]) -> bool {
    !routes.is_empty() && routes.iter().all(|route| route.checked_by != CheckedBy::None)
}

fn commonest_backend(routes: &[Route]) -> Backend {
    let mut backends: Vec<_> = routes.iter().map(|route| route.backend).collect();
    backends.sort_by_key(|backend| *backend as u8);
    backends.chunk_by(PartialEq::eq).max_by_key(|same| same.len()).map_or(Backend::NoGds, |same| same[0])
}

//! A model's folder on local disk.

use std::path::PathBuf;
use std::sync::Mutex;

use mega_loader::HeldFolder;
use pyo3::prelude::*;

/// The result of a prefetch.
#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Folder {
    #[pyo3(get)]
    path: PathBuf,
    /// The id of the version that it holds.
    #[pyo3(get)]
    version: String,
    /// The weight files that were chosen, by their paths below the folder.
    #[pyo3(get)]
    shards: Vec<String>,
    /// The indexes of those files, by their paths below the folder.
    #[pyo3(get)]
    indexes: Vec<String>,
    /// The paths below the source that the folder lacks.
    #[pyo3(get)]
    left_out: Vec<String>,
    hold: Mutex<Option<HeldFolder>>,
}

impl Folder {
    /// Keeps `folder` from eviction until this is released or dropped.
    pub fn held(folder: HeldFolder) -> Self {
        let (shards, indexes) = folder.weights();
        Self {
            path: folder.path().into(),
            version: folder.version().into(),
            shards: shards.into(),
            indexes: indexes.into(),
            left_out: folder.left_out().into(),
            hold: Mutex::new(Some(folder)),
        }
    }

    /// Only describes `folder`, which may be evicted at any time.
    pub fn released(folder: HeldFolder) -> Self {
        let folder = Self::held(folder);
        folder.release();
        folder
    }
}

#[pymethods]
impl Folder {
    /// Lets the folder be evicted.
    fn release(&self) {
        if let Ok(mut hold) = self.hold.lock() {
            *hold = None;
        }
    }
}

//! Files that are read by ranges, and folders that are held.

use std::path::PathBuf;
use std::sync::Mutex;

use mega_loader::{HeldFolder, ReadOptions};
use pyo3::prelude::*;

use crate::tensor::Memory;
use crate::{Unforked, lend};

#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct File {
    pub file: Unforked<mega_loader::File>,
    pub reading: ReadOptions,
}

#[pymethods]
impl File {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn version(&self) -> String {
        self.file.version()
    }

    fn read_into(&self, py: Python<'_>, memory: Memory, offset: u64) -> PyResult<()> {
        lend(py, vec![memory], |mut buffers| async move {
            self.file.pread_with(buffers.remove(0), offset, self.reading).await.map(drop)
        })
    }
}

#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Held {
    path: PathBuf,
    shards: Vec<String>,
    indexes: Vec<String>,
    left_out: Vec<String>,
    folder: Mutex<Option<HeldFolder>>,
}

impl From<HeldFolder> for Held {
    fn from(folder: HeldFolder) -> Self {
        let (shards, indexes) = folder.weights();
        Self {
            path: folder.path().into(),
            shards: shards.into(),
            indexes: indexes.into(),
            left_out: folder.left_out().into(),
            folder: Some(folder).into(),
        }
    }
}

#[pymethods]
impl Held {
    fn path(&self) -> PathBuf {
        self.path.clone()
    }

    fn weights(&self) -> (Vec<String>, Vec<String>) {
        (self.shards.clone(), self.indexes.clone())
    }

    fn left_out(&self) -> Vec<String> {
        self.left_out.clone()
    }

    fn release(&self) {
        self.folder.lock().map(|mut folder| folder.take()).ok();
    }
}

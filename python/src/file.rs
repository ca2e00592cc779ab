//! Any one file, read by ranges.

use mega_loader::ReadOptions;
use pyo3::prelude::*;

use crate::error::Result;
use crate::fork::ProcessOwned;
use crate::memory::{Memory, lend};

/// One version of a file.
#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct File {
    file: ProcessOwned<mega_loader::File>,
    read_options: ReadOptions,
}

impl File {
    pub fn new(file: mega_loader::File, read_options: ReadOptions) -> Self {
        Self { file: ProcessOwned::new(file), read_options }
    }
}

#[pymethods]
impl File {
    /// In bytes.
    #[getter]
    fn size(&self) -> u64 {
        self.file.size()
    }

    /// Hexadecimal digits that change when the file does.
    #[getter]
    fn version(&self) -> String {
        self.file.version()
    }

    /// Fills `memory` with the file's bytes from `offset` on.
    fn read_into(&self, py: Python<'_>, memory: Memory, offset: u64) -> Result<()> {
        lend(py, vec![memory], |mut buffers| async move {
            self.file.pread_with(buffers.remove(0), offset, self.read_options).await.map(drop)
        })
    }
}

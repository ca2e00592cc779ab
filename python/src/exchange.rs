//! A model's pieces, for ranks and nodes that fill each other's caches.

use std::path::PathBuf;

use mega_loader::{PrefetchOptions, Source};
use pyo3::prelude::*;

use crate::tensor::{Memory, Tensor};
use crate::{Choice, Unforked, exception, file_choice, lend, wait};

#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Exchange(pub Unforked<mega_loader::Exchange>);

#[pymethods]
impl Exchange {
    fn version(&self) -> String {
        self.0.version()
    }

    fn stamp(&self) -> String {
        self.0.stamp()
    }

    fn is_recalled(&self) -> bool {
        self.0.is_recalled()
    }

    fn sizes(&self) -> Vec<u64> {
        self.0.sizes()
    }

    /// A byte for each piece.
    fn held(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        Ok(wait(py, self.0.held())?.into_iter().map(u8::from).collect())
    }

    fn pieces_of(&self, name: &str, whole_file: bool) -> PyResult<Vec<usize>> {
        self.0.pieces_of(name, whole_file).map_err(exception)
    }

    fn read(&self, py: Python<'_>, piece: usize) -> PyResult<(Tensor, u32)> {
        wait(py, self.0.read(piece)).map(|(data, check)| (Tensor::new(data), check))
    }

    fn write(&self, py: Python<'_>, piece: usize, data: Memory, check: u32) -> PyResult<()> {
        lend(py, vec![data], |mut data| self.0.write(piece, data.remove(0), check))
    }

    fn confirm(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.0.confirm())
    }

    fn reserve(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.0.reserve())
    }

    fn read_headers(&self, py: Python<'_>, source: PathBuf, variant: &str, choice: Choice) -> PyResult<()> {
        let source = Source::from(source).variant(variant).for_files(file_choice(choice)?);
        wait(py, self.0.read_headers(source))
    }

    /// Returns the folder, and what it lacks.
    fn finish(
        &self,
        py: Python<'_>,
        source: PathBuf,
        variant: &str,
        choice: Choice,
        pin: bool,
    ) -> PyResult<(PathBuf, Vec<String>)> {
        let mut options = PrefetchOptions::default();
        options.choice = file_choice(choice)?;
        options.pin = pin;
        let folder = wait(py, self.0.finish(Source::from(source).variant(variant), options))?;
        Ok((folder.path().into(), folder.left_out().into()))
    }
}

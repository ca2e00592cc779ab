//! The cache's commands. Each returns the JSON of its namesake in `mega cache`.

use std::path::PathBuf;

use mega_loader::{PruneOptions, Source};
use pyo3::prelude::*;
use serde_json::json;

use crate::error::Result;
use crate::fork::ProcessOwned;
use crate::values::{Report, report};
use crate::waiting::wait;

/// A loader's cache. Its methods take a model as a source, or as a version from `list`.
#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Cache {
    cache: ProcessOwned<mega_loader::Cache>,
    variant: Option<String>,
    revision: Option<String>,
}

impl Cache {
    pub fn new(cache: mega_loader::Cache, variant: Option<String>, revision: Option<String>) -> Self {
        Self { cache: ProcessOwned::new(cache), variant, revision }
    }

    fn source(&self, model: PathBuf) -> Source {
        Source::from(model).narrowed(self.variant.as_deref(), self.revision.as_deref())
    }

    fn sources(&self, models: Vec<PathBuf>) -> Vec<Source> {
        models.into_iter().map(|model| self.source(model)).collect()
    }
}

#[pymethods]
impl Cache {
    fn dir(&self) -> PathBuf {
        self.cache.dir().into()
    }

    fn list<'py>(&self, py: Python<'py>) -> Result<Report<'py>> {
        let listing = wait(py, self.cache.list())?;
        report(py, listing.to_json(self.cache.dir()))
    }

    /// The rows of `list` for one source.
    fn versions<'py>(&self, py: Python<'py>, source: PathBuf) -> Result<Report<'py>> {
        report(py, wait(py, self.cache.versions(self.source(source)))?)
    }

    #[pyo3(signature = (models, *, force))]
    fn remove<'py>(&self, py: Python<'py>, models: Vec<PathBuf>, force: bool) -> Result<Report<'py>> {
        report(py, wait(py, self.cache.remove(self.sources(models), force))?)
    }

    #[pyo3(signature = (*, to, older_than, dry_run))]
    fn prune<'py>(
        &self,
        py: Python<'py>,
        to: Option<&str>,
        older_than: Option<&str>,
        dry_run: bool,
    ) -> Result<Report<'py>> {
        let options = PruneOptions::parse(to, older_than, dry_run)?;
        report(py, wait(py, self.cache.prune(options))?)
    }

    fn pin<'py>(&self, py: Python<'py>, models: Vec<PathBuf>) -> Result<Report<'py>> {
        let pinned = wait(py, self.cache.pin(self.sources(models)))?;
        report(py, json!({"models": pinned}))
    }

    fn unpin<'py>(&self, py: Python<'py>, models: Vec<PathBuf>) -> Result<Report<'py>> {
        let unpinned = wait(py, self.cache.unpin(self.sources(models)))?;
        report(py, json!({"models": unpinned}))
    }

    #[pyo3(signature = (models, *, repair))]
    fn verify<'py>(&self, py: Python<'py>, models: Vec<PathBuf>, repair: bool) -> Result<Report<'py>> {
        report(py, wait(py, self.cache.verify(self.sources(models), repair))?)
    }

    /// In Prometheus's text format.
    fn metrics(&self, py: Python<'_>) -> Result<String> {
        Ok(wait(py, self.cache.metrics())?.to_string())
    }
}

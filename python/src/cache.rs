//! The cache's commands. Each gives the JSON of its namesake.

use std::path::PathBuf;

use mega_loader::{PruneOptions, Source};
use pyo3::prelude::*;
use serde_json::json;

use crate::{Unforked, exception, wait};

#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Cache {
    pub cache: Unforked<mega_loader::Cache>,
    pub variant: String,
}

impl Cache {
    fn sources(&self, models: Vec<PathBuf>) -> Vec<Source> {
        models.into_iter().map(|model| Source::from(model).variant(&self.variant)).collect()
    }
}

#[pymethods]
impl Cache {
    fn dir(&self) -> PathBuf {
        self.cache.dir().into()
    }

    fn list(&self, py: Python<'_>) -> PyResult<String> {
        Ok(wait(py, self.cache.list())?.to_json(self.cache.dir()).to_string())
    }

    fn versions(&self, py: Python<'_>, source: PathBuf) -> PyResult<String> {
        Ok(json!(wait(py, self.cache.versions(Source::from(source).variant(&self.variant)))?).to_string())
    }

    fn remove(&self, py: Python<'_>, models: Vec<PathBuf>, force: bool) -> PyResult<String> {
        Ok(json!(wait(py, self.cache.remove(self.sources(models), force))?).to_string())
    }

    fn prune(&self, py: Python<'_>, to: Option<&str>, older_than: Option<&str>, dry_run: bool) -> PyResult<String> {
        let options = PruneOptions::parse(to, older_than, dry_run).map_err(exception)?;
        Ok(json!(wait(py, self.cache.prune(options))?).to_string())
    }

    fn pin(&self, py: Python<'_>, models: Vec<PathBuf>) -> PyResult<String> {
        Ok(json!({"models": wait(py, self.cache.pin(self.sources(models)))?}).to_string())
    }

    fn unpin(&self, py: Python<'_>, models: Vec<PathBuf>) -> PyResult<String> {
        Ok(json!({"models": wait(py, self.cache.unpin(self.sources(models)))?}).to_string())
    }

    fn verify(&self, py: Python<'_>, models: Vec<PathBuf>, repair: bool) -> PyResult<String> {
        Ok(json!(wait(py, self.cache.verify(self.sources(models), repair))?).to_string())
    }

    fn metrics(&self, py: Python<'_>) -> PyResult<String> {
        Ok(wait(py, self.cache.metrics())?.to_string())
    }
}

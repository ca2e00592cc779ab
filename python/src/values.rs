//! Conversions of arguments and results that several classes share.

use mega_loader::Pattern;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde::Serialize;

use crate::error::Result;

/// A dictionary or a list, equal to what `json.loads` would make of the command's JSON.
pub(crate) type Report<'py> = Bound<'py, PyAny>;

pub(crate) fn report<'py>(py: Python<'py>, value: impl Serialize) -> Result<Report<'py>> {
    // By way of JSON's own types, so that a tuple becomes a list, and a number that is not finite `None`.
    let value = serde_json::to_value(value).map_err(|error| PyValueError::new_err(error.to_string()))?;
    Ok(pythonize::pythonize(py, &value).map_err(PyErr::from)?)
}

/// The `FileChoice` of `_core/arguments.py`.
#[derive(FromPyObject)]
pub(crate) struct FileChoice {
    all: bool,
    files: Vec<String>,
    exclude_files: Vec<String>,
}

impl FileChoice {
    pub fn parse(&self) -> Result<mega_loader::FileChoice> {
        let mut choice = mega_loader::FileChoice::default();
        choice.all = self.all;
        choice.files = patterns(&self.files)?;
        choice.exclude_files = patterns(&self.exclude_files)?;
        Ok(choice)
    }
}

pub(crate) fn patterns(globs: &[String]) -> mega_loader::Result<Vec<Pattern>> {
    globs.iter().map(|glob| glob.parse()).collect()
}

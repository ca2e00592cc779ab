//! Conversions of arguments and results that several classes share.

use std::path::PathBuf;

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

/// The `PushOptions` of `_core/folders.py`.
#[derive(FromPyObject)]
pub(crate) struct PushOptions {
    base: Option<PathBuf>,
    choice: FileChoice,
    dry_run: bool,
    delete: bool,
    force: bool,
    follow_links: bool,
    pack: bool,
    patch_only: bool,
    no_patch: bool,
}

impl PushOptions {
    pub fn parse(self) -> Result<mega_loader::PushOptions> {
        let mut options = mega_loader::PushOptions::default();
        options.base = self.base.map(Into::into);
        options.choice = self.choice.parse()?;
        options.dry_run = self.dry_run;
        options.delete = self.delete;
        options.force = self.force;
        options.follow_links = self.follow_links;
        options.pack = self.pack;
        options.patch_only = self.patch_only;
        options.no_patch = self.no_patch;
        Ok(options)
    }
}

pub(crate) fn patterns(globs: &[String]) -> mega_loader::Result<Vec<Pattern>> {
    globs.iter().map(|glob| glob.parse()).collect()
}

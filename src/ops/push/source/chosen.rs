//! What opening a source yields, and the refusals that are the same for a local source and a remote one.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::format::manifest::Manifest;
use crate::ops::push::file_to_publish::FileToPublish;
use crate::{Error, ErrorKind};

/// A source with more files than this is unlikely to be a model.
pub(super) const MAX_FILES: usize = 20_000;

/// The files that have been chosen and opened.
pub(super) struct ChosenFiles {
    pub files: Vec<FileToPublish>,
    /// The names that are not pushed. A subfolder that was skipped as a whole ends in a slash.
    pub left_out: BTreeSet<String>,
    /// The manifest in the source's own folder.
    pub manifest: Option<Arc<Manifest>>,
}

pub(super) fn onto_itself() -> Error {
    Error::argument("the folder would be pushed onto itself", "to give it checksums, run `mega manifest`")
}

pub(super) fn too_many_files() -> Error {
    let message = format!("the folder holds more than {MAX_FILES} files");
    Error::new(ErrorKind::Unsupported, message, "push the model's own folder")
}

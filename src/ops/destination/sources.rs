//! Keeps a local source apart from the destination, since either may lie inside the other.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use crate::base::os;
use crate::file::SourceFile;
use crate::resolve::FileSet;

/// The local files that a command reads, which even `--force` does not replace or remove.
#[derive(Default)]
pub(crate) struct Sources {
    stamps: HashSet<String>,
    /// The subfolders of the destination that they are read from, each with its slash.
    subfolders: Vec<String>,
}

impl Sources {
    /// Adds `files`, which are of `model`.
    pub fn add(&mut self, model: &FileSet, files: &[Arc<SourceFile>], destination: &Path) {
        let local = files.iter().filter_map(|file| local_path(&file.label));
        self.stamps.extend(local.filter_map(stamp_through_links));
        if let Some(source) = local_path(&model.folder.to_string()) {
            self.subfolders.extend(path_inside(destination, source));
        }
    }

    /// Whether the file `name` of `destination` is one of them, or lies in a subfolder that they are read from.
    pub fn contains(&self, destination: &Path, name: &str) -> bool {
        self.subfolders.iter().any(|subfolder| name.starts_with(subfolder))
            || stamp_through_links(&destination.join(name)).is_some_and(|stamp| self.stamps.contains(&stamp))
    }
}

/// The companions of `model`, except what an earlier run has written to a `destination` inside its folder.
pub(crate) fn without_destination(model: &FileSet, destination: &Path) -> Vec<Arc<SourceFile>> {
    let mut companions = model.companions.clone().unwrap_or_default();
    if let Some(inside) = local_path(&model.folder.to_string()).and_then(|source| path_inside(source, destination)) {
        companions.retain(|file| !file.name.starts_with(&inside));
    }
    companions
}

/// The path that a label shows, unless it is a URL. A local file that is read through the cache has its path there too.
fn local_path(label: &str) -> Option<&Path> {
    label.starts_with('/').then(|| Path::new(label))
}

fn stamp_through_links(path: &Path) -> Option<String> {
    path.metadata().ok().map(|meta| os::stamp(&meta))
}

/// The way from the folder `outer` to the folder `inner`, with a final slash, if that is one of its subfolders.
fn path_inside(outer: &Path, inner: &Path) -> Option<String> {
    let inner = inner.canonicalize().ok()?;
    let way = inner.strip_prefix(outer.canonicalize().ok()?).ok()?.to_str()?;
    (!way.is_empty()).then(|| format!("{way}/"))
}

//! The id by which users tell the versions of a model apart.
//!
//! A load and a prefetch must arrive at the same id, although a load never looks for the config and the other
//! companions. So the id comes from what both of them see:
//!
//! | the source has | the id depends on |
//! |---|---|
//! | a manifest that lists the weights | the names and the content of all files in the manifest, except `model.sig` |
//! | commits, or images | the commit, or the image's digest |
//! | neither | the names, sizes and ETags of the weights, and of the weights and configs in the folder's listing |
//!
//! Users write ids into their deployments, so these definitions are as fixed as a stored format.

use std::collections::BTreeMap;

use mega_cache::Key;
use mega_remote::{ObjectInfo, Version};

use crate::format::layout;
use crate::format::manifest::Entries;
use crate::format::signature::SIGNATURE;
use crate::resolve::file_set::FileSet;
use crate::resolve::folder::Folder;
use crate::resolve::source::{Address, Need};

/// The number of hexadecimal digits in an id.
const DIGITS: usize = 12;

/// The id that is made from a hash or a commit in hexadecimal.
pub(crate) fn short_id(hash: impl ToString) -> String {
    hash.to_string().chars().take(DIGITS).collect()
}

/// The id of a folder whose manifest has these entries. Signing a model does not make it another version.
pub(crate) fn manifest_version(entries: &Entries) -> String {
    let unsigned = entries.iter().filter(|(name, _)| *name != SIGNATURE);
    let names_and_contents = unsigned.flat_map(|(name, sums)| [name.clone(), sums.content_key().to_string()]);
    short_id(Key::of(names_and_contents))
}

/// The id of `files`, if a commit or a manifest gives it.
pub(in crate::resolve) fn published_version(files: &FileSet) -> Option<String> {
    match &files.manifest.parsed {
        Some(manifest) if weight_names(files).iter().all(|name| files.manifest.lists(name)) => {
            Some(manifest_version(&manifest.files))
        }
        _ => files.commit().map(short_id),
    }
}

/// The id of `files`, which have just been found in `folder`.
pub(super) fn version_of(files: &FileSet, folder: &Folder) -> String {
    published_version(files).unwrap_or_else(|| listed_version(files, folder))
}

fn listed_version(files: &FileSet, folder: &Folder) -> String {
    let mut names = weight_names(files);
    // A weight file that the source names is a model by itself, and its folder may not have been listed.
    let is_whole_folder = !files.is_named_file || !files.indexes.is_empty();
    if is_whole_folder && folder.is_listed_by_store() {
        names.extend(folder.names().into_iter().filter(|name| defines_the_model(name)).map(String::from));
    }
    let opened = files.needed(Need::Everything);
    let opened: BTreeMap<_, _> = opened.iter().map(|file| (&file.name, file.info())).collect();
    let stamp = |name: &String| match &files.folder {
        Address::Local(root) => {
            let metadata = root.join(name).metadata().ok()?;
            let modified = metadata.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
            Some(format!("{} {}", metadata.len(), modified.as_nanos()))
        }
        Address::Remote(_) => opened.get(name).copied().flatten().or(folder.listed_info(name)).map(remote_stamp),
    };
    names.sort();
    names.dedup();
    short_id(Key::of(names.iter().flat_map(|name| [name.clone(), stamp(name).unwrap_or_default()])))
}

/// The weights that were chosen and their indexes, or in a plain folder the files that may hold weights.
fn weight_names(files: &FileSet) -> Vec<String> {
    let weights = if files.is_plain { files.weight_files(Need::Everything) } else { files.needed(Need::Weights) };
    weights.iter().map(|file| file.name.clone()).collect()
}

/// Whether a change to the file `name` makes another version. A change to a README or a log does not.
fn defines_the_model(name: &str) -> bool {
    let is_incidental = layout::is_hidden(name)
        || layout::is_bookkeeping(name)
        || layout::is_document(name)
        || layout::is_training_leftover(name);
    !is_incidental && (layout::holds_weights(name) || layout::is_any_index(name) || layout::is_config(name))
}

/// Text that changes when the object does, and is the same on every node.
fn remote_stamp(info: &ObjectInfo) -> String {
    let mark = match &info.version {
        Version::Hashed { clue, .. } | Version::Unpinned { clue, .. } => clue,
        version => version.tag().unwrap_or_default(),
    };
    format!("{} {mark}", info.size)
}

//! Keeps true what a manifest says about where its files came from, as one manifest replaces another.

use super::file_to_publish::FileToPublish;
use crate::format::layout::is_payload;
use crate::format::manifest::{Manifest, Provenance};

/// Gives the `new` manifest what the `old` one of the same folder says, as far as that still holds. Its provenance
/// holds only if all its weights are unchanged.
pub(super) fn carry_over(old: &Manifest, new: &mut Manifest) {
    let hash_in = |manifest: &Manifest, name: &str| manifest.files.get(name).map(|entry| entry.sha256);
    let is_unchanged = |name: &str| hash_in(new, name) == hash_in(old, name);
    let mut copied = old.copied.clone();
    copied.retain(|name, _| is_unchanged(name));
    let weights: Vec<_> = old.files.keys().filter(|name| is_payload(name)).collect();
    // Without weights, the provenance is that of the other files.
    let described = if weights.is_empty() { new.files.keys().collect() } else { weights };
    if described.into_iter().all(|name| is_unchanged(name)) {
        new.provenance = old.provenance.clone();
    }
    new.copied = copied;
}

/// Notes in `manifest` that the pushed `files`, which have been hashed, have this `provenance`.
pub(super) fn record(manifest: &mut Manifest, files: &[FileToPublish], provenance: Option<Provenance>) {
    // A push of only a README says nothing about the weights that are there.
    let brings_weights = files.iter().any(|file| is_payload(file.name()));
    let has_weights = manifest.files.keys().any(|name| is_payload(name));
    if provenance.is_some() && (brings_weights || !has_weights) {
        manifest.provenance = provenance;
    }
    for file in files {
        if let Some(mark) = file.copy_mark(file.sha256()) {
            manifest.copied.insert(file.name().into(), mark);
        }
    }
}

/// The provenance in the source's own `manifest`, if that lists the weights among `files` as they are.
pub(super) fn inherited(manifest: &Manifest, files: &[FileToPublish]) -> Option<Provenance> {
    let is_listed = |file: &FileToPublish| {
        manifest.files.get(file.name()).is_some_and(|entry| Some(entry.sha256) == file.known_sha256())
    };
    let lists_weights = files.iter().filter(|file| is_payload(file.name())).all(is_listed);
    manifest.provenance.clone().filter(|_| lists_weights)
}

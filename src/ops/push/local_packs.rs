//! The packs of a local folder, for one that is served over HTTP, read with `--cache-local`, or copied to a bucket.
//!
//! A local folder gets no patches. Those that it has, as the copy of a bucket's folder may, stay while they are of use.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::Path;

use super::bucket::is_marker;
use super::encode::{Coverage, EncodedBytes, EncodedSizes, Weights, list};
use super::source::PushSource;
use crate::base::runtime::blocking;
use crate::format::manifest::{ENCODINGS_FOLDER, Encodings, HiddenKind, Manifest};
use crate::ops::stage::StagingFolder;
use crate::resolve::local_names;
use crate::{Phase, Result};

pub(super) struct LocalPacks {
    /// The encodings that are there, and those that have been staged.
    pub pool: Encodings,
    /// The paths of the latter.
    pub staged: Vec<String>,
    pub sizes: BTreeMap<String, EncodedSizes>,
}

impl LocalPacks {
    /// Those that the `old` manifest of `folder` lists, and that are still there.
    pub fn find(folder: &Path, old: Option<&Manifest>) -> Self {
        let mut pool = old.and_then(Manifest::encodings).map(|list| Encodings::clone(list)).unwrap_or_default();
        list::forget(&mut pool, |path, size, _| folder.join(path).metadata().map_or(true, |found| found.len() != size));
        Self { pool, staged: Vec::new(), sizes: BTreeMap::new() }
    }

    /// Stages a pack for each hashed weight file of `source` that has none. Without `staging`, it only estimates them.
    pub async fn add_missing(&mut self, source: &PushSource, staging: Option<&StagingFolder>) -> Result<()> {
        for file in source.weights().filter(|file| file.is_hashed()) {
            let content = list::entry(&mut self.pool, &file.checksums().content_key(), file.size());
            if content.pack.as_ref().is_some_and(|pack| pack.folder().is_empty()) {
                continue;
            }
            let weights = Weights::open(file).await?;
            let Some(proposal) = weights.propose_pack(Coverage::WherePays).await? else { continue };
            let pack = if let Some(staging) = staging {
                file.handle.context.reporter.begin_phase(Phase::Encoding);
                let path = proposal.new_path();
                let mut bytes = EncodedBytes::new(&proposal);
                stage(staging, &path, &mut bytes).await?;
                self.staged.push(path.clone());
                bytes.describe(path, None)
            } else {
                proposal.guess()
            };
            self.sizes.entry(file.name().into()).or_default().add(&pack);
            content.pack = Some(pack);
        }
        Ok(())
    }
}

async fn stage(staging: &StagingFolder, path: &str, bytes: &mut EncodedBytes<'_>) -> Result<()> {
    let failed = |error| staging.write_error(path, &error);
    let mut output = staging.create(path)?;
    while let Some(more) = bytes.next().await? {
        output = blocking(move || output.write_all(&more).map(|()| output)).await.map_err(failed)?;
    }
    blocking(move || output.sync_all()).await.map_err(failed)
}

/// The paths of the files in the hidden folder of `folder`.
fn hidden_paths(folder: &Path) -> Vec<String> {
    local_names(&folder.join(ENCODINGS_FOLDER)).iter().map(|name| format!("{ENCODINGS_FOLDER}{name}")).collect()
}

/// Whether a version in another folder may be built on `folder`, which is then a mounted bucket or a copy of one.
pub(super) fn has_markers(folder: &Path) -> bool {
    hidden_paths(folder).iter().any(|path| is_marker(path))
}

/// The hidden files of `folder` that nothing needs once it has this `manifest`.
pub(super) fn obsolete(folder: &Path, manifest: &Manifest) -> Vec<String> {
    if has_markers(folder) || folder.join(ENCODINGS_FOLDER.trim_end_matches('/')).is_symlink() {
        return Vec::new();
    }
    let listed: BTreeSet<_> = manifest.encodings().iter().flat_map(|list| list.paths()).collect();
    hidden_paths(folder).into_iter().filter(|path| HiddenKind::of(path).is_some() && !listed.contains(path)).collect()
}

//! `mega manifest`: writes a manifest for a model that is already in its folder or bucket. No other file is touched.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::bucket::{ConditionalWriter, StoredManifest};
use super::destination::{Destination, another_push_is_writing};
use super::file_to_publish::FileToPublish;
use super::folder::{self, LockedFolder};
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::format::manifest::{JOURNAL, MANIFEST, Manifest};
use crate::model::Need;
use crate::{Model, Result, Source};

/// Writes the manifest of `source`. Returns the manifest's path or URL, and the names of the files that it lists.
pub(crate) async fn write_manifest(context: Arc<Context>, source: Source) -> Result<(String, Vec<String>)> {
    let _phases = context.reporter.phased_work();
    let (address, _) = source.clone().single()?;
    Destination::at(&address.locate(&context).await?)?.check_online(&context)?;
    let model = Model::open(
        context.clone(),
        source.without_manifest().with_neighbours().for_files(Default::default()),
        Need::Everything,
    )
    .await?;
    match Destination::at(model.folder())? {
        Destination::Folder(path) => {
            let locked = LockedFolder::new(&context, &path)?;
            let manifest = build_manifest(&context, &model, folder::read_manifest(&path)?, None).await?;
            let bytes = manifest.to_checked_bytes()?;
            blocking(move || locked.put(MANIFEST, &bytes)).await?;
            Ok((path.join(MANIFEST).display().to_string(), manifest.files.into_keys().collect()))
        }
        Destination::Bucket(to) => {
            let writer = ConditionalWriter::new(&context, &to);
            let stored = StoredManifest::read(&writer).await?;
            let (etag, old) = stored.map(|stored| (stored.etag, stored.parsed)).unzip();
            let manifest =
                build_manifest(&context, &model, old.and_then(Result::ok), Some(to.place().to_string())).await?;
            if writer.read(JOURNAL).await?.is_some() {
                return Err(another_push_is_writing(to.place())
                    .with_hint("that push writes a manifest; if it was killed, push again"));
            }
            if writer.replace(MANIFEST, &manifest.to_checked_bytes()?, etag, |_| false).await?.is_none() {
                return Err(another_push_is_writing(to.place()));
            }
            Ok((to.place().join(MANIFEST).to_string(), manifest.files.into_keys().collect()))
        }
    }
}

/// Hashes the model's files, and those in the `old` manifest that still exist, and returns their manifest.
async fn build_manifest(
    context: &Arc<Context>,
    model: &Model,
    old: Option<Manifest>,
    location: Option<String>,
) -> Result<Manifest> {
    let others: BTreeSet<_> = old.iter().flat_map(|old| old.files.keys().cloned()).collect();
    let files = all(model.files_at_source(others).await?.into_iter().map(FileToPublish::new).collect(), 16).await?;
    FileToPublish::hash_in_phase(context, &files).await?;
    model.check_unchanged().await?;
    let mut manifest = FileToPublish::manifest(&files, location);
    // `push --delete` may remove only what a push wrote. So a file keeps that mark only if its content is unchanged.
    if let Some(old) = old {
        let hash_in = |manifest: &Manifest, name: &String| manifest.files.get(name).map(|sums| sums.sha256);
        let mut pushed = old.pushed.clone().unwrap_or_default();
        pushed.retain(|name| manifest.files.contains_key(name) && hash_in(&manifest, name) == hash_in(&old, name));
        manifest.pushed = Some(pushed);
    }
    Ok(manifest)
}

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
use crate::model::OpenModel;
use crate::resolve::{Folder, Need, Purpose, check_unchanged};
use crate::{ErrorKind, Result, Source};

/// Writes the manifest of `source`. Returns the manifest's path or URL, and the names of the files that it lists.
pub(crate) async fn write_manifest(context: Arc<Context>, source: Source) -> Result<(String, Vec<String>)> {
    let _phases = context.reporter.phased_work();
    Destination::at(&source.locate(&context).await?)?.check_online(&context)?;
    let model = OpenModel::open(context.clone(), source, Purpose::NewManifest).await?;
    match Destination::at(&model.files().folder)? {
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
    model: &OpenModel,
    old: Option<Manifest>,
    location: Option<String>,
) -> Result<Manifest> {
    let mut names: BTreeSet<_> = old.iter().flat_map(|old| old.files.keys().cloned()).collect();
    names.extend(model.needed(Need::Everything).iter().map(|file| file.name.clone()));
    let folder = Folder::unlisted(context, model.files().folder.clone()).list().await?.bypassing_cache();
    let mut opening = Vec::new();
    for opened in folder.files(&Vec::from_iter(names)).await? {
        match opened {
            Ok(file) => opening.push(FileToPublish::new(file)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    let files = all(opening, 16).await?;
    FileToPublish::hash_in_phase(context, &files).await?;
    check_unchanged(context, model.files(), Need::Everything, &[], true).await?;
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

//! `mega manifest`: writes a manifest for a model that is already in its folder or bucket. No other file is touched.

use std::collections::BTreeSet;
use std::sync::Arc;

use mega_remote::Uploader;

use super::bucket::{ConditionalWriter, StoredManifest};
use super::destination::{Destination, another_push_is_writing, refuse_if_patch_only};
use super::encode::list;
use super::file_to_publish::FileToPublish;
use super::folder::{self, LockedFolder};
use super::provenance;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::format::manifest::{JOURNAL, MANIFEST, Manifest};
use crate::model::OpenModel;
use crate::resolve::{Address, Folder, ManifestLookup, Need, Purpose, check_unchanged};
use crate::{Error, ErrorKind, Result, Source};

/// Writes the manifest of `source`. Returns the manifest's path or URL, and the names of the files that it lists.
pub(crate) async fn write_manifest(context: Arc<Context>, source: Source) -> Result<(String, Vec<String>)> {
    let _phases = context.reporter.phased_work();
    let address = source.locate(&context).await?;
    if matches!(&address, Address::Remote(remote) if remote.is_in_registry()) {
        let message = format!("`{address}` is in a registry, where nothing can be added to an image");
        return Err(Error::new(
            ErrorKind::Unsupported,
            message,
            "`mega push` it to another tag, which then has a manifest",
        ));
    }
    let destination = Destination::at(&address)?;
    destination.check_online(&context)?;
    // Opening the model would take a push's multipart uploads for a folder that has to settle, and wait for them.
    if let Destination::Bucket(to) = &destination
        && !address.looks_like_file()
    {
        refuse_if_pushed(&context, to).await?;
    }
    let model = match OpenModel::open(context.clone(), source, Purpose::NewManifest).await {
        Ok(model) => model,
        Err(error) => {
            // Such a folder seems to lack its weights.
            let found = ManifestLookup::default().find(&Folder::unlisted(&context, address.clone())).await;
            if let Some(manifest) = found.ok().and_then(|found| found.parsed) {
                refuse_if_patch_only(&manifest, &address)?;
            }
            return Err(error);
        }
    };
    match Destination::at(&model.files().folder)? {
        Destination::Folder(path) => {
            let locked = LockedFolder::new(&context, &path)?;
            let manifest = build_manifest(&context, &model, folder::read_manifest(&path)?, None).await?;
            let bytes = manifest.to_checked_bytes()?;
            blocking(move || locked.put(MANIFEST, &bytes)).await?;
            Ok((path.join(MANIFEST).display().to_string(), manifest.files.into_keys().collect()))
        }
        Destination::Registry(_) => unreachable!("a registry has been refused"),
        Destination::Bucket(to) => {
            let writer = ConditionalWriter::new(&context, &to);
            let stored = StoredManifest::read(&writer).await?;
            let (etag, old) = stored.map(|stored| (stored.etag, stored.parsed)).unzip();
            let manifest =
                build_manifest(&context, &model, old.and_then(Result::ok), Some(to.place().to_string())).await?;
            refuse_if_pushed(&context, &to).await?;
            if writer.replace(MANIFEST, &manifest.to_checked_bytes()?, etag, |_| false).await?.is_none() {
                return Err(another_push_is_writing(to.place()));
            }
            Ok((to.place().join(MANIFEST).to_string(), manifest.files.into_keys().collect()))
        }
    }
}

/// Fails if a push is writing to the folder `to`, or was killed there.
async fn refuse_if_pushed(context: &Arc<Context>, to: &Uploader) -> Result<()> {
    if ConditionalWriter::new(context, to).read(JOURNAL).await?.is_some() {
        let hint = "that push writes a manifest; if it was killed, push again";
        return Err(another_push_is_writing(to.place()).with_hint(hint));
    }
    Ok(())
}

/// Hashes the model's files, and those in the `old` manifest that still exist, and returns their manifest.
async fn build_manifest(
    context: &Arc<Context>,
    model: &OpenModel,
    old: Option<Manifest>,
    location: Option<String>,
) -> Result<Manifest> {
    if let Some(old) = &old {
        refuse_if_patch_only(old, &model.files().folder)?;
    }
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
    FileToPublish::hash_in_phase(context, files.iter().collect()).await?;
    check_unchanged(context, model.files(), Need::Everything, &[], true).await?;
    let mut manifest = FileToPublish::manifest(&files, location);
    // `push --delete` may remove only what a push wrote. So a file keeps that mark only if its content is unchanged.
    if let Some(old) = old {
        let hash_in = |manifest: &Manifest, name: &String| manifest.files.get(name).map(|sums| sums.sha256);
        let mut pushed = old.pushed.clone().unwrap_or_default();
        pushed.retain(|name| manifest.files.contains_key(name) && hash_in(&manifest, name) == hash_in(&old, name));
        manifest.pushed = Some(pushed);
        provenance::carry_over(&old, &mut manifest);
        if let Some(pool) = old.encodings() {
            manifest.set_encodings(list::for_manifest(pool, &manifest.files, BTreeSet::new()));
        }
    }
    Ok(manifest)
}

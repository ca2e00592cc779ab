//! A manifest for a model that is already where it belongs.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::folder::{self, Locked};
use super::outgoing::Outgoing;
use super::swap::Swapper;
use super::{Target, check_online, conflict, survey};
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::format::manifest::{JOURNAL, MANIFEST, Manifest};
use crate::model::Need;
use crate::{Model, Result, Source};

/// Returns the manifest's path or URL, and the names that it lists.
pub(crate) async fn write_manifest(context: Arc<Context>, source: Source) -> Result<(String, Vec<String>)> {
    let _phases = context.reporter.phased_work();
    let (address, _) = source.clone().single()?;
    check_online(&context, &Target::of(&address.locate(&context).await?)?)?;
    let model = Model::open(
        context.clone(),
        source.without_manifest().with_neighbours().for_files(Default::default()),
        Need::Everything,
    )
    .await?;
    match Target::of(model.folder())? {
        Target::Folder(path) => {
            let locked = Locked::new(&context, &path)?;
            let manifest = describe(&context, &model, folder::read_manifest(&path)?, None).await?;
            let bytes = manifest.to_checked_bytes()?;
            blocking(move || locked.put(MANIFEST, &bytes)).await?;
            Ok((path.join(MANIFEST).display().to_string(), manifest.files.into_keys().collect()))
        }
        Target::Bucket(to) => {
            let swapper = Swapper::new(&context, &to);
            let (etag, old) = survey::read_manifest(&swapper).await?.unzip();
            let manifest = describe(&context, &model, old.and_then(Result::ok), Some(to.place().to_string())).await?;
            if swapper.read(JOURNAL).await?.is_some() {
                return Err(conflict(to.place()).with_hint("that push writes a manifest; if it was killed, push again"));
            }
            swapper
                .swap(MANIFEST, &manifest.to_checked_bytes()?, etag, |_| false)
                .await?
                .ok_or_else(|| conflict(to.place()))?;
            Ok((to.place().join(MANIFEST).to_string(), manifest.files.into_keys().collect()))
        }
    }
}

/// The manifest of the model's files, and of those that `old` lists and that are still there.
async fn describe(
    context: &Arc<Context>,
    model: &Model,
    old: Option<Manifest>,
    location: Option<String>,
) -> Result<Manifest> {
    let others: BTreeSet<_> = old.iter().flat_map(|old| old.files.keys().cloned()).collect();
    let files = all(model.files_at_source(others).await?.into_iter().map(Outgoing::new).collect(), 16).await?;
    Outgoing::hash_in_phase(context, &files).await?;
    model.check_unchanged().await?;
    let mut manifest = Outgoing::manifest(&files, location);
    // Listing a file does not make it a push's to delete.
    if let Some(old) = old {
        let hash_in = |manifest: &Manifest, name: &String| manifest.files.get(name).map(|sums| sums.sha256);
        let mut pushed = old.pushed.clone().unwrap_or_default();
        pushed.retain(|name| manifest.files.contains_key(name) && hash_in(&manifest, name) == hash_in(&old, name));
        manifest.pushed = Some(pushed);
    }
    Ok(manifest)
}

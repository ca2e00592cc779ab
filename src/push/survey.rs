//! What a folder in the store holds, and how much of that its manifest vouches for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::TryFutureExt;
use mega_remote::{ObjectInfo, Uploader};

use super::swap::Swapper;
use crate::context::Context;
use crate::error::some_of;
use crate::manifest::{MANIFEST, Manifest, Sums};
use crate::model::{Place, layout};
use crate::runtime::all;
use crate::transfer::TRIES;
use crate::{Error, ErrorKind, Result};

/// Small requests that go side by side.
pub(super) const AT_ONCE: usize = 32;

pub(super) struct Survey {
    /// The ETag of its manifest, and the manifest if it can be read.
    pub etag: Option<String>,
    pub manifest: Option<Manifest>,
    /// Its objects that are still those that the manifest was written for.
    pub known: BTreeMap<String, (ObjectInfo, Arc<Sums>)>,
    /// All its own files, as far as they can be listed.
    pub names: Vec<String>,
}

pub(super) fn etag_of(info: &ObjectInfo) -> Option<String> {
    info.version.tag().map(Into::into)
}

/// The manifest's ETag, and what became of reading it.
pub(super) async fn read_manifest(swapper: &Swapper<'_>) -> Result<Option<(String, Result<Manifest>)>> {
    let (label, mut tries) = (swapper.to.place().join(MANIFEST).to_string(), TRIES);
    loop {
        let Some(found) = swapper.read(MANIFEST).await? else { return Ok(None) };
        let parsed = Manifest::parse(&found.bytes, &label);
        tries -= 1;
        match parsed {
            Err(_) if tries > 0 => {}
            Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error.with_hint("upgrade mega")),
            parsed => return Ok(Some((found.etag, parsed))),
        }
    }
}

pub(super) async fn survey(context: &Context, folder: &Uploader) -> Result<Survey> {
    let (place, swapper) = (folder.place(), Swapper::new(context, folder));
    let (etag, parsed) = read_manifest(&swapper).await?.unzip();
    let unusable = |error: &Error| context.warn(&place.to_string(), format!("{error}; going on without it"));
    let manifest = parsed.and_then(|parsed| parsed.inspect_err(unusable).ok());
    let listed = || manifest.iter().flat_map(|manifest| &manifest.files);
    let parents: BTreeSet<_> = listed().map(|(name, _)| layout::parent(name)).chain([""]).collect();
    let list = async |parent: &str| {
        let Some(listing) = place.join(parent).list().await? else {
            let stats = listed()
                .filter(|(name, _)| layout::parent(name) == parent)
                .map(|(name, _)| place.stat(name).map_ok_or_else(|_| Ok(None), |info| Ok(Some(info))));
            return Ok(all(stats.collect(), AT_ONCE).await?.into_iter().flatten().collect());
        };
        Ok::<Vec<_>, Error>(
            listing.files.into_iter().map(|info| info.clone().named([parent, &info.name].concat())).collect(),
        )
    };
    let objects = all(parents.into_iter().map(list).collect(), AT_ONCE).await?.concat();
    let names = objects.iter().map(|info| info.name.clone()).filter(|name| !name.contains('/')).collect();
    let know = |info: ObjectInfo| {
        let sums = manifest.as_ref()?.files.get(&info.name)?.clone();
        (sums.size == info.size && sums.etag.is_some() && sums.etag == etag_of(&info))
            .then(|| (info.name.clone(), (info, sums)))
    };
    Ok(Survey { known: objects.into_iter().filter_map(know).collect(), etag, manifest, names })
}

pub(super) async fn survey_base(context: &Context, base: Place) -> Result<(Uploader, Survey)> {
    let folder = if let Place::Remote(place) = &base { Uploader::new(place) } else { None };
    let folder = folder.ok_or_else(|| {
        Error::argument(format!("the base `{base}` is not in the store"), "give its folder in the same store")
    })?;
    let found = survey(context, &folder).await?;
    let hint = format!("run `mega manifest {base}` first");
    let Some(manifest) = &found.manifest else {
        return Err(Error::new(ErrorKind::NotFound, format!("the base `{base}` has no manifest"), hint));
    };
    let unknown: Vec<_> = manifest.files.keys().filter(|name| !found.known.contains_key(*name)).collect();
    if !unknown.is_empty() {
        context.warn(
            "base",
            format!(
                "the manifest of `{base}` was not written for {}, so nothing is copied from there; {hint}",
                some_of(unknown)
            ),
        );
    }
    Ok((folder, found))
}

//! What a folder in the store holds, and how much of that its manifest vouches for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mega_remote::{Listing, ObjectInfo, Uploader};

use super::contents::folders_of;
use super::swap::Swapper;
use crate::base::error::some_of;
use crate::base::runtime::all;
use crate::context::Context;
use crate::format::layout;
use crate::format::manifest::{FileChecksums, MANIFEST, Manifest};
use crate::model::Place;
use crate::transfer::TRIES;
use crate::{Error, ErrorKind, Result};

/// Small requests that go side by side.
pub(super) const AT_ONCE: usize = 32;

pub(super) struct Survey {
    /// The ETag of its manifest, and the manifest if it can be read.
    pub etag: Option<String>,
    pub manifest: Option<Manifest>,
    /// Its objects that are still those that the manifest was written for.
    pub known: BTreeMap<String, (ObjectInfo, Arc<FileChecksums>)>,
    /// All objects in the folders that were looked at.
    pub objects: Vec<ObjectInfo>,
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

/// The objects in the folders that hold `names`. Where listing is not allowed, just those of `names`.
pub(super) async fn list(folder: &Uploader, names: &BTreeSet<&str>) -> Result<Vec<ObjectInfo>> {
    let place = folder.place();
    // Without the right to list, a store refuses requests for objects that are not there.
    let stat = async |name: &&str| match place.stat(name).await.map_err(Error::from) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AccessDenied) => Ok(None),
        found => found.map(Some),
    };
    let list = async |parent: &str| {
        let Some(listing) = place.join(parent).list().await? else {
            let stats = names.iter().filter(|name| layout::parent(name) == parent).map(stat);
            return Ok(all(stats.collect(), AT_ONCE).await?.into_iter().flatten().collect());
        };
        Ok::<Vec<_>, Error>(
            listing.files.into_iter().map(|info| info.clone().named([parent, &info.name].concat())).collect(),
        )
    };
    Ok(all(folders_of(names).into_iter().map(list).collect(), AT_ONCE).await?.concat())
}

/// Looks at the files that the manifest lists, and at `others`.
pub(super) async fn survey(context: &Context, folder: &Uploader, others: &BTreeSet<&str>) -> Result<Survey> {
    let (place, swapper) = (folder.place(), Swapper::new(context, folder));
    let (etag, parsed) = read_manifest(&swapper).await?.unzip();
    let unusable = |error: &Error| context.reporter.warn(&place.to_string(), format!("{error}; going on without it"));
    let manifest = parsed.and_then(|parsed| parsed.inspect_err(unusable).ok());
    let listed = manifest.iter().flat_map(|manifest| manifest.files.keys()).map(String::as_str);
    let names = listed.chain(others.iter().copied()).collect();
    let objects = list(folder, &names).await?;
    let know = |info: &ObjectInfo| {
        let sums = manifest.as_ref()?.files.get(&info.name)?.clone();
        (sums.size == info.size && sums.etag.is_some() && sums.etag == etag_of(info))
            .then(|| (info.name.clone(), (info.clone(), sums)))
    };
    Ok(Survey { known: objects.iter().filter_map(know).collect(), etag, manifest, objects })
}

pub(super) async fn survey_base(context: &Context, base: Place) -> Result<(Uploader, Survey)> {
    let folder = if let Place::Remote(place) = &base { Uploader::new(place) } else { None };
    let folder = folder.ok_or_else(|| {
        Error::argument(format!("the base `{base}` is not in the store"), "give its folder in the same store")
    })?;
    let found = survey(context, &folder, &BTreeSet::new()).await?;
    let is_empty = |listing: Listing| listing.files.is_empty() && listing.folders.is_empty();
    if found.manifest.is_none() && folder.place().list().await?.is_some_and(is_empty) {
        let message = format!("the base `{base}` was not found, or is empty{}", folder.place().whereabouts());
        return Err(Error::new(ErrorKind::NotFound, message, "check the URL of --base"));
    }
    let hint = format!("run `mega manifest {base}` first");
    let Some(manifest) = &found.manifest else {
        return Err(Error::new(ErrorKind::NotFound, format!("the base `{base}` has no manifest"), hint));
    };
    let unknown: Vec<_> = manifest.files.keys().filter(|name| !found.known.contains_key(*name)).collect();
    if !unknown.is_empty() {
        context.reporter.warn(
            "base",
            format!(
                "the manifest of `{base}` was not written for {}, so nothing is copied from there; {hint}",
                some_of(unknown)
            ),
        );
    }
    Ok((folder, found))
}

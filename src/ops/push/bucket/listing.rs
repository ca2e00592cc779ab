//! Lists a folder in a bucket, and matches its objects with its manifest. It reads no file but the manifest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mega_remote::{Listing, ObjectInfo, Uploader};

use super::conditional::ConditionalWriter;
use crate::base::error::some_of;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::MAX_TRIES;
use crate::format::layout;
use crate::format::manifest::{FileChecksums, MANIFEST, Manifest};
use crate::ops::push::file_to_publish::etag_of;
use crate::ops::push::identify::folders_of;
use crate::resolve::Address;
use crate::{Error, ErrorKind, Result};

/// How many small requests are in flight at once.
pub(super) const REQUESTS_AT_ONCE: usize = 32;

/// The manifest of a folder in a bucket.
pub(crate) struct StoredManifest {
    pub etag: String,
    /// The manifest, or why it is unusable.
    pub parsed: Result<Manifest>,
}

impl StoredManifest {
    /// Reads the manifest, if there is one. One that does not parse is read again, since it may have been damaged in
    /// transit. One from a later version of mega is an error, so that it is not overwritten.
    pub async fn read(writer: &ConditionalWriter<'_>) -> Result<Option<Self>> {
        let label = writer.to.place().join(MANIFEST).to_string();
        let mut tries = MAX_TRIES;
        loop {
            let Some(found) = writer.read(MANIFEST).await? else { return Ok(None) };
            let parsed = Manifest::parse(&found.bytes, &label);
            tries -= 1;
            match parsed {
                Err(_) if tries > 0 => {}
                Err(error) if error.kind() == ErrorKind::Unsupported => return Err(error.with_hint("upgrade mega")),
                parsed => return Ok(Some(Self { etag: found.etag, parsed })),
            }
        }
    }
}

/// What a folder in a bucket holds.
pub(super) struct BucketListing {
    /// The manifest's ETag, if there is one, even if it is unusable.
    pub manifest_etag: Option<String>,
    pub manifest: Option<Manifest>,
    /// The objects that still have the size and ETag that the manifest lists, so that their checksums are known.
    pub known: BTreeMap<String, (ObjectInfo, Arc<FileChecksums>)>,
    /// Every object in the folders that were listed.
    pub objects: Vec<ObjectInfo>,
}

impl BucketListing {
    /// Reads the manifest, and lists the folders that hold its files or any of `other_names`.
    pub async fn read(context: &Context, folder: &Uploader, other_names: &BTreeSet<&str>) -> Result<Self> {
        let stored = StoredManifest::read(&ConditionalWriter::new(context, folder)).await?;
        let (manifest_etag, parsed) = stored.map(|stored| (stored.etag, stored.parsed)).unzip();
        if let Some(Err(error)) = &parsed {
            context.reporter.warn(&folder.place().to_string(), format!("{error}; going on without it"));
        }
        let manifest = parsed.and_then(Result::ok);
        let listed = manifest.iter().flat_map(|manifest| manifest.files.keys()).map(String::as_str);
        let names = listed.chain(other_names.iter().copied()).collect();
        let objects = list_objects(folder, &names).await?;
        let mut known = BTreeMap::new();
        for info in &objects {
            if let Some(sums) = manifest.as_ref().and_then(|manifest| manifest.files.get(&info.name))
                && sums.size == info.size
                && sums.etag.is_some()
                && sums.etag == etag_of(info)
            {
                known.insert(info.name.clone(), (info.clone(), sums.clone()));
            }
        }
        Ok(Self { manifest_etag, manifest, known, objects })
    }

    /// Lists the folder given as `--base`. Fails unless it is in a bucket and has a manifest.
    pub async fn of_base(context: &Context, base: Address) -> Result<(Uploader, Self)> {
        let folder = if let Address::Remote(place) = &base { Uploader::new(place) } else { None };
        let folder = folder.ok_or_else(|| {
            Error::argument(format!("the base `{base}` is not in the store"), "give its folder in the same store")
        })?;
        let listing = Self::read(context, &folder, &BTreeSet::new()).await?;
        let is_empty = |top: Listing| top.files.is_empty() && top.folders.is_empty();
        if listing.manifest.is_none() && folder.place().list().await?.is_some_and(is_empty) {
            let message = format!("the base `{base}` was not found, or is empty{}", folder.place().endpoint_note());
            return Err(Error::new(ErrorKind::NotFound, message, "check the URL of --base"));
        }
        let hint = format!("run `mega manifest {base}` first");
        let Some(manifest) = &listing.manifest else {
            return Err(Error::new(ErrorKind::NotFound, format!("the base `{base}` has no manifest"), hint));
        };
        let is_unknown = |name: &&String| !listing.known.contains_key(*name) && !manifest.is_patch_only(name);
        let unknown: Vec<_> = manifest.files.keys().filter(is_unknown).collect();
        if !unknown.is_empty() {
            context.reporter.warn(
                "base",
                format!(
                    "the manifest of `{base}` was not written for {}, so nothing is copied from there; {hint}",
                    some_of(unknown)
                ),
            );
        }
        Ok((folder, listing))
    }
}

/// Lists the folders that hold `names`. Where listing is not allowed, it looks up each of `names` instead.
pub(super) async fn list_objects(folder: &Uploader, names: &BTreeSet<&str>) -> Result<Vec<ObjectInfo>> {
    let place = folder.place();
    // Without the right to list, a store answers "access denied" for an object that does not exist.
    let stat = async |name: &&str| match place.stat(name).await.map_err(Error::from) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AccessDenied) => Ok(None),
        found => found.map(Some),
    };
    let list = async |parent: &str| {
        let Some(listing) = place.join(parent).list().await? else {
            let stats = names.iter().filter(|name| layout::parent(name) == parent).map(stat);
            return Ok(all(stats.collect(), REQUESTS_AT_ONCE).await?.into_iter().flatten().collect());
        };
        Ok::<Vec<_>, Error>(
            listing.files.into_iter().map(|info| info.clone().named([parent, &info.name].concat())).collect(),
        )
    };
    Ok(all(folders_of(names).into_iter().map(list).collect(), REQUESTS_AT_ONCE).await?.concat())
}

//! Puts the files of all layers together, and lists them as folders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::archive::{Contents, MOST_FILES};
use super::unpack::{ArchiveLayer, file_info, listing_name};
use crate::error::Result;
use crate::net::session::Session;
use crate::stores::registry::image::{Image, Layer, LayerKind};
use crate::stores::registry::manifest::quoted;
use crate::stores::registry::repository::{Files, Repository};
use crate::stores::store::Store;
use crate::unpack_cache::UnpackedFile;
use crate::version::{Listing, ObjectInfo};

/// How many archives are looked into at once. Each that is unpacked takes a core and 40 MiB.
const ARCHIVES_AT_ONCE: usize = 4;

/// Lists what is directly in `folder` of `repository`, which is `store`.
pub(crate) async fn list(
    session: &Session,
    store: &Arc<dyn Store>,
    repository: &Repository,
    folder: &str,
) -> Result<Listing> {
    let files = repository.files.get_or_try_init(|| find_files(session, store, repository)).await?;
    let mut listing = Listing::default();
    let mut folders = BTreeSet::new();
    for (name, info) in below(&files.by_path, folder) {
        match name.split_once('/') {
            Some((subfolder, _)) => _ = folders.insert(subfolder),
            None => listing.files.push(info.clone().named(name.into())),
        }
    }
    listing.folders = folders.into_iter().map(String::from).collect();
    Ok(listing)
}

/// The names under which the cache may keep lists for the image of `repository`, if that has been resolved.
pub(crate) fn listing_names(repository: &Repository) -> Vec<String> {
    let Some(image) = repository.known_image() else { return Vec::new() };
    let archives = image.layers.iter().filter(|layer| matches!(layer.kind, LayerKind::Archive(_)));
    archives.map(|layer| listing_name(repository, image, layer)).collect()
}

/// The files whose paths start with `prefix`, each with the rest of its path.
fn below<'a>(
    files: &'a BTreeMap<String, ObjectInfo>,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a str, &'a ObjectInfo)> {
    files.range(prefix.to_owned()..).map_while(move |(path, info)| Some((path.strip_prefix(prefix)?, info)))
}

async fn find_files(session: &Session, store: &Arc<dyn Store>, repository: &Repository) -> Result<Files> {
    let image = repository.image(session).await?;
    let openings: Vec<_> = image.layers.iter().map(|layer| open_archive(session, store, image, layer)).collect();
    let mut archives = stream::iter(openings).buffered(ARCHIVES_AT_ONCE);
    let mut by_path = BTreeMap::new();
    let mut unpacked = Vec::new();
    for layer in &image.layers {
        let (contents, copies) = archives.try_next().await?.expect("there is one for each layer");
        unpacked.extend(copies);
        for path in &contents.deleted {
            delete(&mut by_path, path);
        }
        let info = |path: &str, size, member| file_info(&image.digest, &layer.digest, path, size, member);
        let mut added: Vec<_> = contents.files.into_iter().map(|it| info(&it.path, it.size, Some(it.member))).collect();
        match &layer.kind {
            LayerKind::File(path) => added.push(info(path, layer.size, None)),
            LayerKind::Unknown(kind) if layer.size > 2 => {
                let (source, kind) = (store.display(""), quoted(kind));
                session.announce(&format!("`{source}` has a layer of type {kind} without a name, which is left out"));
            }
            // An artifact with no files has one layer all the same, which holds `{}`.
            LayerKind::Unknown(_) | LayerKind::Archive(_) => {}
        }
        for info in added {
            add(&mut by_path, info, image.is_container).map_err(|why| repository.bad_manifest(&why))?;
        }
    }
    if let Some(path) = by_path.keys().find(|path| below(&by_path, &format!("{path}/")).next().is_some()) {
        return Err(repository.bad_manifest(&format!("has {} both as a file and as a folder", quoted(path))));
    }
    if image.is_container && by_path.is_empty() {
        return Err(repository.bad_manifest("is that of a container with no files in `/models`"));
    }
    Ok(Files { by_path, _unpacked: unpacked })
}

/// What is in `layer`. That is nothing unless it is an archive.
async fn open_archive(
    session: &Session,
    store: &Arc<dyn Store>,
    image: &Image,
    layer: &Layer,
) -> Result<(Contents, Vec<Box<dyn UnpackedFile>>)> {
    let LayerKind::Archive(compression) = layer.kind else { return Ok(Default::default()) };
    ArchiveLayer::new(session, store, image, layer, compression).contents().await
}

/// Removes `path` and all below it.
fn delete(files: &mut BTreeMap<String, ObjectInfo>, path: &str) {
    files.remove(path);
    let prefix = if path.is_empty() || path.ends_with('/') { path.into() } else { format!("{path}/") };
    let doomed: Vec<_> = below(files, &prefix).map(|(_, info)| info.name.clone()).collect();
    for path in doomed {
        files.remove(&path);
    }
}

/// Adds a file. Only in a container may it replace another. The error's words follow "the manifest".
fn add(
    files: &mut BTreeMap<String, ObjectInfo>,
    info: ObjectInfo,
    may_replace: bool,
) -> std::result::Result<(), String> {
    if let Some(earlier) = files.get(&info.name)
        && !may_replace
        && (earlier.version.sha256().is_none() || earlier.version.sha256() != info.version.sha256())
    {
        return Err(format!("has two files that are called {}", quoted(&info.name)));
    }
    files.insert(info.name.clone(), info);
    if files.len() > MOST_FILES { Err(format!("has more than {MOST_FILES} files")) } else { Ok(()) }
}

//! A source in a store: chooses its files, and opens them at one version. No weights are read here.
//!
//! The files are those that a prefetch takes. But a folder with a manifest goes whole, with all its variants and other
//! formats, so that its copy has the same manifest entries.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use mega_remote::{StorePath, Version};

use super::chosen::{ChosenFiles, MAX_FILES, onto_itself, too_many_files};
use crate::base::error::some_of;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{Manifest, Provenance};
use crate::format::signature::SIGNATURE;
use crate::model::OpenModel;
use crate::ops::push::file_to_publish::FileToPublish;
use crate::resolve::{Address, Need, Purpose};
use crate::transfer::{Plan, cache_and_seal};
use crate::{Error, ErrorKind, FileChoice, Result, Source};

const REQUESTS_AT_ONCE: usize = 64;

type FilesByName = BTreeMap<String, Arc<SourceFile>>;

/// One version of a model in a store.
pub(crate) struct RemoteSource {
    /// The folder that the files' names count from.
    pub folder: StorePath,
    /// The path from the destination to `folder`, if that is inside it, as `dest/checkpoint-500/` is.
    path_in_destination: Option<String>,
    /// The source itself, as the provenance of weights that have no earlier one.
    pub(super) provenance: Option<Provenance>,
    pub(super) model: OpenModel,
}

impl RemoteSource {
    /// Whether the destination's file `name` is inside the source's folder.
    pub fn contains(&self, name: &str) -> bool {
        self.path_in_destination.as_ref().is_some_and(|path| name.starts_with(path))
    }
}

/// Opens `source`, which is at `address`, for a push to `destination`.
pub(super) async fn open(
    context: &Arc<Context>,
    source: Source,
    address: &StorePath,
    destination: &Address,
    choice: &FileChoice,
) -> Result<(RemoteSource, ChosenFiles)> {
    // An image never changes, so no push to a registry can disturb its source.
    let mut destination = match destination {
        Address::Remote(remote) if !remote.is_in_registry() => Some(remote),
        _ => None,
    };
    let is_onto_itself = destination.is_some_and(|it| path_between(address, it).is_some_and(|path| path.is_empty()));
    if is_onto_itself {
        // With a revision, this is a rollback from the cache. All of it is read before anything is replaced.
        source.wanted_revision().ok_or_else(onto_itself)?;
        destination = None;
    }
    // A destination inside the source is no part of the model. Otherwise each push would copy the one before.
    let inner_destination = destination.and_then(|destination| path_between(address, destination));
    let mut allowed = choice.clone();
    if let Some(path) = &inner_destination {
        allowed.exclude_files.push(format!("{}*", globset::escape(path).replace('\\', "\\\\")).parse()?);
    }
    // The weights do not pass through the cache, so it does not matter if that has no room.
    context.reporter.mute("cache");
    let model = open_model(context, source, &allowed).await?;

    let found = model.files();
    let folder = found.folder.clone().into_store(context)?;
    let manifest = found.manifest.parsed.clone();
    let mut files: FilesByName =
        found.needed(Need::Everything).into_iter().map(|file| (file.name.clone(), file)).collect();
    let mut left_out: BTreeSet<_> = found.left_out.iter().cloned().collect();
    if let Some(manifest) = &manifest
        && !found.is_named_file
        && model.snapshots[0].variant.is_none()
    {
        if !choice.may_add() {
            leave_out_unlisted(&model, manifest, &mut files, &mut left_out);
        }
        add_listed(context, &folder, manifest, choice, &mut files).await?;
        // A subfolder that has been entered after all is no longer left out as a whole.
        left_out.retain(|path| if path.ends_with('/') { !has_below(&files, path) } else { !files.contains_key(path) });
        let is_unnamed = |name: &&String| !choice.takes(name, true) && !has_above(&left_out, name);
        let unwanted: Vec<_> = manifest.files.keys().filter(is_unnamed).cloned().collect();
        left_out.extend(unwanted);
        warn_of_unlisted(context, &folder, &files);
    }
    left_out.retain(|path| Some(path) != inner_destination.as_ref());
    check_names(&folder, &files)?;

    let path_in_destination = destination.and_then(|destination| path_between(destination, &folder));
    if let Some(destination) = destination {
        check_overlap(&folder, destination, &files, path_in_destination.as_deref())?;
    }
    let provenance = provenance_of(&folder, &files).filter(|_| !is_onto_itself);
    seal_unpacked(context, &files).await?;
    let files = all(files.into_values().map(FileToPublish::new).collect(), REQUESTS_AT_ONCE).await?;
    Ok((RemoteSource { folder, path_in_destination, provenance, model }, ChosenFiles { files, left_out, manifest }))
}

/// Checks and seals those of `files` that have come into the cache from a registry's archive, so that the push reads
/// them there, and not from the archive once more for each.
async fn seal_unpacked(context: &Arc<Context>, files: &FilesByName) -> Result<()> {
    let unpacked = files.values().filter(|file| file.is_unpacked() && file.size > 0 && file.is_on_disk());
    let plans: Vec<_> = unpacked.map(|file| Plan::whole(file).uncounted()).collect();
    if !plans.is_empty() {
        cache_and_seal(context, plans, false).await?;
    }
    Ok(())
}

/// Describes the source in words that everyone who can read the destination may see.
fn provenance_of(folder: &StorePath, files: &FilesByName) -> Option<Provenance> {
    let address = folder.to_string();
    let (scheme, rest) = address.split_once("://")?;
    let source = match scheme {
        // The path of a link to a shared file may be what grants access to it.
        "http" | "https" => format!("{scheme}://{}/", rest.split('/').next()?),
        _ => address.clone(),
    };
    let commit = match &files.values().next()?.info()?.version {
        Version::Commit { commit, .. } => Some(commit.clone()),
        Version::Layer(file) => Some(format!("sha256:{}", file.image)),
        _ => None,
    };
    Some(Provenance { source, commit })
}

/// Opens the model as a prefetch does. If it has a manifest, its variants need no choice, since all of them go.
async fn open_model(context: &Arc<Context>, source: Source, choice: &FileChoice) -> Result<OpenModel> {
    let open = |choice| OpenModel::open(context.clone(), source.clone().for_files(choice), Purpose::LatestFolder);
    match open(choice.clone()).await {
        Err(tie) if tie.kind() == ErrorKind::InvalidArgument && !choice.may_add() => {
            match open(FileChoice { all: true, ..choice.clone() }).await {
                Ok(model) if model.files().manifest.exists() && model.snapshots[0].variant.is_none() => Ok(model),
                _ => Err(tie),
            }
        }
        opened => opened,
    }
}

/// Leaves out the `files` that are not in the manifest, unless a load would use them.
fn leave_out_unlisted(
    model: &OpenModel,
    manifest: &Manifest,
    files: &mut FilesByName,
    left_out: &mut BTreeSet<String>,
) {
    let weights: BTreeSet<_> = model.needed(Need::Weights).iter().map(|file| file.name.clone()).collect();
    let is_needed = |name: &str| {
        weights.contains(name) || name == SIGNATURE || (layout::describes_model(name) && !name.contains('/'))
    };
    let strays = files.extract_if(.., |name, _| !manifest.files.contains_key(name) && !is_needed(name));
    left_out.extend(strays.map(|(name, _)| name));
}

/// Adds to `files` those that `manifest` lists and a prefetch leaves out.
async fn add_listed(
    context: &Arc<Context>,
    folder: &StorePath,
    manifest: &Manifest,
    choice: &FileChoice,
    files: &mut FilesByName,
) -> Result<()> {
    let is_missing = |name: &&String| !files.contains_key(*name) && !layout::is_bookkeeping(name);
    let names = manifest.files.keys().filter(is_missing).filter(|name| choice.takes(name, true));
    let (patch_only, names): (Vec<_>, Vec<_>) = names.partition(|name| manifest.is_patch_only(name));
    for name in patch_only {
        files.insert(name.clone(), SourceFile::listed(context, folder, manifest, name)?);
    }
    let open = async |name: &String| match folder.stat_known(name).await.map_err(Error::from) {
        Ok(info) => SourceFile::remote(context, folder, info, Some(manifest)).map(Some),
        Err(error) if error.kind() == ErrorKind::NotFound && (layout::is_document(name) || name == SIGNATURE) => {
            Ok(None)
        }
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let hint = "put it back, run `mega manifest` if it was removed on purpose, or pass --exclude-files";
            Err(error.with_suffix(", though the manifest lists it").with_hint(hint))
        }
        Err(error) => Err(error),
    };
    let opening = names.into_iter().map(open).collect();
    for file in all(opening, REQUESTS_AT_ONCE).await?.into_iter().flatten() {
        files.insert(file.name.clone(), file);
    }
    Ok(())
}

/// Whether one of `files` is in the folder `path`.
fn has_below(files: &FilesByName, path: &str) -> bool {
    files.range(path.to_owned()..).next().is_some_and(|(name, _)| name.starts_with(path))
}

/// Whether one of `paths` is a folder that holds the file `name`.
fn has_above(paths: &BTreeSet<String>, name: &str) -> bool {
    name.match_indices('/').any(|(slash, _)| paths.contains(&name[..=slash]))
}

/// Warns if some of `files` are not as the manifest of their `folder` lists them.
fn warn_of_unlisted(context: &Context, folder: &StorePath, files: &FilesByName) {
    // A file that has been rejected fails the push, with an error of its own. A signature is no part of the version.
    let is_unlisted = |file: &&Arc<SourceFile>| {
        file.manifest_checksums().is_none() && file.check_not_rejected().is_ok() && file.name != SIGNATURE
    };
    let unlisted: Vec<_> = files.values().filter(is_unlisted).map(|file| &file.name).collect();
    if !unlisted.is_empty() {
        let message = format!(
            "the manifest of `{folder}` was not written for {}, so the copy is another version",
            some_of(unlisted)
        );
        context.reporter.warn(&message, &message);
    }
}

/// Fails unless a manifest can list `files`.
fn check_names(folder: &StorePath, files: &FilesByName) -> Result<()> {
    if files.len() > MAX_FILES {
        return Err(too_many_files());
    }
    if files.is_empty() {
        let hint = "choose files with --all or --files, or exclude fewer";
        return Err(Error::new(ErrorKind::NotFound, format!("every file of `{folder}` is left out"), hint));
    }
    match files.values().find(|file| !mega_cache::is_safe_name(&file.name) || layout::is_bookkeeping(&file.name)) {
        Some(file) => {
            let message = format!("the name of `{}` cannot be published", file.label);
            Err(Error::argument(message, "rename the file, or leave it out with --exclude-files"))
        }
        None => Ok(()),
    }
}

/// Fails if the push would write to the source's own files, or into its folder.
fn check_overlap(
    folder: &StorePath,
    destination: &StorePath,
    files: &FilesByName,
    path_in_destination: Option<&str>,
) -> Result<()> {
    if path_in_destination == Some("") {
        return Err(onto_itself());
    }
    let conflict = |message| Err(Error::new(ErrorKind::Conflict, message, "push to another folder"));
    if let Some(path) = path_between(folder, destination)
        && has_below(files, &path)
    {
        return conflict(format!("`{destination}` holds files of the model that is pushed"));
    }
    if let Some(path) = path_in_destination
        && has_below(files, path)
    {
        return conflict(format!("`{folder}` is the folder that is pushed, and would be written"));
    }
    Ok(())
}

/// The path from the folder `outer` to the folder `inner`: empty if they are the same, and otherwise ending in a slash.
/// `None` unless `inner` is inside `outer`.
fn path_between(outer: &StorePath, inner: &StorePath) -> Option<String> {
    let as_folder = |path: &StorePath| format!("{}/", path.identity()[0].trim_end_matches('/'));
    as_folder(inner).strip_prefix(&as_folder(outer)).map(Into::into)
}

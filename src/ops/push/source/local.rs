//! A local source: chooses its files, opens them, and checks that they are fit to publish.
//!
//! It opens only if its weights are complete, its links lead nowhere unexpected, and its files match every checksum
//! that is on record for them. All of that is known before anything is written.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::chosen::{ChosenFiles, onto_itself};
use super::known_checksums;
use super::walk::{FolderScan, RealPaths, walk};
use crate::base::error::some_of;
use crate::base::os;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{MANIFEST, Manifest};
use crate::model::OpenModel;
use crate::ops::push::file_to_publish::FileToPublish;
use crate::ops::push::options::PushOptions;
use crate::resolve::{Address, Folder, Purpose, check_no_push_is_committing, links};
use crate::{Error, ErrorKind, FileChoice, Pattern, Result, Source};

/// Where the files of a local source really are.
pub(crate) struct LocalSource {
    /// The folder's path, with all links resolved.
    pub root: PathBuf,
    pub real_paths: RealPaths,
}

/// Opens and checks the files of `folder`. `destination` is given if it is a local folder too.
pub(super) async fn open_folder(
    context: &Arc<Context>,
    folder: &Path,
    destination: Option<&Path>,
    options: &PushOptions,
) -> Result<(LocalSource, ChosenFiles)> {
    let (root, destination) = resolve_links(folder, destination)?;
    if !root.is_dir() {
        return Err(Error::argument(format!("`{}` is not a folder", folder.display()), "push the model's folder"));
    }
    let (walk_root, walk_options) = (root.clone(), options.clone());
    let FolderScan { chosen, left_out } = blocking(move || walk(&walk_root, destination, &walk_options)).await?;
    if chosen.is_empty() {
        return Err(nothing_to_push(folder, &left_out, &options.choice));
    }
    check_names(folder, &chosen, &left_out, &options.choice)?;
    check_weights_are_whole(context, folder, &options.choice).await?;
    open_chosen(context, folder, LocalSource { root, real_paths: chosen }, left_out, options).await
}

/// Opens and checks only the files `names` of `folder`.
pub(super) async fn open_named(
    context: &Arc<Context>,
    folder: &Path,
    names: Vec<String>,
    destination: Option<&Path>,
    options: &PushOptions,
) -> Result<(LocalSource, ChosenFiles)> {
    let (root, _) = resolve_links(folder, destination)?;
    let mut real_paths = RealPaths::new();
    for name in names {
        let path = folder.join(&name);
        real_paths.insert(name, path.canonicalize().map_err(|error| Error::io("open", path.display(), &error))?);
    }
    open_chosen(context, folder, LocalSource { root, real_paths }, BTreeSet::new(), options).await
}

/// The real paths of `folder` and, if it exists, of `destination`. Fails if they are the same.
fn resolve_links(folder: &Path, destination: Option<&Path>) -> Result<(PathBuf, Option<PathBuf>)> {
    let root = folder.canonicalize().map_err(|error| {
        let error = Error::io("open", folder.display(), &error);
        let hint = "check the path; a model on the hub is written hf://org/name";
        if error.kind() == ErrorKind::NotFound { error.with_hint(hint) } else { error }
    })?;
    let destination = destination.and_then(|path| path.canonicalize().ok());
    if destination.as_ref() == Some(&root) { Err(onto_itself()) } else { Ok((root, destination)) }
}

async fn open_chosen(
    context: &Arc<Context>,
    folder: &Path,
    source: LocalSource,
    left_out: BTreeSet<String>,
    options: &PushOptions,
) -> Result<(LocalSource, ChosenFiles)> {
    let files = open_files(context, folder, source.real_paths.keys().cloned().collect()).await?;
    if !options.follow_links {
        check_links(&source, &files)?;
    }
    known_checksums::check(context, &source.root, &source.real_paths, &files).await?;
    // The check has reported a manifest that cannot be used.
    let path = source.root.join(MANIFEST);
    let read_manifest = move || Manifest::parse(&std::fs::read(path.is_file().then_some(path)?).ok()?, "").ok();
    let manifest = blocking(read_manifest).await.map(Arc::new);
    Ok((source, ChosenFiles { files, left_out, manifest }))
}

/// Fails if a link to a file leads out of the folder, unless it leads to weights or into a cache. Links to folders are
/// checked by the walk.
fn check_links(source: &LocalSource, files: &[FileToPublish]) -> Result<()> {
    for file in files {
        let target = &source.real_paths[file.name()];
        let is_weights = file.has_header() || links::is_named_like_weights(target);
        if !target.starts_with(&source.root) && !is_weights && !links::is_in_a_cache(target) {
            return Err(links::leads_outside(Path::new(&file.handle.label), target));
        }
    }
    Ok(())
}

/// The error for a folder from which no file was chosen.
fn nothing_to_push(folder: &Path, left_out: &BTreeSet<String>, choice: &FileChoice) -> Error {
    let folder = folder.display();
    let is_unmatched = !choice.files.is_empty() && !left_out.iter().any(|name| Pattern::choose(&choice.files, name));
    let (message, hint) = if left_out.is_empty() {
        (format!("`{folder}` is empty"), "check the path")
    } else if is_unmatched {
        let patterns = some_of(choice.files.iter().map(Pattern::as_str));
        (format!("no file of `{folder}` matches {patterns}"), "a pattern must match the whole path, as `*.json` does")
    } else {
        let hint = "choose files with --all or --files, or exclude fewer";
        (format!("every file of `{folder}` is left out: {}", some_of(left_out)), hint)
    };
    Error::new(ErrorKind::NotFound, message, hint)
}

/// Fails if a folder's only numbered set of shards lacks one, or if the only weights are in checkpoint folders that are
/// left out.
fn check_names(folder: &Path, chosen: &RealPaths, left_out: &BTreeSet<String>, choice: &FileChoice) -> Result<()> {
    let mut by_parent = BTreeMap::<_, Vec<_>>::new();
    for name in chosen.keys() {
        by_parent.entry(layout::parent(name)).or_default().push(name.as_str());
    }
    let mut missing: Vec<_> = by_parent.values().flat_map(|names| layout::missing_parts(names)).collect();
    missing.retain(|name| choice.takes(name, true));
    if !missing.is_empty() {
        let message = format!("`{}` lacks {}", folder.display(), some_of(missing));
        return Err(Error::new(ErrorKind::NotFound, message, "finish the download or the copy, then push again"));
    }
    let is_checkpoint = |name: &&String| name.starts_with("checkpoint-") && layout::holds_weights(name);
    let checkpoints: Vec<_> = left_out.iter().filter(is_checkpoint).collect();
    if !checkpoints.is_empty() && !choice.may_remove() && !chosen.keys().any(|name| layout::is_payload(name)) {
        let message =
            format!("`{}` holds no weights but those of checkpoints: {}", folder.display(), some_of(checkpoints));
        return Err(Error::new(ErrorKind::NotFound, message, "push one checkpoint's folder, or pass --all"));
    }
    Ok(())
}

/// Fails if the folder's weights are incomplete or damaged. Several sets of weights are fine, and so is a format that
/// this build cannot read.
async fn check_weights_are_whole(context: &Arc<Context>, folder: &Path, choice: &FileChoice) -> Result<()> {
    let source = Source::from(folder).for_files(choice.clone());
    match OpenModel::open(context.clone(), source, Purpose::PushCheck).await {
        Err(error) if !matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported) => Err(error),
        _ => Ok(()),
    }
}

/// Opens the files `names` and reads their headers.
async fn open_files(context: &Arc<Context>, folder: &Path, names: Vec<String>) -> Result<Vec<FileToPublish>> {
    os::allow_open_files(2 * names.len() + 100);
    let (shared, root) = (context.clone(), folder.to_owned());
    let open =
        move || names.iter().map(|name| SourceFile::local(&shared, &root, name, None)).collect::<Result<Vec<_>>>();
    let files = blocking(open).await?;
    check_no_push_is_committing(&Folder::unlisted(context, Address::Local(folder.into()))).await?;
    all(files.into_iter().map(FileToPublish::new).collect(), 16).await
}

//! Works out whether an address names a folder or a file, and finds the model's files from there.

use std::path::Path;
use std::sync::Arc;

use super::candidates::Candidates;
use super::companions::add_companions;
use super::conflicts::open_unambiguous;
use super::found::Found;
use super::pipeline::open_pipeline;
use super::plain::{cannot_load, is_tie_overridden, nothing_chosen, open_plain};
use super::version::version_of;
use super::weights::{open_choice, open_shards};
use crate::context::Context;
use crate::format::layout::{self, ChosenWeights, PIPELINE_INDEX};
use crate::resolve::folder::Folder;
use crate::resolve::manifest_state::ManifestState;
use crate::resolve::published::{ManifestLookup, blame_push};
use crate::resolve::source::{Address, Need, Purpose, Selection};
use crate::transfer::read_header;
use crate::{Error, ErrorKind, Result};

/// Finds the current files of the model at `address`.
pub(crate) async fn find_files(
    context: &Arc<Context>,
    address: &Address,
    selection: &Selection,
    manifests: &ManifestLookup,
) -> Result<Found> {
    let search = Search { context, selection, manifests };
    let mut found = match address {
        _ if selection.purpose == Purpose::RawFile => search.raw_file(address).await?,
        Address::Local(path) => match split_local_file(path)? {
            Some((folder, name)) => search.named_file(Address::Local(folder.into()), name).await?,
            None => search.folder(address).await?,
        },
        // A store does not say whether an address is a file or a folder. The name says which is likelier, and so which
        // to try first, and whose failure to report.
        Address::Remote(remote) => match remote.split() {
            None => search.folder(address).await?,
            Some((parent, name)) if layout::names_a_file(name) => {
                match search.named_file(Address::Remote(parent), name).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        search.folder(address).await.map_err(|_| error)?
                    }
                    other => other?,
                }
            }
            Some((parent, name)) => search.likely_folder(address, Address::Remote(parent), name).await?,
        },
    };
    if found.files.is_plain {
        found.indexes.clear();
    }
    found.files.version = version_of(&found.files, &found.folders[0]);
    Ok(found)
}

struct Search<'a> {
    context: &'a Arc<Context>,
    selection: &'a Selection,
    manifests: &'a ManifestLookup,
}

impl Search<'_> {
    async fn with_manifest(&self, folder: Folder) -> Result<Folder> {
        let signature = self.manifests.find_signature(&folder, self.manifest_of(&folder)).await?;
        let manifest = self.manifest_of(&folder).await?;
        Ok(folder.with_manifest(manifest).with_signature(signature))
    }

    async fn manifest_of(&self, folder: &Folder) -> Result<ManifestState> {
        if self.selection.purpose.ignores_manifest() {
            Ok(ManifestState::ignored())
        } else {
            self.manifests.find(folder).await
        }
    }

    async fn list(&self, address: &Address) -> Result<Folder> {
        self.with_manifest(Folder::unlisted(self.context, address.clone()).list().await?).await
    }

    async fn folder(&self, address: &Address) -> Result<Found> {
        self.listed_folder(&self.list(address).await?).await
    }

    async fn listed_folder(&self, folder: &Folder) -> Result<Found> {
        let found = match Candidates::listed_or_probed(folder, self.selection, self.selection.variant()).await {
            Ok(candidates) => in_folder(&candidates).await,
            Err(error) => Err(error),
        };
        explain(folder, found).await
    }

    /// `address` is `name` in `parent`, and is not named like a weight file. If it lists as empty, it may still be one.
    async fn likely_folder(&self, address: &Address, parent: Address, name: &str) -> Result<Found> {
        let folder = self.list(address).await?;
        if !folder.names().is_empty() {
            return self.listed_folder(&folder).await;
        }
        // Only its header tells a weight file from a server's web page for a folder.
        let as_file = match self.named_file(parent, name).await {
            Ok(found) => read_header(found.files.shards[0].clone()).await.map(|_| found),
            Err(error) => Err(error),
        };
        let file_error = match as_file {
            Err(error) if !matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled) => error,
            other => return other,
        };
        let found = match Candidates::listed_or_probed(&folder, self.selection, self.selection.variant()).await {
            Ok(candidates) => in_folder(&candidates).await,
            Err(_) if file_error.kind() != ErrorKind::NotFound => return Err(file_error),
            Err(error) => Err(error),
        };
        explain(&folder, found).await
    }

    /// The model whose index or weight file is `name` in `parent`.
    async fn named_file(&self, parent: Address, name: &str) -> Result<Found> {
        let mut folder = Folder::unlisted(self.context, parent);
        if layout::is_index(name) || self.selection.has_neighbours {
            folder = folder.list().await?;
        } else if !self.selection.is_in_list {
            // One listing gives the file's version, and also says whether there is a manifest.
            let listed = folder.clone().list_if_small().await?;
            // An absent file is requested all the same, so that the error has the store's own status.
            if listed.may_have(name) {
                folder = listed;
            }
        }
        let folder = self.with_manifest(folder).await?;
        explain(&folder, from_named_file(&folder, self.selection, name).await).await
    }

    /// The one file at `address`, whatever it holds.
    async fn raw_file(&self, address: &Address) -> Result<Found> {
        let split = match address {
            Address::Local(path) => split_local_file(path)?.map(|(parent, name)| (Address::Local(parent.into()), name)),
            Address::Remote(remote) => remote.split().map(|(parent, name)| (Address::Remote(parent), name)),
        };
        let Some((parent, name)) = split else {
            let is_image = matches!(address, Address::Remote(remote) if remote.is_in_registry());
            let hint = if is_image { "name a file after the tag, as in :v1/config.json" } else { "name a file" };
            return Err(Error::new(ErrorKind::NotFound, format!("`{address}` is a folder, not a file"), hint));
        };
        let folder = self.with_manifest(Folder::unlisted(self.context, parent).list_only(name).await?).await?;
        let mut found = Found::with_shards(&folder, vec![folder.file(name).await?]);
        found.files.companions = Some(Vec::new());
        found.files.is_named_file = true;
        Ok(found)
    }
}

/// If `found` is a failure that a push to `folder` has caused, says so instead.
async fn explain(folder: &Folder, found: Result<Found>) -> Result<Found> {
    match found {
        Err(error) => Err(blame_push(&folder.context, &folder.root, &folder.manifest, error).await),
        found => found,
    }
}

/// The folder and the name of `path`, or `None` if it is a folder.
fn split_local_file(path: &Path) -> Result<Option<(&Path, &str)>> {
    let meta = std::fs::metadata(path).map_err(|error| {
        // It may be a signed URL that has lost its scheme, so its query is not shown.
        let text = path.display().to_string();
        let shown = text.split_once('?').map_or(text.clone(), |(before, _)| format!("{before}?..."));
        let error = Error::io("open", shown, &error);
        let hint = "check the path; a model on the hub is written hf://org/name";
        if error.kind() == ErrorKind::NotFound { error.with_hint(hint) } else { error }
    })?;
    if meta.is_dir() {
        return Ok(None);
    }
    match (path.parent(), path.file_name().and_then(|name| name.to_str())) {
        (Some(parent), Some(name)) => Ok(Some((parent, name))),
        _ => Err(Error::argument(format!("the name of `{}` is not UTF-8", path.display()), "rename the file")),
    }
}

async fn from_named_file(folder: &Folder, selection: &Selection, name: &str) -> Result<Found> {
    let mut found = if name == PIPELINE_INDEX {
        let Some(found) = open_pipeline(folder, selection, Some(folder.file(name).await?)).await? else {
            let message = format!("no component of `{folder}` has weights");
            return Err(Error::new(ErrorKind::NotFound, message, "check the path"));
        };
        found
    } else if layout::is_index(name) {
        open_choice(&Candidates::listed(folder, selection), ChosenWeights::Index(name.into()), None).await?
    } else {
        // One part of a split file stands for them all.
        let names = if selection.is_in_list { vec![name.into()] } else { layout::gguf_parts(name) };
        let shards =
            if names.len() == 1 { vec![folder.file(name).await?] } else { open_shards(folder, &names).await? };
        if selection.purpose.reads_tensors()
            && let Some(format) = layout::foreign_format(name)
        {
            return Err(cannot_load(&format!("`{}`", shards[0].label), format));
        }
        Found::with_shards(folder, shards)
    };
    if layout::is_index(name) || selection.has_neighbours {
        add_companions(&mut found, selection, Some(name), &[]).await?;
    } else {
        found.files.companions = Some(Vec::new());
    }
    found.files.is_named_file = true;
    Ok(found)
}

/// The model that is a whole folder: a pipeline, one set of weights, or plain files.
async fn in_folder(candidates: &Candidates<'_>) -> Result<Found> {
    let (folder, selection) = (candidates.folder, candidates.selection);
    let weights = match as_pipeline(candidates).await {
        Ok(Some(pipeline)) => Ok(pipeline),
        Ok(None) => match candidates.choose(selection.variant()) {
            Ok(choice) => as_one_set(candidates, choice).await,
            Err(refusal) => return open_plain(folder, selection, refusal).await,
        },
        Err(error) => Err(error),
    };
    let mut found = match weights {
        Err(error) if is_tie_overridden(selection, &error) => return open_plain(folder, selection, error).await,
        other => other?,
    };
    add_companions(&mut found, selection, None, &[]).await?;
    if found.files.needed(Need::Everything).is_empty() {
        return Err(nothing_chosen(folder, &found.files));
    }
    Ok(found)
}

/// `None` if the folder is no pipeline. Without a pipeline's index, it can be one only if it has no weights of its own.
async fn as_pipeline(candidates: &Candidates<'_>) -> Result<Option<Found>> {
    let (folder, selection) = (candidates.folder, candidates.selection);
    if candidates.names().contains(&PIPELINE_INDEX) {
        open_pipeline(folder, selection, Some(candidates.file(PIPELINE_INDEX).await?)).await
    } else if candidates.choose(None).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        open_pipeline(folder, selection, None).await
    } else {
        Ok(None)
    }
}

async fn as_one_set(candidates: &Candidates<'_>, choice: ChosenWeights) -> Result<Found> {
    let (folder, selection) = (candidates.folder, candidates.selection);
    let ChosenWeights::Subfolder(name) = choice else {
        return open_unambiguous(candidates, choice, selection.variant()).await;
    };
    let subfolder = folder.subfolder(&name).list().await?;
    let inner = Candidates::listed(&subfolder, selection);
    let mut found = Found::empty(folder);
    found.add_subfolder(open_unambiguous(&inner, inner.choose(None)?, None).await?);
    Ok(found)
}

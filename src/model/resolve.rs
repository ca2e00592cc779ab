//! From a place to the files of one version of one model.

use std::path::Path;
use std::sync::Arc;

use mega_cache::Key;
use mega_remote::Version;

use super::Need;
use super::folder::Folder;
use super::layout::{self, Choice};
use super::source::Place;
use crate::context::Context;
use crate::error::some_of;
use crate::formats::Index;
use crate::transfer::{ModelFile, read_header, read_index};
use crate::{Error, ErrorKind, Result};

/// A larger file is not a config or a tokenizer, whatever its name.
const LARGEST_COMPANION: u64 = 64 << 20;
/// With more candidates than this, the folder holds more than a model.
const MOST_COMPANIONS: usize = 200;

pub(super) struct Files {
    pub folder: Place,
    /// Whether the source names a file in `folder`, rather than `folder` itself.
    pub beside: bool,
    /// Whether they were found by a listing.
    pub listed: bool,
    pub index: Option<Arc<ModelFile>>,
    /// Sorted by name.
    pub shards: Vec<Arc<ModelFile>>,
    /// `None` if they were not looked for.
    pub companions: Option<Vec<Arc<ModelFile>>>,
}

pub(super) type Resolved = (Files, Option<Index>);

pub(super) async fn resolve(context: &Arc<Context>, place: &Place, need: Need) -> Result<Resolved> {
    let as_folder = async || in_folder(Folder::list(context, place.clone()).await?, need).await;
    let as_file = async |folder: Place, name: &str| named(context, folder, name, need).await;
    match place {
        Place::Local(path) => match local_file(path)? {
            Some((folder, name)) => as_file(Place::Local(folder.into()), name).await,
            None => as_folder().await,
        },
        // The name says which is likelier, and so which to try first and whose failure to report.
        Place::Remote(remote) => match remote.split() {
            None => as_folder().await,
            Some((folder, name)) if layout::is_index(name) || layout::is_weight_file(name) => {
                match as_file(Place::Remote(folder), name).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => as_folder().await.map_err(|_| error),
                    found => found,
                }
            }
            Some((parent, name)) => {
                let folder = Folder::list(context, place.clone()).await?;
                if !folder.names().is_empty() {
                    return in_folder(folder, need).await;
                }
                // Only its header tells a weight file from a server's page for a folder.
                let tried = as_file(Place::Remote(parent), name).await;
                let as_file = match tried {
                    Ok(found) => read_header(found.0.shards[0].clone()).await.map(|_| found),
                    Err(error) => Err(error),
                };
                let failure = match as_file {
                    Err(error) if !matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled) => error,
                    other => return other,
                };
                let guessed = if folder.is_listed() { Ok(Vec::new()) } else { guess(&folder).await };
                match guessed {
                    Err(_) if failure.kind() != ErrorKind::NotFound => Err(failure),
                    guessed => among(folder, guessed?, need).await,
                }
            }
        },
    }
}

/// The folder and the name of `path`, unless it is a folder.
fn local_file(path: &Path) -> Result<Option<(&Path, &str)>> {
    // It may be a signed URL that has lost its scheme.
    let text = path.display().to_string();
    let shown = text.split_once('?').map_or(text.clone(), |(before, _)| format!("{before}?..."));
    let meta = std::fs::metadata(path).map_err(|error| match Error::io("open", shown, &error) {
        error if error.kind() == ErrorKind::NotFound => {
            error.with_hint("check the path; a model on the hub is written hf://org/name")
        }
        error => error,
    })?;
    let unnamed = || Error::argument(format!("the name of `{}` is not UTF-8", path.display()), "rename the file");
    let split = || path.parent().zip(path.file_name().and_then(|name| name.to_str())).ok_or_else(unnamed);
    (!meta.is_dir()).then(split).transpose()
}

async fn named(context: &Arc<Context>, folder: Place, name: &str, need: Need) -> Result<Resolved> {
    if layout::is_index(name) {
        let folder = Folder::list(context, folder).await?;
        let (files, index) = indexed(&folder, folder.file(name).await?, need).await?;
        return Ok((Files { beside: true, ..files }, index));
    }
    let shards = vec![Folder::unlisted(context, folder.clone()).file(name).await?];
    Ok((Files { folder, beside: true, listed: false, index: None, shards, companions: Some(Vec::new()) }, None))
}

async fn in_folder(folder: Folder, need: Need) -> Result<Resolved> {
    let guessed = if folder.is_listed() { Vec::new() } else { guess(&folder).await? };
    among(folder, guessed, need).await
}

/// Chooses among the folder's listing, or else among the files that were `guessed`.
async fn among(folder: Folder, guessed: Vec<Arc<ModelFile>>, need: Need) -> Result<Resolved> {
    let names = if folder.is_listed() { folder.names() } else { guessed.iter().map(|file| &*file.name).collect() };
    let choice = layout::choose(&folder.place.to_string(), &names).map_err(|error| match &folder.place {
        Place::Remote(place) if error.kind() == ErrorKind::NotFound => error.and(&place.whereabouts()),
        _ => error,
    })?;
    let known = |name: &str| guessed.iter().find(|file| file.name == name).cloned();
    match choice {
        Choice::Index(name) => {
            let index = if let Some(file) = known(&name) { file } else { folder.file(&name).await? };
            indexed(&folder, index, need).await
        }
        Choice::Files { names, passed_over } => {
            if !passed_over.is_empty() {
                let (chosen, others, place) = (some_of(&names), some_of(passed_over), &folder.place);
                folder.context.warn(&place.to_string(), format!("loading {chosen} from `{place}`, and not {others}"));
            }
            let shards = match names.iter().map(|name| known(name)).collect() {
                Some(shards) => shards,
                None => shards(&folder, &names).await?,
            };
            Ok((gather(&folder, None, shards, need).await?, None))
        }
    }
}

/// Those of the usual weight files that a folder without a listing has.
async fn guess(folder: &Folder) -> Result<Vec<Arc<ModelFile>>> {
    let mut refusal = None;
    for names in layout::USUAL_WEIGHTS {
        let answers = folder.files(names).await?;
        let found: Vec<_> = answers.iter().flatten().cloned().collect();
        if !found.is_empty() {
            return Ok(found);
        }
        refusal = refusal.or(answers.into_iter().filter_map(Result::err).find(|e| e.kind() != ErrorKind::NotFound));
    }
    Err(refusal.unwrap_or_else(|| {
        let message = format!("`{}` cannot be listed, and has no weights under a usual name", folder.place);
        Error::new(ErrorKind::NotFound, message, "check the URL, or give that of the index or the weight file")
    }))
}

async fn indexed(folder: &Folder, file: Arc<ModelFile>, need: Need) -> Result<Resolved> {
    let index = read_index(&file).await?;
    let shards = shards(folder, &index.shards).await?;
    Ok((gather(folder, Some(file), shards, need).await?, Some(index)))
}

async fn shards(folder: &Folder, names: &[String]) -> Result<Vec<Arc<ModelFile>>> {
    let answers = folder.files(names).await?;
    let is_absent = |answer: &Result<_>| answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let absent: Vec<_> =
        names.iter().zip(&answers).filter(|(_, answer)| is_absent(answer)).map(|(name, _)| name).collect();
    if absent.is_empty() {
        return answers.into_iter().collect();
    }
    let shards = if absent.len() == 1 { "the shard" } else { "the shards" };
    let whereabouts = if let Place::Remote(place) = &folder.place { place.whereabouts() } else { String::new() };
    let message = format!("`{}` lacks {shards} {}{whereabouts}", folder.place, some_of(absent));
    Err(Error::new(ErrorKind::NotFound, message, "finish the upload or the copy, then run again"))
}

async fn gather(
    folder: &Folder,
    index: Option<Arc<ModelFile>>,
    shards: Vec<Arc<ModelFile>>,
    need: Need,
) -> Result<Files> {
    let is_free = folder.is_listed() && matches!(folder.place, Place::Remote(_));
    let mut companions = None;
    if is_free || need == Need::Everything {
        let mut names = if folder.is_listed() { folder.names() } else { layout::USUAL_COMPANIONS.into() };
        names.retain(|name| layout::is_companion(name) && index.as_ref().is_none_or(|index| index.name != *name));
        if names.len() > MOST_COMPANIONS {
            names.retain(|name| layout::USUAL_COMPANIONS.contains(name));
        }
        let answers = folder.files(&names).await?.into_iter().filter(|answer| answer.is_ok() || folder.is_listed());
        let found: Vec<_> = answers.collect::<Result<_>>()?;
        let is_shard = |file: &ModelFile| shards.iter().any(|shard| shard.name == file.name);
        companions = Some(found.into_iter().filter(|file| file.size <= LARGEST_COMPANION && !is_shard(file)).collect());
    }
    Ok(Files { folder: folder.place.clone(), beside: false, listed: folder.is_listed(), index, shards, companions })
}

impl Files {
    /// The index comes last.
    pub fn needed(&self, need: Need) -> Vec<Arc<ModelFile>> {
        let companions = self.companions.iter().flatten().filter(|_| need == Need::Everything);
        companions.chain(&self.shards).chain(&self.index).cloned().collect()
    }

    pub fn are_on_disk(&self, need: Need) -> bool {
        (need == Need::Weights || self.companions.is_some()) && self.needed(need).iter().all(|file| file.is_on_disk())
    }

    /// Whether a writer could have been between two of them, or in the middle of one that it writes in place.
    pub fn could_be_mixed(&self) -> bool {
        !self.shards[0].info().is_some_and(|info| matches!(info.version, Version::Commit { .. }))
    }

    /// Looks at the source again, and fails if a file has moved on. If it is among the `unfinished`, what has been
    /// fetched of it may be of both versions, and is discarded.
    pub async fn check_unchanged(&self, context: &Arc<Context>, need: Need, unfinished: &[Key]) -> Result<()> {
        let (files, place) = (self.needed(need), self.folder.clone());
        let folder = if self.listed { Folder::list(context, place).await? } else { Folder::unlisted(context, place) };
        if self.index.is_none() && folder.is_listed() {
            let is_same = |names: &[String]| names.iter().eq(self.shards.iter().map(|shard| &shard.name));
            if !matches!(layout::choose("", &folder.names()), Ok(Choice::Files { names, .. }) if is_same(&names)) {
                return Err(Error::changed(&self.folder.to_string()));
            }
        }
        if let Place::Local(_) = self.folder {
            return files.iter().try_for_each(|file| file.check_unmoved());
        }
        let names: Vec<_> = files.iter().map(|file| &file.name).collect();
        let mut outcome = Ok(());
        for (then, now) in files.iter().zip(folder.files(&names).await?) {
            match now {
                Ok(now) if is_same_version(then, &now) => {}
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {
                    unfinished.iter().filter(|key| **key == then.key).for_each(|_| then.discard());
                    outcome = outcome.and(Err(Error::changed(&then.label)));
                }
            }
        }
        outcome
    }
}

fn is_same_version(then: &ModelFile, now: &ModelFile) -> bool {
    match (then.info().map(|info| &info.version), now.info().map(|info| &info.version)) {
        (Some(Version::Unpinned { clue: a, .. }), Some(Version::Unpinned { clue: b, .. })) => {
            a == b && then.size == now.size
        }
        _ => then.key == now.key,
    }
}

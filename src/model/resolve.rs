//! From a place to the files of one version of one model.

mod companions;
mod plain;
mod rivals;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::files::{Files, Look};
use super::folder::{Folder, may_be_absence};
use super::source::{Place, Selection};
use super::{Need, settle};
use crate::base::error::some_of;
use crate::base::os;
use crate::base::runtime::all;
use crate::context::Context;
use crate::format::layout::{self, Choice, PIPELINE_INDEX};
use crate::format::{Index, parse_components, parse_index};
use crate::transfer::{HEADERS_AT_ONCE, SourceFile, crowd, read_document, read_header, reread_document};
use crate::{Error, ErrorKind, Result};

/// Shards are looked for in batches, so that an index of absent ones does not cost a request for each.
const SHARDS_AT_A_TIME: usize = 1024;
const UNFINISHED_PIPELINE: &str = "finish the upload or the copy, or name one component's folder";

/// The files, and their indexes parsed.
pub(super) type Resolved = (Files, Vec<Index>);
type Guessed = Vec<Arc<SourceFile>>;

#[derive(Clone, Copy)]
pub(super) struct Resolver<'a> {
    pub context: &'a Arc<Context>,
    pub selection: &'a Selection,
    pub need: Need,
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

impl Resolver<'_> {
    pub async fn resolve(self, place: &Place) -> Result<Resolved> {
        let list = async || Folder::unlisted(self.context, place.clone()).list().await?.published(self.selection).await;
        let as_folder = async || self.in_folder(list().await?).await;
        match place {
            _ if self.selection.is_raw => self.one_file(place).await,
            Place::Local(path) => match local_file(path)? {
                Some((folder, name)) => self.named(Place::Local(folder.into()), name).await,
                None => as_folder().await,
            },
            // The name says which is likelier, and so which to try first and whose failure to report.
            Place::Remote(remote) => match remote.split() {
                None => as_folder().await,
                Some((folder, name)) if layout::names_a_file(name) => {
                    match self.named(Place::Remote(folder), name).await {
                        Err(error) if error.kind() == ErrorKind::NotFound => as_folder().await.map_err(|_| error),
                        found => found,
                    }
                }
                Some((parent, name)) => {
                    let folder = list().await?;
                    if !folder.names().is_empty() {
                        return self.in_folder(folder).await;
                    }
                    // Only its header tells a weight file from a server's page for a folder.
                    let as_file = match self.named(Place::Remote(parent), name).await {
                        Ok(found) => read_header(found.0.shards[0].clone()).await.map(|_| found),
                        Err(error) => Err(error),
                    };
                    let failure = match as_file {
                        Err(error) if !matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled) => error,
                        other => return other,
                    };
                    match guess(&folder, self.variant()).await {
                        Err(_) if failure.kind() != ErrorKind::NotFound => Err(failure),
                        guessed => explained(&folder, async { self.among(&folder, guessed?).await }).await,
                    }
                }
            },
        }
    }

    async fn one_file(self, place: &Place) -> Result<Resolved> {
        let split = match place {
            Place::Local(path) => local_file(path)?.map(|(folder, name)| (Place::Local(folder.into()), name)),
            Place::Remote(remote) => remote.split().map(|(folder, name)| (Place::Remote(folder), name)),
        };
        let is_folder = || Error::new(ErrorKind::NotFound, format!("`{place}` is a folder, not a file"), "name a file");
        let (folder, name) = split.ok_or_else(is_folder)?;
        let folder = Folder::unlisted(self.context, folder).list_only(name).await?.published(self.selection).await?;
        let shards = vec![folder.file(name).await?];
        Ok((
            Files { shards, companions: Some(Vec::new()), folders: Vec::new(), beside: true, ..nothing(&folder) },
            Vec::new(),
        ))
    }

    fn variant(&self) -> Option<&str> {
        self.selection.variant.as_deref()
    }

    async fn named(self, place: Place, name: &str) -> Result<Resolved> {
        let folder = Folder::unlisted(self.context, place);
        let folder = match layout::is_index(name) || self.selection.has_neighbours {
            true => folder.list().await?,
            // One request then gives the file's version, and says whether there is a manifest.
            false if !self.selection.is_in_list => {
                let listed = folder.below("").list_if_small().await?;
                // Asking for an absent file gives an error with the store's own status.
                if listed.may_have(name) { listed } else { folder }
            }
            false => folder,
        };
        let folder = folder.published(self.selection).await?;
        explained(&folder, self.named_in(&folder, name)).await
    }

    async fn named_in(self, folder: &Folder, name: &str) -> Result<Resolved> {
        let (mut files, indexes) = if name == PIPELINE_INDEX {
            let no_weights =
                || Error::new(ErrorKind::NotFound, format!("no component of `{folder}` has weights"), "check the path");
            self.pipeline(folder, Some(folder.file(name).await?)).await?.ok_or_else(no_weights)?
        } else if layout::is_index(name) {
            self.take(folder, Choice::Index(name.into()), &[], None).await?
        } else {
            let names = if self.selection.is_in_list { vec![name.into()] } else { layout::parts(name) };
            let shards = if names.len() == 1 { vec![folder.file(name).await?] } else { shards(folder, &names).await? };
            let is_load = !self.selection.is_for_files && self.need != Need::Companions;
            if let Some(format) = layout::foreign_format(name).filter(|_| is_load) {
                return Err(plain::cannot_load(&format!("`{}`", shards[0].label), format));
            }
            (Files { shards, ..nothing(folder) }, Vec::new())
        };
        if layout::is_index(name) || self.selection.has_neighbours {
            self.add_companions(&mut files, Some(name), &[]).await?;
        } else {
            (files.companions, files.folders) = (Some(Vec::new()), Vec::new());
        }
        let indexes = if files.is_plain { Vec::new() } else { indexes };
        Ok((Files { beside: true, ..files }, indexes))
    }

    async fn in_folder(self, folder: Folder) -> Result<Resolved> {
        explained(&folder, async { self.among(&folder, guess(&folder, self.variant()).await?).await }).await
    }

    /// Chooses among the folder's listing, or else among the files that were `guessed`.
    async fn among(self, folder: &Folder, guessed: Guessed) -> Result<Resolved> {
        let weights = match self.as_pipeline(folder, &guessed).await.transpose() {
            Some(pipeline) => pipeline,
            None => match self.choose(folder, &guessed, self.variant()) {
                Ok(choice) => self.as_one_model(folder, choice, &guessed).await,
                Err(refusal) => return self.as_plain_files(folder, refusal).await,
            },
        };
        let (mut files, indexes) = match weights {
            Err(error) if self.overrides(&error) => return self.as_plain_files(folder, error).await,
            other => other?,
        };
        self.add_companions(&mut files, None, &[]).await?;
        if files.needed(Need::Everything).is_empty() {
            return Err(plain::nothing_chosen(folder, &files));
        }
        let indexes = if files.is_plain { Vec::new() } else { indexes };
        Ok((files, indexes))
    }

    /// `None` if `folder` is no pipeline.
    async fn as_pipeline(self, folder: &Folder, guessed: &[Arc<SourceFile>]) -> Result<Option<Resolved>> {
        if self.names(folder, guessed).contains(&PIPELINE_INDEX) {
            self.pipeline(folder, Some(file(folder, guessed, PIPELINE_INDEX).await?)).await
        } else if self.choose(folder, guessed, None).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            self.pipeline(folder, None).await
        } else {
            Ok(None)
        }
    }

    async fn as_one_model(self, folder: &Folder, choice: Choice, guessed: &[Arc<SourceFile>]) -> Result<Resolved> {
        let Choice::Subfolder(name) = choice else {
            return self.take_unrivalled(folder, choice, guessed, self.variant()).await;
        };
        let (inner, mut resolved) = (folder.below(&name).list().await?, (nothing(folder), Vec::new()));
        join(&mut resolved, self.take_unrivalled(&inner, self.choose(&inner, &[], None)?, &[], None).await?);
        Ok(resolved)
    }

    /// The files of `choice`, which was made for `variant`.
    async fn take(
        self,
        folder: &Folder,
        choice: Choice,
        guessed: &[Arc<SourceFile>],
        variant: Option<&str>,
    ) -> Result<Resolved> {
        match choice {
            Choice::Index(name) => {
                let file = file(folder, guessed, &name).await?;
                let is_far = self.need == Need::Weights && folder.has_versions() && !file.is_on_disk();
                let likely = if is_far { layout::likely_shards(&name, &folder.names()) } else { Vec::new() };
                let early: Vec<_> = folder.files(&likely).await?.into_iter().flatten().collect();
                let footprint = early.iter().map(|file| file.size).sum();
                early.iter().for_each(|file| file.footprint.store(footprint, Relaxed));
                let is_far = is_far && (!self.selection.is_wanted_whole || crowd(&early).is_empty());
                for file in early.iter().filter(|_| self.selection.is_wanted_whole) {
                    file.verifier.expect_whole();
                }
                let asked = settle::ask_about_parts(folder, &early);
                let headers = all(early.iter().cloned().map(read_header).collect(), HEADERS_AT_ONCE);
                // Each file keeps its header or its error.
                let reading = is_far.then(|| self.context.process.spawn(async { _ = headers.await }));
                let index = read_document(&file, parse_index).await?;
                if early.len() == likely.len() && index.shards == likely && !self.selection.choice.may_remove() {
                    let files = Files { indexes: vec![file], shards: early, ..nothing(folder) };
                    return Ok((
                        Files { head_start: reading.into_iter().collect(), since_last_part: asked, ..files },
                        vec![index],
                    ));
                }
                let wanted: Vec<_> = index.shards.iter().filter(|name| self.leaves(folder, name)).cloned().collect();
                let is_plain = wanted.len() < index.shards.len();
                match shards(folder, &wanted).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        reread_document(&file).await?;
                        Err(stale_index(folder, &name, &index).unwrap_or(error))
                    }
                    shards => {
                        Ok((Files { indexes: vec![file], shards: shards?, is_plain, ..nothing(folder) }, vec![index]))
                    }
                }
            }
            Choice::Files { names, passed_over } => {
                if !passed_over.is_empty() && !self.selection.is_for_files && self.need != Need::Companions {
                    let message =
                        format!("loading {} from `{folder}`, and not {}", some_of(&names), some_of(passed_over));
                    self.context.reporter.warn(&folder.to_string(), message);
                }
                let wanted: Vec<_> = names.iter().filter(|name| self.leaves(folder, name)).cloned().collect();
                let shards = match wanted.iter().map(|name| known(folder, guessed, name)).collect() {
                    Some(shards) => shards,
                    None => shards(folder, &wanted).await?,
                };
                let mut files = Files { shards, is_plain: wanted.len() < names.len(), ..nothing(folder) };
                if !self.selection.choice.may_remove() {
                    files.looks[0].choice = Some((variant.map(Into::into), names));
                }
                Ok((files, Vec::new()))
            }
            Choice::Subfolder(name) => Err(Error::argument(
                format!("the weights of `{folder}` are in its folder `{name}`"),
                "name that folder",
            )),
        }
    }

    /// The components that `index` names, or else the usual ones. `None` if none of them has weights.
    async fn pipeline(self, folder: &Folder, index: Option<Arc<SourceFile>>) -> Result<Option<Resolved>> {
        let mut prefixes = Vec::new();
        if let Some(index) = &index {
            prefixes.extend(read_document(index, parse_components).await?.into_iter().map(|name| name + "/"));
        }
        let present = folder.names();
        if prefixes.is_empty() {
            prefixes.extend(
                present
                    .iter()
                    .filter(|name| name.ends_with('/') && layout::is_usual_component(name))
                    .map(|name| name.to_string()),
            );
        }
        prefixes.sort();
        let mut absent: Vec<_> =
            prefixes.extract_if(.., |prefix| folder.is_listed() && !present.contains(&&**prefix)).collect();
        let components = all(prefixes.iter().map(|prefix| self.component(folder, prefix)).collect(), 16).await?;
        if components.iter().all(|((files, _), _)| files.shards.is_empty()) {
            return Ok(None);
        }
        absent.retain(|prefix| self.selection.choice.enters(prefix, true));
        if !absent.is_empty() {
            // A warm start has asked before.
            if let Some(index) = index.as_ref().filter(|index| index.fetches.load(Relaxed) > 0) {
                reread_document(index).await?;
            }
            let manifest = folder.publication.manifest.as_ref().filter(|_| self.need != Need::Weights);
            let was_published = |prefix: &str| manifest.is_some_and(|manifest| manifest.names(prefix).next().is_some());
            let is_vital = absent.iter().any(|prefix| layout::must_have_weights(prefix) || was_published(prefix));
            let message = format!("`{folder}` lacks {}, which its `{PIPELINE_INDEX}` names", some_of(absent));
            if is_vital {
                return Err(Error::new(ErrorKind::NotFound, message, UNFINISHED_PIPELINE));
            }
            self.context.reporter.warn(&folder.to_string(), message);
        }
        let models = components.iter().filter(|((files, _), _)| !files.shards.is_empty());
        if let Some([first, others @ ..]) =
            models.map(|(_, refusal)| refusal.as_ref()).collect::<Option<Vec<_>>>().as_deref()
        {
            return Err(others.iter().fold((*first).clone(), |all, other| all.and(&format!("; {other}"))));
        }
        let mut resolved = (Files { is_pipeline: true, ..nothing(folder) }, Vec::new());
        components.into_iter().for_each(|(component, _)| join(&mut resolved, component));
        Ok(Some(resolved))
    }

    /// Without the variant, it has its plain weights, and the reason comes along. It may have none, as a scheduler does.
    async fn component(self, pipeline: &Folder, prefix: &str) -> Result<(Resolved, Option<Error>)> {
        let (folder, mut refusal) = (pipeline.below(prefix), None);
        let folder = if pipeline.is_listed() { folder.list().await? } else { folder };
        for variant in self.variant().map(Some).into_iter().chain([None]) {
            match guess(&folder, variant)
                .await
                .and_then(|guessed| Ok((self.choose(&folder, &guessed, variant)?, guessed)))
            {
                Ok((choice, guessed)) => {
                    return Ok((self.take_unrivalled(&folder, choice, &guessed, variant).await?, refusal));
                }
                Err(error) if may_be_absence(&error) => refusal = Some(error),
                Err(error) => return Err(error),
            }
        }
        let has_other_format = self.selection.is_for_files && folder.names().into_iter().any(layout::holds_weights);
        if layout::must_have_weights(prefix) && !has_other_format {
            let message = format!("the component `{folder}` has no weights{}", folder.whereabouts());
            return Err(plain::with_foreign_formats(
                &folder,
                Error::new(ErrorKind::NotFound, message, UNFINISHED_PIPELINE),
            ));
        }
        Ok(((nothing(&folder), Vec::new()), None))
    }
}

async fn explained(folder: &Folder, work: impl Future<Output = Result<Resolved>>) -> Result<Resolved> {
    match work.await {
        Err(error) => Err(folder.publication.explain(&folder.context, &folder.root, error).await),
        resolved => resolved,
    }
}

/// A look at `folder` that has taken no files yet.
fn nothing(folder: &Folder) -> Files {
    Files {
        folder: folder.root.clone(),
        beside: false,
        is_pipeline: false,
        publication: folder.publication.clone(),
        indexes: Vec::new(),
        shards: Vec::new(),
        companions: None,
        is_plain: false,
        choice: None,
        left_out: Vec::new(),
        looks: vec![Look::at(folder)],
        folders: vec![folder.clone()],
        head_start: Vec::new(),
        since_last_part: None,
    }
}

/// Adds what was found in a subfolder.
fn join((files, indexes): &mut Resolved, (inner, more): Resolved) {
    files.indexes.extend(inner.indexes);
    files.shards.extend(inner.shards);
    files.looks.extend(inner.looks);
    files.head_start.extend(inner.head_start);
    files.folders.extend(inner.folders);
    files.is_plain |= inner.is_plain;
    indexes.extend(more);
}

impl Resolver<'_> {
    /// The names in `folder` that weights are chosen among: those that the user's patterns leave.
    fn names<'a>(self, folder: &'a Folder, guessed: &'a [Arc<SourceFile>]) -> Vec<&'a str> {
        let guessed = guessed.iter().map(|file| &file.name[folder.prefix.len()..]);
        folder.names().into_iter().chain(guessed).filter(|name| self.leaves(folder, name)).collect()
    }

    fn leaves(self, folder: &Folder, name: &str) -> bool {
        !self.selection.choice.may_remove() || self.selection.choice.takes(&[&folder.prefix, name].concat(), true)
    }

    fn choose(self, folder: &Folder, guessed: &[Arc<SourceFile>], variant: Option<&str>) -> Result<Choice> {
        let chosen = layout::choose(&folder.to_string(), &self.names(folder, guessed), variant);
        // Nothing but a manifest shows that a whole set is missing, or one of several files without numbers.
        let published = folder.publication.manifest.iter().map(|manifest| {
            manifest.names(&folder.prefix).filter(|name| self.leaves(folder, name)).collect::<Vec<_>>()
        });
        for meant in published.filter_map(|names| layout::choose("", &names, variant).ok()) {
            if chosen.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                return Ok(meant);
            }
            if let (Ok(Choice::Files { names, .. }), Choice::Files { names: all, .. }) = (&chosen, &meant)
                && names.len() < all.len()
                && names.iter().all(|name| all.binary_search(name).is_ok())
            {
                return Ok(meant);
            }
        }
        chosen
            .map_err(|error| if error.kind() == ErrorKind::NotFound { error.and(&folder.whereabouts()) } else { error })
    }

    /// Whether the user's patterns have kept the weights that a load takes, so that a load may go by this version.
    fn keeps_the_model(self, files: &Files) -> bool {
        let is_untouched = |folder: &Folder| {
            let choose = |names: &[&str]| layout::choose("", names, self.variant()).ok().map(Choice::into_names);
            let (all, left) = (folder.names(), self.names(folder, &[]));
            let lacks_index = all.contains(&PIPELINE_INDEX) && !left.contains(&PIPELINE_INDEX);
            choose(&all) == choose(&left) && !lacks_index
        };
        !self.selection.choice.may_remove()
            || !files.is_plain && files.folders.iter().all(|folder| folder.is_listed() && is_untouched(folder))
    }
}

fn known(folder: &Folder, guessed: &[Arc<SourceFile>], name: &str) -> Option<Arc<SourceFile>> {
    guessed.iter().find(|file| file.name[folder.prefix.len()..] == *name).cloned()
}

async fn file(folder: &Folder, guessed: &[Arc<SourceFile>], name: &str) -> Result<Arc<SourceFile>> {
    if let Some(file) = known(folder, guessed, name) { Ok(file) } else { folder.file(name).await }
}

/// Those of the usual weight files that a folder has, if it has no listing.
async fn guess(folder: &Folder, variant: Option<&str>) -> Result<Guessed> {
    if folder.is_listed() {
        return Ok(Vec::new());
    }
    let mut refusal = None;
    for names in layout::USUAL_WEIGHTS {
        let spell = |name: &&str| variant.map_or(name.to_string(), |variant| layout::with_variant(name, variant));
        let answers = folder.files(&names.iter().map(spell).collect::<Vec<_>>()).await?;
        let found: Vec<_> = answers.iter().flatten().cloned().collect();
        if !found.is_empty() {
            return Ok(found);
        }
        refusal = refusal.or(answers.into_iter().filter_map(Result::err).find(|e| e.kind() != ErrorKind::NotFound));
    }
    Err(refusal.unwrap_or_else(|| {
        let message = format!("`{folder}` cannot be listed, and has no weights under a usual name");
        Error::new(ErrorKind::NotFound, message, "check the URL, or give that of the index or the weight file")
    }))
}

async fn shards(folder: &Folder, names: &[String]) -> Result<Vec<Arc<SourceFile>>> {
    let is_absent = |answer: &Result<_>| answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    os::allow_open_files(3 * names.len());
    let mut answers = Vec::new();
    for batch in names.chunks(SHARDS_AT_A_TIME) {
        answers.extend(folder.files(batch).await?);
        if answers.iter().any(Result::is_err) {
            break;
        }
    }
    let absent: Vec<_> =
        names.iter().zip(&answers).filter(|(_, answer)| is_absent(answer)).map(|(name, _)| name).collect();
    if absent.is_empty() { answers.into_iter().collect() } else { Err(lacks_shards(folder, &absent)) }
}

fn lacks_shards<S: AsRef<str>>(folder: &Folder, absent: &[S]) -> Error {
    let shards = if absent.len() == 1 { "the shard" } else { "the shards" };
    let message = format!("`{folder}` lacks {shards} {}{}", some_of(absent), folder.whereabouts());
    Error::new(ErrorKind::NotFound, message, "finish the upload or the copy, then run again")
        .lacking(paths_of(folder, absent))
}

/// The error for the index `name`, if none of its shards is in `folder`, and another whole set is.
fn stale_index(folder: &Folder, name: &str, index: &Index) -> Option<Error> {
    let mut names = folder.names();
    names.retain(|other| {
        layout::base_name(other) == layout::base_name(name) && layout::rank(other) == layout::rank(name)
    });
    let whole = layout::first_of_whole_set(&names)?;
    let message = format!(
        "the index `{name}` in `{folder}` is stale: it names {}, and the whole set that is there starts with `{whole}`",
        some_of(&index.shards)
    );
    let hint = "upload the index of that set, or remove this one; if an upload is under way, wait for it";
    index
        .shards
        .iter()
        .all(|shard| !folder.may_have(shard))
        .then(|| Error::new(ErrorKind::NotFound, message, hint).lacking(paths_of(folder, &index.shards)))
}

fn paths_of<S: AsRef<str>>(folder: &Folder, names: &[S]) -> Vec<String> {
    names.iter().map(|name| [&folder.prefix, name.as_ref()].concat()).collect()
}

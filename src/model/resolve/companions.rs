//! Finds the files that go with the chosen weights, by walking the folder. [`Handover`] has the rule.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use super::{Resolver, lacks_shards};
use crate::base::error::some_of;
use crate::base::runtime::all;
use crate::format::layout::{self, Handover};
use crate::model::files::{Files, Look};
use crate::model::folder::{Folder, may_be_absence};
use crate::model::{Need, Place};
use crate::transfer::SourceFile;
use crate::{Error, ErrorKind, Result};

const MOST_FILES: usize = 100_000;
const MOST_FOLDERS: usize = 10_000;
const LISTINGS_AT_ONCE: usize = 32;
/// With up to this many names, a load notes the companions too, so that it records the version that a prefetch does.
const MOST_FOR_A_LOAD: usize = 200;
/// What local filesystems allow for one name.
const LONGEST_NAME: usize = 255;

/// A walk under way.
struct Walk<'a> {
    resolver: Resolver<'a>,
    rule: Handover<'a>,
    /// The paths of the files and folders that were found with the weights.
    known: HashSet<String>,
    /// The paths of the folders that have yet to be listed.
    pending: VecDeque<String>,
    taken: Vec<Arc<SourceFile>>,
    left_out: Vec<String>,
}

impl Resolver<'_> {
    /// Fills in the companions of `files`, and what is left out. A load does that only where it costs no request.
    /// `named` is the file that the source names, and `others` are chosen weights that mega does not read as one model.
    pub(super) async fn add_companions(self, files: &mut Files, named: Option<&str>, others: &[&str]) -> Result<()> {
        let keeps_the_model = files.shards.is_empty() && files.indexes.is_empty() || self.keeps_the_model(files);
        let folders = std::mem::take(&mut files.folders);
        let is_free = matches!(files.folder, Place::Remote(_))
            && folders.iter().all(Folder::has_versions)
            && folders.iter().map(|folder| folder.names().len()).sum::<usize>() <= MOST_FOR_A_LOAD + files.shards.len();
        if self.need == Need::Weights && !is_free {
            return Ok(());
        }
        let (weights, top) = (files.needed(Need::Weights), &folders[0]);
        let mut walk = self.start_walk(files, &weights, &folders, named, others);
        for folder in &folders {
            walk.visit(folder).await?;
        }
        if self.need == Need::Weights && !walk.pending.is_empty() {
            return Ok(());
        }
        let may_hold_models = weights.is_empty() && self.may_hold_models(top);
        while !walk.pending.is_empty() {
            let batch = walk.pending.drain(..walk.pending.len().min(LISTINGS_AT_ONCE));
            let listings: Vec<_> = batch.map(|path| top.below(&path).list()).collect();
            for folder in all(listings, LISTINGS_AT_ONCE).await? {
                let is_model_file = |name: &&str| layout::is_model_file_below(&[&folder.prefix, *name].concat());
                if may_hold_models && folder.names().iter().any(is_model_file) {
                    return Err(holds_other_models(top));
                }
                walk.visit(&folder).await?;
                files.looks.push(Look::at(&folder));
            }
            check_limits(top, walk.taken.len(), files.looks.len() + walk.pending.len())?;
        }

        let Walk { mut taken, mut left_out, .. } = walk;
        if !keeps_the_model {
            taken.extend(weights.iter().cloned());
            (files.shards, files.indexes, files.is_plain) = (Vec::new(), Vec::new(), true);
        }
        // A load confirms only its own shards, and must not vouch for other weights.
        if self.need == Need::Weights && taken.iter().any(|file| layout::holds_weights(&file.name)) {
            return Ok(());
        }
        left_out.sort();
        (files.companions, files.left_out) = (Some(taken), left_out);
        files.choice = self.selection.choice.name();
        Ok(())
    }

    fn start_walk<'a>(
        self,
        files: &Files,
        weights: &'a [Arc<SourceFile>],
        folders: &[Folder],
        named: Option<&'a str>,
        others: &[&'a str],
    ) -> Walk<'a>
    where
        Self: 'a,
    {
        let chosen = weights.iter().map(|file| &*file.name).chain(others.iter().copied());
        let mut rule = Handover::new(chosen, self.selection.variant.as_deref());
        rule.largest_component = files.shards.iter().map(|shard| shard.size).max().filter(|_| files.is_pipeline);
        rule.named = named.filter(|_| !files.is_pipeline);
        rule.named_size = files.shards.first().map_or(0, |shard| shard.size);
        rule.is_among_strangers = rule.named.is_some()
            && folders[0].is_listed()
            && !folders[0].names().iter().any(|name| layout::USUAL_COMPANIONS.contains(name));
        let known = weights.iter().map(|file| &file.name).chain(folders.iter().map(|folder| &folder.prefix));
        let known = known.cloned().collect();
        Walk { resolver: self, rule, known, pending: VecDeque::new(), taken: Vec::new(), left_out: Vec::new() }
    }

    /// Whether nothing shows `top` to be one model's folder, rather than a place for several.
    fn may_hold_models(self, top: &Folder) -> bool {
        let is_own = |name: &&str| layout::holds_weights(name) || layout::describes_model(name);
        !self.selection.choice.may_add() && top.publication.manifest.is_none() && !top.names().iter().any(is_own)
    }
}

impl Walk<'_> {
    async fn visit(&mut self, folder: &Folder) -> Result<()> {
        let (choice, mut wanted) = (&self.resolver.selection.choice, Vec::new());
        for name in self.names_in(folder) {
            let path = [&folder.prefix, &*name].concat();
            if self.known.contains(&path) || layout::is_bookkeeping(&path) {
                continue;
            }
            let by_default = self.rule.takes(&path, folder.size_of(&name)) && !folder.leads_astray(&name);
            let is_folder = name.ends_with('/');
            let is_wanted = if is_folder { choice.enters(&path, by_default) } else { choice.takes(&path, by_default) };
            if !is_wanted || !can_be_on_disk(folder, &name) {
                self.left_out.extend(folder.is_listed().then_some(path));
            } else if is_folder {
                self.pending.push_back(path);
            } else {
                wanted.push(name);
            }
        }
        check_limits(folder, self.taken.len() + wanted.len(), self.pending.len())?;
        self.check_numbering(folder, &wanted)?;
        let is_local = matches!(folder.root, Place::Local(_));
        for (name, answer) in wanted.iter().zip(folder.files(&wanted).await?) {
            let path = [&folder.prefix, &**name].concat();
            let was_published = folder.publication.manifest.as_ref().is_some_and(|it| it.files.contains_key(&path));
            match answer {
                Ok(file) => self.taken.push(file),
                Err(_) if !folder.is_listed() => {}
                // A socket, a link to nowhere, or another user's private file.
                Err(error)
                    if is_local && may_be_absence(&error) && !was_published && !layout::describes_model(name) =>
                {
                    self.left_out.push(path);
                }
                Err(error) if error.kind() == ErrorKind::NotFound && layout::is_document(name) => {
                    self.left_out.push(path)
                }
                Err(error) if error.kind() == ErrorKind::NotFound && was_published => {
                    let hint = "put it back, run `mega manifest` if it was removed on purpose, or pass --exclude-files";
                    return Err(error.and(", though the manifest lists it").with_hint(hint).lacking(vec![path]));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Fails if the `wanted` files of `folder` are a numbered set that lacks a part.
    fn check_numbering(&self, folder: &Folder, wanted: &[String]) -> Result<()> {
        let mut missing = layout::missing_parts(&Vec::from_iter(wanted.iter().map(String::as_str)));
        missing.retain(|name| self.resolver.leaves(folder, name));
        let has_chosen = self
            .known
            .iter()
            .any(|path| !path.ends_with('/') && !path.is_empty() && layout::parent(path) == folder.prefix);
        let is_broken = !missing.is_empty() && !has_chosen && self.resolver.need == Need::Everything;
        if is_broken { Err(lacks_shards(folder, &missing)) } else { Ok(()) }
    }

    /// What `folder` holds, or without a listing may hold.
    fn names_in(&self, folder: &Folder) -> Vec<String> {
        let mut names = folder.names();
        if !folder.is_listed() {
            names.extend(layout::USUAL_COMPANIONS);
            let is_pipeline = self.rule.largest_component.is_some();
            names.extend((is_pipeline && folder.prefix.is_empty()).then_some(layout::PIPELINE_INDEX));
            names.extend(self.resolver.selection.choice.plain_names().filter(|_| folder.prefix.is_empty()));
        }
        // One that was published and is gone is an error, where it is wanted.
        let manifest = folder.publication.manifest.iter().filter(|_| self.resolver.need != Need::Weights);
        names.extend(manifest.flat_map(|manifest| manifest.names(&folder.prefix)));
        names.sort_unstable();
        names.dedup();
        names.into_iter().map(String::from).collect()
    }
}

/// A bucket allows more than a folder does: any characters, and a file with the name of a folder.
fn can_be_on_disk(folder: &Folder, name: &str) -> bool {
    let bare = name.strip_suffix('/').unwrap_or(name);
    let is_marker = bare == name && folder.has_versions() && folder.may_have(&format!("{name}/"));
    mega_cache::is_safe_name(bare) && bare.len() <= LONGEST_NAME && !is_marker && !folder.leads_back(name)
}

fn check_limits(folder: &Folder, files: usize, folders: usize) -> Result<()> {
    if files <= MOST_FILES && folders <= MOST_FOLDERS {
        return Ok(());
    }
    let message = format!("`{folder}` holds more than {MOST_FILES} files or {MOST_FOLDERS} folders");
    Err(Error::new(ErrorKind::Unsupported, message, "name the model's own folder, or use --exclude-files 'data/*'"))
}

fn holds_other_models(top: &Folder) -> Error {
    let folders = some_of(top.names().into_iter().filter(|name| name.ends_with('/') && !layout::is_hidden(name)));
    let message = format!("`{top}` is no model itself, but holds other models: {folders}");
    Error::new(ErrorKind::NotFound, message, "name one of them; `mega prefetch --all` takes the whole folder")
}

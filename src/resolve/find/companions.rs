//! Walks a model's folder for the files that go with the chosen weights. [`CompanionFilter`] decides which those are.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use super::candidates::Candidates;
use super::found::Found;
use super::weights::lacks_shards;
use crate::base::error::some_of;
use crate::base::runtime::all;
use crate::file::SourceFile;
use crate::format::layout::{self, ChosenWeights, CompanionFilter, PIPELINE_INDEX};
use crate::format::signature::SIGNATURE;
use crate::resolve::file_set::{FileSet, ListingSummary};
use crate::resolve::folder::{Folder, may_be_absence};
use crate::resolve::source::{Need, Selection};
use crate::{Error, ErrorKind, Result};

const MOST_FILES: usize = 100_000;
const MOST_FOLDERS: usize = 10_000;
const LISTINGS_AT_ONCE: usize = 32;
/// With up to this many other names, a load notes the companions too, and so records the same version as a prefetch.
const MOST_FOR_A_LOAD: usize = 200;
/// What local filesystems allow for one name.
const LONGEST_NAME: usize = 255;

/// Fills in the companions of `found`, and what is left out. A load, which needs none, does so only if that takes no
/// request, or if it has a signature to check them against.
///
/// `named` is the file that the source names, if it names one. `other_weights` are chosen weight files that mega does
/// not read as one model.
pub(super) async fn add_companions(
    found: &mut Found,
    selection: &Selection,
    named: Option<&str>,
    other_weights: &[&str],
) -> Result<()> {
    let is_load = selection.need() == Need::Weights;
    let Found { files, folders, .. } = found;
    let name_count: usize = folders.iter().map(|folder| folder.names().len()).sum();
    let is_cheap = files.folder.is_remote()
        && folders.iter().all(Folder::is_listed_by_store)
        && name_count <= MOST_FOR_A_LOAD + files.shards.len();
    let may_stop_early = is_load && files.signature.trusted.is_none();
    if may_stop_early && !is_cheap {
        return Ok(());
    }

    let weights = files.needed(Need::Weights);
    let top = &folders[0];
    let chosen = weights.iter().map(|file| &*file.name).chain(other_weights.iter().copied());
    let known = weights.iter().map(|file| &file.name).chain(folders.iter().map(|folder| &folder.prefix));
    let mut walk = Walk {
        selection,
        rule: handover_rule(CompanionFilter::new(chosen, selection.variant()), files, top, named),
        known: known.cloned().collect(),
        pending: VecDeque::new(),
        taken: Vec::new(),
        left_out: Vec::new(),
    };
    for folder in folders.iter() {
        walk.visit(folder).await?;
    }
    if may_stop_early && !walk.pending.is_empty() {
        return Ok(());
    }
    let may_hold_models = weights.is_empty() && may_hold_several_models(top, selection);
    while !walk.pending.is_empty() {
        let batch = walk.pending.drain(..walk.pending.len().min(LISTINGS_AT_ONCE));
        let listings: Vec<_> = batch.map(|path| top.subfolder(&path).list()).collect();
        for folder in all(listings, LISTINGS_AT_ONCE).await? {
            let is_model_file = |name: &&str| layout::is_model_file_below(&folder.path_of(name));
            if may_hold_models && folder.names().iter().any(is_model_file) {
                return Err(holds_other_models(top));
            }
            walk.visit(&folder).await?;
            files.listings.push(ListingSummary::of(&folder));
        }
        check_limits(top, walk.taken.len(), files.listings.len() + walk.pending.len())?;
    }

    let Walk { mut taken, mut left_out, .. } = walk;
    if !weights.is_empty() && !is_what_a_load_takes(files, folders, selection) {
        // A later load must not take this version for the model, so the weights are recorded as plain files.
        taken.extend(weights.iter().cloned());
        files.shards.clear();
        files.indexes.clear();
        files.is_plain = true;
    }
    // A load revalidates only its own shards, so it must not record other weights as part of the version.
    if is_load && taken.iter().any(|file| layout::holds_weights(&file.name)) {
        if files.signature.trusted.is_some() {
            files.unrecorded_companions = Some(taken);
        }
        return Ok(());
    }
    left_out.sort();
    files.companions = Some(taken);
    files.left_out = left_out;
    files.choice = selection.choice.name();
    Ok(())
}

/// Tells `rule` what it needs to know of the source beside the names of the weights.
fn handover_rule<'a>(
    mut rule: CompanionFilter<'a>,
    files: &FileSet,
    top: &Folder,
    named: Option<&'a str>,
) -> CompanionFilter<'a> {
    if files.is_pipeline {
        rule.largest_component = files.shards.iter().map(|shard| shard.size).max();
    } else {
        rule.named = named;
    }
    rule.named_size = files.shards.first().map_or(0, |shard| shard.size);
    let has_usual_companion = top.names().iter().any(|name| layout::USUAL_COMPANIONS.contains(name));
    rule.is_in_mixed_folder = rule.named.is_some() && lists_companions(top) && !has_usual_companion;
    rule
}

/// Whether the names in `folder` include its companions. The manifest that a conversion writes has only the weights.
fn lists_companions(folder: &Folder) -> bool {
    let is_of_the_weights = |name: &&str| layout::holds_weights(name) || layout::is_any_index(name);
    let has_only_weights = || folder.prefix.is_empty() && folder.names().iter().all(is_of_the_weights);
    folder.is_listed_by_store() || (folder.is_listed() && !has_only_weights())
}

/// Whether the weights in `files` are those that would have been chosen without the user's patterns.
fn is_what_a_load_takes(files: &FileSet, folders: &[Folder], selection: &Selection) -> bool {
    if !selection.choice.may_remove() {
        return true;
    }
    let choose = |names: &[&str]| layout::choose("", names, selection.variant()).ok().map(ChosenWeights::into_names);
    let has_same_choice = |folder: &Folder| {
        let candidates = Candidates::listed(folder, selection);
        let (all, allowed) = (folder.names(), candidates.names());
        let has_lost_index = all.contains(&PIPELINE_INDEX) && !allowed.contains(&PIPELINE_INDEX);
        folder.is_listed() && choose(&all) == choose(&allowed) && !has_lost_index
    };
    !files.is_plain && folders.iter().all(has_same_choice)
}

/// Whether nothing shows `top` to be one model's folder, rather than a place for several, such as a bucket's root.
fn may_hold_several_models(top: &Folder, selection: &Selection) -> bool {
    let is_of_a_model = |name: &&str| layout::holds_weights(name) || layout::describes_model(name);
    !selection.choice.may_add() && !top.manifest.exists() && !top.names().iter().any(is_of_a_model)
}

/// A walk under way. All paths are below the model's folder.
struct Walk<'a> {
    selection: &'a Selection,
    rule: CompanionFilter<'a>,
    /// The weights, and the folders that were listed to find them.
    known: HashSet<String>,
    /// The folders that have yet to be listed.
    pending: VecDeque<String>,
    taken: Vec<Arc<SourceFile>>,
    left_out: Vec<String>,
}

impl Walk<'_> {
    /// Takes or leaves each file of `folder`, and queues the subfolders that are wanted.
    async fn visit(&mut self, folder: &Folder) -> Result<()> {
        let choice = &self.selection.choice;
        let is_complete = lists_companions(folder);
        let is_guess = |path: &str| {
            let is_unlisted_signature = path == SIGNATURE && !folder.is_listed_by_store();
            is_unlisted_signature || !folder.is_listed() || !(is_complete || folder.manifest.lists(path))
        };
        let mut wanted = Vec::new();
        for name in self.names_in(folder) {
            let path = folder.path_of(&name);
            if self.known.contains(&path) || layout::is_bookkeeping(&path) {
                continue;
            }
            let by_default = self.rule.takes(&path, folder.size_of(&name)) && !folder.is_untrusted_link(&name);
            let is_folder = name.ends_with('/');
            let is_wanted = if is_folder { choice.enters(&path, by_default) } else { choice.takes(&path, by_default) };
            if !is_wanted || !can_be_on_disk(folder, &name) {
                // If the name is only a guess, there may be no such file.
                if !is_guess(&path) {
                    self.left_out.push(path);
                }
            } else if is_folder {
                self.pending.push_back(path);
            } else {
                wanted.push(name);
            }
        }
        check_limits(folder, self.taken.len() + wanted.len(), self.pending.len())?;
        self.check_numbering(folder, &wanted)?;
        for (name, opened) in wanted.iter().zip(folder.files(&wanted).await?) {
            match opened {
                Ok(file) => self.taken.push(file),
                Err(_) if is_guess(&folder.path_of(name)) => {}
                Err(error) => {
                    check_dispensable(folder, name, error)?;
                    self.left_out.push(folder.path_of(name));
                }
            }
        }
        Ok(())
    }

    /// Fails if the `wanted` files of `folder` are its only weights, and are a numbered set that lacks a part.
    fn check_numbering(&self, folder: &Folder, wanted: &[String]) -> Result<()> {
        let is_chosen_here =
            |path: &String| !path.is_empty() && !path.ends_with('/') && layout::parent(path) == folder.prefix;
        if self.selection.need() != Need::Everything || self.known.iter().any(is_chosen_here) {
            return Ok(());
        }
        let candidates = Candidates::listed(folder, self.selection);
        let mut missing = layout::missing_parts(&Vec::from_iter(wanted.iter().map(String::as_str)));
        missing.retain(|name| candidates.is_allowed(name));
        if missing.is_empty() { Ok(()) } else { Err(lacks_shards(folder, &missing)) }
    }

    /// The names that `folder` holds, or without a listing may hold.
    fn names_in(&self, folder: &Folder) -> Vec<String> {
        let mut names = folder.names();
        if !lists_companions(folder) {
            names.extend(layout::USUAL_COMPANIONS);
            if folder.prefix.is_empty() {
                let is_pipeline = self.rule.largest_component.is_some();
                if is_pipeline {
                    names.push(PIPELINE_INDEX);
                }
                names.extend(self.selection.choice.plain_names());
            }
        }
        // A file that the manifest lists is looked for even if the listing lacks it, so that its loss is an error.
        if let Some(manifest) = &folder.manifest.parsed
            && self.selection.need() != Need::Weights
        {
            names.extend(manifest.names(&folder.prefix));
        }
        // No listing but the store's need have the signature, which goes with the files that it covers.
        if folder.prefix.is_empty() && folder.signature.trusted.is_some() && !folder.is_listed_by_store() {
            names.push(SIGNATURE);
        }
        names.sort_unstable();
        names.dedup();
        names.into_iter().map(String::from).collect()
    }
}

/// Fails unless the model can do without the listed file `name`, which could not be opened because of `error`.
fn check_dispensable(folder: &Folder, name: &str, error: Error) -> Result<()> {
    let path = folder.path_of(name);
    let is_in_manifest = folder.manifest.lists(&path);
    // Such as a socket, a link to nowhere, or another user's private file.
    let is_local_oddity = !folder.root.is_remote() && may_be_absence(&error);
    if is_local_oddity && !is_in_manifest && !layout::describes_model(name) {
        return Ok(());
    }
    match error.kind() {
        ErrorKind::NotFound if layout::is_document(name) || path == SIGNATURE => Ok(()),
        ErrorKind::NotFound if is_in_manifest => {
            let hint = "put it back, run `mega manifest` if it was removed on purpose, or pass --exclude-files";
            Err(error.with_suffix(", though the manifest lists it").with_hint(hint).with_missing_files(vec![path]))
        }
        _ => Err(error),
    }
}

/// Whether a local folder can hold `name`. A bucket allows more: any characters, and a file with the name of a folder.
fn can_be_on_disk(folder: &Folder, name: &str) -> bool {
    let bare = name.strip_suffix('/').unwrap_or(name);
    let is_folder_marker = bare == name && folder.is_listed_by_store() && folder.may_have(&format!("{name}/"));
    mega_cache::is_safe_name(bare) && bare.len() <= LONGEST_NAME && !is_folder_marker && !folder.is_looping_link(name)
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

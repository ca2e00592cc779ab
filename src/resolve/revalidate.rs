//! Lists a source again, to see whether a [`FileSet`] is still its current version.
//!
//! Each file is read at one version, but that does not make a model one version: a writer may have been between two
//! files when they were opened. If none has changed by the time they are listed again, they did belong together.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use mega_cache::Key;

use super::file_set::{ChosenNames, FileSet, ListingSummary, is_same_version};
use super::folder::Folder;
use super::published::{check_no_push_is_committing, has_manifest_appeared};
use super::source::Need;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout::{self, ChosenWeights};
use crate::format::manifest::JOURNAL;
use crate::{Error, ErrorKind, Result};

const LISTINGS_AT_ONCE: usize = 16;

/// Fails as `changed` if the source no longer has the `files` that `need` covers.
///
/// A changed file that is among the `unfinished` may have been fetched partly from each version, and is discarded from
/// the cache. `is_first` says that the files have not passed this check before.
pub(crate) async fn check_unchanged(
    context: &Arc<Context>,
    files: &FileSet,
    need: Need,
    unfinished: &[Key],
    is_first: bool,
) -> Result<()> {
    let root = Folder::unlisted(context, files.folder.clone()).with_manifest(files.manifest.clone());
    let list_again = async |before: &ListingSummary| {
        let folder = root.subfolder(&before.prefix);
        if before.is_from_store { folder.list().await } else { Ok(folder) }
    };
    let (top_before, subfolders_before) = (&files.listings[0], &files.listings[1..]);

    // The journal is read before the listing that counts. A push that was committing when the files were opened has
    // then either ended and changed a file, or is still in the journal.
    let mut top = list_again(top_before).await?;
    let enclosing = top.enclosing_model();
    if top.may_have(JOURNAL) || enclosing.is_some() {
        for folder in enclosing.iter().chain([&top]) {
            check_no_push_is_committing(folder).await?;
        }
        top = list_again(top_before).await?;
    }
    if is_first && has_manifest_appeared(&files.manifest, &top) {
        return Err(Error::changed(&top.to_string()));
    }

    let comparison = Comparison {
        files_by_folder: by_folder(&files.listings, files.needed(need)),
        unfinished,
        // Nothing says how many files a plain folder should have, so one more shows an upload that is under way.
        counts_weights: files.is_plain && is_first && files.choice.is_none(),
    };
    let change_at_top = comparison.find_change(top_before, top).await?;
    let in_use = subfolders_before.iter().filter(|before| comparison.files_by_folder.contains_key(&*before.prefix));
    let compare = async |before: &ListingSummary| comparison.find_change(before, list_again(before).await?).await;
    let changes_below = all(in_use.map(compare).collect(), LISTINGS_AT_ONCE).await?;
    match changes_below.into_iter().flatten().chain(change_at_top).next() {
        Some(change) => Err(change),
        None => Ok(()),
    }
}

/// Groups `files` by the prefix of the nearest folder above each that is among `listings`.
fn by_folder(listings: &[ListingSummary], files: Vec<Arc<SourceFile>>) -> BTreeMap<&str, Vec<Arc<SourceFile>>> {
    let prefixes: HashSet<_> = listings.iter().map(|listing| &*listing.prefix).collect();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        let prefix = file.name.rmatch_indices('/').find_map(|(slash, _)| prefixes.get(&file.name[..=slash]).copied());
        groups.entry(prefix.unwrap_or_default()).or_default().push(file);
    }
    groups
}

struct Comparison<'a> {
    files_by_folder: BTreeMap<&'a str, Vec<Arc<SourceFile>>>,
    unfinished: &'a [Key],
    /// Whether a new weight file counts as a change.
    counts_weights: bool,
}

impl Comparison<'_> {
    /// Describes how the folder has changed, if it has. A change is not returned as a failure, since that would stop
    /// the other folders' comparisons before they had discarded their unfinished files.
    async fn find_change(&self, before: &ListingSummary, now: Folder) -> Result<Option<Error>> {
        if self.has_other_weights(before, &now) {
            return Ok(Some(Error::changed(&now.to_string())));
        }
        let files = self.files_by_folder.get(&*before.prefix).map_or(&[][..], Vec::as_slice);
        if !now.root.is_remote() {
            return Ok(files.iter().find_map(|file| file.check_unmoved().err()));
        }
        let names: Vec<_> = files.iter().map(|file| &file.name[before.prefix.len()..]).collect();
        let mut change = None;
        for (file, reopened) in files.iter().zip(now.files(&names).await?) {
            match reopened {
                Ok(reopened) if is_same_version(file, &reopened) => continue,
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            if self.unfinished.contains(&file.key) {
                file.discard();
            }
            change.get_or_insert_with(|| Error::changed(&file.label));
        }
        Ok(change)
    }

    /// Whether the names alone show a change: more weight files, or another choice among them.
    fn has_other_weights(&self, before: &ListingSummary, now: &Folder) -> bool {
        if self.counts_weights && before.is_from_store && ListingSummary::of(now).weight_count > before.weight_count {
            return true;
        }
        match &before.chosen {
            Some(ChosenNames { variant, names: chosen }) if now.is_listed_by_store() => {
                let choice = layout::choose("", &now.names(), variant.as_deref());
                !matches!(choice, Ok(ChosenWeights::Files { names, .. }) if names == *chosen)
            }
            _ => false,
        }
    }
}

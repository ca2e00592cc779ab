//! Folders that hold two sets of weights, where the names alone cannot show which is the model.
//!
//! A model that was sharded and is then saved as one file leaves its index behind, and a conversion may be older than
//! the source beside it.

use super::candidates::Candidates;
use super::found::Found;
use super::outdated::check_not_outdated;
use super::weights::open_choice;
use crate::format::layout::{self, ChosenWeights};
use crate::format::parse_index;
use crate::resolve::source::Need;
use crate::transfer::read_document;
use crate::{Error, ErrorKind, Result};

/// Opens the files of `choice`, which was made for `variant`. Fails if other weights in the folder may be newer.
pub(super) async fn open_unambiguous(
    candidates: &Candidates<'_>,
    choice: ChosenWeights,
    variant: Option<&str>,
) -> Result<Found> {
    let names = candidates.names();
    let found = if let ChosenWeights::Index(index) = &choice
        && let Some(single) = layout::single_beside(index, &names)
        && is_index_left_over(candidates, index, single).await?
    {
        let choice = ChosenWeights::Files { names: vec![single.into()], passed_over: vec![index.clone()] };
        let mut found = open_choice(candidates, choice, variant).await?;
        // Revalidation would choose by names alone, pick the index, and report a change.
        found.files.listings[0].chosen = None;
        found
    } else {
        open_choice(candidates, choice, variant).await?
    };
    if candidates.selection.need() != Need::Companions {
        check_not_outdated(candidates, &found, variant).await?;
    }
    Ok(found)
}

/// Whether `index` lacks shards, so that the file `single` is the model. Fails if both are whole models.
async fn is_index_left_over(candidates: &Candidates<'_>, index: &str, single: &str) -> Result<bool> {
    let folder = candidates.folder;
    let shards = read_document(&candidates.file(index).await?, parse_index).await?.shards;
    if shards.iter().any(|shard| shard == single) {
        return Ok(false);
    }
    // Without a listing, a refusal is one of the ways in which a server says that it has no such file.
    let is_absence = |error: &Error| error.kind() == ErrorKind::NotFound || !folder.is_listed_by_store();
    for batch in shards.chunks(64) {
        if folder.files(batch).await?.iter().any(|answer| answer.as_ref().is_err_and(is_absence)) {
            return Ok(true);
        }
    }
    Err(layout::two_sets_error(&folder.to_string(), single, index))
}

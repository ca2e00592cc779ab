//! Opens the set of weights that has been chosen in a folder: its index, if it has one, and its shards.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::candidates::Candidates;
use super::found::Found;
use crate::base::error::some_of;
use crate::base::os;
use crate::base::runtime::{Task, all};
use crate::file::SourceFile;
use crate::format::layout::{self, ChosenWeights};
use crate::format::{Index, parse_index};
use crate::resolve::file_set::{ChosenNames, MultipartQuery};
use crate::resolve::folder::Folder;
use crate::resolve::source::{Need, Purpose};
use crate::resolve::uploads::start_multipart_query;
use crate::transfer::{HEADERS_AT_ONCE, read_document, read_header, reread_document, small_shards};
use crate::{Error, ErrorKind, Result};

/// Shards are opened in batches, so that an index of absent ones does not cost a request for each.
const SHARDS_AT_A_TIME: usize = 1024;

/// Opens the files of `choice`, which was made for `variant`.
pub(super) async fn open_choice(
    candidates: &Candidates<'_>,
    choice: ChosenWeights,
    variant: Option<&str>,
) -> Result<Found> {
    let folder = candidates.folder;
    match choice {
        ChosenWeights::Index(name) => open_indexed(candidates, &name).await,
        ChosenWeights::Files { names, passed_over } => {
            if !passed_over.is_empty() && candidates.selection.purpose.reads_tensors() {
                let message = format!("loading {} from `{folder}`, and not {}", some_of(&names), some_of(passed_over));
                folder.context.reporter.warn(&folder.to_string(), message);
            }
            let wanted: Vec<_> = names.iter().filter(|name| candidates.is_allowed(name)).cloned().collect();
            let shards = match wanted.iter().map(|name| candidates.probed_file(name)).collect() {
                Some(probed) => probed,
                None => open_shards(folder, &wanted).await?,
            };
            let mut found = Found::with_shards(folder, shards);
            // What is left of a set, once the user has excluded a part, is only files.
            found.files.is_plain = wanted.len() < names.len();
            if !candidates.selection.choice.may_remove() {
                found.files.listings[0].chosen = Some(ChosenNames { variant: variant.map(Into::into), names });
            }
            Ok(found)
        }
        ChosenWeights::Subfolder(name) => {
            Err(Error::argument(format!("the weights of `{folder}` are in its folder `{name}`"), "name that folder"))
        }
    }
}

/// Reads the index `name`, and opens the shards that it lists.
async fn open_indexed(candidates: &Candidates<'_>, name: &str) -> Result<Found> {
    let folder = candidates.folder;
    let index_file = candidates.file(name).await?;
    let head_start = HeadStart::begin(candidates, name, &index_file).await?;
    let index = read_document(&index_file, parse_index).await?;

    if let Some(head_start) = head_start
        && head_start.names == index.shards
        && head_start.shards.len() == head_start.names.len()
        && !candidates.selection.choice.may_remove()
    {
        let mut found = Found::with_shards(folder, head_start.shards);
        found.files.early_reads.extend(head_start.header_reads);
        found.files.multipart_query = head_start.multipart_query;
        found.add_index(index_file, index);
        return Ok(found);
    }

    let wanted: Vec<_> = index.shards.iter().filter(|name| candidates.is_allowed(name)).cloned().collect();
    let shards = match open_shards(folder, &wanted).await {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            // A name in the index may have been damaged on the way.
            reread_document(&index_file).await?;
            return Err(stale_index(folder, name, &index).unwrap_or(error));
        }
        other => other?,
    };
    let mut found = Found::with_shards(folder, shards);
    found.files.is_plain = wanted.len() < index.shards.len();
    found.add_index(index_file, index);
    Ok(found)
}

/// Work on the shards that an index probably lists, begun while the index is on its way. It saves a cold load a round
/// trip. If the index lists others, the work is dropped.
struct HeadStart {
    names: Vec<String>,
    /// Those of `names` that could be opened.
    shards: Vec<Arc<SourceFile>>,
    header_reads: Option<Task<()>>,
    multipart_query: Option<MultipartQuery>,
}

impl HeadStart {
    /// `None` if there is no wait to fill, or no listing to guess from.
    async fn begin(candidates: &Candidates<'_>, index_name: &str, index: &SourceFile) -> Result<Option<Self>> {
        let (folder, purpose) = (candidates.folder, candidates.selection.purpose);
        if purpose.need() != Need::Weights || !folder.is_listed_by_store() || index.is_on_disk() {
            return Ok(None);
        }
        let names = layout::likely_shards(index_name, &folder.names());
        let shards: Vec<_> = folder.files(&names).await?.into_iter().flatten().collect();
        let footprint = shards.iter().map(|shard| shard.size).sum();
        for shard in &shards {
            shard.footprint.store(footprint, Relaxed);
        }
        // Many small shards are fetched whole, which brings their headers along.
        let are_fetched_whole = purpose == Purpose::AllTensors && !small_shards(&shards).is_empty();
        if purpose == Purpose::AllTensors {
            for shard in &shards {
                shard.verifier.expect_whole();
            }
        }
        let multipart_query = start_multipart_query(folder, &shards);
        let mut header_reads = None;
        if !are_fetched_whole {
            let reads = all(shards.iter().cloned().map(read_header).collect(), HEADERS_AT_ONCE);
            // The result is not needed here: each file keeps its header, or its error.
            header_reads = Some(folder.context.process.spawn(async { _ = reads.await }));
        }
        Ok(Some(Self { names, shards, header_reads, multipart_query }))
    }
}

/// Opens the shards `names`. If some are absent, the error names them.
pub(super) async fn open_shards(folder: &Folder, names: &[String]) -> Result<Vec<Arc<SourceFile>>> {
    os::allow_open_files(3 * names.len());
    let mut answers = Vec::new();
    for batch in names.chunks(SHARDS_AT_A_TIME) {
        answers.extend(folder.files(batch).await?);
        if answers.iter().any(Result::is_err) {
            break;
        }
    }
    let mut absent = Vec::new();
    for (name, answer) in names.iter().zip(&answers) {
        if answer.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            absent.push(name);
        }
    }
    if absent.is_empty() { answers.into_iter().collect() } else { Err(lacks_shards(folder, &absent)) }
}

/// The error for a `folder` without the shards `absent`.
pub(super) fn lacks_shards<S: AsRef<str>>(folder: &Folder, absent: &[S]) -> Error {
    let shards = if absent.len() == 1 { "the shard" } else { "the shards" };
    let message = format!("`{folder}` lacks {shards} {}{}", some_of(absent), folder.endpoint_note());
    Error::new(ErrorKind::NotFound, message, "finish the upload or the copy, then run again")
        .with_missing_files(paths_of(folder, absent))
}

/// The error for the index `name`, if none of its shards is in `folder`, and another whole set is.
fn stale_index(folder: &Folder, name: &str, index: &Index) -> Option<Error> {
    if index.shards.iter().any(|shard| folder.may_have(shard)) {
        return None;
    }
    let mut names = folder.names();
    names.retain(|other| {
        layout::base_name(other) == layout::base_name(name)
            && layout::format_preference(other) == layout::format_preference(name)
    });
    let whole = layout::first_of_whole_set(&names)?;
    let message = format!(
        "the index `{name}` in `{folder}` is stale: it names {}, and the whole set that is there starts with `{whole}`",
        some_of(&index.shards)
    );
    let hint = "upload the index of that set, or remove this one; if an upload is under way, wait for it";
    Some(Error::new(ErrorKind::NotFound, message, hint).with_missing_files(paths_of(folder, &index.shards)))
}

fn paths_of<S: AsRef<str>>(folder: &Folder, names: &[S]) -> Vec<String> {
    names.iter().map(|name| folder.path_of(name.as_ref())).collect()
}

//! Compares the names of a version's files with those that its signature lists. It does no I/O.
//!
//! Removing a file can change a model as much as editing one. But a signature may list more than a copy of the model
//! has, such as other formats or a trainer's leftovers. So a signed file may be missing only if mega would leave it
//! out.

use std::collections::BTreeSet;

use crate::base::error::some_of;
use crate::format::layout::{self, ChosenWeights, CompanionFilter};
use crate::format::signature::SignedFiles;
use crate::resolve::file_set::FileSet;
use crate::resolve::signature_state::{TrustedSignature, is_exempt};
use crate::resolve::source::{Need, Purpose, Selection};
use crate::resolve::written_files::folders_above;
use crate::{Error, ErrorKind, Result};

/// Fails if one of `files` is not signed, or if a signed file that belongs with them is missing.
pub(in crate::resolve) fn check_names(
    signature: &TrustedSignature,
    files: &FileSet,
    selection: &Selection,
) -> Result<()> {
    let weights = files.needed(Need::Weights);
    let companions = files.known_companions(selection.need());
    let mut present: BTreeSet<_> = companions.iter().flatten().map(|file| &*file.name).collect();
    present.retain(|name| !is_exempt(name));
    present.extend(weights.iter().map(|file| &*file.name));
    if selection.purpose == Purpose::RawFile {
        present.retain(|name| !is_exempt(name));
    }
    signature.check_covers(&files.folder, present.iter().copied())?;

    let mut expected = BTreeSet::new();
    if !files.is_named_file && !files.is_plain {
        expected.extend(expected_weights(&signature.files, files, selection));
    }
    let is_file_alone = files.is_named_file && files.indexes.is_empty() && !selection.has_neighbours;
    let are_all_known = companions.is_some() && !files.has_other_choice(selection.need());
    if are_all_known && !is_file_alone && selection.purpose != Purpose::RawFile {
        expected.extend(expected_companions(&signature.files, files, selection, &present));
    }
    expected.retain(|path| !present.contains(path.as_str()) && !is_exempt(path));
    if expected.is_empty() {
        return Ok(());
    }
    let message = format!("`{}` lacks {}, which `{}` lists", files.folder, some_of(&expected), signature.label());
    let hint = "put it back, or have the model signed again; --variant or --exclude-files can ask for less";
    Err(Error::new(ErrorKind::NotFound, message, hint))
}

/// The weight files or indexes that would be chosen if all signed files were there. Otherwise whoever can delete
/// files could choose which of the signed variants is loaded.
fn expected_weights(signed: &SignedFiles, files: &FileSet, selection: &Selection) -> Vec<String> {
    let prefixes: BTreeSet<_> = files.shards.iter().map(|shard| files.component(&shard.name)).collect();
    let mut expected = Vec::new();
    for prefix in prefixes {
        let mut names = signed.names(prefix);
        names.retain(|name| selection.choice.takes(&format!("{prefix}{name}"), true));
        let is_shard = |name: &str| files.shards.iter().any(|shard| shard.name == format!("{prefix}{name}"));
        match layout::choose("", &names, selection.variant()) {
            // An index may have been left behind when the model was saved as one file.
            Ok(ChosenWeights::Index(index)) if layout::single_beside(&index, &names).is_some_and(is_shard) => {}
            Ok(ChosenWeights::Subfolder(_)) | Err(_) => {}
            Ok(chosen) => expected.extend(chosen.into_names().iter().map(|name| format!("{prefix}{name}"))),
        }
    }
    expected
}

/// The signed files that would be taken along with the weights of `files`, if they were there.
fn expected_companions(
    signed: &SignedFiles,
    files: &FileSet,
    selection: &Selection,
    present: &BTreeSet<&str>,
) -> Vec<String> {
    let choice = &selection.choice;
    let weights = files.needed(Need::Weights);
    let mut chosen: Vec<_> = weights.iter().map(|file| &*file.name).collect();
    if files.is_plain && (selection.variant.is_some() || choice.may_remove()) {
        // The weights that the user has asked for are among the companions then.
        chosen.extend(present.iter().filter(|name| layout::holds_weights(name)));
    }
    let mut rule = CompanionFilter::new(chosen.into_iter(), selection.variant());
    if files.is_pipeline {
        rule.largest_component = files.shards.iter().map(|shard| shard.size).max();
    } else if files.is_named_file {
        rule.named = files.indexes.iter().chain(&files.shards).next().map(|file| &*file.name);
        rule.is_in_mixed_folder = !signed.names("").iter().any(|name| layout::USUAL_COMPANIONS.contains(name));
    }

    // A signature has no sizes. Where the rule goes by size, a file is taken to be a large copy, which may be missing.
    let is_entered = |folder: &str| {
        let folder = format!("{folder}/");
        choice.enters(&folder, rule.takes(&folder, None))
    };
    let is_taken =
        |path: &&str| folders_above(path).all(is_entered) && choice.takes(path, rule.takes(path, Some(u64::MAX)));
    signed.paths().filter(is_taken).map(String::from).collect()
}

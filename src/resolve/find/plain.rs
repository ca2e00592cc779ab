//! Folders in which mega finds no one set of weights that it can load, such as an ONNX export. They are handed over as
//! plain files.

use super::candidates::Candidates;
use super::companions::add_companions;
use super::found::Found;
use crate::base::error::some_of;
use crate::format::layout;
use crate::resolve::file_set::FileSet;
use crate::resolve::folder::Folder;
use crate::resolve::source::{Need, Selection};
use crate::{Error, ErrorKind, Result};

/// Whether `error` is a tie among sets of weights, which does not matter because the user has chosen files themselves.
pub(super) fn is_tie_overridden(selection: &Selection, error: &Error) -> bool {
    error.kind() == ErrorKind::InvalidArgument && selection.choice.may_add()
}

/// Takes `folder` as plain files, after the choice of weights has failed with `refusal`. If the purpose or the folder
/// does not allow that, `refusal` is the result.
pub(super) async fn open_plain(folder: &Folder, selection: &Selection, refusal: Error) -> Result<Found> {
    let (purpose, choice) = (selection.purpose, &selection.choice);
    if purpose.reads_tensors() {
        return Err(with_foreign_formats(folder, refusal));
    }
    let candidates = Candidates::listed(folder, selection);
    let names = candidates.names();
    let of_variant = selection.variant().map(|variant| layout::of_variant(&names, variant));
    // Several sets may be the parts of one model, such as an encoder and a decoder, as long as they are not variants.
    let has_no_rival_variants = match &of_variant {
        Some(of_variant) if of_variant.is_empty() => {
            !choice.files.is_empty() && !names.iter().any(|name| layout::holds_weights(name))
        }
        Some(of_variant) => !layout::has_variants(of_variant),
        // A manifest is written for all variants at once.
        None => refusal.kind() == ErrorKind::NotFound || !layout::has_variants(&names) || purpose.ignores_manifest(),
    };
    let may_be_plain = has_no_rival_variants || is_tie_overridden(selection, &refusal);
    if purpose.is_for_files() && !may_be_plain {
        return Err(refusal);
    }
    if purpose.is_for_files() && folder.signature.needs_mega_signatures(&folder.context.options) {
        return Err(folder.signature.distrust.clone().unwrap_or(refusal));
    }

    let mut found = Found::empty(folder);
    add_companions(&mut found, selection, None, &of_variant.unwrap_or_default()).await?;
    if purpose.need() == Need::Weights {
        return Ok(found);
    }
    let files = &mut found.files;
    if files.needed(purpose.need()).is_empty() {
        let is_by_choice = choice.may_remove() && !files.left_out.is_empty();
        return Err(if is_by_choice { nothing_chosen(folder, files) } else { refusal });
    }

    // A folder with a config and no weights may be an upload that has just begun, unless something shows it to be
    // meant.
    let taken: Vec<_> = files.companions.iter().flatten().map(|file| &*file.name).collect();
    let has_excluded_weights = files.left_out.iter().any(|path| !choice.takes(path, true) && layout::is_payload(path));
    let is_meant = choice.may_add() || has_excluded_weights || folder.manifest.exists() || purpose.ignores_manifest();
    files.is_plain = may_be_plain && (is_meant || !layout::lacks_weights(&taken));
    // A call that wants only companions goes on, since a tokenizer may be published by itself.
    if !files.is_plain && purpose.need() != Need::Companions {
        return Err(refusal.with_hint("check the path, or wait for the weights; --all takes the folder as it is"));
    }
    Ok(found)
}

/// The error for patterns that have left no file of `folder`.
pub(super) fn nothing_chosen(folder: &Folder, files: &FileSet) -> Error {
    let message = format!("no file of `{folder}` is chosen; it has {}", some_of(&files.left_out));
    Error::new(ErrorKind::NotFound, message, "a pattern must match the whole path below the folder, as `onnx/*` does")
}

/// Replaces `refusal`, which says that `folder` has no weights, if it does have some in a format that mega cannot read.
pub(super) fn with_foreign_formats(folder: &Folder, refusal: Error) -> Error {
    let names = folder.names();
    let has_loadable =
        names.iter().any(|name| layout::is_weights_or_index(name) && !layout::is_training_leftover(name));
    if refusal.kind() != ErrorKind::NotFound || has_loadable {
        return refusal;
    }
    for name in names {
        if let Some(format) = layout::foreign_format(name) {
            return cannot_load(&format!("`{folder}` holds `{name}`, which"), format);
        }
    }
    refusal
}

/// The error for a load of `subject`, whose weights are in a foreign `format`.
pub(super) fn cannot_load(subject: &str, format: &str) -> Error {
    let message = format!("{subject} is in the format of {format}, and mega cannot read its tensors");
    Error::new(ErrorKind::Unsupported, message, "`mega prefetch` or `mega run` hands the folder to a program that can")
}

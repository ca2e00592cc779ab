//! Folders in which mega finds no one set of weights that it can load. They are handed over as plain files.

use super::{Resolved, Resolver, nothing};
use crate::base::error::some_of;
use crate::format::layout;
use crate::model::Need;
use crate::model::files::Files;
use crate::model::folder::Folder;
use crate::{Error, ErrorKind, Result};

impl Resolver<'_> {
    /// Whether `error` is a tie among sets of weights that the user wants all of.
    pub(super) fn overrides(self, error: &Error) -> bool {
        error.kind() == ErrorKind::InvalidArgument && self.selection.choice.may_add()
    }

    /// All of `folder`, in which the choice of weights has failed with `refusal`.
    pub(super) async fn as_plain_files(self, folder: &Folder, refusal: Error) -> Result<Resolved> {
        let (names, choice) = (self.names(folder, &[]), &self.selection.choice);
        let of_variant = self.variant().map(|variant| layout::of_variant(&names, variant));
        // Several sets may be the parts of one model, such as an encoder and a decoder. A manifest is for them all.
        let has_one_of_each = match &of_variant {
            Some(of_variant) if of_variant.is_empty() => {
                !choice.files.is_empty() && !names.iter().any(|name| layout::holds_weights(name))
            }
            Some(of_variant) => !layout::has_variants(of_variant),
            None => {
                refusal.kind() == ErrorKind::NotFound
                    || !layout::has_variants(&names)
                    || self.selection.ignores_manifest
            }
        };
        let may_be_plain = has_one_of_each || self.overrides(&refusal);
        if self.need != Need::Companions {
            if !self.selection.is_for_files {
                return Err(with_foreign_formats(folder, refusal));
            }
            if !may_be_plain || self.context.options.trusted_roots.is_some() {
                return Err(refusal);
            }
        }
        let mut files = nothing(folder);
        self.add_companions(&mut files, None, &of_variant.unwrap_or_default()).await?;
        if self.need == Need::Weights {
            return Ok((files, Vec::new()));
        }
        if files.needed(self.need).is_empty() {
            let is_by_choice = choice.may_remove() && !files.left_out.is_empty();
            return Err(if is_by_choice { nothing_chosen(folder, &files) } else { refusal });
        }
        let taken: Vec<_> = files.companions.iter().flatten().map(|file| &*file.name).collect();
        let has_excluded_weights =
            files.left_out.iter().any(|path| !choice.takes(path, true) && layout::is_payload(path));
        let is_meant = choice.may_add()
            || has_excluded_weights
            || folder.publication.manifest.is_some()
            || self.selection.ignores_manifest;
        files.is_plain = may_be_plain && (is_meant || !layout::lacks_weights(&taken));
        // A tokenizer may be published by itself.
        if !files.is_plain && self.need != Need::Companions {
            return Err(refusal.with_hint("check the path, or wait for the weights; --all takes the folder as it is"));
        }
        Ok((files, Vec::new()))
    }
}

pub(super) fn nothing_chosen(folder: &Folder, files: &Files) -> Error {
    let message = format!("no file of `{folder}` is chosen; it has {}", some_of(&files.left_out));
    Error::new(ErrorKind::NotFound, message, "a pattern must match the whole path below the folder, as `onnx/*` does")
}

/// `refusal`, unless the reason that `folder` seems to have no weights is their format.
pub(super) fn with_foreign_formats(folder: &Folder, refusal: Error) -> Error {
    let names = folder.names();
    let foreign = names.iter().find_map(|name| layout::foreign_format(name).map(|format| (name, format)));
    let has_loadable = names.iter().any(|name| layout::is_rival(name) && !layout::is_training_leftover(name));
    match foreign.filter(|_| refusal.kind() == ErrorKind::NotFound && !has_loadable) {
        Some((name, format)) => cannot_load(&format!("`{folder}` holds `{name}`, which"), format),
        None => refusal,
    }
}

/// The error for a load of `subject`, whose weights are in a foreign `format`.
pub(super) fn cannot_load(subject: &str, format: &str) -> Error {
    let message = format!("{subject} is in the format of {format}, and mega cannot read its tensors");
    Error::new(ErrorKind::Unsupported, message, "`mega prefetch` or `mega run` hands the folder to a program that can")
}

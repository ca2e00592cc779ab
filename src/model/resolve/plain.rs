//! Folders in which mega finds no one set of weights that it can load. They are handed over as plain files.

use super::{Resolved, Resolver, lacks_shards, nothing};
use crate::error::some_of;
use crate::model::Need;
use crate::model::folder::Folder;
use crate::model::layout;
use crate::{Error, ErrorKind, Result};

impl Resolver<'_> {
    /// Whether the user's choice of files makes `error`, which came of looking for weights, beside the point.
    pub(super) fn overrides(self, error: &Error) -> bool {
        let choice = &self.selection.choice;
        match error.kind() {
            ErrorKind::InvalidArgument => choice.all || choice.may_remove(),
            ErrorKind::NotFound | ErrorKind::InvalidFormat => choice.may_remove(),
            _ => false,
        }
    }

    /// All of `folder`, in which the choice of weights has failed with `refusal`.
    pub(super) async fn as_plain_files(self, folder: &Folder, refusal: Error) -> Result<Resolved> {
        let (names, choice) = (folder.names(), &self.selection.choice);
        // Several sets may be the parts of one model, such as an encoder and a decoder.
        let has_no_choice = refusal.kind() == ErrorKind::NotFound || !layout::has_variants(&names);
        let may_be_plain = self.overrides(&refusal) || has_no_choice && self.variant().is_none();
        if self.need != Need::Companions {
            if !self.selection.is_for_files || !may_be_plain || self.context.options.trusted_roots.is_some() {
                return Err(with_foreign_formats(folder, refusal));
            }
            let missing = layout::missing_parts(&names);
            if !missing.is_empty() && !choice.may_remove() {
                return Err(lacks_shards(folder, &missing));
            }
        }
        let mut files = nothing(folder);
        self.add_companions(&mut files, None).await?;
        if self.need == Need::Weights {
            return Ok((files, Vec::new()));
        }
        if files.needed(self.need).is_empty() {
            let message = format!("no file of `{folder}` is chosen; it has {}", some_of(&files.left_out));
            let is_by_choice = choice.may_remove() && !files.left_out.is_empty();
            let hint = "a pattern must match the whole path below the folder, as `onnx/*` does";
            return Err(if is_by_choice { Error::new(ErrorKind::NotFound, message, hint) } else { refusal });
        }
        let taken: Vec<_> = files.companions.iter().flatten().map(|file| &*file.name).collect();
        let is_meant =
            choice.name().is_some() || folder.publication.manifest.is_some() || self.selection.ignores_manifest;
        files.is_plain = may_be_plain && (is_meant || !layout::lacks_weights(&taken));
        // A tokenizer may be published by itself.
        if !files.is_plain && self.need != Need::Companions {
            return Err(refusal.with_hint("check the path, or wait for the weights; --all takes the folder as it is"));
        }
        Ok((files, Vec::new()))
    }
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

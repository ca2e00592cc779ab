//! What the names in a folder cannot show: whether an index beside a single file still has its shards, and whether a
//! conversion is older than its source.

use std::sync::Arc;

use super::{Resolved, Resolver, file};
use crate::format::layout::{self, Choice};
use crate::format::parse_index;
use crate::model::Need;
use crate::model::convert::Chosen;
use crate::model::folder::Folder;
use crate::transfer::{SourceFile, read_document};
use crate::{Error, ErrorKind, Result};

impl Resolver<'_> {
    /// The files of `choice`, which was made among the names in `folder`. Fails if other weights there may be the newer.
    pub(super) async fn take_unrivalled(
        self,
        folder: &Folder,
        choice: Choice,
        guessed: &[Arc<SourceFile>],
        variant: Option<&str>,
    ) -> Result<Resolved> {
        let names = self.names(folder, guessed);
        let (files, indexes) = if let Choice::Index(index) = &choice
            && let Some(single) = layout::single_beside(index, &names)
            && is_leftover(folder, guessed, index, single).await?
        {
            let choice = Choice::Files { names: vec![single.into()], passed_over: vec![index.clone()] };
            let (mut files, indexes) = self.take(folder, choice, guessed, variant).await?;
            // The second look would choose by names alone, and take the index for a change.
            files.looks[0].choice = None;
            (files, indexes)
        } else {
            self.take(folder, choice, guessed, variant).await?
        };
        if self.need != Need::Companions {
            let chosen = Chosen { folder, names: &names, guessed, variant, files: &files, index: indexes.first() };
            chosen.check_not_outdated().await?;
        }
        Ok((files, indexes))
    }
}

/// Whether `index` lacks shards, so that `single` is the model. Fails if it has them all, and `single` is not one.
async fn is_leftover(folder: &Folder, guessed: &[Arc<SourceFile>], index: &str, single: &str) -> Result<bool> {
    let shards = read_document(&file(folder, guessed, index).await?, parse_index).await?.shards;
    if shards.iter().any(|shard| shard == single) {
        return Ok(false);
    }
    // Without a listing, a refusal is one of the ways in which a server says that it has no such file.
    let is_absence = |error: &Error| error.kind() == ErrorKind::NotFound || !folder.has_versions();
    for batch in shards.chunks(64) {
        if folder.files(batch).await?.iter().any(|answer| answer.as_ref().is_err_and(is_absence)) {
            return Ok(true);
        }
    }
    Err(layout::two_sets(&folder.to_string(), single, index))
}

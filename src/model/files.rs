//! The files of one version of one model, and the second look that shows whether they still are.

use std::sync::Arc;
use std::time::Duration;

use mega_cache::Key;
use mega_remote::Version;

use super::Need;
use super::folder::Folder;
use super::layout::{self, Choice};
use super::publication::{Publication, check_idle};
use super::source::Place;
use crate::context::Context;
use crate::manifest::JOURNAL;
use crate::runtime::{Task, all};
use crate::transfer::ModelFile;
use crate::{Error, ErrorKind, Result};

pub(super) struct Files {
    pub folder: Place,
    /// Whether the source names a file in `folder`, rather than `folder` itself.
    pub beside: bool,
    /// Whether the shards lie in the folders of components.
    pub is_pipeline: bool,
    pub publication: Publication,
    /// At most one, or in a pipeline one for each component.
    pub indexes: Vec<Arc<ModelFile>>,
    /// Sorted by name.
    pub shards: Vec<Arc<ModelFile>>,
    /// `None` if they were not looked for.
    pub companions: Option<Vec<Arc<ModelFile>>>,
    /// The folders that were looked into, unless the version came from the records.
    pub looks: Vec<Look>,
    /// Reads of headers that began while the index was on its way.
    pub head_start: Vec<Task<()>>,
    /// The question about uploads in parts to its shards, if that began then too.
    pub since_last_part: Option<Task<Result<Option<Duration>>>>,
}

/// What was made of one folder.
pub(super) struct Look {
    pub prefix: String,
    pub listed: bool,
    /// If its shards were chosen by their names alone: the variant, and the names.
    pub choice: Option<(Option<String>, Vec<String>)>,
}

impl Files {
    /// The indexes come last.
    pub fn needed(&self, need: Need) -> Vec<Arc<ModelFile>> {
        let companions = self.companions.iter().flatten().filter(|_| need != Need::Weights);
        let weights = self.shards.iter().chain(&self.indexes).filter(|_| need != Need::Companions);
        companions.chain(weights).cloned().collect()
    }

    /// A version out of the records may have been met without its companions, or have nothing else.
    pub fn can_serve(&self, need: Need) -> bool {
        (need == Need::Weights || self.companions.is_some()) && (need == Need::Companions || !self.shards.is_empty())
    }

    pub fn are_on_disk(&self, need: Need) -> bool {
        self.can_serve(need) && self.needed(need).iter().all(|file| file.is_on_disk())
    }

    /// The folder, with its slash, of the pipeline's component that has the file `name`. Otherwise nothing.
    pub fn component<'a>(&self, name: &'a str) -> &'a str {
        name.find('/').filter(|_| self.is_pipeline).map_or("", |slash| &name[..=slash])
    }

    /// The commit that they are all of, in a store that has commits.
    pub fn commit(&self) -> Option<&str> {
        if let Version::Commit { commit, .. } = &self.shards.first()?.info()?.version { Some(commit) } else { None }
    }

    /// Whether hashes show them to be of one version, so that there is no need to look again.
    pub fn are_bound_together(&self, need: Need) -> bool {
        let is_listed = |file: &Arc<ModelFile>| file.info().is_some() && file.sums().is_some();
        self.commit().is_some() || self.publication.manifest.is_some() && self.needed(need).iter().all(is_listed)
    }

    /// Looks at the source again, and fails if a file has moved on. If it is among the `unfinished`, what has been
    /// fetched of it may be of both versions, and is discarded.
    pub async fn check_unchanged(
        &self,
        context: &Arc<Context>,
        need: Need,
        unfinished: &[Key],
        is_first: bool,
    ) -> Result<()> {
        let (mut root, files) = (Folder::unlisted(context, self.folder.clone()), self.needed(need));
        root.publication = self.publication.clone();
        let open = async |look: &Look| {
            if look.listed { root.below(&look.prefix).list().await } else { Ok(root.below(&look.prefix)) }
        };
        // The journal comes first. Then a commit that the first look fell into has either ended, and changed a file, or
        // is still on record.
        let mut top = open(&self.looks[0]).await?;
        let above = top.above();
        if top.may_have(JOURNAL) || above.is_some() {
            for folder in above.iter().chain([&top]) {
                check_idle(folder).await?;
            }
            top = open(&self.looks[0]).await?;
        }
        if is_first && self.publication.has_missed(&top) {
            return Err(Error::changed(&top.to_string()));
        }
        let home =
            |name: &str| self.looks.iter().map(|look| &look.prefix).filter(|prefix| name.starts_with(*prefix)).max();
        let own = |look: &Look| -> Vec<_> {
            files.iter().filter(|file| home(&file.name) == Some(&look.prefix)).cloned().collect()
        };
        let first = self.looks[0].repeat(top, own(&self.looks[0]), unfinished).await?;
        let repeat = async |look: &Look| look.repeat(open(look).await?, own(look), unfinished).await;
        let others = self.looks[1..].iter().filter(|look| !own(look).is_empty()).map(repeat);
        all(others.collect(), 16).await?.into_iter().chain([first]).collect()
    }
}

impl Look {
    /// A change is the inner error, so that it does not keep other folders' unfinished files from being discarded.
    async fn repeat(&self, folder: Folder, files: Vec<Arc<ModelFile>>, unfinished: &[Key]) -> Result<Result<()>> {
        if let Some((variant, then)) = self.choice.as_ref().filter(|_| folder.has_versions()) {
            let now = layout::choose("", &folder.names(), variant.as_deref());
            if !matches!(now, Ok(Choice::Files { names, .. }) if names == *then) {
                return Ok(Err(Error::changed(&folder.to_string())));
            }
        }
        if let Place::Local(_) = folder.root {
            return Ok(files.iter().try_for_each(|file| file.check_unmoved()));
        }
        let names: Vec<_> = files.iter().map(|file| &file.name[self.prefix.len()..]).collect();
        let mut outcome = Ok(());
        for (then, now) in files.iter().zip(folder.files(&names).await?) {
            match now {
                Ok(now) if is_same_version(then, &now) => {}
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {
                    unfinished.iter().filter(|key| **key == then.key).for_each(|_| then.discard());
                    outcome = outcome.and(Err(Error::changed(&then.label)));
                }
            }
        }
        Ok(outcome)
    }
}

pub(super) fn is_same_version(then: &ModelFile, now: &ModelFile) -> bool {
    match (then.info().map(|info| &info.version), now.info().map(|info| &info.version)) {
        (Some(Version::Unpinned { clue: a, .. }), Some(Version::Unpinned { clue: b, .. })) => {
            a == b && then.size == now.size
        }
        _ => then.key == now.key,
    }
}

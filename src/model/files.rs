//! The files of one version of one model, and the second look that shows whether they still are.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use mega_cache::Key;
use mega_remote::Version;

use super::folder::Folder;
use super::publication::{Publication, check_idle};
use super::source::Place;
use super::{FileChoice, Need};
use crate::base::runtime::{Task, all};
use crate::context::Context;
use crate::format::layout::{self, Choice};
use crate::format::manifest::JOURNAL;
use crate::transfer::SourceFile;
use crate::{Error, ErrorKind, Result};

pub(super) struct Files {
    pub folder: Place,
    /// Whether the source names a file in `folder`, rather than `folder` itself.
    pub beside: bool,
    /// Whether the shards lie in the folders of components.
    pub is_pipeline: bool,
    pub publication: Publication,
    /// At most one, or in a pipeline one for each component.
    pub indexes: Vec<Arc<SourceFile>>,
    /// Sorted by name.
    pub shards: Vec<Arc<SourceFile>>,
    /// All other files that are handed over. `None` if they were not looked for.
    pub companions: Option<Vec<Arc<SourceFile>>>,
    /// Whether there are no shards, and the companions are the model.
    pub is_plain: bool,
    /// The [name](FileChoice::name) of the choice that the companions were taken by.
    pub choice: Option<String>,
    /// The paths that are not handed over, sorted. One that ends in a slash stands for a whole folder.
    pub left_out: Vec<String>,
    /// The listings that the weights were found in, the model's own first, until the companions are.
    pub folders: Vec<Folder>,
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
    /// How many of its names are those of weights, in any format.
    weight_count: usize,
}

impl Files {
    /// The indexes come last.
    pub fn needed(&self, need: Need) -> Vec<Arc<SourceFile>> {
        let companions = self.companions.iter().flatten().filter(|file| match need {
            Need::Weights => false,
            Need::Companions => layout::is_for_config_calls(&file.name, file.size),
            Need::Everything => true,
        });
        let weights = self.shards.iter().chain(&self.indexes).filter(|_| need != Need::Companions);
        companions.chain(weights).cloned().collect()
    }

    /// A version out of the records may have been met without its companions, or have nothing else.
    pub fn can_serve(&self, need: Need) -> bool {
        match need {
            Need::Weights => !self.shards.is_empty(),
            Need::Companions => self.companions.is_some(),
            Need::Everything => self.companions.is_some() && (self.is_plain || !self.shards.is_empty()),
        }
    }

    /// Whether it has all the files that the choice called `wanted` takes.
    pub fn is_chosen_by(&self, wanted: Option<&str>) -> bool {
        self.choice.as_deref() == wanted || self.choice.as_deref() == Some(FileChoice::ALL) && wanted.is_none()
    }

    /// The files that must be of one upload: the shards, and for a folder whatever else may hold weights.
    pub fn parts(&self, need: Need) -> Vec<Arc<SourceFile>> {
        let may_hold_weights = if self.is_plain { layout::is_payload } else { layout::holds_weights };
        let others =
            self.companions.iter().flatten().filter(|file| need != Need::Weights && may_hold_weights(&file.name));
        self.shards.iter().chain(others).cloned().collect()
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
        let first = self.shards.iter().chain(self.companions.iter().flatten()).next()?;
        if let Version::Commit { commit, .. } = &first.info()?.version { Some(commit) } else { None }
    }

    /// Whether hashes show them to be of one version, so that there is no need to look again.
    pub fn are_bound_together(&self, need: Need) -> bool {
        let is_listed = |file: &Arc<SourceFile>| file.info().is_some() && file.sums().is_some();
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
        let by_look = self.by_look(files);
        let own = |look: &Look| by_look.get(&*look.prefix).cloned().unwrap_or_default();
        // Nothing says how many files a plain folder is to have, so one more shows an upload that is under way.
        let counts_weights = self.is_plain && is_first && self.choice.is_none();
        let first = self.looks[0].repeat(top, own(&self.looks[0]), unfinished, counts_weights).await?;
        let repeat = async |look: &Look| look.repeat(open(look).await?, own(look), unfinished, counts_weights).await;
        let others = self.looks[1..].iter().filter(|look| !own(look).is_empty()).map(repeat);
        all(others.collect(), 16).await?.into_iter().chain([first]).collect()
    }

    /// Each of `files`, under the prefix of the nearest folder above it that was looked into.
    fn by_look(&self, files: Vec<Arc<SourceFile>>) -> BTreeMap<&str, Vec<Arc<SourceFile>>> {
        let prefixes: HashSet<_> = self.looks.iter().map(|look| &*look.prefix).collect();
        let mut by_look = BTreeMap::<_, Vec<_>>::new();
        for file in files {
            let home = file.name.rmatch_indices('/').find_map(|(slash, _)| prefixes.get(&file.name[..=slash]).copied());
            by_look.entry(home.unwrap_or_default()).or_default().push(file);
        }
        by_look
    }
}

impl Look {
    pub fn at(folder: &Folder) -> Self {
        let is_weights = |name: &&str| layout::holds_weights(name) && !layout::is_training_leftover(name);
        let weight_count = folder.names().into_iter().filter(is_weights).count();
        Self { prefix: folder.prefix.clone(), listed: folder.has_versions(), choice: None, weight_count }
    }

    /// A change is the inner error, so that it does not keep other folders' unfinished files from being discarded.
    async fn repeat(
        &self,
        folder: Folder,
        files: Vec<Arc<SourceFile>>,
        unfinished: &[Key],
        counts_weights: bool,
    ) -> Result<Result<()>> {
        if counts_weights && self.listed && Self::at(&folder).weight_count > self.weight_count {
            return Ok(Err(Error::changed(&folder.to_string())));
        }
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

pub(super) fn is_same_version(then: &SourceFile, now: &SourceFile) -> bool {
    match (then.info().map(|info| &info.version), now.info().map(|info| &info.version)) {
        (Some(Version::Unpinned { clue: a, .. }), Some(Version::Unpinned { clue: b, .. })) => {
            a == b && then.size == now.size
        }
        _ => then.key == now.key,
    }
}

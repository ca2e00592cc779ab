//! The files of one version of one model, sorted by their roles.

use std::sync::Arc;
use std::time::Duration;

use mega_cache::Key;
use mega_remote::Version;

use super::folder::Folder;
use super::manifest_state::ManifestState;
use super::signature_state::SignatureState;
use super::source::{Address, FileChoice, Need};
use super::written_files::folders_above;
use crate::Result;
use crate::base::runtime::Task;
use crate::file::SourceFile;
use crate::format::layout::{self, CompanionFilter};

/// A request under way for how long ago a multipart upload to one of the shards last got a part.
pub(super) type MultipartQuery = Task<Result<Option<Duration>>>;

pub(crate) struct FileSet {
    pub folder: Address,
    /// The id that users see. It is empty until all files have been found.
    pub version: String,
    /// Whether the source names a file in `folder`, rather than `folder` itself.
    pub is_named_file: bool,
    /// Whether the shards lie in the folders of components, as a diffusers pipeline's do.
    pub is_pipeline: bool,
    /// Whether mega reads no weights here. There are no shards then, and the companions are the model.
    pub is_plain: bool,
    pub manifest: ManifestState,
    pub signature: SignatureState,
    /// At most one, or in a pipeline one for each component.
    pub indexes: Vec<Arc<SourceFile>>,
    /// The weight files, sorted by name.
    pub shards: Vec<Arc<SourceFile>>,
    /// All other files that are handed over, such as the config. `None` if they were not looked for.
    pub companions: Option<Vec<Arc<SourceFile>>>,
    /// The companions that a load of a signed model has found, if they may not be recorded as part of its version.
    pub(super) unrecorded_companions: Option<Vec<Arc<SourceFile>>>,
    /// The [name](FileChoice::name) of the choice that the companions were taken by.
    pub choice: Option<String>,
    /// The paths that are not handed over, sorted. One that ends in a slash stands for a whole folder.
    pub left_out: Vec<String>,
    /// One for each folder that was looked into, the model's own first. Empty for a version from the cache's records.
    pub(super) listings: Vec<ListingSummary>,
    /// Reads of headers that began while the index was on its way. Dropping them would cancel them.
    pub(super) early_reads: Vec<Task<()>>,
    /// Set if that request began while the index was on its way too.
    pub(super) multipart_query: Option<MultipartQuery>,
}

/// What a folder's listing showed, to compare a later listing with.
pub(super) struct ListingSummary {
    /// The folder's path below the model's.
    pub prefix: String,
    pub is_from_store: bool,
    /// Set if the folder's shards were chosen by their names alone, with no index.
    pub chosen: Option<ChosenNames>,
    /// How many of its names are those of weights, in any format.
    pub weight_count: usize,
}

pub(super) struct ChosenNames {
    pub variant: Option<String>,
    pub names: Vec<String>,
}

impl ListingSummary {
    pub fn of(folder: &Folder) -> Self {
        let is_weights = |name: &&str| layout::holds_weights(name) && !layout::is_training_leftover(name);
        let weight_count = folder.names().into_iter().filter(is_weights).count();
        Self { prefix: folder.prefix.clone(), is_from_store: folder.is_listed_by_store(), chosen: None, weight_count }
    }
}

impl FileSet {
    pub(super) fn empty(folder: Address, manifest: ManifestState) -> Self {
        Self {
            folder,
            version: String::new(),
            is_named_file: false,
            is_pipeline: false,
            is_plain: false,
            manifest,
            signature: SignatureState::default(),
            indexes: Vec::new(),
            shards: Vec::new(),
            companions: None,
            unrecorded_companions: None,
            choice: None,
            left_out: Vec::new(),
            listings: Vec::new(),
            early_reads: Vec::new(),
            multipart_query: None,
        }
    }

    /// The files that `need` covers: companions, then shards, then indexes.
    pub fn needed(&self, need: Need) -> Vec<Arc<SourceFile>> {
        let companions = self.companions.iter().flatten();
        let weights = self.shards.iter().chain(&self.indexes);
        match need {
            Need::Weights => weights.cloned().collect(),
            Need::Companions => {
                companions.filter(|file| layout::is_for_config_calls(&file.name, file.size)).cloned().collect()
            }
            Need::Everything => companions.chain(weights).cloned().collect(),
        }
    }

    /// All companions that go with the files for `need`, if they are known.
    pub(super) fn known_companions(&self, need: Need) -> Option<Vec<Arc<SourceFile>>> {
        let mut companions = self.companions.as_ref().or(self.unrecorded_companions.as_ref())?.clone();
        if self.has_other_choice(need) {
            let chosen = self.shards.iter().chain(&self.indexes).map(|file| &*file.name);
            let rule = CompanionFilter::new(chosen, None);
            companions.retain(|file| {
                let is_reached = folders_above(&file.name).all(|folder| rule.takes(&format!("{folder}/"), None));
                is_reached && rule.takes(&file.name, Some(file.size))
            });
        }
        Some(companions)
    }

    /// Whether a load has come upon the record of a prefetch that chose more or fewer files than the default ones.
    pub(super) fn has_other_choice(&self, need: Need) -> bool {
        need == Need::Weights && self.choice.is_some()
    }

    /// Whether the files for `need` are known. A version may have been recorded without companions, or with only those.
    pub(super) fn covers(&self, need: Need) -> bool {
        match need {
            Need::Weights => !self.shards.is_empty(),
            Need::Companions => self.companions.is_some(),
            Need::Everything => self.companions.is_some() && (self.is_plain || !self.shards.is_empty()),
        }
    }

    /// Whether it has all the files that the choice called `wanted` takes.
    pub(super) fn covers_choice(&self, wanted: Option<&str>) -> bool {
        let choice = self.choice.as_deref();
        choice == wanted || (choice == Some(FileChoice::ALL) && wanted.is_none())
    }

    /// The files that must come from one upload: the shards, and unless only those are needed, any other weights.
    pub fn weight_files(&self, need: Need) -> Vec<Arc<SourceFile>> {
        let mut files = self.shards.clone();
        if need != Need::Weights {
            let may_hold_weights = if self.is_plain { layout::is_payload } else { layout::holds_weights };
            files.extend(self.companions.iter().flatten().filter(|file| may_hold_weights(&file.name)).cloned());
        }
        files
    }

    pub fn are_on_disk(&self, need: Need) -> bool {
        self.covers(need) && self.needed(need).iter().all(|file| file.is_on_disk())
    }

    /// The folder, with its slash, of the pipeline's component that has the file `name`. Empty if this is no pipeline.
    pub fn component<'a>(&self, name: &'a str) -> &'a str {
        match name.find('/') {
            Some(slash) if self.is_pipeline => &name[..=slash],
            _ => "",
        }
    }

    /// The hub's commit or the registry's image that the files are of.
    pub(super) fn commit(&self) -> Option<&str> {
        let first = self.shards.iter().chain(self.companions.iter().flatten()).next()?;
        first.info()?.version.commit()
    }

    /// Whether a commit or a manifest shows the files to be of one version, so that no second listing has to.
    pub(super) fn are_tied_by_hashes(&self, need: Need) -> bool {
        let is_in_manifest = |file: &Arc<SourceFile>| file.is_remote() && file.manifest_checksums().is_some();
        self.commit().is_some() || (self.manifest.exists() && self.needed(need).iter().all(is_in_manifest))
    }
}

/// A key that identifies these versions of these files together, whatever their order.
pub(crate) fn version_key(files: &[Arc<SourceFile>]) -> Key {
    let mut parts: Vec<_> = files.iter().map(|file| format!("{} {}", file.key, file.name)).collect();
    parts.sort();
    Key::of(parts)
}

/// Whether two openings of one file gave the same version. Without an ETag, that is judged by its size and its time.
pub(super) fn is_same_version(then: &SourceFile, now: &SourceFile) -> bool {
    match (then.info().map(|info| &info.version), now.info().map(|info| &info.version)) {
        (Some(Version::Unpinned { clue: a, .. }), Some(Version::Unpinned { clue: b, .. })) => {
            a == b && then.size == now.size
        }
        _ => then.key == now.key,
    }
}

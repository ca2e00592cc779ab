//! What is pushed: the chosen files of one version of a model, which is in a local folder, a store or memory.
//!
//! `local`, `remote` and `tensors` choose and open the files. The rest of a push sees only a [`PushSource`] and its
//! [files](FileToPublish), and does not care which of them made them.

mod cache_crcs;
mod chosen;
mod known_checksums;
mod local;
mod remote;
mod tensors;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use self::chosen::ChosenFiles;
pub(super) use self::local::LocalSource;
pub(super) use self::remote::RemoteSource;
use super::encode::EncodedSizes;
use super::file_to_publish::FileToPublish;
use super::options::PushOptions;
use super::plan::{NewFile, PushPlan, SourceSummary};
use super::provenance;
use super::report::Pushed;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::layout;
use crate::format::manifest::{Manifest, Provenance};
use crate::model::OpenModel;
use crate::resolve::{Address, Need, Purpose, check_other_files, manifest_version, open_settled, signature_of};
use crate::{Error, ErrorKind, FileChoice, Result, Source, Tensor};

/// The chosen files of the model that is pushed.
pub(super) struct PushSource {
    /// The files in the order in which they must be written: indexes come last.
    pub files: Vec<FileToPublish>,
    /// The names that are not pushed. A subfolder that was skipped as a whole ends in a slash.
    left_out: BTreeSet<String>,
    names: BTreeSet<String>,
    choice: FileChoice,
    /// The manifest in the source's own folder.
    manifest: Option<Arc<Manifest>>,
    place: Place,
}

/// Where the files are.
enum Place {
    Local(LocalSource),
    Remote(Box<RemoteSource>),
    Memory,
}

impl PushSource {
    /// Opens one version of `source`, for a push to `destination`.
    pub async fn open(
        context: &Arc<Context>,
        source: Source,
        destination: &Address,
        options: &PushOptions,
    ) -> Result<Self> {
        let local_destination = if let Address::Local(path) = destination { Some(path.as_path()) } else { None };
        let (place, chosen) = match source.locate(context).await? {
            Address::Local(path) => {
                let (local, chosen) = if path.is_file() {
                    let (folder, names) = files_named_by(context, source, &path, options).await?;
                    local::open_named(context, folder, names, local_destination, options).await?
                } else {
                    let opened = local::open_folder(context, &path, local_destination, options).await?;
                    check_folder_is_wanted(context, &source).await?;
                    opened
                };
                (Place::Local(local), chosen)
            }
            Address::Remote(address) => {
                let (remote, chosen) = remote::open(context, source, &address, destination, &options.choice).await?;
                (Place::Remote(Box::new(remote)), chosen)
            }
        };
        check_signature(context, &place, &chosen.files).await?;
        Ok(Self::new(place, chosen, options))
    }

    /// Presents `tensors` as safetensors files, along with the `companions` of another version.
    pub async fn of_tensors(
        context: &Arc<Context>,
        tensors: Vec<Tensor>,
        companions: Vec<Arc<SourceFile>>,
        options: &PushOptions,
    ) -> Result<Self> {
        let weights = tensors::as_files(context, tensors).await?;
        let files = all(weights.into_iter().chain(companions).map(FileToPublish::new).collect(), 16).await?;
        Ok(Self::new(Place::Memory, ChosenFiles { files, left_out: BTreeSet::new(), manifest: None }, options))
    }

    fn new(place: Place, chosen: ChosenFiles, options: &PushOptions) -> Self {
        let ChosenFiles { mut files, left_out, manifest } = chosen;
        files.sort_by_key(|file| layout::is_any_index(file.name()));
        let names = files.iter().map(|file| file.name().to_owned()).collect();
        Self { files, left_out, names, choice: options.choice.clone(), manifest, place }
    }

    /// The weight files that mega can read.
    pub fn weights(&self) -> impl Iterator<Item = &FileToPublish> {
        self.files.iter().filter(|file| file.has_header())
    }

    /// The manifest in the source's own folder.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_deref()
    }

    pub fn local(&self) -> Option<&LocalSource> {
        if let Place::Local(local) = &self.place { Some(local) } else { None }
    }

    pub fn remote(&self) -> Option<&RemoteSource> {
        if let Place::Remote(remote) = &self.place { Some(remote) } else { None }
    }

    /// The names of the files that are pushed.
    pub fn names(&self) -> &BTreeSet<String> {
        &self.names
    }

    /// Whether the file `name` is pushed.
    pub fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    /// Takes from `manifest` the checksums of the remote files that it is known to list, so that they need not be read.
    pub fn learn_from(&self, manifest: &Manifest) {
        let by_hash: BTreeMap<_, _> = manifest.files.values().map(|entry| (entry.sha256, entry)).collect();
        for file in self.files.iter().filter(|file| !file.is_hashed()) {
            let name = file.name();
            let earlier_copy = manifest.files.get(name).filter(|entry| {
                file.copy_mark(entry.sha256).is_some_and(|mark| manifest.copied.get(name) == Some(&mark))
            });
            let same_content = file.known_sha256().and_then(|hash| by_hash.get(&hash).copied());
            if let Some(entry) = earlier_copy.or(same_content) {
                file.adopt(entry);
            }
        }
    }

    /// The facts that planning needs, with the hashes that are known so far.
    pub fn summary(&self) -> SourceSummary {
        let summarize = |file: &FileToPublish| {
            let new = NewFile { size: file.size(), sha256: file.known_sha256(), has_header: file.has_header() };
            (file.name().to_owned(), new)
        };
        SourceSummary {
            files: self.files.iter().map(summarize).collect(),
            left_out: self.left_out.clone(),
            choice: self.choice.clone(),
        }
    }

    /// Where the weights came from: what the source's manifest says if it lists them, and otherwise the source itself.
    fn provenance(&self) -> Option<Provenance> {
        let inherited = self.manifest.as_ref().and_then(|manifest| provenance::inherited(manifest, &self.files));
        inherited.or_else(|| self.remote()?.provenance.clone())
    }

    /// Notes in the destination's `new` manifest where its files came from. The files must have been hashed.
    pub fn note_provenance(&self, new: &mut Manifest, old: Option<&Manifest>) {
        if let Some(old) = old {
            provenance::carry_over(old, new);
        }
        provenance::record(new, &self.files, self.provenance());
    }

    /// The result of pushing this by `plan`. `sent` names the files that are written, with the bytes sent for each,
    /// and `encodings` has what was sent beside those.
    pub fn report(
        &self,
        plan: &PushPlan,
        sent: &BTreeMap<&str, u64>,
        encodings: &BTreeMap<String, EncodedSizes>,
        dry_run: bool,
    ) -> Pushed {
        let mut files = plan.report(sent);
        for file in &mut files {
            file.add_encodings(encodings.get(&file.name).copied().unwrap_or_default(), plan.is_patch_only(&file.name));
        }
        files.sort_by(|a, b| a.name.cmp(&b.name));
        let version = self.files.iter().all(FileToPublish::is_hashed).then(|| {
            let entries = FileToPublish::manifest_entries(&self.files);
            manifest_version(&plan.manifest(&entries, None, &BTreeMap::new()).files)
        });
        let left_out = self.left_out.iter().cloned().collect();
        Pushed { dry_run, files, left_out, version, provenance: self.provenance() }
    }

    /// Fails as `changed` unless the files are still known to be of one version. Call this after they have been read.
    pub async fn check_unchanged(&self) -> Result<()> {
        match &self.place {
            Place::Local(_) | Place::Memory => self.files.iter().try_for_each(|file| file.handle.check_unmoved()),
            Place::Remote(remote) => remote.model.revalidate(true).await,
        }
    }

    /// Turns `error` into `changed` if a push to the source explains it.
    pub async fn explain(&self, error: Error) -> Error {
        match &self.place {
            Place::Remote(remote) if error.kind() == ErrorKind::Corrupt => remote.model.explain(error).await,
            _ => error,
        }
    }
}

/// Holds `files` to their model's signature, if the user asks for one. A push takes more files than opening the model
/// has checked.
async fn check_signature(context: &Arc<Context>, place: &Place, files: &[FileToPublish]) -> Result<()> {
    let (folder, state) = match place {
        Place::Local(local) => {
            let folder = Address::Local(local.root.clone());
            let state = signature_of(context, &folder).await?;
            (folder, state)
        }
        Place::Remote(remote) => (remote.model.files().folder.clone(), remote.model.files().signature.clone()),
        Place::Memory => return Ok(()),
    };
    let Some(signature) = state.require(&context.options, &folder, files.iter().map(FileToPublish::name))? else {
        return Ok(());
    };
    check_other_files(context, &signature, &folder, files.iter().map(|file| file.handle.clone()).collect()).await
}

/// For a `source` that is the local weight file or index at `path`: its folder, and the files that a prefetch takes.
async fn files_named_by<'a>(
    context: &Arc<Context>,
    source: Source,
    path: &'a Path,
    options: &PushOptions,
) -> Result<(&'a Path, Vec<String>)> {
    let folder = path.parent().unwrap_or(path);
    let model =
        OpenModel::open(context.clone(), source.for_files(options.choice.clone()), Purpose::LatestFolder).await?;
    Ok((folder, model.needed(Need::Everything).iter().map(|file| file.name.clone()).collect()))
}

/// Deals with the variant and the revision of a `source` that is a local folder, which is pushed as it is.
async fn check_folder_is_wanted(context: &Arc<Context>, source: &Source) -> Result<()> {
    if source.select(Purpose::PushCheck).variant.is_some() {
        context.reporter.warn("variant", "the variant is not used: a local folder is pushed whole, or as --files says");
    }
    if source.wanted_revision().is_some() {
        // This fails unless the folder is at that version.
        open_settled(context, source, Purpose::LatestFolder).await?;
    }
    Ok(())
}

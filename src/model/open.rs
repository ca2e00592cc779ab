//! A model that has been opened: one version of each of its sources, and its tensors by name.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::consistency::index_tensors;
use super::headers::{fetch_if_many_and_small, read_shards, read_shards_by_file};
use super::names::NameIndex;
use super::shard::{Shard, TensorId};
use super::signature::TrustedRoots;
use crate::base::os;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::resolve::{
    FileSet, Need, Purpose, Snapshot, Source, SourceSetRecord, blame_push, joint_version, open_settled,
};
use crate::{Error, ErrorKind, Result, TensorInfo};

pub(crate) struct OpenModel {
    pub context: Arc<Context>,
    /// One for each address of the source. Never empty.
    pub snapshots: Vec<Snapshot>,
    /// Set if there are several snapshots.
    source_set: Option<SourceSetRecord>,
    pub shards: Vec<Shard>,
    by_name: NameIndex,
}

impl OpenModel {
    /// Finds the current version of `source`, and reads the headers of its shards.
    pub async fn open(context: Arc<Context>, source: Source, purpose: Purpose) -> Result<Self> {
        let roots = trusted_roots(&context, &source)?;
        let mut model = Self::resolve(context, &source, purpose).await?;
        if let Err(error) = model.read_headers(purpose, roots.as_ref()).await {
            return Err(model.explain(error).await);
        }
        model.record().await
    }

    /// Finds the current version of the folder `source`, without reading any header. The result has no tensors.
    pub async fn open_without_headers(context: Arc<Context>, source: Source) -> Result<Self> {
        trusted_roots(&context, &source)?;
        Self::resolve(context, &source, Purpose::Sharing).await?.record().await
    }

    /// Finds the current version of the files that are chosen in the folder `source`, and opens each [by
    /// itself](read_shards_by_file). They need not make up a model.
    pub async fn open_files(context: Arc<Context>, source: Source) -> Result<Self> {
        source.only_address()?;
        let roots = trusted_roots(&context, &source)?;
        let mut model = Self::resolve(context, &source, Purpose::Folder).await?;
        if model.files().is_named_file {
            let message = format!("the source names a file in `{}`, and not a folder", model.files().folder);
            return Err(Error::new(ErrorKind::NotFound, message, "name the folder"));
        }
        match read_shards_by_file(&model.context, model.files(), roots.as_ref()).await {
            Ok(shards) => model.shards = shards,
            Err(error) => return Err(model.explain(error).await),
        }
        model.by_name = NameIndex::new(&model.shards)?;
        model.record().await
    }

    /// Opens the cached version of `source` that is most likely still current, if it has one. `context` is
    /// [speculative](Context::speculative).
    pub async fn speculative(context: Arc<Context>, source: Source, purpose: Purpose) -> Option<Self> {
        let snapshot = Snapshot::speculative(&context, source.only_address().ok()?, &source.select(purpose)).await?;
        let mut model = Self::new(context, vec![snapshot], purpose.need());
        model.read_headers(purpose, None).await.ok()?;
        Some(model)
    }

    async fn resolve(context: Arc<Context>, source: &Source, purpose: Purpose) -> Result<Self> {
        os::allow_open_files(4 * source.addresses().len());
        let snapshots = open_settled(&context, source, purpose).await?;
        Ok(Self::new(context, snapshots, purpose.need()))
    }

    fn new(context: Arc<Context>, snapshots: Vec<Snapshot>, need: Need) -> Self {
        let model = Self { context, snapshots, source_set: None, shards: Vec::new(), by_name: NameIndex::default() };
        // Each file is told the model's size, so that the cache evicts nothing for a model that cannot fit.
        let files = model.needed(need);
        let footprint = files.iter().filter(|file| file.is_remote()).map(|file| file.size).sum();
        for file in &files {
            file.footprint.store(footprint, Relaxed);
        }
        model
    }

    async fn read_headers(&mut self, purpose: Purpose, roots: Option<&TrustedRoots>) -> Result<()> {
        if purpose == Purpose::AllTensors {
            fetch_if_many_and_small(&self.snapshots).await?;
            for shard in self.snapshots.iter().flat_map(|snapshot| &snapshot.files.shards) {
                shard.verifier.expect_whole();
            }
        }
        // A folder that is only handed over may hold weights that mega cannot load, unless they must be signed MEGA
        // files.
        let is_lenient = purpose.is_for_files() && !self.needs_mega_signatures();
        self.shards = read_shards(&self.context, &self.snapshots, purpose, is_lenient, roots).await?;
        self.by_name = index_tensors(&self.context, &self.snapshots, &self.shards, is_lenient).await?;
        Ok(())
    }

    /// Records in the cache that this version has been opened.
    async fn record(mut self) -> Result<Self> {
        for snapshot in &self.snapshots {
            snapshot.record().await;
        }
        self.source_set = SourceSetRecord::of(&self.context, &mut self.snapshots)?;
        self.context.reporter.note_version(self.files().folder.to_string(), self.version());
        if self.is_stale() {
            self.context.reporter.note_stale_version();
        }
        self.context.charge_small_files().await;
        Ok(self)
    }

    /// The files of the first source. Most models have only one.
    pub fn files(&self) -> &FileSet {
        &self.snapshots[0].files
    }

    /// The files of all sources that `need` covers.
    pub fn needed(&self, need: Need) -> Vec<Arc<SourceFile>> {
        self.snapshots.iter().flat_map(|snapshot| snapshot.files.needed(need)).collect()
    }

    /// Whether this is a cached version that the store has not confirmed as the latest.
    pub fn is_stale(&self) -> bool {
        self.snapshots.iter().any(Snapshot::is_stale)
    }

    /// Whether weight files must have MEGA signatures: there are trusted roots, and a source has no `model.sig` that
    /// leads to them.
    pub fn needs_mega_signatures(&self) -> bool {
        self.snapshots.iter().any(|snapshot| snapshot.files.signature.needs_mega_signatures(&self.context.options))
    }

    /// The id that users see.
    pub fn version(&self) -> String {
        joint_version(&self.snapshots)
    }

    /// The tensors, shard by shard.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.shards.iter().flat_map(Shard::infos)
    }

    pub fn find(&self, name: &str) -> Result<TensorId> {
        self.by_name.find(&self.shards, name).ok_or_else(|| {
            let message = format!("`{}` has no tensor `{name}`", self.files().folder);
            Error::new(ErrorKind::NotFound, message, "`mega inspect` lists the names")
        })
    }

    pub fn info(&self, id: TensorId) -> &TensorInfo {
        self.shards[id.shard].info(id.tensor)
    }

    /// [Revalidates](Snapshot::revalidate) each snapshot. `fetched` says whether the work before has fetched anything.
    pub async fn revalidate(&self, fetched: bool) -> Result<()> {
        all(self.snapshots.iter().map(|snapshot| snapshot.revalidate(fetched)).collect(), 64).await?;
        if let Some(source_set) = &self.source_set {
            source_set.write(&self.snapshots).await;
        }
        Ok(())
    }

    /// Turns `error` into `changed` if a push explains it. The sources of a list are most likely in one folder, so only
    /// the first is asked about.
    pub async fn explain(&self, error: Error) -> Error {
        blame_push(&self.context, &self.files().folder, &self.files().manifest, error).await
    }
}

/// Checks the arguments that need no request: `source` is not empty, and the trusted roots, if any, can be parsed.
fn trusted_roots(context: &Context, source: &Source) -> Result<Option<TrustedRoots>> {
    if source.addresses().is_empty() {
        return Err(Error::argument("the list of sources is empty", "give a path or a URL"));
    }
    context.options.trusted_roots.as_deref().map(TrustedRoots::parse).transpose()
}

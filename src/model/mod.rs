//! From a source to the files, versions and tensors of one model.

mod ahead;
mod assemble;
mod audit;
mod borrow;
mod cached;
mod checks;
mod choice;
mod company;
mod convert;
mod copy;
mod destination;
mod exchange;
mod export;
mod files;
mod folder;
mod headers;
mod ledger;
pub(crate) mod links;
mod mapped;
pub(crate) mod pass;
mod pattern;
mod pin;
mod prefetch;
mod publication;
mod raw;
mod read;
mod recall;
mod record;
mod request;
mod resolve;
mod settle;
mod shard;
mod signature;
mod source;
mod stream;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use mega_cache::Counts;
use serde_json::{Map, Value};

pub use self::ahead::Chooser;
pub(crate) use self::audit::audit;
pub use self::audit::{Audit, Damage};
pub(crate) use self::cached::{CacheName, catalog_earlier, recall_files};
pub use self::choice::FileChoice;
use self::company::Company;
pub use self::convert::{Compression, ConvertOptions, Converted, Format, ShardMetadata};
pub(crate) use self::destination::local_folder;
pub use self::exchange::Exchange;
use self::folder::Folder;
pub(crate) use self::folder::local_names;
pub use self::mapped::{DeviceView, Location, Mapping};
pub use self::pattern::Pattern;
use self::pin::Pinned;
pub(crate) use self::prefetch::companions;
pub use self::prefetch::{HeldFolder, PrefetchOptions};
pub(crate) use self::publication::{check_local_is_idle, publisher_above};
pub use self::raw::File;
pub(crate) use self::raw::list;
pub use self::read::{Loaded, ReadOptions, Route};
use self::shard::Shard;
pub(crate) use self::shard::{claims_to_be_weights, header_of};
use self::signature::Roots;
pub use self::signature::{Distrust, Signature};
pub(crate) use self::source::Place;
pub use self::source::Source;
pub use self::stream::TensorStream;
use crate::base::runtime::{Task, all, locked};
use crate::context::Context;
use crate::format::TensorLayout;
use crate::transfer::SourceFile;
use crate::{Error, ErrorKind, Result, TensorInfo};

/// Which of a model's files matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Weights,
    Companions,
    Everything,
}

/// One version of a model, whose headers have been read. Every read gives bytes of this version, or fails.
#[derive(Clone)]
pub struct Model(Arc<Inner>);

struct Inner {
    context: Arc<Context>,
    /// One for each source.
    pins: Vec<Pinned>,
    company: Option<Company>,
    shards: Vec<Shard>,
    by_name: HashMap<String, Pick>,
    /// Whether anything has been read, and fetched, for the cache's counters.
    has_read: AtomicBool,
    has_fetched: AtomicBool,
}

/// A tensor, by its place in the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Pick {
    shard: usize,
    tensor: usize,
}

impl Model {
    pub(crate) async fn open(context: Arc<Context>, source: Source, need: Need) -> Result<Self> {
        Self::pin(context, source, need, true).await
    }

    /// All its files, but no tensors.
    async fn without_headers(context: Arc<Context>, source: Source) -> Result<Self> {
        Self::pin(context, source, Need::Everything, false).await
    }

    async fn pin(context: Arc<Context>, source: Source, need: Need, reads_headers: bool) -> Result<Self> {
        let Source { addresses, mut selection } = source;
        if addresses.is_empty() {
            return Err(Error::argument("the list of sources is empty", "give a path or a URL"));
        }
        let roots = context.options.trusted_roots.as_deref().map(Roots::parse).transpose()?;
        crate::base::os::allow_open_files(4 * addresses.len());
        selection.is_in_list = addresses.len() > 1;
        let mut pins = settle::open_settled(&context, &addresses, &selection, need).await?;
        let files: Vec<_> = pins.iter().flat_map(|pin| pin.files.needed(need)).collect();
        let footprint = files.iter().filter(|file| file.info().is_some()).map(|file| file.size).sum();
        files.iter().for_each(|file| file.footprint.store(footprint, Relaxed));
        let to_read = if reads_headers { &pins[..] } else { &[] };
        let (shards, by_name) = match headers::read_shards(&context, to_read, roots.as_ref(), &selection).await {
            Ok(read) => read,
            Err(error) => return Err(explain(&context, &pins, error).await),
        };
        for pin in &pins {
            pin.remember(false).await?;
        }
        let company = Company::of(&context, &mut pins)?;
        if pins.iter().any(|pin| pin.recalled) {
            locked(&context.reads).note_stale();
            context.reporter.note_stale_version();
        }
        context.charge_small_files().await;
        let (has_read, has_fetched) = Default::default();
        Ok(Self(Arc::new(Inner { context, pins, company, shards, by_name, has_read, has_fetched })))
    }

    /// Whether this is a cached version that the store has not confirmed as the latest: it is down, an upload is under
    /// way, or mega is offline.
    pub fn is_stale(&self) -> bool {
        self.0.pins.iter().any(|pin| pin.recalled)
    }

    /// The tensors, file by file. Reading them in this order is fastest.
    pub fn tensors(&self) -> impl Iterator<Item = &TensorInfo> {
        self.0.shards.iter().flat_map(Shard::infos)
    }

    /// The tensor called `name`.
    pub fn tensor(&self, name: &str) -> Result<&TensorInfo> {
        self.pick(name).map(|pick| self.info(pick))
    }

    /// The path or URL of the file that holds the tensor called `name`.
    pub fn file_of(&self, name: &str) -> Result<&str> {
        self.pick(name).map(|pick| &*self.shard(pick).file.label)
    }

    /// The path or URL of each weight file, with the metadata in its header.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &Map<String, Value>)> {
        self.0.shards.iter().map(|shard| (&*shard.file.label, &shard.header.metadata))
    }

    /// The same for each index that the model has.
    pub fn index_metadata(&self) -> impl Iterator<Item = (&str, &Map<String, Value>)> {
        self.0.pins.iter().flat_map(Pinned::indexes).map(|(file, index)| (&*file.label, &index.metadata))
    }

    fn pick(&self, name: &str) -> Result<Pick> {
        self.0.by_name.get(name).copied().ok_or_else(|| {
            let message = format!("`{}` has no tensor `{name}`", self.0.pins[0].files.folder);
            Error::new(ErrorKind::NotFound, message, "`mega inspect` lists the names")
        })
    }

    fn shard(&self, pick: Pick) -> &Shard {
        &self.0.shards[pick.shard]
    }

    fn info(&self, pick: Pick) -> &TensorInfo {
        self.shard(pick).info(pick.tensor)
    }

    fn stored(&self, pick: Pick) -> &TensorLayout {
        &self.shard(pick).header.tensors[pick.tensor]
    }

    /// Starts `work` on this model. If it fails because a push is under way, the error says so.
    fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Task<Result<T>>> {
        let model = self.clone();
        self.0.context.spawn(async move {
            match work.await {
                Err(error) if error.kind() == ErrorKind::Corrupt => {
                    Err(explain(&model.0.context, &model.0.pins, error).await)
                }
                other => other,
            }
        })
    }

    /// The folder of the first source.
    pub(crate) fn folder(&self) -> &Place {
        &self.0.pins[0].files.folder
    }

    /// The first source's files and those of `others` that its folder has, to be read with no part for the cache.
    pub(crate) async fn files_at_source(&self, mut others: BTreeSet<String>) -> Result<Vec<Arc<SourceFile>>> {
        others.extend(self.0.pins[0].files.needed(Need::Everything).iter().map(|file| file.name.clone()));
        let folder = Folder::unlisted(&self.0.context, self.folder().clone()).list().await?.at_source();
        let files = folder.files(&Vec::from_iter(others)).await?.into_iter();
        files.filter(|file| !file.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)).collect()
    }

    /// Fails if a file of the first source has moved on.
    pub(crate) async fn check_unchanged(&self) -> Result<()> {
        self.0.pins[0].files.check_unchanged(&self.0.context, Need::Everything, &[], true).await
    }

    async fn confirm_version(&self, fetched: bool) -> Result<()> {
        let Inner { pins, company, .. } = &*self.0;
        all(pins.iter().map(|pin| pin.confirm(fetched)).collect(), 64).await?;
        if let Some(company) = company {
            company.confirm(pins).await;
        }
        Ok(())
    }

    /// Ends a read: confirms the version, and counts the read.
    async fn confirm(&self, fetched: bool) -> Result<()> {
        self.confirm_version(fetched).await?;
        let Inner { context, pins, has_read, has_fetched, .. } = &*self.0;
        if context.may_repair && pins.iter().any(|pin| matches!(pin.files.folder, Place::Remote(_))) {
            let is_hit = !has_read.swap(true, Relaxed) && !fetched;
            let is_miss = fetched && !has_fetched.swap(true, Relaxed);
            context.update_cache_counters(Counts { hits: is_hit.into(), misses: is_miss.into(), ..Counts::default() });
            context.charge_small_files().await;
        }
        Ok(())
    }
}

/// The sources of a list are most likely in one folder, so the first speaks for all.
async fn explain(context: &Arc<Context>, pins: &[Pinned], error: Error) -> Error {
    pins[0].files.publication.explain(context, &pins[0].files.folder, error).await
}

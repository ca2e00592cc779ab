//! The entry point of the library, and the only place where a whole job is started over.
//!
//! The layers below try once. They retry a request, and fetch a bad block again, but if the model is replaced or its
//! bytes stay wrong, they fail, and [`with_restarts`] decides whether to open it anew.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::base::runtime::locked;
use crate::context::Context;
use crate::model::OpenModel;
use crate::ops::push::Pushable;
use crate::read::{self, ModelReader, ReadLog};
use crate::resolve::{self, Purpose};
use crate::{
    Audit, Backend, Cache, Chooser, ConvertOptions, Converted, Device, Error, ErrorKind, Exchange, File, HeldFolder,
    Loaded, Model, Options, PrefetchOptions, Progress, PushOptions, Pushed, ReadOptions, Result, Source, Stats, Tensor,
    ops,
};

/// Opens, loads and prefetches models. Clones share connections, credentials and statistics.
#[derive(Clone)]
pub struct Loader {
    pub(crate) context: Arc<Context>,
    log: Arc<ReadLog>,
}

impl Loader {
    /// Makes a loader. This touches neither the network nor the cache.
    pub fn new(options: Options) -> Result<Self> {
        Ok(Self { context: Arc::new(Context::new(options)?), log: Arc::default() })
    }

    /// A loader for work beside this one's, which neither can hold up. See [`Context::sibling`].
    #[cfg(feature = "cli")]
    pub(crate) fn sibling(&self) -> Self {
        Self { context: Arc::new(self.context.sibling()), log: Arc::default() }
    }

    /// Starts the drivers for `device` and for a backend that is asked for by name, which the first read does
    /// otherwise.
    pub async fn prepare(&self, device: Device) -> Result<()> {
        let context = self.context.clone();
        self.context.spawn(async move { context.destination(device).await.map(drop) })?.await
    }

    /// Opens the current version of a model, and reads its headers. It is not evicted while it is open.
    pub async fn open(&self, source: impl Into<Source>) -> Result<Model> {
        let source = source.into();
        let attempt = || OpenModel::open(self.context.clone(), source.clone(), Purpose::Tensors);
        let model = self.run_job("open", attempt).await?;
        Ok(Model { reader: ModelReader::new(model, self.log.clone()) })
    }

    /// Opens the current version of any one file, to read ranges of it.
    pub async fn open_file(&self, source: impl Into<Source>) -> Result<File> {
        let source = source.into();
        source.only_address()?;
        let model = self.context.call("open", OpenModel::open(self.context.clone(), source, Purpose::RawFile)).await?;
        Ok(File { reader: ModelReader::new(model, self.log.clone()) })
    }

    /// Opens the current version of the files that are chosen in a folder, which need not make up a model. The tensors
    /// of a safetensors file are named `FILE/TENSOR`. Any other file is one tensor of bytes, named `FILE/`.
    #[doc(hidden)]
    pub async fn open_files(&self, source: Source) -> Result<Model> {
        let model = self.run_job("open", || OpenModel::open_files(self.context.clone(), source.clone())).await?;
        Ok(Model { reader: ModelReader::new(model, self.log.clone()) })
    }

    /// Opens the current version of a model, to share its pieces with other nodes.
    #[doc(hidden)]
    pub async fn exchange(&self, source: impl Into<Source>) -> Result<Exchange> {
        let source = source.into();
        self.run_job("open", || Exchange::open(self.context.clone(), source.clone())).await
    }

    /// The names directly in a folder, with the size of each that is a file.
    pub async fn list(&self, folder: impl Into<Source>) -> Result<Vec<(String, Option<u64>)>> {
        self.context.call("list", resolve::list(self.context.clone(), folder.into())).await
    }

    /// Reads all of a model's tensors. If it is replaced or arrives damaged, starts over once.
    pub async fn load(&self, source: impl Into<Source>, options: ReadOptions) -> Result<Loaded> {
        let all_names = |model: &Model| model.tensors().map(|info| info.name.clone()).collect();
        self.load_with(source, options, all_names, Chooser::All).await
    }

    /// Reads the tensors that `choose` names. If the model is replaced or arrives damaged, starts over once, and calls
    /// `choose` again.
    pub async fn load_chosen(
        &self,
        source: impl Into<Source>,
        options: ReadOptions,
        choose: impl FnMut(&Model) -> Vec<String>,
    ) -> Result<Loaded> {
        self.load_with(source, options, choose, Chooser::Unknown).await
    }

    /// Reads the tensors that `choose` names. The more `chooser` promises of it, the more shortcuts the load can take.
    #[doc(hidden)]
    pub async fn load_with(
        &self,
        source: impl Into<Source>,
        options: ReadOptions,
        choose: impl FnMut(&Model) -> Vec<String>,
        chooser: Chooser,
    ) -> Result<Loaded> {
        let source = source.into();
        self.context.check_process()?;
        if self.context.options.backend == Backend::Gds {
            // cuFile may close standard input as it starts, and no file must be given that descriptor meanwhile.
            self.prepare(options.device).await?;
        }
        // The lock only lets each attempt borrow `choose`. It is never contended.
        let choose = Mutex::new(choose);
        let choose = |model: &Model| locked(&choose)(model);
        with_restarts(|| async {
            // Starting a GPU takes about as long as finding the model, so both go on at once.
            let load = read::load(&self.context, &self.log, &source, options, &choose, chooser);
            let ((), loaded) = tokio::try_join!(self.prepare(options.device), load)?;
            Ok(loaded)
        })
        .await
    }

    /// Brings a model and its companion files onto the disk, and returns a folder that any other tool can read.
    /// If the model is replaced or arrives damaged, starts over once.
    pub async fn prefetch(&self, source: impl Into<Source>, options: PrefetchOptions) -> Result<PathBuf> {
        Ok(self.hold(source, options).await?.path().into())
    }

    /// Prefetches a model as [`Loader::prefetch`] does, and keeps its folder from eviction until the result is dropped.
    pub async fn hold(&self, source: impl Into<Source>, options: PrefetchOptions) -> Result<HeldFolder> {
        if let Some(to) = &options.to {
            ops::destination::local_folder(to)?;
        }
        let source = source.into();
        let attempt = || ops::prefetch::prefetch(self.context.clone(), source.clone(), options.clone());
        self.run_job("prefetch", attempt).await
    }

    /// Brings a model's config and tokenizer files onto the disk, but no weights, and returns their folder.
    pub async fn companions(&self, source: impl Into<Source>) -> Result<PathBuf> {
        let source = source.into();
        self.run_job("companions", || ops::prefetch::prefetch_companions(self.context.clone(), source.clone())).await
    }

    /// Writes a model, with its companion files, into the local `folder` in another format or with other shards. The
    /// memory that this takes does not grow with the model. If the model is replaced or arrives damaged, starts over
    /// once.
    pub async fn convert(
        &self,
        source: impl Into<Source>,
        folder: impl Into<PathBuf>,
        options: ConvertOptions,
    ) -> Result<Converted> {
        let (source, folder) = (source.into(), folder.into());
        let attempt = || {
            let (context, log) = (self.context.clone(), self.log.clone());
            ops::convert::convert(context, log, source.clone(), folder.clone(), options.clone())
        };
        self.run_job("convert", attempt).await
    }

    /// Publishes `source`, which is local or in any store, to `destination`, a folder in a bucket or a local one, with
    /// a manifest. Only what has changed moves, and readers get one whole version throughout. If it fails or is
    /// dropped, the next push carries on.
    pub async fn push(
        &self,
        source: impl Into<Source>,
        destination: impl Into<Source>,
        options: PushOptions,
    ) -> Result<Pushed> {
        let source = Pushable::Source(source.into());
        self.context.call("push", ops::push::push(self.context.clone(), source, destination.into(), options)).await
    }

    /// Publishes `tensors`, wherever they are, as [`push`](Self::push) would their safetensors files, after all earlier
    /// work on their GPUs. The destination's other files stay. A new one gets the config and tokenizer of the base.
    pub async fn push_tensors(
        &self,
        tensors: Vec<Tensor>,
        destination: impl Into<Source>,
        options: PushOptions,
    ) -> Result<Pushed> {
        let source = Pushable::Tensors(tensors);
        self.context.call("push", ops::push::push(self.context.clone(), source, destination.into(), options)).await
    }

    /// Reads a model in a folder or a bucket, and writes its checksums beside it. Returns the manifest's path or URL,
    /// and the names of the files that it lists.
    pub async fn write_manifest(&self, source: impl Into<Source>) -> Result<(String, Vec<String>)> {
        let source = source.into();
        self.run_job("manifest", || ops::push::write_manifest(self.context.clone(), source.clone())).await
    }

    /// Reads a source itself, not the cache's copy, and checks it against its manifest, or else against the checksums
    /// that its files or the hub have. Damage is in the result; see [`Audit::check`].
    pub async fn verify(&self, source: impl Into<Source>) -> Result<Audit> {
        self.context.call("verify", ops::audit::audit(self.context.clone(), source.into())).await
    }

    /// Writes `tensors`, wherever they are, as one safetensors file, after all earlier work on their GPUs. The file
    /// appears whole and synced, or not at all. Returns the backend that wrote it.
    pub async fn save_file(
        &self,
        tensors: impl Into<Arc<[Tensor]>>,
        path: impl Into<PathBuf>,
        metadata: BTreeMap<String, String>,
    ) -> Result<Backend> {
        self.context.call("save", ops::save::save(self.context.clone(), tensors.into(), path.into(), metadata)).await
    }

    /// The cache that this loader uses.
    pub fn cache(&self) -> Cache {
        Cache { context: self.context.clone() }
    }

    /// What this loader has done so far.
    pub fn stats(&self) -> Stats {
        self.context.stats()
    }

    /// Writes a timeline of what this loader has done, which Perfetto opens. It is empty unless [`Options::trace`] is
    /// set.
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = crate::base::os::absolute(path.as_ref())?;
        let write =
            |mut file: BufWriter<_>| self.context.reporter.meters.write_trace(&mut file).and_then(|()| file.flush());
        let written = std::fs::File::create(&path).map(BufWriter::new).and_then(write);
        written.map_err(|error| Error::io("write the trace", path.display(), &error))
    }

    /// How far this loader's work has got.
    pub fn progress(&self) -> Progress {
        self.context.reporter.progress()
    }

    /// The warnings since the last call, such as for a fallback. Each also goes to `tracing`.
    pub fn take_warnings(&self) -> Vec<String> {
        self.context.reporter.take_warnings()
    }

    /// What a call that is under way is waiting for. Each also goes to `tracing`.
    #[doc(hidden)]
    pub fn take_announcements(&self) -> Vec<String> {
        self.context.reporter.take_announcements()
    }

    /// `verified`, `stale` and `routes` for all reads so far, with a revision. `None` if that is the `known` one.
    #[doc(hidden)]
    pub fn read_summary(&self, known: Option<u64>) -> Option<(u64, serde_json::Value)> {
        self.log.summary(self.context.reporter.has_used_stale_version(), known)
    }

    /// The id of the version at which this loader last opened its first source.
    #[doc(hidden)]
    pub fn version(&self) -> Option<String> {
        self.context.reporter.version()
    }

    /// Runs the job called `name` on this crate's threads, [with restarts](with_restarts).
    async fn run_job<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &str,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        with_restarts(|| self.context.call(name, attempt())).await
    }
}

impl Exchange {
    /// Prefetches what is left of `source`, which must still be at this version. A piece that arrived damaged may be
    /// found out only now; the prefetch then starts over, and takes its file from the store.
    pub async fn finish(&self, source: Source, options: PrefetchOptions) -> Result<HeldFolder> {
        let attempt = || self.clone().prefetch_rest(source.clone(), options.clone());
        with_restarts(|| self.context().call("prefetch", attempt())).await
    }
}

/// Calls `attempt` until it succeeds, or fails in a way that the [`RestartBudget`] does not allow for.
async fn with_restarts<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let mut budget = RestartBudget::new();
    loop {
        match attempt().await {
            Err(error) if budget.spend_on(&error) => tracing::info!("starting over: {error}"),
            result => return result,
        }
    }
}

/// How many more times a job may start over, for each of the two causes.
struct RestartBudget {
    /// The model was replaced, or arrived damaged.
    for_source: u8,
    /// Another process removed a file from the cache. Where locks do nothing, each that fills the same file can.
    for_cache: u8,
}

impl RestartBudget {
    fn new() -> Self {
        Self { for_source: 1, for_cache: 4 }
    }

    /// Whether a job that has failed with `error` should start over. If so, the restart is taken from the budget.
    fn spend_on(&mut self, error: &Error) -> bool {
        let left = match error.kind() {
            _ if error.is_final() => return false,
            ErrorKind::Changed | ErrorKind::Corrupt => &mut self.for_source,
            _ if error.is_removed_from_cache() => &mut self.for_cache,
            _ => return false,
        };
        let is_allowed = *left > 0;
        *left = left.saturating_sub(1);
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::block_on;

    /// How many attempts a job gets if each fails with `error`.
    fn attempts(error: Error) -> u32 {
        let count = Cell::new(0);
        let attempt = || async {
            count.set(count.get() + 1);
            Err::<(), _>(error.clone())
        };
        assert_eq!(block_on(with_restarts(attempt)).unwrap_err().kind(), error.kind());
        count.get()
    }

    #[test]
    fn a_job_starts_over_only_where_that_can_help() {
        assert_eq!(attempts(Error::changed("m")), 2);
        assert_eq!(attempts(Error::new(ErrorKind::Corrupt, "damaged", "")), 2);
        assert_eq!(attempts(Error::removed("evicted")), 5);
        assert_eq!(attempts(Error::changed("m").into_final()), 1);
        assert_eq!(attempts(Error::new(ErrorKind::NotFound, "absent", "")), 1);
    }
}

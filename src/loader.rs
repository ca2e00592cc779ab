//! The entry point.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::base::runtime::locked;
use crate::context::Context;
use crate::model::Need;
use crate::{
    Audit, Backend, Cache, Chooser, ConvertOptions, Converted, Device, Error, ErrorKind, Exchange, File, HeldFolder,
    Loaded, Model, Options, PrefetchOptions, Progress, PushOptions, Pushed, ReadOptions, Result, Source, Stats, Tensor,
};

/// Opens, loads and prefetches models. Clones share connections, credentials and statistics.
#[derive(Clone)]
pub struct Loader {
    pub(crate) context: Arc<Context>,
}

impl Loader {
    /// Touches neither the network nor the cache.
    pub fn new(options: Options) -> Result<Self> {
        Ok(Self { context: Arc::new(Context::new(options)?) })
    }

    /// Starts the drivers for `device` and for a backend that is asked for by name, which the first read does otherwise.
    pub async fn prepare(&self, device: Device) -> Result<()> {
        let context = self.context.clone();
        self.context.spawn(async move { context.destination(device).await.map(drop) })?.await
    }

    /// Pins the current version of a model and reads its headers. It is not evicted while it is open.
    pub async fn open(&self, source: impl Into<Source>) -> Result<Model> {
        let source = self.staged(source);
        self.persist("open", || Model::open(self.context.clone(), source.clone(), Need::Weights)).await
    }

    /// Pins the current version of any one file, to read ranges of it.
    pub async fn open_file(&self, source: impl Into<Source>) -> Result<File> {
        self.context.call("open", File::open(self.context.clone(), self.staged(source))).await
    }

    /// Pins the current version of a model, to trade its pieces with other nodes.
    #[doc(hidden)]
    pub async fn exchange(&self, source: impl Into<Source>) -> Result<Exchange> {
        let source = self.staged(source);
        self.persist("open", || Exchange::open(self.context.clone(), source.clone())).await
    }

    /// The names directly in a folder, with the size of each that is a file.
    pub async fn list(&self, folder: impl Into<Source>) -> Result<Vec<(String, Option<u64>)>> {
        self.context.call("list", crate::model::list(self.context.clone(), folder.into())).await
    }

    fn staged(&self, source: impl Into<Source>) -> Source {
        source.into().staged(self.context.options.cache_local)
    }

    /// Reads all of a model's tensors. If it is replaced or arrives damaged, starts over once.
    pub async fn load(&self, source: impl Into<Source>, options: ReadOptions) -> Result<Loaded> {
        self.load_with(source, options, |model| model.tensors().map(|info| info.name.clone()).collect(), Chooser::All)
            .await
    }

    /// The same for the tensors that `choose` names. It is called again after starting over.
    pub async fn load_chosen(
        &self,
        source: impl Into<Source>,
        options: ReadOptions,
        choose: impl FnMut(&Model) -> Vec<String>,
    ) -> Result<Loaded> {
        self.load_with(source, options, choose, Chooser::Unknown).await
    }

    /// The same, faster for what is known of `choose`.
    #[doc(hidden)]
    pub async fn load_with(
        &self,
        source: impl Into<Source>,
        options: ReadOptions,
        mut choose: impl FnMut(&Model) -> Vec<String>,
        chooser: Chooser,
    ) -> Result<Loaded> {
        let (source, mut setbacks) = (self.staged(source), Setbacks::default());
        self.context.check_process()?;
        if self.context.options.backend == Backend::Gds {
            // cuFile may close standard input as it starts, and no file must be given that descriptor meanwhile.
            self.prepare(options.device).await?;
        }
        loop {
            // Starting a GPU takes about as long as finding the model, and a missing one is reported at once.
            let load = Model::load(&self.context, source.clone(), options, &mut choose, chooser);
            let loaded = tokio::try_join!(self.prepare(options.device), load).map(|((), loaded)| loaded);
            if !setbacks.allow_another_try(&loaded) {
                return loaded;
            }
        }
    }

    /// Brings a model and its companion files onto the disk, and returns a folder that any other tool can read.
    /// If the model is replaced or arrives damaged, starts over once.
    pub async fn prefetch(&self, source: impl Into<Source>, options: PrefetchOptions) -> Result<PathBuf> {
        self.hold(source, options).await.map(|folder| folder.path().into())
    }

    /// The same, but the folder is not evicted until the result is dropped.
    pub async fn hold(&self, source: impl Into<Source>, options: PrefetchOptions) -> Result<HeldFolder> {
        options.to.as_deref().map(crate::model::local_folder).transpose()?;
        let source = self.staged(source).needing_latest(options.needs_latest()).for_files(options.choice.clone());
        let attempt = || {
            let (context, source, options) = (self.context.clone(), source.clone(), options.clone());
            async move { Model::open(context, source, Need::Everything).await?.prefetch(options).await }
        };
        self.persist("prefetch", attempt).await
    }

    async fn persist<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &str,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        let mut setbacks = Setbacks::default();
        loop {
            let result = self.context.call(name, attempt()).await;
            if !setbacks.allow_another_try(&result) {
                return result;
            }
        }
    }

    /// Brings a model's config and tokenizer files onto the disk, but no weights, and returns their folder.
    pub async fn companions(&self, source: impl Into<Source>) -> Result<PathBuf> {
        let source = self.staged(source);
        self.persist("companions", || crate::model::companions(self.context.clone(), source.clone())).await
    }

    /// Writes a model, with its companion files, into the local `folder` in another format or with other shards. The
    /// memory that this takes does not grow with the model. If the model is replaced or arrives damaged, starts over once.
    pub async fn convert(
        &self,
        source: impl Into<Source>,
        folder: impl Into<PathBuf>,
        options: ConvertOptions,
    ) -> Result<Converted> {
        let (source, folder) = (source.into().needing_latest(true), folder.into());
        self.persist("convert", || {
            Model::convert(self.context.clone(), source.clone(), folder.clone(), options.clone())
        })
        .await
    }

    /// Publishes the local `folder` to `destination`, a folder in a bucket or a local one, with a manifest. Only what has
    /// changed moves, and readers get one whole version throughout. If it fails or is dropped, the next push carries on.
    pub async fn push(
        &self,
        folder: impl Into<Source>,
        destination: impl Into<Source>,
        options: PushOptions,
    ) -> Result<Pushed> {
        self.context
            .call("push", crate::ops::push::push(self.context.clone(), folder.into(), destination.into(), options))
            .await
    }

    /// Reads a model in a folder or a bucket, and writes its checksums beside it. Returns the manifest's path or URL,
    /// and the names of the files that it lists.
    pub async fn write_manifest(&self, source: impl Into<Source>) -> Result<(String, Vec<String>)> {
        let source = source.into();
        self.persist("manifest", || crate::ops::push::write_manifest(self.context.clone(), source.clone())).await
    }

    /// Reads a source itself, not the cache's copy, and checks it against its manifest, or else against the checksums
    /// that its files or the hub have. Damage is in the result; see [`Audit::check`].
    pub async fn verify(&self, source: impl Into<Source>) -> Result<Audit> {
        self.context.call("verify", crate::model::audit(self.context.clone(), source.into())).await
    }

    /// Writes `tensors`, wherever they are, as one safetensors file, after all earlier work on their GPUs. The file
    /// appears whole and synced, or not at all. Returns the backend that wrote it.
    pub async fn save_file(
        &self,
        tensors: impl Into<Arc<[Tensor]>>,
        path: impl Into<PathBuf>,
        metadata: BTreeMap<String, String>,
    ) -> Result<Backend> {
        self.context
            .call("save", crate::ops::save::save(self.context.clone(), tensors.into(), path.into(), metadata))
            .await
    }

    /// The cache that it uses.
    pub fn cache(&self) -> Cache {
        Cache { context: self.context.clone() }
    }

    /// What this loader has done so far.
    pub fn stats(&self) -> Stats {
        self.context.stats()
    }

    /// Writes a timeline of that, which Perfetto opens. It is empty unless [`Options::trace`] is set.
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = crate::base::os::absolute(path.as_ref())?;
        let write =
            |mut file: BufWriter<_>| self.context.reporter.meters.write_trace(&mut file).and_then(|()| file.flush());
        let written = std::fs::File::create(&path).map(BufWriter::new).and_then(write);
        written.map_err(|error| Error::io("write the trace", path.display(), &error))
    }

    /// How far this loader is.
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
        locked(&self.context.reads).summary(known)
    }
}

/// The failures after which a call has started over.
#[derive(Default)]
struct Setbacks {
    /// The model was replaced, or arrived damaged.
    at_source: u8,
    /// Another process got in the way. Where locks do nothing, each that fills the same file can.
    in_cache: u8,
}

impl Setbacks {
    fn allow_another_try<T>(&mut self, result: &Result<T>) -> bool {
        let Err(error) = result else { return false };
        let (count, most) = match error.kind() {
            _ if error.is_final() => return false,
            ErrorKind::Changed | ErrorKind::Corrupt => (&mut self.at_source, 1),
            _ if error.is_removal() => (&mut self.in_cache, 4),
            _ => return false,
        };
        *count += 1;
        (*count <= most).then(|| tracing::info!("starting over: {error}")).is_some()
    }
}

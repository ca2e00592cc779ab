//! The loader, which holds the settings of one call or one open model, and makes all other objects.

use std::collections::BTreeMap;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use mega_loader::{Chooser, Compression, ConvertOptions, Options, PrefetchOptions, ReadOptions, Source};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

use crate::cache::Cache;
use crate::error::Result;
use crate::file::File;
use crate::folder::Folder;
use crate::fork::ProcessOwned;
use crate::memory::{Allocator, Memory, lend};
use crate::model::Model;
use crate::peer::PeerModel;
use crate::tensor::{Tensor, TensorInfo};
use crate::values::{FileChoice, PushOptions, Report, patterns, report};
use crate::waiting::{wait, wait_and_log};

/// The library's loader, with the options for every read that is made through it.
#[pyclass(frozen, module = "mega_loader._native")]
pub(crate) struct Loader {
    loader: ProcessOwned<mega_loader::Loader>,
    read_options: ReadOptions,
    /// What makes the tensors on a GPU, if a framework does.
    allocator: OnceLock<Allocator>,
    variant: Option<String>,
    revision: Option<String>,
    /// The configuration file's `framework`.
    #[pyo3(get)]
    default_framework: Option<String>,
    /// The configuration file's `debug_log`.
    #[pyo3(get)]
    debug_log: bool,
    /// The configuration file's `use_tqdm_on_load`.
    #[pyo3(get)]
    shows_progress: bool,
    /// Whether there are keys or roots to verify a model's signature with.
    #[pyo3(get)]
    checks_signatures: bool,
    /// The PEM of the keys that a model must be signed by, wherever that was set.
    #[pyo3(get)]
    signed_by: Option<Vec<u8>>,
}

/// How far a loader is with all that it has been asked for.
#[pyclass(frozen, get_all, module = "mega_loader._native")]
pub(crate) struct Progress {
    /// The bytes that have been dealt with.
    done: u64,
    /// The bytes that are known to be needed.
    total: u64,
    /// The kind of work that is under way, such as `reading`.
    phase: String,
}

/// `verified`, `stale` and `routes` for all of a loader's reads so far.
#[pyclass(frozen, get_all, module = "mega_loader._native")]
pub(crate) struct ReadSummary {
    /// Changes when `fields` do.
    revision: u64,
    fields: Py<PyAny>,
}

/// A file or a folder in a listing.
#[pyclass(frozen, get_all, module = "mega_loader._native")]
pub(crate) struct ListEntry {
    name: String,
    /// `None` for a folder.
    size: Option<u64>,
}

impl Loader {
    fn give_allocator(&self, model: &mega_loader::Model) {
        if let Some(allocator) = self.allocator.get() {
            allocator.serve(model);
        }
    }

    fn source(&self, paths: Vec<PathBuf>) -> Source {
        Source::from_iter(paths).narrowed(self.variant.as_deref(), self.revision.as_deref())
    }
}

#[pymethods]
impl Loader {
    /// Each setting that is given is ahead of the environment and the configuration file.
    #[new]
    #[pyo3(signature = (
        *, device, borrow=false, cache_dir=None, offline=None, backend=None, direct_io=None, endpoint_url=None,
        anonymous=false, variant=None, trusted_roots=None, verify=false, cache_limit=None, cache_local=None,
        max_bandwidth=None, requester_pays=None, trace=false, no_stale=None, revision=None, signed_by=None,
        ignores_signed_by=false,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        device: &str,
        borrow: bool,
        cache_dir: Option<PathBuf>,
        offline: Option<bool>,
        backend: Option<&str>,
        direct_io: Option<&str>,
        endpoint_url: Option<String>,
        anonymous: bool,
        variant: Option<String>,
        trusted_roots: Option<Vec<u8>>,
        verify: bool,
        cache_limit: Option<&str>,
        cache_local: Option<bool>,
        max_bandwidth: Option<&str>,
        requester_pays: Option<bool>,
        trace: bool,
        no_stale: Option<bool>,
        revision: Option<String>,
        signed_by: Option<Vec<u8>>,
        ignores_signed_by: bool,
    ) -> Result<Self> {
        let mut options = Options::from_env()?;

        let mut read_options = ReadOptions::default();
        read_options.device = device.parse()?;
        read_options.borrow = borrow;
        read_options.verify = verify;

        if let Some(limit) = cache_limit {
            options.set_cache_limit(limit)?;
        }
        if let Some(rate) = max_bandwidth {
            options.set_max_bandwidth(rate)?;
        }
        if let Some(backend) = backend {
            options.backend = backend.parse()?;
        }
        if let Some(direct_io) = direct_io {
            options.direct_io = direct_io.parse()?;
        }
        options.cache_dir = cache_dir.or(options.cache_dir);
        options.cache_local = cache_local.unwrap_or(options.cache_local);
        options.requester_pays = requester_pays.unwrap_or(options.requester_pays);
        options.offline = offline.unwrap_or(options.offline);
        options.no_stale = no_stale.unwrap_or(options.no_stale);
        options.endpoint_url = endpoint_url;
        options.anonymous |= anonymous;
        options.trusted_roots = trusted_roots;
        options.signed_by = if ignores_signed_by { None } else { signed_by.or(options.signed_by) };
        options.trace = trace;

        let (default_framework, debug_log, shows_progress) = options.for_python();
        let checks_signatures = options.checks_signatures();
        let signed_by = options.signed_by.clone();
        Ok(Self {
            loader: ProcessOwned::new(mega_loader::Loader::new(options)?),
            read_options,
            allocator: OnceLock::new(),
            variant,
            revision,
            default_framework,
            debug_log,
            shows_progress,
            checks_signatures,
            signed_by,
        })
    }

    /// Starts the device, or raises if it is missing.
    fn prepare(&self, py: Python<'_>) -> Result<()> {
        wait(py, self.loader.prepare(self.read_options.device))
    }

    /// Has `allocate` make the GPU tensors of all models that are opened from now on. Only the first call counts.
    fn allocate_with(&self, allocate: Py<PyAny>) {
        self.allocator.get_or_init(|| Allocator(Arc::new(allocate)));
    }

    /// Finds a model's current version, and reads its headers.
    fn open(&self, py: Python<'_>, sources: Vec<PathBuf>) -> Result<Model> {
        let model = wait_and_log(py, &self.loader, self.loader.open(self.source(sources)))?;
        self.give_allocator(&model);
        Ok(Model::new(model, self.read_options))
    }

    /// Finds a model's current version, as pieces to share with peers. Its headers are not read.
    #[pyo3(signature = (source, *, choice))]
    fn open_for_peers(&self, py: Python<'_>, source: PathBuf, choice: FileChoice) -> Result<PeerModel> {
        let source = self.source(vec![source]).for_files(choice.parse()?);
        wait_and_log(py, &self.loader, self.loader.exchange(source)).map(PeerModel::new)
    }

    /// Raises if a prefetch of `source`, which is open as `model`, would refuse it for its headers.
    #[pyo3(signature = (model, source, *, choice))]
    fn check_headers(&self, py: Python<'_>, model: &PeerModel, source: PathBuf, choice: FileChoice) -> Result<()> {
        wait(py, model.model.read_headers(self.source(vec![source]).for_files(choice.parse()?)))
    }

    /// Prefetches what is left of `source`, which must still be at the version of `model`.
    #[pyo3(signature = (model, source, *, choice, pin))]
    fn prefetch_rest(
        &self,
        py: Python<'_>,
        model: &PeerModel,
        source: PathBuf,
        choice: FileChoice,
        pin: bool,
    ) -> Result<Folder> {
        let mut options = PrefetchOptions::default();
        options.choice = choice.parse()?;
        options.pin = pin;
        wait(py, model.model.finish(self.source(vec![source]), options)).map(Folder::released)
    }

    /// Finds the current version of any one file.
    fn open_file(&self, py: Python<'_>, source: PathBuf) -> Result<File> {
        let file = wait(py, self.loader.open_file(self.source(vec![source])))?;
        Ok(File::new(file, self.read_options))
    }

    /// Finds the current version of the files that `choice` takes in the folder `source`. The tensors of a safetensors
    /// file are named `FILE/TENSOR`. Any other file is one tensor of bytes, named `FILE/`.
    #[pyo3(signature = (source, *, choice))]
    fn open_files(&self, py: Python<'_>, source: PathBuf, choice: FileChoice) -> Result<Model> {
        let source = self.source(vec![source]).for_files(choice.parse()?);
        let model = wait_and_log(py, &self.loader, self.loader.open_files(source))?;
        Ok(Model::new(model, self.read_options))
    }

    /// Reads the tensors that `choose` names, when it is given all that the model has. If it raises, nothing is read.
    ///
    /// `chooses_all` promises that it names them all, so that reading can start before it is called.
    #[pyo3(signature = (sources, *, choose, chooses_all))]
    fn load(&self, py: Python<'_>, sources: Vec<PathBuf>, choose: Py<PyAny>, chooses_all: bool) -> Result<Vec<Tensor>> {
        let mut callback = ChooseCallback { function: choose, chooses_all, raised: None };
        let chooser = if chooses_all { Chooser::All } else { Chooser::Unknown };
        let choose = |model: &mega_loader::Model| {
            self.give_allocator(model);
            callback.call(model)
        };
        let load = self.loader.load_with(self.source(sources), self.read_options, choose, chooser);
        let loaded = wait_and_log(py, &self.loader, load);
        // If the load has failed, what the callback objected to may not have been a whole version.
        if let Some(error) = callback.raised
            && (loaded.is_ok() || is_interrupt(py, &error))
        {
            return Err(error.into());
        }
        Ok(loaded?.tensors.into_iter().map(Tensor::new).collect())
    }

    /// Brings a model's folder onto local disk. The result does not keep it from eviction.
    #[pyo3(signature = (source, *, to, force, choice, include, verify, pin))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn prefetch(
        &self,
        py: Python<'_>,
        source: PathBuf,
        to: Option<PathBuf>,
        force: bool,
        choice: FileChoice,
        include: Vec<String>,
        verify: bool,
        pin: bool,
    ) -> Result<Folder> {
        let mut options = PrefetchOptions::default();
        options.include = patterns(&include)?;
        options.choice = choice.parse()?;
        options.to = to;
        options.force = force;
        options.verify = verify;
        options.pin = pin;
        wait_and_log(py, &self.loader, self.loader.hold(self.source(vec![source]), options)).map(Folder::released)
    }

    /// Brings a model's folder into the cache, and keeps it from eviction until the result is released.
    ///
    /// With `with_companions`, a source that is one file comes with the config and tokenizer files beside it. With
    /// `without_shards`, the folder lacks the chosen weights, of which only the headers are fetched.
    /// `is_base` says that it is the base of the caller's adapter, to which the caller's revision does not apply.
    #[pyo3(signature = (source, *, with_companions, without_shards=false, is_base=false))]
    fn hold(
        &self,
        py: Python<'_>,
        source: PathBuf,
        with_companions: bool,
        without_shards: bool,
        is_base: bool,
    ) -> Result<Folder> {
        let mut options = PrefetchOptions::default();
        options.without_shards = without_shards;
        options.verify = self.read_options.verify;
        let revision = self.revision.as_deref().filter(|_| !is_base);
        let source = Source::from(source).narrowed(self.variant.as_deref(), revision);
        let source = if with_companions { source.with_neighbours() } else { source };
        wait_and_log(py, &self.loader, self.loader.hold(source, options)).map(Folder::held)
    }

    /// A local folder with a model's config and tokenizer files, for which no weights are fetched.
    fn companions(&self, py: Python<'_>, source: PathBuf) -> Result<PathBuf> {
        wait_and_log(py, &self.loader, self.loader.companions(self.source(vec![source])))
    }

    /// Publishes a model, and returns the JSON of `mega push`.
    fn push<'py>(&self, py: Python<'py>, folder: PathBuf, to: PathBuf, options: PushOptions) -> Result<Report<'py>> {
        let pushed = wait(py, self.loader.push(self.source(vec![folder]), to, options.parse()?))?;
        report(py, pushed.to_json(self.loader.stats()))
    }

    /// Publishes tensors, and returns the JSON of `mega push`.
    fn push_tensors<'py>(
        &self,
        py: Python<'py>,
        tensors: Vec<Memory>,
        to: PathBuf,
        options: PushOptions,
    ) -> Result<Report<'py>> {
        let options = options.parse()?;
        let pushed = lend(py, tensors, |tensors| self.loader.push_tensors(tensors, to, options))?;
        report(py, pushed.to_json(self.loader.stats()))
    }

    /// Writes a model into `folder` in another format, and returns what was written. Without a `zstd_level`, nothing
    /// is compressed.
    #[pyo3(signature = (
        sources, folder, *, format, basename, shard_size, alignment, metadata, shard_metadata, zstd_level,
        zstd_min_ratio, force,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn convert<'py>(
        &self,
        py: Python<'py>,
        sources: Vec<PathBuf>,
        folder: PathBuf,
        format: &str,
        basename: Option<String>,
        shard_size: &str,
        alignment: u64,
        metadata: &Bound<'py, PyAny>,
        shard_metadata: &str,
        zstd_level: Option<i32>,
        zstd_min_ratio: f64,
        force: bool,
    ) -> Result<Report<'py>> {
        let mut options = ConvertOptions::default();
        options.set_shard_size(shard_size)?;
        options.format = format.parse()?;
        options.shard_metadata = shard_metadata.parse()?;
        options.metadata = pythonize::depythonize(metadata).map_err(PyErr::from)?;
        options.compression = zstd_level.map(|level| Compression { level, min_ratio: zstd_min_ratio });
        options.basename = basename;
        options.alignment = alignment;
        options.force = force;
        let converted = wait_and_log(py, &self.loader, self.loader.convert(self.source(sources), folder, options))?;
        report(py, converted)
    }

    /// Writes `tensors` as one safetensors file.
    #[pyo3(signature = (tensors, path, *, metadata))]
    fn save(
        &self,
        py: Python<'_>,
        tensors: Vec<Memory>,
        path: PathBuf,
        metadata: BTreeMap<String, String>,
    ) -> Result<()> {
        lend(py, tensors, |tensors| async { self.loader.save_file(tensors, path, metadata).await.map(drop) })
    }

    /// What lies directly in the folder `source`.
    fn list(&self, py: Python<'_>, source: PathBuf) -> Result<Vec<ListEntry>> {
        let entries = wait(py, self.loader.list(self.source(vec![source])))?;
        Ok(entries.into_iter().map(|(name, size)| ListEntry { name, size }).collect())
    }

    fn cache(&self) -> Cache {
        Cache::new(self.loader.cache(), self.variant.clone(), self.revision.clone())
    }

    fn progress(&self) -> Progress {
        let progress = self.loader.progress();
        let phase = progress.phase.map_or("reading".into(), |phase| phase.to_string());
        Progress { done: progress.done, total: progress.total, phase }
    }

    /// The warnings since the last call.
    fn take_warnings(&self) -> Vec<String> {
        self.loader.take_warnings()
    }

    /// The `stats` of `mega load --json`.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Report<'py>> {
        report(py, self.loader.stats())
    }

    /// The id of the version at which the first source was last opened.
    fn version(&self) -> Option<String> {
        self.loader.version()
    }

    /// `None` if the summary is still at `known_revision`.
    #[pyo3(signature = (*, known_revision))]
    fn read_summary(&self, py: Python<'_>, known_revision: Option<u64>) -> Result<Option<ReadSummary>> {
        let Some((revision, fields)) = self.loader.read_summary(known_revision) else { return Ok(None) };
        Ok(Some(ReadSummary { revision, fields: report(py, fields)?.unbind() }))
    }

    /// Writes a timeline of the work so far, which is empty unless `trace` was set.
    fn write_trace(&self, py: Python<'_>, path: PathBuf) -> Result<()> {
        Ok(py.detach(|| self.loader.write_trace(path))?)
    }
}

/// The Python function that chooses a load's tensors. The library calls it again each time that the load starts over.
struct ChooseCallback {
    function: Py<PyAny>,
    /// Whether it only objects, and never leaves out. It is then shown one tensor of each dtype and shape.
    chooses_all: bool,
    /// What the last call raised. The library cannot be given it, so it is told to read nothing.
    raised: Option<PyErr>,
}

impl ChooseCallback {
    fn call(&mut self, model: &mega_loader::Model) -> Vec<String> {
        Python::attach(|py| {
            // An ordinary exception objects to one version of the model, while Ctrl-C ends the whole load.
            if self.raised.as_ref().is_some_and(|error| is_interrupt(py, error)) {
                return Vec::new();
            }
            self.raised = None;
            let mut seen = HashSet::new();
            let offered =
                model.tensors().filter(|info| !self.chooses_all || seen.insert((info.dtype.name(), &info.shape)));
            let offered: Vec<_> = offered.map(TensorInfo::from).collect();
            match self.function.call1(py, (offered,)).and_then(|names| names.extract(py)) {
                Ok(_) if self.chooses_all => model.tensors().map(|info| info.name.clone()).collect(),
                Ok(names) => names,
                Err(error) => {
                    self.raised = Some(error);
                    Vec::new()
                }
            }
        })
    }
}

/// Whether `error` is one that `except Exception` lets through, such as `KeyboardInterrupt`.
fn is_interrupt(py: Python<'_>, error: &PyErr) -> bool {
    !error.is_instance_of::<PyException>(py)
}

//! `mega_loader._native`: converts arguments, leaves the interpreter, and calls the library. The API is in Python.

mod cache;
mod exchange;
mod file;
mod tensor;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use mega_loader::{
    Chooser, Compression, ConvertOptions, Cut, Distrust, Error, FileChoice, Options, Pattern, PrefetchOptions,
    PushOptions, ReadOptions, Signature, Source, TensorInfo, TensorStream, block_on_with,
};
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;
use serde_json::{Map, Value, json};

use crate::cache::Cache;
use crate::exchange::Exchange;
use crate::file::{File, Held};
use crate::tensor::{Memory, Tensor};

fn exception(error: Error) -> PyErr {
    Python::attach(|py| {
        let arguments = (error.kind().to_string(), error.to_string(), error.hint());
        let made = py.import("mega_loader._errors").and_then(|errors| errors.call_method1("of_kind", arguments));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

/// What is done now and then during a wait: the caller's progress bar is updated, and signal handlers run.
fn tick(py: Python<'_>) -> PyResult<()> {
    py.check_signals()?;
    py.import("mega_loader._progress")?.call_method0("tick").map(drop)
}

/// Waits for `work` without the GIL. A signal handler that raises, as for Ctrl-C, cancels it.
fn wait<T: Send>(py: Python<'_>, work: impl Future<Output = Result<T, Error>> + Send) -> PyResult<T> {
    py.detach(|| block_on_with(work, || Python::attach(tick)))?.map_err(exception)
}

/// Runs `work` on the caller's own tensors. After a failure or Ctrl-C too, it returns only when no thread can touch
/// them any more, unless another signal says not to wait.
fn lend<F>(
    py: Python<'_>,
    tensors: Vec<Memory>,
    work: impl FnOnce(Vec<mega_loader::Tensor>) -> F + Send,
) -> PyResult<()>
where
    F: Future<Output = Result<(), Error>> + Send,
{
    let (loan, loans) = mpsc::channel();
    let outcome = wait(py, async { work(Memory::borrow_all(tensors, loan)?).await });
    py.detach(move || {
        while loans.recv_timeout(Duration::from_millis(50)) == Err(RecvTimeoutError::Timeout) {
            Python::attach(|py| py.check_signals())?;
        }
        outcome
    })
}

/// A value that a forked child never drops. Its sockets are registered with the parent's poller, which the two share.
struct Unforked<T>(Option<T>, u32);

impl<T> From<T> for Unforked<T> {
    fn from(value: T) -> Self {
        Self(Some(value), std::process::id())
    }
}

impl<T> Deref for Unforked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only `drop` takes the value")
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        if self.1 != std::process::id() {
            std::mem::forget(self.0.take());
        }
    }
}

/// Name, dtype, shape and size.
type Description = (String, &'static str, Vec<u64>, u64);

fn describe(info: &TensorInfo) -> Description {
    (info.name.clone(), info.dtype.name(), info.shape.clone(), info.size)
}

fn patterns(globs: &[String]) -> PyResult<Vec<Pattern>> {
    globs.iter().map(|glob| glob.parse()).collect::<Result<_, _>>().map_err(exception)
}

/// The keywords `all`, `files` and `exclude_files`.
type Choice = (bool, Vec<String>, Vec<String>);

fn file_choice((all, files, exclude_files): Choice) -> PyResult<FileChoice> {
    let mut choice = FileChoice::default();
    choice.all = all;
    choice.files = patterns(&files)?;
    choice.exclude_files = patterns(&exclude_files)?;
    Ok(choice)
}

#[pyclass(frozen, module = "mega_loader._native")]
struct Loader {
    loader: Unforked<mega_loader::Loader>,
    reading: ReadOptions,
    variant: String,
    /// The configuration file's `framework`, `debug_log` and `use_tqdm_on_load`.
    #[pyo3(get)]
    configured: (Option<String>, bool, bool),
}

impl Loader {
    fn source(&self, sources: Vec<PathBuf>) -> Source {
        Source::from_iter(sources).variant(&self.variant)
    }

    /// As [`wait`], for work that opens a model. It logs at once if that has to wait for an upload.
    fn wait_aloud<T: Send>(&self, py: Python<'_>, work: impl Future<Output = Result<T, Error>> + Send) -> PyResult<T> {
        let log_and_tick = |py: Python<'_>| {
            for message in self.loader.take_announcements() {
                let logger = py.import("logging")?.call_method1("getLogger", ("mega_loader",))?;
                logger.call_method1("warning", ("%s", message))?;
            }
            tick(py)
        };
        py.detach(|| block_on_with(work, || Python::attach(log_and_tick)))?.map_err(exception)
    }
}

#[pymethods]
impl Loader {
    #[new]
    #[pyo3(signature = (
        device, borrow, *, cache_dir=None, offline=None, backend=None, direct_io=None, endpoint_url=None, anonymous=false,
        variant=None, trusted_roots=None, verify=false, cache_limit=None, cache_local=None, max_bandwidth=None,
        requester_pays=None, trace=false, no_stale=None,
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
    ) -> PyResult<Self> {
        let make = || {
            let (mut options, mut reading) = (Options::from_env()?, ReadOptions::default());
            (reading.device, reading.borrow, reading.verify) = (device.parse()?, borrow, verify);
            options.cache_dir = cache_dir.or(options.cache_dir);
            cache_limit.map(|limit| options.set_cache_limit(limit)).transpose()?;
            max_bandwidth.map(|rate| options.set_max_bandwidth(rate)).transpose()?;
            options.cache_local = cache_local.unwrap_or(options.cache_local);
            (options.requester_pays, options.trace) = (requester_pays.unwrap_or(options.requester_pays), trace);
            options.offline = offline.unwrap_or(options.offline);
            options.no_stale = no_stale.unwrap_or(options.no_stale);
            options.backend = backend.map_or(Ok(options.backend), str::parse)?;
            options.direct_io = direct_io.map_or(Ok(options.direct_io), str::parse)?;
            (options.endpoint_url, options.anonymous, options.trusted_roots) = (endpoint_url, anonymous, trusted_roots);
            let variant = variant.unwrap_or_default();
            Ok(Self {
                configured: options.for_python(),
                loader: mega_loader::Loader::new(options)?.into(),
                reading,
                variant,
            })
        };
        make().map_err(exception)
    }

    fn prepare(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.loader.prepare(self.reading.device))
    }

    fn open(&self, py: Python<'_>, sources: Vec<PathBuf>) -> PyResult<Model> {
        let model = self.wait_aloud(py, self.loader.open(self.source(sources)))?;
        Ok(Model { model: model.into(), reading: self.reading })
    }

    /// `keep` is called with each tensor's description. If it raises, nothing is read.
    fn load(&self, py: Python<'_>, sources: Vec<PathBuf>, keep: Py<PyAny>, is_all: bool) -> PyResult<Vec<Tensor>> {
        let mut raised: Option<PyErr> = None;
        let choose = |model: &mega_loader::Model| {
            Python::attach(|py| {
                // An objection is to one version, and Ctrl-C to all.
                raised.take_if(|error| error.is_instance_of::<PyException>(py));
                let ask = || keep.call1(py, (Vec::from_iter(model.tensors().map(describe)),))?.extract(py);
                raised.is_none().then(ask).unwrap_or(Ok(Vec::new())).unwrap_or_else(|error| {
                    raised = Some(error);
                    Vec::new()
                })
            })
        };
        let chooser = if is_all { Chooser::All } else { Chooser::Unknown };
        let loaded = self.wait_aloud(py, self.loader.load_with(self.source(sources), self.reading, choose, chooser));
        match raised.filter(|error| loaded.is_ok() || !error.is_instance_of::<PyException>(py)) {
            Some(error) => Err(error),
            None => Ok(loaded?.tensors.into_iter().map(Tensor::new).collect()),
        }
    }

    /// Returns the folder, and what it lacks.
    #[pyo3(signature = (source, *, to, force, choice, include, verify, pin))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn prefetch(
        &self,
        py: Python<'_>,
        source: PathBuf,
        to: Option<PathBuf>,
        force: bool,
        choice: Choice,
        include: Vec<String>,
        verify: bool,
        pin: bool,
    ) -> PyResult<(PathBuf, Vec<String>)> {
        let mut options = PrefetchOptions::default();
        options.include = patterns(&include)?;
        options.choice = file_choice(choice)?;
        (options.to, options.force, options.verify, options.pin) = (to, force, verify, pin);
        let folder = self.wait_aloud(py, self.loader.hold(self.source(vec![source]), options))?;
        Ok((folder.path().into(), folder.left_out().into()))
    }

    #[pyo3(signature = (folder, to, *, base, dry_run, choice, delete, force, follow_links))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn push(
        &self,
        py: Python<'_>,
        folder: PathBuf,
        to: PathBuf,
        base: Option<PathBuf>,
        dry_run: bool,
        choice: Choice,
        delete: bool,
        force: bool,
        follow_links: bool,
    ) -> PyResult<String> {
        let mut options = PushOptions::default();
        options.base = base.map(Into::into);
        options.choice = file_choice(choice)?;
        (options.dry_run, options.delete, options.force, options.follow_links) = (dry_run, delete, force, follow_links);
        Ok(wait(py, self.loader.push(folder, to, options))?.to_json(self.loader.stats()).to_string())
    }

    fn companions(&self, py: Python<'_>, source: PathBuf) -> PyResult<PathBuf> {
        self.wait_aloud(py, self.loader.companions(self.source(vec![source])))
    }

    #[pyo3(signature = (sources, folder, *, format, basename, shard_size, alignment, metadata_json, shard_metadata, compression, force))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn convert(
        &self,
        py: Python<'_>,
        sources: Vec<PathBuf>,
        folder: PathBuf,
        format: &str,
        basename: Option<String>,
        shard_size: &str,
        alignment: u64,
        metadata_json: &str,
        shard_metadata: &str,
        compression: Option<(i32, f64)>,
        force: bool,
    ) -> PyResult<String> {
        let mut options = ConvertOptions::default();
        options.set_shard_size(shard_size).map_err(exception)?;
        options.format = format.parse().map_err(exception)?;
        options.shard_metadata = shard_metadata.parse().map_err(exception)?;
        options.metadata =
            serde_json::from_str(metadata_json).map_err(|error| PyValueError::new_err(error.to_string()))?;
        options.compression = compression.map(|(level, min_ratio)| Compression { level, min_ratio });
        (options.basename, options.alignment, options.force) = (basename, alignment, force);
        let converted = self.wait_aloud(py, self.loader.convert(self.source(sources), folder, options))?;
        serde_json::to_string(&converted).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    fn save(
        &self,
        py: Python<'_>,
        tensors: Vec<Memory>,
        path: PathBuf,
        metadata: BTreeMap<String, String>,
    ) -> PyResult<()> {
        lend(py, tensors, |tensors| async { self.loader.save_file(tensors, path, metadata).await.map(drop) })
    }

    fn hold(&self, py: Python<'_>, source: PathBuf, with_companions: bool) -> PyResult<Held> {
        let mut options = PrefetchOptions::default();
        options.verify = self.reading.verify;
        let source = self.source(vec![source]);
        let source = if with_companions { source.with_neighbours() } else { source };
        self.wait_aloud(py, self.loader.hold(source, options)).map(Into::into)
    }

    fn exchange(&self, py: Python<'_>, source: PathBuf, choice: Choice) -> PyResult<Exchange> {
        let source = self.source(vec![source]).for_files(file_choice(choice)?);
        Ok(Exchange(self.wait_aloud(py, self.loader.exchange(source))?.into()))
    }

    fn open_file(&self, py: Python<'_>, source: PathBuf) -> PyResult<File> {
        Ok(File { file: wait(py, self.loader.open_file(source))?.into(), reading: self.reading })
    }

    fn list(&self, py: Python<'_>, source: PathBuf) -> PyResult<Vec<(String, Option<u64>)>> {
        wait(py, self.loader.list(source))
    }

    fn write_trace(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.loader.write_trace(path)).map_err(exception)
    }

    fn cache(&self) -> Cache {
        Cache { cache: self.loader.cache().into(), variant: self.variant.clone() }
    }

    /// The bytes that are done and those that are needed, and the work that is under way.
    fn progress(&self) -> (u64, u64, String) {
        let progress = self.loader.progress();
        (progress.done, progress.total, progress.phase.map_or("reading".into(), |phase| phase.to_string()))
    }

    fn take_warnings(&self) -> Vec<String> {
        self.loader.take_warnings()
    }

    fn stats_json(&self) -> String {
        json!(self.loader.stats()).to_string()
    }

    fn read_summary_json(&self, known: Option<u64>) -> Option<(u64, String)> {
        self.loader.read_summary(known).map(|(revision, summary)| (revision, summary.to_string()))
    }
}

#[pyclass(frozen, module = "mega_loader._native")]
struct Model {
    model: Unforked<mega_loader::Model>,
    reading: ReadOptions,
}

fn by_file<'a>(files: impl Iterator<Item = (&'a str, &'a Map<String, Value>)>) -> String {
    Value::from_iter(files.map(|(file, metadata)| (file, metadata.clone()))).to_string()
}

#[pymethods]
impl Model {
    fn tensors(&self) -> Vec<Description> {
        self.model.tensors().map(describe).collect()
    }

    fn metadata_json(&self) -> String {
        by_file(self.model.metadata())
    }

    fn index_metadata_json(&self) -> String {
        by_file(self.model.index_metadata())
    }

    fn file_of(&self, name: &str) -> PyResult<&str> {
        self.model.file_of(name).map_err(exception)
    }

    fn verify(&self, py: Python<'_>) -> PyResult<()> {
        wait(py, self.model.verify())
    }

    fn signatures_json(&self, py: Python<'_>, roots: &[u8]) -> PyResult<String> {
        let describe = |((file, _), verdict): (_, Result<Signature, Distrust>)| {
            let (stated, distrust) = (json!(verdict.as_ref().ok()), verdict.err());
            let (risk, reason) = distrust.map_or(("trusted", None), |found| (found.risk, Some(found.reason)));
            let mut row = json!({"file": file, "trusted": reason.is_none(), "risk": risk, "reason": reason});
            for key in ["publisher", "model_id", "created_at", "expires_at"] {
                row[key] = stated[key].clone();
            }
            row
        };
        let verdicts = wait(py, self.model.signatures(roots))?;
        Ok(Value::from_iter(self.model.metadata().zip(verdicts).map(describe)).to_string())
    }

    fn read(&self, py: Python<'_>, name: &str) -> PyResult<Tensor> {
        Ok(Tensor::new(wait(py, self.model.read(&[name], self.reading))?.tensors.remove(0)))
    }

    fn read_all(&self, py: Python<'_>, names: Vec<String>) -> PyResult<Vec<Tensor>> {
        Ok(wait(py, self.model.read(&names, self.reading))?.tensors.into_iter().map(Tensor::new).collect())
    }

    fn exchange(&self) -> Exchange {
        Exchange(self.model.exchange().into())
    }

    fn read_slice(&self, py: Python<'_>, name: &str, cuts: Vec<(u64, u64, u64)>) -> PyResult<Tensor> {
        let cuts: Vec<_> = cuts.into_iter().map(|(start, stop, step)| Cut { start, stop, step }).collect();
        Ok(Tensor::new(wait(py, self.model.read_slice(name, &cuts, self.reading))?.tensors.remove(0)))
    }

    fn read_into(&self, py: Python<'_>, tensors: Vec<Memory>) -> PyResult<()> {
        lend(py, tensors, |tensors| async { self.model.read_into_with(tensors, self.reading).await.map(drop) })
    }

    fn stream(&self, names: Vec<String>) -> PyResult<Stream> {
        Ok(Stream(Mutex::new(self.model.stream(&names, self.reading).map_err(exception)?).into()))
    }
}

#[pyclass(frozen, module = "mega_loader._native")]
struct Stream(Unforked<Mutex<TensorStream>>);

#[pymethods]
impl Stream {
    fn take(&self, py: Python<'_>) -> PyResult<Option<Tensor>> {
        let stream = &mut *self.0.try_lock().map_err(|_| PyValueError::new_err("the iterator is already running"))?;
        Ok(wait(py, async { stream.next().await.transpose() })?.map(Tensor::new))
    }
}

#[pyfunction]
#[allow(unsafe_code)]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    // SAFETY: only `__main__.py` calls this, as the first thing that its process does.
    py.detach(|| unsafe { mega_loader::cli::main(arguments) })
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Cache, Exchange, File, Held, Loader, Model, Stream, Tensor, main};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

//! [`Options`]: its fields, their defaults, and the values that follow from them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use mega_drivers::usrbio;
use mega_remote::S3WriteOptions;

use super::modes::{Backend, DirectIo};
use super::parse::{WANTED_LIMIT, invalid_setting, parse_limit, parse_rate};
use crate::base::os;
use crate::base::text::read_text;
use crate::{Error, GdsOptions, Result};

const MIN_MEMORY_BUDGET: u64 = 8 << 20;
const MAX_DEFAULT_MEMORY_BUDGET: u64 = 512 << 20;

/// The settings that only the configuration file can change.
#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    /// The most threads that read from disk. `None` suits their number to the machine.
    pub max_threads: Option<usize>,
    /// Bytes of page-locked memory that may be on their way to a GPU.
    pub bounce_size: u64,
    /// Whether the threads that feed a GPU run on its NUMA node.
    pub set_numa: bool,
    /// How many batches a stream reads ahead of the one that its caller has.
    pub read_ahead: usize,
    /// How the `3fs` backend works.
    pub usrbio: usrbio::Settings,
    /// A 3FS mount, in addition to those that the system lists.
    pub usrbio_mount: Option<PathBuf>,
    /// For the Python package: whether to draw a progress bar.
    pub show_progress: bool,
    /// For the Python package: whether to print what it does.
    pub debug_log: bool,
    /// For the Python package: the framework whose tensors it returns.
    pub framework: Option<String>,
    /// The configuration file that was read.
    pub file: Option<PathBuf>,
    /// Warnings about the keys in that file that were ignored.
    pub warnings: Vec<String>,
}

/// How a [`Loader`](crate::Loader) works. Start from [`Options::from_env`] or the default, and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The cache's folder. `None` is `mega-loader` in the user's cache folder.
    pub cache_dir: Option<PathBuf>,
    /// The most bytes that the cache may take. `None` leaves a tenth of its disk free.
    pub cache_limit: Option<u64>,
    /// Let users outside the owner and the group of the cache's folder read new files, if that folder lets them.
    pub cache_public: bool,
    /// Open, load and prefetch local sources through the cache, for a slow mount.
    pub cache_local: bool,
    /// The most bytes a second to fetch.
    pub max_bandwidth: Option<u64>,
    /// Use the cache alone.
    pub offline: bool,
    /// Fail, rather than use a cached version that the store has not confirmed as the latest.
    pub no_stale: bool,
    /// How bytes get from local disk into memory.
    pub backend: Backend,
    /// Whether reads bypass the page cache.
    pub direct_io: DirectIo,
    /// The most requests in flight. Below it, their number adapts to the link.
    pub concurrency: Option<usize>,
    /// Bytes of buffers in flight. `None` is an eighth of the memory or cgroup limit, at most 512 MiB.
    pub memory_budget: Option<u64>,
    /// Silence before a request is reissued.
    pub stall_timeout: Duration,
    /// Time without progress before giving up. `None` is 60 s, or 3 s if the endpoint has never taken a connection.
    pub retry_timeout: Option<Duration>,
    /// How long a folder that looks half replaced must stand still before it counts as a version.
    pub settle_time: Duration,
    /// The S3 endpoint, ahead of the one in the AWS settings.
    pub endpoint_url: Option<String>,
    /// Agree to pay for requests, in buckets of S3 or Google whose owners ask for that.
    pub requester_pays: bool,
    /// The encryption and the ACL of what is pushed to S3.
    pub s3: S3WriteOptions,
    /// Keep each operation's times, for [`Loader::write_trace`](crate::Loader::write_trace).
    pub trace: bool,
    /// Send no credentials to any store.
    pub anonymous: bool,
    /// Public keys or root certificates in PEM. If set, a model must have a `model.sig` by one of them, and every file
    /// that is used or handed over must match it.
    pub signed_by: Option<Vec<u8>>,
    /// Certificates in PEM. If set, a model must have a `model.sig` that leads to one of them, or else every weight
    /// file must have a MEGA signature that does.
    pub trusted_roots: Option<Vec<u8>>,
    /// How the `gds` backend works.
    pub gds: GdsOptions,
    pub(crate) tuning: Tuning,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cache_dir: None,
            cache_limit: None,
            cache_public: false,
            cache_local: false,
            max_bandwidth: None,
            offline: false,
            no_stale: false,
            backend: Backend::Auto,
            direct_io: DirectIo::Auto,
            concurrency: None,
            memory_budget: None,
            stall_timeout: Duration::from_secs(10),
            retry_timeout: None,
            settle_time: Duration::from_secs(60),
            endpoint_url: None,
            requester_pays: false,
            s3: S3WriteOptions::default(),
            trace: false,
            anonymous: false,
            signed_by: None,
            trusted_roots: None,
            gds: GdsOptions::default(),
            tuning: Tuning {
                max_threads: None,
                bounce_size: 16 << 20,
                set_numa: true,
                read_ahead: 2,
                usrbio: usrbio::Settings::default(),
                usrbio_mount: None,
                show_progress: true,
                debug_log: false,
                framework: None,
                file: None,
                warnings: Vec::new(),
            },
        }
    }
}

impl Options {
    /// Sets [`Options::cache_limit`] from a size such as `500GB`, or `none`.
    pub fn set_cache_limit(&mut self, text: &str) -> Result<()> {
        let limit = parse_limit(text).ok_or_else(|| invalid_setting("the cache's limit", text, WANTED_LIMIT))?;
        self.cache_limit = Some(limit);
        Ok(())
    }

    /// Sets [`Options::max_bandwidth`] from a rate such as `200MB/s` or `2Gbit/s`.
    pub fn set_max_bandwidth(&mut self, text: &str) -> Result<()> {
        let wanted = "a rate of 1kB/s or more, such as 200MB/s or 2Gbit/s";
        let rate = parse_rate(text).ok_or_else(|| invalid_setting("the bandwidth", text, wanted))?;
        self.max_bandwidth = Some(rate);
        Ok(())
    }

    /// Sets [`Options::signed_by`] from the PEM file at `path`.
    pub fn set_signed_by(&mut self, path: &Path) -> Result<()> {
        // No error may repeat such a value, which could be a private key.
        if path.to_string_lossy().contains("-----BEGIN") {
            let message = "the key to check signatures with is given as text, and not as a file";
            return Err(Error::argument(message, "give the path of a PEM file"));
        }
        let text =
            read_text(&os::absolute(path)?).map_err(|error| Error::io("read the key", path.display(), &error))?;
        let not_pem = |cause| Error::argument(format!("`{}` is not PEM: {cause}", path.display()), "give a PEM file");
        self.signed_by = Some(text.map_err(not_pem)?.into());
        Ok(())
    }

    /// Whether a model's `model.sig` is looked for, because there are keys or roots to verify it with.
    #[doc(hidden)]
    pub fn checks_signatures(&self) -> bool {
        self.signed_by.is_some() || self.trusted_roots.is_some()
    }

    /// The configuration file's `framework`, `debug_log` and `use_tqdm_on_load`, which the Python package acts on.
    #[doc(hidden)]
    pub fn for_python(&self) -> (Option<String>, bool, bool) {
        (self.tuning.framework.clone(), self.tuning.debug_log, self.tuning.show_progress)
    }

    /// The absolute path of the cache's folder: [`Options::cache_dir`] or its default.
    pub(crate) fn resolved_cache_dir(&self) -> Result<PathBuf> {
        if let Some(folder) = &self.cache_dir {
            return os::absolute(folder);
        }
        match os::user_cache_dir() {
            Some(folder) => os::absolute(&folder.join("mega-loader")),
            None => Err(Error::argument("there is no home folder to keep the cache in", "set MEGA_CACHE_DIR")),
        }
    }

    /// The bytes that buffers in flight may take: [`Options::memory_budget`] or its default.
    pub(crate) fn resolved_budget(&self) -> Result<u64> {
        let default = || (os::memory_limit() / 8).clamp(MIN_MEMORY_BUDGET, MAX_DEFAULT_MEMORY_BUDGET);
        let budget = self.memory_budget.unwrap_or_else(default);
        if budget < MIN_MEMORY_BUDGET {
            let message = format!("a memory budget of {budget} bytes is too small");
            return Err(Error::argument(message, "give at least 8MiB"));
        }
        Ok(budget)
    }
}

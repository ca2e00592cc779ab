//! Settings: read once, at the edge, and passed down as a value.

pub(crate) mod file;
mod settings;

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use mega_drivers::usrbio;

pub(crate) use self::settings::{one_of, parse_cache_size, parse_duration, parse_size};
use self::settings::{parse_limit, parse_rate, parse_switch};
use super::os;
use crate::{Error, GdsOptions, Result};

/// Whether reads from local disk bypass the page cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DirectIo {
    /// Bypass it for what is not already in it, where the filesystem allows.
    #[default]
    Auto,
    /// Always bypass it, or fail.
    On,
    /// Always use it.
    Off,
}

impl FromStr for DirectIo {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(Self::Auto);
        }
        let on = parse_switch(text).ok_or_else(|| expected("the direct I/O mode", text, "auto, on or off"))?;
        Ok(if on { Self::On } else { Self::Off })
    }
}

/// How bytes get from local disk into memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The fastest that works.
    #[default]
    Auto,
    /// Threaded reads, each block checked.
    NoGds,
    /// Mappings of the files: as they are for the host, and registered and copied from for a GPU.
    Mmap,
    /// GPUDirect Storage, through cuFile.
    Gds,
    /// Managed memory, or mappings of the files for a GPU that shares the host's memory.
    Unified,
    /// DirectStorage, on Windows.
    DirectStorage,
    /// 3FS's USRBIO.
    ThreeFs,
}

const BACKENDS: [(Backend, &str); 7] = [
    (Backend::Auto, "auto"),
    (Backend::NoGds, "nogds"),
    (Backend::Mmap, "mmap"),
    (Backend::Gds, "gds"),
    (Backend::Unified, "unified"),
    (Backend::DirectStorage, "dstorage"),
    (Backend::ThreeFs, "3fs"),
];
const BACKEND_NAMES: &str = "auto, nogds, gds, mmap, unified, 3fs or dstorage";

impl Backend {
    /// Whether a remote file must be sealed in the cache before this can read it.
    pub(crate) fn needs_whole_files(self) -> bool {
        !matches!(self, Self::Auto | Self::NoGds | Self::Unified)
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        settings::one_of(text, &BACKENDS).ok_or_else(|| expected("the backend", text, BACKEND_NAMES))
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(BACKENDS.iter().find(|(backend, _)| backend == self).map_or("", |(_, name)| name))
    }
}

/// What only the configuration file sets.
#[derive(Clone, Debug)]
pub(crate) struct Tuning {
    /// The most threads that read from disk, unless it is left to the machine.
    pub max_threads: Option<usize>,
    /// Bytes of pinned memory that may be on their way to a GPU.
    pub bounce_size: u64,
    pub set_numa: bool,
    /// Batches that a stream reads while its caller takes the one before them.
    pub read_ahead: usize,
    pub usrbio: usrbio::Settings,
    pub usrbio_mount: Option<PathBuf>,
    pub show_progress: bool,
    pub debug_log: bool,
    pub framework: Option<String>,
    /// The file that was read, and what was odd in it.
    pub file: Option<PathBuf>,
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
    /// Keep each operation's times, for [`Loader::write_trace`](crate::Loader::write_trace).
    pub trace: bool,
    /// Send no credentials to any store.
    pub anonymous: bool,
    /// Certificates in PEM. If set, every weight file must have a MEGA signature that leads to one of them.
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
            trace: false,
            anonymous: false,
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

const SMALLEST_BUDGET: u64 = 8 << 20;

impl Options {
    /// The defaults, overridden by the configuration file and then by the `MEGA_*` variables.
    ///
    /// The file is the one that `MEGATENSORS_CONFIG` names, or else `./megatensors.json` if there is one. The latter
    /// can only tune a load: its other keys, such as `cache_dir` and `offline`, are ignored with a warning.
    pub fn from_env() -> Result<Self> {
        let mut options = Self::default();
        file::apply(&mut options)?;
        settings::apply_variables(&mut options)?;
        Ok(options)
    }

    /// Sets [`Options::cache_limit`] from a size such as `500GB`, or `none`.
    pub fn set_cache_limit(&mut self, text: &str) -> Result<()> {
        let limit = parse_limit(text).ok_or_else(|| expected("the cache's limit", text, settings::LIMIT));
        limit.map(|limit| self.cache_limit = Some(limit))
    }

    /// Sets [`Options::max_bandwidth`] from a rate such as `200MB/s` or `2Gbit/s`.
    pub fn set_max_bandwidth(&mut self, text: &str) -> Result<()> {
        let wanted = "a rate of 1kB/s or more, such as 200MB/s or 2Gbit/s";
        let rate = parse_rate(text).ok_or_else(|| expected("the bandwidth", text, wanted));
        rate.map(|rate| self.max_bandwidth = Some(rate))
    }

    /// The configuration file's `framework`, `debug_log` and `use_tqdm_on_load`, which are the Python package's to act on.
    #[doc(hidden)]
    pub fn for_python(&self) -> (Option<String>, bool, bool) {
        (self.tuning.framework.clone(), self.tuning.debug_log, self.tuning.show_progress)
    }

    pub(crate) fn resolved_cache_dir(&self) -> Result<PathBuf> {
        let default = || Some(os::user_cache_dir()?.join("mega-loader"));
        let homeless = || Error::argument("there is no home folder to keep the cache in", "set MEGA_CACHE_DIR");
        os::absolute(&self.cache_dir.clone().or_else(default).ok_or_else(homeless)?)
    }

    pub(crate) fn resolved_budget(&self) -> Result<u64> {
        let default = || os::memory_limit().map_or(u64::MAX, |limit| limit / 8).clamp(SMALLEST_BUDGET, 512 << 20);
        match self.memory_budget.unwrap_or_else(default) {
            budget @ SMALLEST_BUDGET.. => Ok(budget),
            budget => {
                Err(Error::argument(format!("a memory budget of {budget} bytes is too small"), "give at least 8MiB"))
            }
        }
    }
}

pub(crate) fn expected(setting: &str, text: &str, wanted: &str) -> Error {
    Error::argument(format!("{setting} cannot be `{}`", mega_remote::without_secrets(text)), format!("use {wanted}"))
}

//! Settings: read once, at the edge, and passed down as a value.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::{Error, ErrorKind, Result, os};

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
    /// Copy-on-write mappings of the files.
    Mmap,
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const CHOICES: &str = "auto, nogds or mmap";
        match &*text.trim().to_ascii_lowercase() {
            "auto" => Ok(Self::Auto),
            "nogds" => Ok(Self::NoGds),
            "mmap" => Ok(Self::Mmap),
            name @ ("gds" | "unified" | "dstorage" | "3fs") => Err(Error::new(
                ErrorKind::Unsupported,
                format!("this build has no `{name}` backend"),
                format!("use {CHOICES}"),
            )),
            _ => Err(expected("the backend", text, CHOICES)),
        }
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::NoGds => "nogds",
            Self::Mmap => "mmap",
        })
    }
}

/// How a [`Loader`](crate::Loader) works. Start from [`Options::from_env`] or the default, and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The cache's folder. `None` is `mega-loader` in the user's cache folder.
    pub cache_dir: Option<PathBuf>,
    /// Use the cache alone.
    pub offline: bool,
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
    /// The S3 endpoint, ahead of the one in the AWS settings.
    pub endpoint_url: Option<String>,
    /// Send no credentials to S3 or the hub.
    pub anonymous: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            cache_dir: None,
            offline: false,
            backend: Backend::Auto,
            direct_io: DirectIo::Auto,
            concurrency: None,
            memory_budget: None,
            stall_timeout: Duration::from_secs(10),
            retry_timeout: None,
            endpoint_url: None,
            anonymous: false,
        }
    }
}

const SMALLEST_BUDGET: u64 = 8 << 20;

impl Options {
    /// The defaults, overridden by the `MEGA_*` variables. A blank variable counts as unset.
    pub fn from_env() -> Result<Self> {
        const SPAN: &str = "a time above zero, such as 30, 30s or 2m";
        let defaults = Self::default();
        let count = |text: &str| text.parse().ok().filter(|count| *count > 0);
        let backend = variable("MEGA_BACKEND", "auto, nogds or mmap", |text| {
            Some(text.parse())
                .filter(|parsed: &Result<_>| !matches!(parsed, Err(e) if e.kind() == ErrorKind::InvalidArgument))
        });
        Ok(Self {
            cache_dir: std::env::var_os("MEGA_CACHE_DIR").filter(|path| !path.is_empty()).map(Into::into),
            offline: variable("MEGA_OFFLINE", "1 or 0", parse_switch)?.unwrap_or_default(),
            backend: backend?.transpose()?.unwrap_or_default(),
            direct_io: variable("MEGA_DIRECT_IO", "auto, on or off", |text| text.parse().ok())?.unwrap_or_default(),
            concurrency: variable("MEGA_CONCURRENCY", "a whole number above zero", count)?,
            memory_budget: variable("MEGA_MEMORY_BUDGET", "a size such as 256MiB or 1.5g", parse_size)?,
            stall_timeout: variable("MEGA_STALL_TIMEOUT", SPAN, parse_duration)?.unwrap_or(defaults.stall_timeout),
            retry_timeout: variable("MEGA_RETRY_TIMEOUT", SPAN, parse_duration)?,
            ..defaults
        })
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

fn variable<T>(name: &str, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        text => parse(text).map(Some).ok_or_else(|| expected(name, text, wanted)),
    }
}

fn expected(setting: &str, text: &str, wanted: &str) -> Error {
    Error::argument(format!("{setting} cannot be `{text}`"), format!("use {wanted}"))
}

fn parse_switch(text: &str) -> Option<bool> {
    match &*text.trim().to_ascii_lowercase() {
        "1" | "on" | "true" | "yes" | "y" => Some(true),
        "0" | "off" | "false" | "no" | "n" => Some(false),
        _ => None,
    }
}

fn parse_size(text: &str) -> Option<u64> {
    text.parse::<bytesize::ByteSize>().ok().map(|size| size.as_u64())
}

/// A bare number is seconds. Anything over a year counts as a year, which keeps deadlines from overflowing.
fn parse_duration(text: &str) -> Option<Duration> {
    let span = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(&text.to_lowercase()).ok(),
    };
    span.filter(|span| !span.is_zero()).map(|span| span.min(Duration::from_secs(365 * 86_400)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for (text, bytes) in
            [("500GB", 500_000_000_000), ("1.5 GiB", 3 << 29), ("20g", 20_000_000_000), ("64Mi", 64 << 20)]
        {
            assert_eq!(parse_size(text), Some(bytes), "{text}");
        }
        for bad in ["1,5GB", "-1g", "lots", "1 GB free"] {
            assert_eq!(parse_size(bad), None, "{bad}");
        }
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        for (text, millis) in
            [("10", 10_000), ("0.5", 500), ("10 s", 10_000), ("1.5s", 1500), ("2M", 120_000), ("250ms", 250)]
        {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for bad in ["0", "-1", "nan", "inf", "1,5", "soon"] {
            assert_eq!(parse_duration(bad), None, "{bad}");
        }
    }
}

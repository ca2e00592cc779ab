//! The settings that choose how bytes are read from local disk, and their names.

use std::str::FromStr;

use super::parse::{invalid_setting, one_of, parse_switch};
use crate::{Error, Result};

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
        let on = parse_switch(text).ok_or_else(|| invalid_setting("the direct I/O mode", text, "auto, on or off"))?;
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
    /// Memory mappings of the files. For a GPU, they are registered with its driver and copied from.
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
/// The names of the backends, for a hint.
pub(super) const BACKEND_NAMES: &str = "auto, nogds, gds, mmap, unified, 3fs or dstorage";

impl Backend {
    /// Whether a remote file must be complete and sealed in the cache before this backend can read it.
    pub(crate) fn needs_whole_files(self) -> bool {
        !matches!(self, Self::Auto | Self::NoGds | Self::Unified)
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        one_of(text, &BACKENDS).ok_or_else(|| invalid_setting("the backend", text, BACKEND_NAMES))
    }
}

impl std::fmt::Display for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(BACKENDS.iter().find(|(backend, _)| backend == self).map_or("", |(_, name)| name))
    }
}

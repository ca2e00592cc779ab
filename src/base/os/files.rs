//! Paths and local files.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// `$XDG_CACHE_HOME` if it is an absolute path, or else `~/.cache`.
pub(crate) fn user_cache_dir() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    named.or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

/// Makes `path` absolute. It expands a leading `~`, since no shell has done that for a service file or for Python.
pub(crate) fn absolute(path: &Path) -> Result<PathBuf> {
    let expanded = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    std::path::absolute(expanded.as_deref().unwrap_or(path)).map_err(|error| Error::io("find", path.display(), &error))
}

/// A file's inode, size and modification time, as text that changes when the file is written to or replaced.
pub(crate) fn stamp(meta: &Metadata) -> String {
    format!("{} {} {}.{:09}", meta.ino(), meta.len(), meta.mtime(), meta.mtime_nsec())
}

/// Reads at `offset` with one call, which may return fewer bytes than fit.
pub(crate) fn read_at(file: &File, into: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(into, offset)
}

/// Writes all of `bytes` at `offset`.
pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Creates the folders above `path`.
pub(crate) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// A second descriptor of `file` that bypasses the page cache. It works for a file that was renamed or deleted.
pub(crate) fn reopen_direct(file: &File, write: bool) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    File::options().read(true).write(write).custom_flags(libc::O_DIRECT).open(path)
}

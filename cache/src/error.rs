//! The cache's one error: a filesystem call that failed, with its action and its path.

use std::io;
use std::path::{Path, PathBuf};

/// A filesystem call that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} `{}`: {source}", path.display())]
pub struct Error {
    action: &'static str,
    path: PathBuf,
    /// The operating system's error.
    pub source: io::Error,
}

impl Error {
    /// Whether the file or folder is missing, as it is after another process has removed it.
    pub fn is_gone(&self) -> bool {
        self.source.kind() == io::ErrorKind::NotFound
    }

    /// Whether the disk or a quota is full.
    pub fn is_full(&self) -> bool {
        matches!(self.source.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    }
}

/// The result of a cache operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Turns an I/O error into an [`Error`].
pub(crate) trait At<T> {
    /// Names what was being done, such as "write", and to which path.
    fn at(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T> {
        self.map_err(|source| Error { action, path: path.to_owned(), source })
    }
}

//! A file on a local filesystem, which is read where it is.
//!
//! Its version is its stamp, taken from its metadata when it was first opened. Nothing stops others from writing to it,
//! so readers compare the stamp again when they are done.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind::NotFound};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::UNIX_EPOCH;

use mega_cache::{Pooled, Presence};

use crate::backend::nogds::Reader;
use crate::base::os;
use crate::context::Context;
use crate::{Error, ErrorKind, Result};

/// One version of a local file.
pub(crate) struct LocalFile {
    pub(super) path: PathBuf,
    pub(super) size: u64,
    pub(super) stamp: String,
    /// The descriptor pool may close it between reads.
    file: Pooled<File>,
    pub reader: Reader,
    /// Set once it is part of an open model.
    pub(super) presence: OnceLock<Arc<Presence>>,
}

impl LocalFile {
    pub(super) fn open(context: &Context, path: PathBuf) -> Result<Self> {
        let failed = |error| Error::io("open", path.display(), &error);
        // Opening a pipe would wait for its writer.
        if !fs::metadata(&path).map_err(failed)?.is_file() {
            let message = format!("`{}` is not an ordinary file", path.display());
            let hint = "name a weight file, an index, or the folder that holds them";
            return Err(Error::new(ErrorKind::InvalidFormat, message, hint));
        }
        let file = Pooled::new(context.cache.descriptors(), 1);
        let metadata = file.get(|| File::open(&path)).and_then(|file| file.metadata()).map_err(failed)?;
        Ok(Self {
            path,
            size: metadata.len(),
            stamp: os::stamp(&metadata),
            file,
            reader: context.file_reader(),
            presence: OnceLock::new(),
        })
    }

    /// Another handle to this version of the file. It is opened on first use.
    pub(super) fn same_version(&self, context: &Context) -> Self {
        Self {
            path: self.path.clone(),
            size: self.size,
            stamp: self.stamp.clone(),
            file: Pooled::new(context.cache.descriptors(), 1),
            reader: context.file_reader(),
            presence: OnceLock::new(),
        }
    }

    /// The open file. If the pool has closed it, it is opened again, which fails unless the path leads to the same
    /// version.
    pub fn file(&self) -> Result<Arc<File>> {
        let reopen = || {
            let file = File::open(&self.path)?;
            if os::stamp(&file.metadata()?) == self.stamp { Ok(file) } else { Err(io::Error::from(NotFound)) }
        };
        self.file.get(reopen).map_err(|error| match error.kind() {
            NotFound => self.changed(),
            _ => Error::io("open", self.path.display(), &error),
        })
    }

    /// When it was written, in seconds since 1970. `None` if its time says nothing about its version: for a link, as in
    /// a hub snapshot, or a read-only file, as in a prefetched folder.
    pub(super) fn modified(&self) -> Option<u64> {
        let metadata = fs::symlink_metadata(&self.path).ok()?;
        let since_1970 = metadata.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
        (metadata.is_file() && !metadata.permissions().readonly()).then_some(since_1970.as_secs())
    }

    /// Fails if the file has been written to since it was opened.
    pub(super) fn check_unwritten(&self) -> Result<()> {
        if self.has_stamp(self.file()?.metadata()) { Ok(()) } else { Err(self.changed()) }
    }

    /// Fails if the file has been written to since it was opened, or if its path leads to another file.
    pub(super) fn check_unmoved(&self) -> Result<()> {
        if self.is_at(&self.path) { Ok(()) } else { Err(self.changed()) }
    }

    /// Whether `path` leads to this version of this file.
    pub(super) fn is_at(&self, path: &Path) -> bool {
        self.has_stamp(fs::metadata(path))
    }

    fn has_stamp(&self, metadata: io::Result<Metadata>) -> bool {
        metadata.is_ok_and(|metadata| os::stamp(&metadata) == self.stamp)
    }

    fn changed(&self) -> Error {
        Error::changed(&self.path.display().to_string())
    }
}

//! A file that is about to be listed in a manifest, and its checksums.
//!
//! Hashing reads the whole file, so it happens at most once, and as late as possible: a first push to a bucket hashes
//! its files while it sends them.

use std::sync::Arc;

use mega_remote::ObjectInfo;
use tokio::sync::OnceCell;

use crate::base::os;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::manifest::{Entries, FileChecksums, Manifest, Sha};
use crate::format::{Header, layout, refuse_lfs_pointer};
use crate::ops::describe::{FileHashes, hash_file};
use crate::ops::weight_files::{claims_to_be_weights, header_of};
use crate::transfer::files_at_once;
use crate::{ErrorKind, Phase, Result};

/// The largest size that Git LFS allows for a pointer file.
const LARGEST_POINTER: u64 = 1024;

/// A file whose header has been read, and which may have been hashed.
pub(crate) struct FileToPublish {
    pub(super) handle: Arc<SourceFile>,
    /// The parsed header, if this is a weight file that mega can read.
    pub(super) header: Option<Arc<Header>>,
    hashes: OnceCell<FileHashes>,
}

/// The ETag of an object, if its store gave one.
pub(super) fn etag_of(info: &ObjectInfo) -> Option<String> {
    info.version.tag().map(Into::into)
}

impl FileToPublish {
    /// Reads the header of `file`. A broken weight file or a Git LFS pointer is an error. A file that merely has a
    /// weight file's extension is accepted as an ordinary file.
    pub async fn new(file: Arc<SourceFile>) -> Result<Self> {
        // Reading the header detects a pointer, but only the formats that mega can load have their header read.
        if layout::foreign_format(&file.name).is_some() && (1..=LARGEST_POINTER).contains(&file.size) {
            refuse_lfs_pointer(&file.read_at_source(0..file.size).await?, &file.label)?;
        }
        let header = match header_of(&file).await {
            Err(error) if error.is_lfs_pointer() => return Err(error),
            Err(error) if matches!(error.kind(), ErrorKind::InvalidFormat | ErrorKind::Unsupported) => None,
            Err(error) if error.kind() == ErrorKind::Corrupt && !claims_to_be_weights(&file).await? => None,
            header => header?,
        };
        Ok(Self { handle: file, header, hashes: OnceCell::new() })
    }

    /// The path below the model's folder.
    pub(super) fn name(&self) -> &str {
        &self.handle.name
    }

    pub(super) fn size(&self) -> u64 {
        self.handle.size
    }

    /// The file's hashes. Panics unless [`FileToPublish::hash_all`] has run.
    pub(super) fn hashes(&self) -> &FileHashes {
        self.hashes.get().expect("the files have been hashed")
    }

    /// The SHA-256 of the whole file. Panics unless [`FileToPublish::hash_all`] has run.
    pub(super) fn sha256(&self) -> Sha {
        self.hashes().checksums.sha256
    }

    pub(super) fn is_hashed(&self) -> bool {
        self.hashes.initialized()
    }

    /// The manifest entries of hashed `files`. Those that are in a bucket already keep their ETags.
    pub(super) fn manifest_entries(files: &[Self]) -> Entries {
        let entry = |file: &Self| {
            let etag = file.handle.info().and_then(etag_of);
            (file.name().into(), Arc::new(FileChecksums { etag, ..file.hashes().checksums.clone() }))
        };
        files.iter().map(entry).collect()
    }

    /// The manifest of hashed `files`. `location` is the folder in a bucket that they are in, if any.
    pub fn manifest(files: &[Self], location: Option<String>) -> Manifest {
        Manifest::new(location, Self::manifest_entries(files))
    }

    /// Hashes `files` and reports that as the "hashing" phase. Does nothing if all have been hashed.
    pub(super) async fn hash_in_phase(context: &Context, files: &[Self]) -> Result<()> {
        if files.iter().all(Self::is_hashed) {
            return Ok(());
        }
        context.reporter.begin_phase(Phase::Hashing);
        Self::hash_all(context, files, true).await
    }

    /// Hashes those of `files` that have not been hashed yet.
    pub async fn hash_all(context: &Context, files: &[Self], report_progress: bool) -> Result<()> {
        let unhashed: Vec<_> = files.iter().filter(|file| !file.is_hashed()).collect();
        let total = if report_progress { unhashed.iter().map(|file| file.size()).sum() } else { 0 };
        context.reporter.add_total(total);
        let hash = async |file: &Self| {
            file.hashes
                .get_or_try_init(|| hash_file(&file.handle, file.header.clone(), report_progress))
                .await
                .map(drop)
        };
        // A local file needs a quarter of the buffers that a remote one does, so four times as many fit in the budget.
        let is_local = files.iter().all(|file| file.handle.is_local());
        let at_once = if is_local { (4 * files_at_once(context)).min(os::cores()) } else { files_at_once(context) };
        all(unhashed.into_iter().map(hash).collect(), at_once).await.map(drop)
    }
}

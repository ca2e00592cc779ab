//! A file that is about to be listed in a manifest, and its checksums.
//!
//! Hashing reads the whole file, so it happens at most once, and as late as possible: mostly while the file is sent. A
//! remote file is not hashed at all if some manifest is known to list it.

use std::sync::Arc;

use mega_remote::ObjectInfo;
use tokio::sync::OnceCell;

use crate::base::os;
use crate::base::runtime::all;
use crate::context::Context;
use crate::file::SourceFile;
use crate::format::manifest::{Entries, FileChecksums, Hash, Manifest, Sha};
use crate::format::{Header, layout, refuse_lfs_pointer};
use crate::ops::describe::{FileHashes, hash_file};
use crate::ops::weight_files::{claims_to_be_weights, header_of};
use crate::transfer::files_at_once;
use crate::{ErrorKind, Phase, Result};

/// The largest size that Git LFS allows for a pointer file.
const LARGEST_POINTER: u64 = 1024;

/// A local or remote file that is fit to publish as far as its header shows, and which may have been hashed.
pub(crate) struct FileToPublish {
    pub(super) handle: Arc<SourceFile>,
    /// The parsed header, if this is a weight file that mega can read, and its own manifest does not list it.
    pub(super) header: Option<Arc<Header>>,
    hashes: OnceCell<FileHashes>,
}

/// The ETag of an object, if its store gave one.
pub(super) fn etag_of(info: &ObjectInfo) -> Option<String> {
    info.version.tag().map(Into::into)
}

/// The hashes of the file that has the manifest's `entry`.
fn hashes_in(entry: &FileChecksums) -> FileHashes {
    FileHashes { checksums: FileChecksums { etag: None, ..entry.clone() }, block_crcs: Vec::new() }
}

impl FileToPublish {
    /// Reads the header of `file`. A broken weight file or a Git LFS pointer is an error. A file that merely has a
    /// weight file's extension is accepted as an ordinary file.
    pub async fn new(file: Arc<SourceFile>) -> Result<Self> {
        file.check_not_rejected()?;
        if let Some(listed) = file.manifest_checksums() {
            let hashes = OnceCell::new_with(Some(hashes_in(listed)));
            return Ok(Self { handle: file, header: None, hashes });
        }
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

    /// Whether this is a weight file that mega can read.
    pub(super) fn has_header(&self) -> bool {
        self.header.is_some() || self.handle.manifest_checksums().is_some_and(|listed| !listed.header.is_empty())
    }

    pub(super) fn is_hashed(&self) -> bool {
        self.hashes.initialized()
    }

    /// The file's hashes. Panics unless it [is hashed](Self::is_hashed).
    pub(super) fn hashes(&self) -> &FileHashes {
        self.hashes.get().expect("the file has been hashed")
    }

    /// The file's entry for a manifest. Panics unless it [is hashed](Self::is_hashed).
    pub(super) fn checksums(&self) -> &FileChecksums {
        &self.hashes().checksums
    }

    /// The SHA-256 of the whole file. Panics unless it [is hashed](Self::is_hashed).
    pub(super) fn sha256(&self) -> Sha {
        self.checksums().sha256
    }

    /// The SHA-256 of the whole file, if it is hashed or the hub or a registry publishes that.
    pub(super) fn known_sha256(&self) -> Option<Sha> {
        if self.is_hashed() {
            return Some(self.sha256());
        }
        hex::decode(self.handle.info()?.version.sha256()?).ok()?.try_into().ok().map(Hash)
    }

    /// Records the result of reading the file. Only the first call counts.
    pub(super) fn set_hashes(&self, hashes: FileHashes) {
        let _ = self.hashes.set(hashes);
    }

    /// Takes the hashes from a manifest's `entry` for the same bytes, unless that took them for another kind of file.
    pub(super) fn adopt(&self, entry: &FileChecksums) {
        if entry.size == self.size() && entry.header.is_empty() != self.has_header() {
            self.set_hashes(hashes_in(entry));
        }
    }

    /// What a manifest [records](Manifest::copied) to say that this version of this object has the hash `sha256`.
    /// `None` for a file that is local, has no ETag, or has a manifest of its own.
    pub(super) fn copy_mark(&self, sha256: Sha) -> Option<Sha> {
        let file = &self.handle;
        let is_worth_noting = file.is_remote() && !file.lacks_etag() && file.manifest_checksums().is_none();
        is_worth_noting.then(|| Sha::of(format!("{} {sha256}", file.key).as_bytes()))
    }

    /// Whether its hashes come from a manifest that was written for another upload of it, so that only reading it can
    /// show them to be right.
    pub(super) fn may_differ_from_hashes(&self) -> bool {
        let Some(listed) = self.handle.manifest_checksums() else { return false };
        let info = self.handle.info();
        if let Some(digest) = info.and_then(|info| info.version.sha256()) {
            return digest != listed.sha256.to_string();
        }
        let etag = info.and_then(etag_of);
        etag.is_none() || listed.etag != etag
    }

    /// The manifest entries of hashed `files`. Those that are in a bucket already keep their ETags.
    pub(super) fn manifest_entries(files: &[Self]) -> Entries {
        let entry = |file: &Self| {
            let etag = file.handle.info().and_then(etag_of);
            (file.name().into(), Arc::new(FileChecksums { etag, ..file.checksums().clone() }))
        };
        files.iter().map(entry).collect()
    }

    /// The manifest of hashed `files`. `location` is the folder in a bucket that they are in, if any.
    pub fn manifest(files: &[Self], location: Option<String>) -> Manifest {
        Manifest::new(location, Self::manifest_entries(files))
    }

    /// Hashes `files` and reports that as the "hashing" phase. Does nothing if all have been hashed.
    pub(super) async fn hash_in_phase(context: &Context, files: Vec<&Self>) -> Result<()> {
        if files.iter().all(|file| file.is_hashed()) {
            return Ok(());
        }
        context.reporter.begin_phase(Phase::Hashing);
        Self::hash_some(context, files, true).await
    }

    /// Hashes those of `files` that have not been hashed yet.
    pub async fn hash_all(context: &Context, files: &[Self], report_progress: bool) -> Result<()> {
        Self::hash_some(context, files.iter().collect(), report_progress).await
    }

    async fn hash_some(context: &Context, mut unhashed: Vec<&Self>, report_progress: bool) -> Result<()> {
        unhashed.retain(|file| !file.is_hashed());
        let total = if report_progress { unhashed.iter().map(|file| file.size()).sum() } else { 0 };
        context.reporter.add_total(total);
        let hash = async |file: &Self| {
            file.hashes
                .get_or_try_init(|| hash_file(&file.handle, file.header.clone(), report_progress))
                .await
                .map(drop)
        };
        // A local file needs a quarter of the buffers that a remote one does, so four times as many fit in the budget.
        let is_local = unhashed.iter().all(|file| file.handle.is_local());
        let at_once = if is_local { (4 * files_at_once(context)).min(os::cores()) } else { files_at_once(context) };
        all(unhashed.into_iter().map(hash).collect(), at_once).await.map(drop)
    }
}

//! Stores the parts of multipart uploads. It neither begins nor completes them.
//!
//! Each part is copied inside the store if another object has it, kept if a killed push already sent it, and otherwise
//! sent. The parts in memory take at most half the memory budget, unless a single part is larger than that.

use std::ops::Range;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use futures_util::StreamExt;
use md5::{Digest, Md5};
use mega_cache::{BLOCK_SIZE, Crc};
use mega_remote::{ObjectInfo, Part, Upload, Uploader};
use tokio::sync::Semaphore;

use super::parts::part_ranges;
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::memory::host::Buffer;
use crate::ops::push::file_to_publish::FileToPublish;
use crate::{Error, Phase, Result};

/// At 90 MB/s a connection, this many parts in flight fill 25 Gbit/s. The memory budget usually allows fewer.
const PARTS_AT_ONCE: usize = 40;

/// An object in the store that parts can be copied from.
pub(super) struct StoredObject {
    pub folder: Uploader,
    pub info: ObjectInfo,
}

/// Where the store already has the bytes of a part.
pub(super) struct CopySource {
    pub object: Arc<StoredObject>,
    pub range: Range<u64>,
}

/// A file that has to be written to the bucket.
pub(super) struct FileUpload<'a> {
    pub file: &'a FileToPublish,
    /// For each part, where it can be copied from, if anywhere.
    pub copy_sources: Vec<Option<CopySource>>,
    /// The store's multipart upload, once it has begun.
    pub multipart: Option<Upload>,
    /// The parts that a killed push left in that upload.
    pub inherited_parts: Vec<Part>,
}

/// A part that is in its multipart upload.
pub(super) struct StoredPart {
    pub part: Part,
    pub bytes_sent: u64,
    /// The CRCs of its blocks as they were read from the file. Empty if it was copied inside the store.
    block_crcs: Vec<u32>,
}

impl StoredPart {
    pub fn is_copy(&self) -> bool {
        self.block_crcs.is_empty()
    }
}

impl<'a> FileUpload<'a> {
    pub fn new(file: &'a FileToPublish, copy_sources: Vec<Option<CopySource>>) -> Self {
        Self { file, copy_sources, multipart: None, inherited_parts: Vec::new() }
    }

    /// The size of the parts that cannot be copied.
    pub fn bytes_to_send(&self) -> u64 {
        let parts = part_ranges(self.file.size()).into_iter().zip(&self.copy_sources);
        parts.filter(|(_, source)| source.is_none()).map(|(part, _)| length(&part)).sum()
    }

    /// The store's multipart upload. Panics unless it has begun.
    pub fn multipart(&self) -> &Upload {
        self.multipart.as_ref().expect("the uploads have begun")
    }

    /// Fails unless the bytes that were sent are those that were hashed.
    pub fn check(&self, parts: &[StoredPart]) -> Result<()> {
        part_ranges(self.file.size()).iter().zip(parts).try_for_each(|(range, part)| self.check_part(range, part))
    }

    fn check_part(&self, range: &Range<u64>, part: &StoredPart) -> Result<()> {
        let hashed = &self.file.hashes().block_crcs[(range.start / BLOCK_SIZE) as usize..];
        if hashed.starts_with(&part.block_crcs) { Ok(()) } else { Err(Error::changed(&self.file.handle.label)) }
    }
}

/// Stores every part of `uploads`, and returns each upload's parts in order. `side_task` runs at the same time, and its
/// failure counts like a part's.
///
/// After a failure no new part is started, but those in flight are awaited. A part that arrives after its upload was
/// aborted recreates the upload, which in MinIO then stays for good.
pub(super) async fn store_parts(
    context: &Context,
    to: &Uploader,
    uploads: &[FileUpload<'_>],
    side_task: impl Future<Output = Result<()>>,
) -> Result<Vec<Vec<StoredPart>>> {
    let writer = PartWriter::new(context, to);
    context.reporter.begin_phase(Phase::Sending);
    context.reporter.add_total(uploads.iter().map(|upload| upload.file.size()).sum());
    let mut work = Vec::new();
    for (upload_index, upload) in uploads.iter().enumerate() {
        for (part_index, range) in part_ranges(upload.file.size()).into_iter().enumerate() {
            let writer = &writer;
            work.push(async move {
                let stored = writer.store(upload, part_index, range).await;
                writer.record_failure(stored).map(|part| (upload_index, part))
            });
        }
    }
    let at_once = context.options.concurrency.unwrap_or(PARTS_AT_ONCE);
    let mut storing = pin!(futures_util::stream::iter(work).buffer_unordered(at_once).collect::<Vec<_>>());
    let mut side_task = pin!(side_task);
    let (stored, is_side_task_done) = tokio::select! {
        stored = &mut storing => (stored, false),
        result = &mut side_task => {
            writer.record_failure(result);
            (storing.await, true)
        }
    };
    writer.check_not_failed()?;
    if !is_side_task_done {
        side_task.await?;
    }
    let mut parts_by_upload: Vec<_> = uploads.iter().map(|_| Vec::new()).collect();
    for (upload_index, part) in stored.into_iter().flatten() {
        parts_by_upload[upload_index].push(part);
    }
    for parts in &mut parts_by_upload {
        parts.sort_by_key(|stored| stored.part.number);
    }
    Ok(parts_by_upload)
}

/// Sends again those of `parts` that are missing from the upload, and returns the updated list. Returns `None` if no
/// part was missing, or if the upload is gone.
pub(super) async fn resend_lost_parts(
    context: &Context,
    to: &Uploader,
    upload: &FileUpload<'_>,
    mut parts: Vec<Part>,
) -> Result<Option<Vec<Part>>> {
    let Some(in_store) = to.parts(upload.multipart()).await? else { return Ok(None) };
    let writer = PartWriter::new(context, to);
    let mut has_resent = false;
    for (part, range) in parts.iter_mut().zip(part_ranges(upload.file.size())) {
        let is_same =
            |other: &Part| other.number == part.number && other.etag.trim_matches('"') == part.etag.trim_matches('"');
        if !in_store.iter().any(is_same) {
            let sent = writer.send(upload, part.number, range.clone(), None).await?;
            upload.check_part(&range, &sent)?;
            *part = sent.part;
            has_resent = true;
        }
    }
    Ok(has_resent.then_some(parts))
}

/// The state that the parts in flight share.
struct PartWriter<'a> {
    context: &'a Context,
    to: &'a Uploader,
    /// One permit for each block's worth of memory.
    memory: Semaphore,
    permits: u64,
    /// Cleared once the store has refused to copy a part.
    can_copy: AtomicBool,
    first_failure: OnceLock<Error>,
}

impl<'a> PartWriter<'a> {
    fn new(context: &'a Context, to: &'a Uploader) -> Self {
        let permits = context.budget / 2 / BLOCK_SIZE;
        Self {
            context,
            to,
            memory: Semaphore::new(permits as usize),
            permits,
            can_copy: true.into(),
            first_failure: OnceLock::new(),
        }
    }

    /// Returns the value of `result`. If it is the first error, it is kept, and stops further parts from starting.
    fn record_failure<T>(&self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => Some(value),
            Err(error) => {
                let _ = self.first_failure.set(error);
                None
            }
        }
    }

    fn check_not_failed(&self) -> Result<()> {
        self.first_failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Copies or sends the part at `index`, which has the bytes `range` of its file.
    async fn store(&self, upload: &FileUpload<'_>, index: usize, range: Range<u64>) -> Result<StoredPart> {
        self.check_not_failed()?;
        let number = index + 1;
        let len = length(&range);
        let stored = if let Some(part) = self.copy(upload, index).await? {
            StoredPart { part, bytes_sent: 0, block_crcs: Vec::new() }
        } else {
            let inherited = upload.inherited_parts.iter().find(|part| part.number == number).cloned();
            self.send(upload, number, range, inherited).await?
        };
        self.context.reporter.add_done(len);
        Ok(stored)
    }

    /// Copies a part inside the store. Returns `None` if it has to be sent instead.
    async fn copy(&self, upload: &FileUpload<'_>, index: usize) -> Result<Option<Part>> {
        let Some(CopySource { object, range }) = &upload.copy_sources[index] else { return Ok(None) };
        if !self.can_copy.load(Relaxed) {
            return Ok(None);
        }
        match self.to.copy(upload.multipart(), index + 1, (&object.folder, &object.info), range.clone()).await? {
            Ok(part) => Ok(Some(part)),
            Err(error) => {
                self.can_copy.store(false, Relaxed);
                self.context
                    .reporter
                    .warn("copy", format!("the store does not copy parts, so changed files are sent whole: {error}"));
                Ok(None)
            }
        }
    }

    /// Reads a part from its file and sends it, unless the `inherited` part of a killed push has the same bytes.
    async fn send(
        &self,
        upload: &FileUpload<'_>,
        number: usize,
        range: Range<u64>,
        inherited: Option<Part>,
    ) -> Result<StoredPart> {
        let len = length(&range);
        let _room = self.memory.acquire_many(len.div_ceil(BLOCK_SIZE).min(self.permits) as u32).await;
        self.check_not_failed()?;
        let file = upload.file.handle.clone();
        let read = move || {
            let mut bytes = Buffer::with_len(len)?;
            file.read_local(range.start, &mut bytes)?;
            // In a store whose ETags are not MD5 hashes this never matches, and the part is sent again.
            let inherited = inherited.filter(|part| part.etag.trim_matches('"') == hex::encode(Md5::digest(&*bytes)));
            Ok::<_, Error>((bytes.chunks(BLOCK_SIZE as usize).map(Crc::of).collect(), inherited, bytes))
        };
        let (block_crcs, reusable, bytes) = blocking(read).await?;
        if let Some(part) = reusable {
            return Ok(StoredPart { part, bytes_sent: 0, block_crcs });
        }
        let part = self.to.send(upload.multipart(), number, Bytes::from_owner(bytes)).await?;
        Ok(StoredPart { part, bytes_sent: len, block_crcs })
    }
}

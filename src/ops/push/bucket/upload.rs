//! Stores the parts of multipart uploads. It neither begins nor completes them.
//!
//! Each part is copied inside the store if another object has it, kept if a killed push already sent it, and otherwise
//! sent. Most parts are read by themselves, in any order. But a remote file that has yet to be hashed or checked is
//! *relayed*: it is read once from front to back, and each part is stored as soon as it has arrived.
//!
//! The parts in memory take at most half the memory budget, unless a single part is larger than that. When files are
//! relayed, half of that goes to the blocks that they read ahead.

use std::collections::BTreeSet;
use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, Mutex, OnceLock};

use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use md5::{Digest, Md5};
use mega_cache::{BLOCK_SIZE, Crc};
use mega_remote::{ErrorKind, Part, Upload, Uploader};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::copies::{CopySource, KnownObjects, StoredObject};
use super::parts::part_ranges;
use super::relay::PartCutter;
use crate::base::ranges::{length, overlaps_any};
use crate::base::runtime::{blocking, locked};
use crate::context::Context;
use crate::memory::host::Buffer;
use crate::ops::push::file_to_publish::FileToPublish;
use crate::ops::push::reading::{Reading, read_checked};
use crate::transfer::{READ_AHEAD_BLOCKS, is_in_cache};
use crate::{Error, Phase, Result};

/// At 90 MB/s a connection, this many parts in flight fill 25 Gbit/s. The memory budget usually allows fewer.
const PARTS_AT_ONCE: usize = 40;

/// A file that has to be written to the bucket.
pub(super) struct FileUpload<'a> {
    pub file: &'a FileToPublish,
    /// For each part, where it can be copied from, if anywhere.
    pub copy_sources: Vec<Option<CopySource>>,
    /// Whether the file must be read from front to back, even if all its parts can be copied.
    is_relayed: bool,
    /// The store's multipart upload, once it has begun.
    pub multipart: Option<Upload>,
    /// The parts that a killed push left in that upload.
    pub inherited_parts: Vec<Part>,
}

/// A part that is in its multipart upload.
pub(super) struct StoredPart {
    pub part: Part,
    pub bytes_sent: u64,
    /// The object that it was copied from inside the store, if any.
    pub copied_from: Option<Arc<StoredObject>>,
    /// The CRCs of its blocks, if they were read from a local file. That may not have been hashed yet.
    block_crcs: Vec<u32>,
}

impl<'a> FileUpload<'a> {
    /// `copies_original` says whether some of `copy_sources` are the file itself.
    pub fn new(file: &'a FileToPublish, copy_sources: Vec<Option<CopySource>>, copies_original: bool) -> Self {
        let has_gaps = copy_sources.iter().any(Option::is_none);
        let is_relayed = file.handle.is_remote()
            && (!file.is_hashed()
                || (has_gaps && file.handle.needs_one_stream())
                || (copies_original && file.may_differ_from_hashes()));
        Self { file, copy_sources, is_relayed, multipart: None, inherited_parts: Vec::new() }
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

    /// The objects that parts are planned to be copied from, other than the file itself.
    pub fn planned_bases(&self) -> impl Iterator<Item = &StoredObject> {
        self.copy_sources.iter().flatten().map(|source| &*source.object).filter(|object| !self.is_original(object))
    }

    /// Whether `object` is the file itself, in the source's folder.
    fn is_original(&self, object: &StoredObject) -> bool {
        self.file.handle.info() == Some(&object.info)
    }

    fn inherited_part(&self, number: usize) -> Option<Part> {
        self.inherited_parts.iter().find(|part| part.number == number).cloned()
    }

    /// Fails unless the bytes that were sent are those that were hashed.
    pub fn check(&self, parts: &[StoredPart]) -> Result<()> {
        part_ranges(self.file.size()).iter().zip(parts).try_for_each(|(range, part)| self.check_part(range, part))
    }

    fn check_part(&self, range: &Range<u64>, part: &StoredPart) -> Result<()> {
        let hashed = self.file.hashes().block_crcs.get((range.start / BLOCK_SIZE) as usize..).unwrap_or_default();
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
    known: &KnownObjects,
    side_task: impl Future<Output = Result<()>>,
) -> Result<Vec<Vec<StoredPart>>> {
    let writer = PartWriter::new(context, to, uploads.iter().any(|upload| upload.is_relayed));
    context.reporter.begin_phase(Phase::Sending);
    context.reporter.add_total(uploads.iter().map(|upload| upload.file.size()).sum());
    let mut work = Vec::new();
    for (upload_index, upload) in uploads.iter().enumerate() {
        let writer = &writer;
        if upload.is_relayed {
            let relay = async move { (upload_index, writer.record_failure(writer.relay(upload, known).await)) };
            work.push(relay.left_future());
            continue;
        }
        for (part_index, range) in part_ranges(upload.file.size()).into_iter().enumerate() {
            let store = async move {
                let stored = writer.store(upload, part_index, range).await;
                (upload_index, writer.record_failure(stored).map(|part| vec![part]))
            };
            work.push(store.right_future());
        }
    }
    let mut storing = pin!(futures_util::stream::iter(work).buffer_unordered(writer.at_once).collect::<Vec<_>>());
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
    let mut parts_by_upload: Vec<Vec<StoredPart>> = uploads.iter().map(|_| Vec::new()).collect();
    for (upload_index, parts) in stored {
        parts_by_upload[upload_index].extend(parts.unwrap_or_default());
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
    let writer = PartWriter::new(context, to, false);
    let mut has_resent = false;
    for (part, range) in parts.iter_mut().zip(part_ranges(upload.file.size())) {
        let is_same =
            |other: &Part| other.number == part.number && other.etag.trim_matches('"') == part.etag.trim_matches('"');
        if !in_store.iter().any(is_same) {
            let sent = writer.read_and_send(upload, part.number, range.clone(), None).await?;
            upload.check_part(&range, &sent)?;
            *part = sent.part;
            has_resent = true;
        }
    }
    Ok(has_resent.then_some(parts))
}

/// A share of the memory budget.
struct Allowance {
    /// One permit for each block's worth of memory.
    free: Semaphore,
    blocks: u64,
}

impl Allowance {
    fn new(bytes: u64) -> Self {
        let blocks = (bytes / BLOCK_SIZE).max(1);
        Self { free: Semaphore::new(blocks as usize), blocks }
    }

    /// Waits until there is room for `bytes`, or until all is free if they exceed the allowance.
    async fn reserve(&self, bytes: u64) -> SemaphorePermit<'_> {
        let blocks = bytes.div_ceil(BLOCK_SIZE).min(self.blocks);
        self.free.acquire_many(blocks as u32).await.expect("it is never closed")
    }
}

/// A part of a relayed file, which has arrived.
struct ArrivedPart<'a> {
    bytes: Buffer,
    copy_source: Option<CopySource>,
    _room: SemaphorePermit<'a>,
}

/// The state that the parts in flight share.
struct PartWriter<'a> {
    context: &'a Context,
    to: &'a Uploader,
    at_once: usize,
    for_parts: Allowance,
    for_read_ahead: Allowance,
    /// The folders that the store has refused to copy a part from.
    uncopyable: Mutex<BTreeSet<String>>,
    first_failure: OnceLock<Error>,
}

impl<'a> PartWriter<'a> {
    fn new(context: &'a Context, to: &'a Uploader, has_relays: bool) -> Self {
        let for_read_ahead = if has_relays { context.budget / 4 } else { 0 };
        Self {
            context,
            to,
            at_once: context.options.concurrency.unwrap_or(PARTS_AT_ONCE),
            for_parts: Allowance::new(context.budget / 2 - for_read_ahead),
            for_read_ahead: Allowance::new(for_read_ahead),
            uncopyable: Mutex::default(),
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
        let stored = match self.copy(upload, number, upload.copy_sources[index].as_ref()).await? {
            Some(copied) => copied,
            None => self.read_and_send(upload, number, range, upload.inherited_part(number)).await?,
        };
        self.context.reporter.add_done(len);
        Ok(stored)
    }

    /// Reads a file once from front to back, which hashes it, and stores its parts. `known` is where else they may be.
    async fn relay(&self, upload: &FileUpload<'_>, known: &KnownObjects) -> Result<Vec<StoredPart>> {
        let file = upload.file;
        let _room = self.for_read_ahead.reserve(file.size().min(READ_AHEAD_BLOCKS as u64 * BLOCK_SIZE)).await;
        self.check_not_failed()?;
        let ranges = part_ranges(file.size());
        let mut cutter = PartCutter::new(Reading::begin(file).await?);
        let mut storing = FuturesUnordered::new();
        let mut stored = Vec::new();
        for (index, range) in ranges.iter().enumerate() {
            let mut arriving = pin!(self.receive(&mut cutter, range.clone(), known));
            let arrived = loop {
                tokio::select! {
                    arrived = &mut arriving, if storing.len() < self.at_once => break arrived,
                    Some(result) = storing.next() => stored.extend(self.record_failure(result)),
                }
            };
            let Some(mut arrived) = self.record_failure(arrived) else { break };
            arrived.copy_source = arrived.copy_source.or_else(|| upload.copy_sources[index].clone());
            storing.push(self.store_arrived(upload, index + 1, arrived));
        }
        while let Some(result) = storing.next().await {
            stored.extend(self.record_failure(result));
        }
        self.check_not_failed()?;

        stored.sort_by_key(|stored: &StoredPart| stored.part.number);
        let wrong_blocks = cutter.finish().await?;
        for (part, range) in stored.iter_mut().zip(ranges) {
            if overlaps_any(&wrong_blocks, &range) {
                *part = self.read_and_send(upload, part.part.number, range, None).await?;
            }
        }
        Ok(stored)
    }

    /// Waits for the next part of a relayed file, which is `range`, and for room to hold it.
    async fn receive(
        &self,
        cutter: &mut PartCutter<'_>,
        range: Range<u64>,
        known: &KnownObjects,
    ) -> Result<ArrivedPart<'_>> {
        cutter.read_to(range.end).await?;
        let room = self.for_parts.reserve(length(&range)).await;
        self.check_not_failed()?;
        let copy_source = known.find(cutter.chunks(), &range);
        Ok(ArrivedPart { bytes: cutter.take(range).await?, copy_source, _room: room })
    }

    async fn store_arrived(&self, upload: &FileUpload<'_>, number: usize, part: ArrivedPart<'_>) -> Result<StoredPart> {
        let ArrivedPart { bytes, copy_source, _room } = part;
        let len = bytes.len() as u64;
        let stored = match self.copy(upload, number, copy_source.as_ref()).await? {
            Some(copied) => copied,
            None => self.send(upload, number, Bytes::from_owner(bytes), upload.inherited_part(number)).await?,
        };
        self.context.reporter.add_done(len);
        Ok(stored)
    }

    /// Copies a part from `source`, inside the store. Returns `None` if it has to be sent instead.
    async fn copy(
        &self,
        upload: &FileUpload<'_>,
        number: usize,
        source: Option<&CopySource>,
    ) -> Result<Option<StoredPart>> {
        let Some(CopySource { object, range }) = source else { return Ok(None) };
        let folder = object.folder.place().to_string();
        if locked(&self.uncopyable).contains(&folder) {
            return Ok(None);
        }
        let is_original = upload.is_original(object);
        match self.to.copy(upload.multipart(), number, (&object.folder, &object.info), range.clone()).await? {
            Ok(part) => {
                Ok(Some(StoredPart { part, bytes_sent: 0, copied_from: Some(object.clone()), block_crcs: Vec::new() }))
            }
            // The store may have moved on from a version that the cache still has.
            Err(error) if is_original && matches!(error.kind, ErrorKind::Changed | ErrorKind::NotFound) => {
                if is_in_cache(&upload.file.handle) {
                    Ok(None)
                } else {
                    Err(Error::changed(&upload.file.handle.label))
                }
            }
            Err(error) => {
                locked(&self.uncopyable).insert(folder);
                let message = format!("the store does not copy parts, so changed files are sent whole: {error}");
                self.context.reporter.warn("copy", message);
                Ok(None)
            }
        }
    }

    /// Reads the part `number`, which is `range` of its file, and [sends](Self::send) it.
    async fn read_and_send(
        &self,
        upload: &FileUpload<'_>,
        number: usize,
        range: Range<u64>,
        inherited: Option<Part>,
    ) -> Result<StoredPart> {
        let _room = self.for_parts.reserve(length(&range)).await;
        self.check_not_failed()?;
        if upload.file.handle.is_remote() {
            let bytes = read_checked(upload.file, range).await?;
            return self.send(upload, number, bytes.into(), inherited).await;
        }
        let file = upload.file.handle.clone();
        let read = move || {
            let mut bytes = Buffer::with_len(length(&range))?;
            file.read_local(range.start, &mut bytes)?;
            Ok::<_, Error>((bytes.chunks(BLOCK_SIZE as usize).map(Crc::of).collect(), bytes))
        };
        let (block_crcs, bytes) = blocking(read).await?;
        Ok(StoredPart { block_crcs, ..self.send(upload, number, Bytes::from_owner(bytes), inherited).await? })
    }

    /// Sends `bytes` as the part `number`, unless the `inherited` part of a killed push has the same.
    async fn send(
        &self,
        upload: &FileUpload<'_>,
        number: usize,
        bytes: Bytes,
        inherited: Option<Part>,
    ) -> Result<StoredPart> {
        let stored = |part, bytes_sent| StoredPart { part, bytes_sent, copied_from: None, block_crcs: Vec::new() };
        if let Some(part) = inherited {
            let hashed = bytes.clone();
            // In a store whose ETags are not MD5 hashes this never matches, and the part is sent again.
            if part.etag.trim_matches('"') == blocking(move || hex::encode(Md5::digest(&hashed))).await {
                return Ok(stored(part, 0));
            }
        }
        let len = bytes.len() as u64;
        Ok(stored(self.to.send(upload.multipart(), number, bytes).await?, len))
    }
}

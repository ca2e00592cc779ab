//! The hidden folder of a destination, which holds its patches and packs: listing it, and writing objects to it.
//!
//! No reader looks there for anything that a manifest does not name, so an object is simply written, under a new name.
//! One that a killed push leaves is deleted by the next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bytes::Bytes;
use futures_util::TryFutureExt;
use mega_remote::{Condition, ObjectInfo, Part, Put, StorePath, Upload, Uploader};

use super::lease::Lease;
use super::listing::REQUESTS_AT_ONCE;
use super::parts::part_ranges;
use crate::base::runtime::{Task, all};
use crate::context::Context;
use crate::format::layout;
use crate::format::manifest::{ENCODINGS_FOLDER, StagedFile};
use crate::ops::push::encode::EncodedBytes;
use crate::{Error, ErrorKind, Result};

/// Objects by their paths from a folder.
pub(super) type Objects = BTreeMap<String, ObjectInfo>;

/// The objects in the hidden folder of `folder`. `None` if it may not be listed.
pub(super) async fn list_hidden(folder: &StorePath) -> Result<Option<Objects>> {
    let listing = folder.join(ENCODINGS_FOLDER).list().await?;
    let by_path = |info: ObjectInfo| (format!("{ENCODINGS_FOLDER}{}", info.name), info);
    Ok(listing.map(|listing| listing.files.into_iter().map(by_path).collect()))
}

/// Those of `paths`, which count from `folder` and may lead out of it, that exist.
pub(super) async fn find_objects(folder: &StorePath, paths: &BTreeSet<String>) -> Result<Objects> {
    let parents: BTreeSet<_> = paths.iter().map(|path| layout::parent(path)).collect();
    let find = async |parent: &str| {
        let Some(place) = folder.resolve(parent) else { return Ok(Vec::new()) };
        let names: Vec<_> =
            paths.iter().filter(|path| layout::parent(path) == parent).map(|path| &path[parent.len()..]).collect();
        let mut found = Vec::new();
        if let Some(listing) = place.list().await? {
            found.extend(listing.files.into_iter().filter(|info| names.contains(&&*info.name)));
        } else {
            for name in names {
                match place.stat_known(name).await.map_err(Error::from) {
                    Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AccessDenied) => {}
                    info => found.push(info?),
                }
            }
        }
        Ok(found.into_iter().map(|info| (format!("{parent}{}", info.name), info)).collect())
    };
    Ok(all(parents.into_iter().map(find).collect(), REQUESTS_AT_ONCE).await?.into_iter().flatten().collect())
}

/// Writes to the hidden folder of the destination that `lease` holds.
pub(super) struct HiddenWriter<'a> {
    pub context: &'a Context,
    pub lease: &'a Lease<'a>,
}

impl HiddenWriter<'_> {
    fn to(&self) -> &Uploader {
        self.lease.writer.to
    }

    /// Begins a multipart upload to `path`. The journal names it first, so that the next push can abort it.
    async fn begin(&self, path: &str) -> Result<Upload> {
        self.lease.update(|journal| _ = journal.files.insert(path.into(), StagedFile::default())).await?;
        let upload = self.to().begin(path).await?;
        let staged = StagedFile { upload: Some(upload.clone()), sha256: None };
        self.lease.amend(|journal| _ = journal.files.insert(path.into(), staged)).await;
        Ok(upload)
    }

    /// Completes `upload` with its `parts`, or aborts it if there are none or they have failed. Returns its ETag.
    async fn end(&self, upload: &Upload, parts: Result<Option<Vec<Part>>>) -> Result<Option<String>> {
        let completed = match parts {
            Ok(Some(parts)) => self.to().complete(upload, &parts).await.map(Some).map_err(Error::from),
            other => other.map(|_| None),
        };
        let is_outage = |error: &Error| matches!(error.kind(), ErrorKind::Unreachable | ErrorKind::Throttled);
        if !matches!(completed, Ok(Some(_))) && !completed.as_ref().is_err_and(is_outage) {
            // The push may go on without the object, and would then end the journal that names the upload.
            let _ = self.to().abort(&upload.name, &upload.id).await;
        }
        completed
    }

    /// Writes `bytes`, which encode a file of `file_size` bytes, to `path`. Returns the object's ETag.
    pub async fn write(&self, path: &str, bytes: &mut EncodedBytes<'_>, file_size: u64) -> Result<Option<String>> {
        // An encoding may be a little larger than its file.
        let part_size = part_ranges(file_size + file_size / 64 + (1 << 30))[0].end as usize;
        let mut pending = Vec::new();
        if !fill(&mut pending, part_size, bytes).await? {
            let Put::Stored(etag) = self.to().put(path, pending, Condition::None).await? else {
                let message = format!("the store refuses to write `{}`", self.to().place().join(path));
                return Err(Error::new(ErrorKind::Unsupported, message, "check that the endpoint is an S3 store"));
            };
            return Ok(Some(etag).filter(|etag| !etag.is_empty()));
        }
        let upload = self.begin(path).await?;
        let mut sending = VecDeque::new();
        let parts = self.send_parts(&upload, pending, part_size, bytes, &mut sending).await;
        // A part that arrives after its upload was aborted would bring that back.
        for task in sending {
            let _ = task.await;
        }
        self.end(&upload, parts.map(Some)).await
    }

    /// Sends `pending`, and then the rest of `bytes`. After a failure, `sending` has the parts that are in flight.
    async fn send_parts(
        &self,
        upload: &Upload,
        mut pending: Vec<u8>,
        part_size: usize,
        bytes: &mut EncodedBytes<'_>,
        sending: &mut VecDeque<Task<Result<Part>>>,
    ) -> Result<Vec<Part>> {
        let at_once = (self.context.budget as usize / 4 / part_size).max(1);
        let mut parts = Vec::new();
        while !pending.is_empty() {
            if sending.len() == at_once {
                parts.push(sending.pop_front().expect("there is a part").await?);
            }
            let rest = pending.split_off(pending.len().min(part_size));
            let part = Bytes::from(std::mem::replace(&mut pending, rest));
            let (to, upload, number) = (self.to().clone(), upload.clone(), parts.len() + sending.len() + 1);
            sending
                .push_back(self.context.process.spawn(async move { to.send(&upload, number, part).err_into().await }));
            fill(&mut pending, part_size, bytes).await?;
        }
        while let Some(task) = sending.pop_front() {
            parts.push(task.await?);
        }
        Ok(parts)
    }

    /// Has the store copy `object` of the folder `from` to `path`. Returns the copy's ETag, or `None` if the store will
    /// not copy.
    pub async fn copy(&self, from: &Uploader, object: &ObjectInfo, path: &str) -> Result<Option<String>> {
        let upload = self.begin(path).await?;
        let copy = async |(range, number)| Ok(self.to().copy(&upload, number, (from, object), range).await?.ok());
        let mut copies = part_ranges(object.size).into_iter().zip(1..).map(copy);
        // The first goes alone, since a store that refuses one refuses all.
        let parts = async {
            let Some(first) = copies.next().expect("an object has a part").await? else { return Ok(None) };
            let rest = all(copies.collect(), REQUESTS_AT_ONCE).await?;
            // Some stores ignore the condition of a copy.
            let is_unchanged = from.place().stat_known(&object.name).await?.version.tag() == object.version.tag();
            Ok([Some(first)].into_iter().chain(rest).collect::<Option<Vec<_>>>().filter(|_| is_unchanged))
        };
        self.end(&upload, parts.await).await
    }
}

/// Adds to `pending` from `bytes` until it has `size` bytes. Returns false if they end first.
async fn fill(pending: &mut Vec<u8>, size: usize, bytes: &mut EncodedBytes<'_>) -> Result<bool> {
    while pending.len() < size {
        let Some(more) = bytes.next().await? else { return Ok(false) };
        pending.extend_from_slice(&more);
    }
    Ok(true)
}

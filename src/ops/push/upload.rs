//! Fills multipart uploads: with parts that are there already, by copies inside the store, and else by sending.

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

use super::outgoing::Outgoing;
use super::plan::parts;
use crate::base::ranges::length;
use crate::base::runtime::blocking;
use crate::context::Context;
use crate::memory::host::Buffer;
use crate::{Error, Phase, Result};

/// At 90 MB/s a connection, this many fill 25 Gbit/s. The memory budget usually allows fewer.
const PARTS_AT_ONCE: usize = 40;

/// A range of an object in the store.
pub(super) type Origin = (Arc<(Uploader, ObjectInfo)>, Range<u64>);

/// A file that has to be written.
pub(super) struct Job<'a> {
    pub own: &'a Outgoing,
    /// For each part.
    pub origins: Vec<Option<Origin>>,
    pub upload: Option<Upload>,
    /// The parts that an earlier push left in it.
    pub left: Vec<Part>,
}

/// A part that the store has.
pub(super) struct Filled {
    pub part: Part,
    pub sent: u64,
    /// Of its blocks, if they were read.
    crcs: Vec<u32>,
}

impl Filled {
    pub fn is_copy(&self) -> bool {
        self.crcs.is_empty()
    }
}

impl Job<'_> {
    pub fn to_send(&self) -> u64 {
        let parts = parts(self.own.file.size).into_iter().zip(&self.origins);
        parts.filter(|(_, origin)| origin.is_none()).map(|(part, _)| length(&part)).sum()
    }

    pub fn upload(&self) -> &Upload {
        self.upload.as_ref().expect("the uploads have begun")
    }

    /// Fails unless the bytes that were sent are those that were hashed.
    pub fn check(&self, filled: &[Filled]) -> Result<()> {
        parts(self.own.file.size).iter().zip(filled).try_for_each(|(range, filled)| self.check_part(range, filled))
    }

    fn check_part(&self, range: &Range<u64>, filled: &Filled) -> Result<()> {
        let hashed = &self.own.described().crcs[(range.start / BLOCK_SIZE) as usize..];
        if hashed.starts_with(&filled.crcs) { Ok(()) } else { Err(Error::changed(&self.own.file.label)) }
    }
}

struct Filler<'a> {
    context: &'a Context,
    to: &'a Uploader,
    /// A permit for each block's worth of memory.
    memory: Semaphore,
    permits: u64,
    can_copy: AtomicBool,
    /// The first.
    failure: OnceLock<Error>,
}

/// Returns each job's parts, in order. `beside` runs meanwhile, and its failure counts like a part's.
///
/// After a failure no part is begun, but those under way are waited for: one that lands after its upload was aborted
/// brings the upload back, and in MinIO for good.
pub(super) async fn fill(
    context: &Context,
    to: &Uploader,
    jobs: &[Job<'_>],
    beside: impl Future<Output = Result<()>>,
) -> Result<Vec<Vec<Filled>>> {
    let filler = Filler::new(context, to);
    let fail = |error| _ = filler.failure.set(error);
    context.reporter.begin_phase(Phase::Sending);
    context.reporter.add_total(jobs.iter().map(|job| job.own.file.size).sum());
    let mut work = Vec::new();
    for (at, job) in jobs.iter().enumerate() {
        let (filler, fail) = (&filler, &fail);
        let one =
            move |(index, range)| async move { Some((at, filler.fill(job, index, range).await.map_err(fail).ok()?)) };
        work.extend(parts(job.own.file.size).into_iter().enumerate().map(one));
    }
    let at_once = context.options.concurrency.unwrap_or(PARTS_AT_ONCE);
    let (mut filling, mut beside) =
        (pin!(futures_util::stream::iter(work).buffer_unordered(at_once).collect::<Vec<_>>()), pin!(beside));
    let (done, has_ended) = tokio::select! {
        done = &mut filling => (done, false),
        ended = &mut beside => {
            ended.unwrap_or_else(fail);
            (filling.await, true)
        }
    };
    filler.check()?;
    if !has_ended {
        beside.await?;
    }
    let mut filled: Vec<_> = jobs.iter().map(|_| Vec::new()).collect();
    done.into_iter().flatten().for_each(|(job, part)| filled[job].push(part));
    filled.iter_mut().for_each(|parts| parts.sort_by_key(|filled| filled.part.number));
    Ok(filled)
}

/// Sends those of `ours` again that the upload no longer has. `None` if it has them all.
pub(super) async fn mend(
    context: &Context,
    to: &Uploader,
    job: &Job<'_>,
    mut ours: Vec<Part>,
) -> Result<Option<Vec<Part>>> {
    let Some(there) = to.parts(job.upload()).await? else { return Ok(None) };
    let (filler, mut is_mended) = (Filler::new(context, to), false);
    for (part, range) in ours.iter_mut().zip(parts(job.own.file.size)) {
        let is_same =
            |other: &Part| other.number == part.number && other.etag.trim_matches('"') == part.etag.trim_matches('"');
        if !there.iter().any(is_same) {
            let sent = filler.send(job, part.number, range.clone(), None).await?;
            job.check_part(&range, &sent)?;
            (*part, is_mended) = (sent.part, true);
        }
    }
    Ok(is_mended.then_some(ours))
}

impl<'a> Filler<'a> {
    fn new(context: &'a Context, to: &'a Uploader) -> Self {
        let permits = context.budget / 2 / BLOCK_SIZE;
        Self {
            context,
            to,
            memory: Semaphore::new(permits as usize),
            permits,
            can_copy: true.into(),
            failure: OnceLock::new(),
        }
    }

    fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    async fn fill(&self, job: &Job<'_>, index: usize, range: Range<u64>) -> Result<Filled> {
        self.check()?;
        let (number, len) = (index + 1, length(&range));
        let filled = match self.copy(job, index).await? {
            Some(part) => Filled { part, sent: 0, crcs: Vec::new() },
            None => self.send(job, number, range, job.left.iter().find(|part| part.number == number).cloned()).await?,
        };
        self.context.reporter.add_done(len);
        Ok(filled)
    }

    async fn copy(&self, job: &Job<'_>, index: usize) -> Result<Option<Part>> {
        let Some((object, range)) = job.origins[index].as_ref().filter(|_| self.can_copy.load(Relaxed)) else {
            return Ok(None);
        };
        let copied = self.to.copy(job.upload(), index + 1, (&object.0, &object.1), range.clone()).await?;
        let give_up = |error: &mega_remote::Error| {
            self.can_copy.store(false, Relaxed);
            self.context
                .reporter
                .warn("copy", format!("the store does not copy parts, so changed files are sent whole: {error}"));
        };
        Ok(copied.inspect_err(give_up).ok())
    }

    async fn send(&self, job: &Job<'_>, number: usize, range: Range<u64>, left: Option<Part>) -> Result<Filled> {
        let len = length(&range);
        let _room = self.memory.acquire_many(len.div_ceil(BLOCK_SIZE).min(self.permits) as u32).await;
        self.check()?;
        let file = job.own.file.clone();
        let read = move || {
            let mut bytes = Buffer::with_len(len)?;
            file.read_local(range.start, &mut bytes)?;
            // Where an ETag is not the MD5, the part is just sent again.
            let left = left.filter(|part| part.etag.trim_matches('"') == hex::encode(Md5::digest(&*bytes)));
            Ok::<_, Error>((bytes.chunks(BLOCK_SIZE as usize).map(Crc::of).collect(), left, bytes))
        };
        Ok(match blocking(read).await? {
            (crcs, Some(part), _) => Filled { part, sent: 0, crcs },
            (crcs, None, bytes) => {
                Filled { part: self.to.send(job.upload(), number, Bytes::from_owner(bytes)).await?, sent: len, crcs }
            }
        })
    }
}

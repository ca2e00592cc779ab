//! Jobs whose blocks are on local disk. Each reader is a thread that takes jobs from a shared queue.

use std::collections::VecDeque;
use std::fs::File;
use std::io::ErrorKind::UnexpectedEof;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use mega_cache::Crc;
use sha2::{Digest, Sha256};

use super::file::{Cached, Local, Origin};
use super::plan::Job;
use super::{Goal, TRIES};
use crate::backends::host::Buffer;
use crate::backends::nogds::{Failure, Reader, Route, SCRATCH, SECTOR};
use crate::manifest::Hash;
use crate::runtime::locked;
use crate::{Error, ErrorKind, Result};

/// After this many setbacks, a job goes round the cache.
pub(super) const PATIENCE: u8 = 3;

pub(super) type Queue = Arc<Mutex<VecDeque<Job>>>;

/// Why a reader stopped.
pub(super) enum Pause {
    QueueIsEmpty,
    /// The reads are waiting for the disk, so more readers would help.
    ReachedDisk,
    /// The cache's copy of this block is no good.
    Missing(Job),
}

pub(super) fn work(queue: &Queue, goal: Goal, report_disk: bool) -> Result<Pause> {
    let (mut scratch, uplink) = (Buffer::with_len(SCRATCH)?, locked(queue).front().and_then(|job| job.uplink.clone()));
    let _near = uplink.and_then(|uplink| uplink.go_near());
    loop {
        let Some(mut job) = locked(queue).pop_front() else { return Ok(Pause::QueueIsEmpty) };
        let file = job.file.clone();
        if std::mem::take(&mut job.has_donors) {
            if goal.tolerate(&file.context, file.fill_from_donors(job.block, &mut scratch))? != Some(true) {
                return Ok(Pause::Missing(job));
            } else if job.targets.is_empty() {
                job.finish(true);
                continue;
            }
        }
        let route = match (&file.origin, file.cached()) {
            (Origin::Local(local), _) => read_local(&mut job, local, goal, &mut scratch)?,
            (Origin::Remote(_), None) => return Ok(Pause::Missing(job)),
            (Origin::Remote(_), Some(cached)) => match read_cached(&mut job, &cached, &mut scratch)? {
                Some(route) => route,
                None if file.tentative.get().is_some() => return Ok(Pause::Missing(job)),
                None => return give_up_block(job, &cached, goal).map(Pause::Missing),
            },
        };
        job.finish(file.as_remote().is_some());
        if let Route::FellBack(error) = &route {
            let message = format!("direct I/O failed for `{}` ({error}); reading through the page cache", file.label);
            file.context.warn("direct", message);
        }
        if report_disk && !matches!(route, Route::PageCache) {
            return Ok(Pause::ReachedDisk);
        }
    }
}

/// Reads `range`, which starts on a sector, and takes it to the job's targets.
fn read(
    job: &mut Job,
    reader: &Reader,
    file: &File,
    range: Range<u64>,
    scratch: &mut Buffer,
    see: &mut impl FnMut(u64, &[u8]),
) -> Result<Result<Route, Failure>> {
    let Some(uplink) = &job.uplink else { return Ok(reader.read(file, range, &mut job.targets, scratch, see)) };
    // A bad block is sent too. The good one follows it in the same stream, or the read fails.
    let (offset, len) = (range.start, (range.end - range.start) as usize);
    // What a copy costs is the wait for a buffer that the GPU has finished with.
    let waiting = job.file.context.meters.copies.start(len as u64);
    uplink.send_block(&mut job.targets, offset, len, |pinned| {
        drop(waiting);
        reader.read(file, range, &mut [], pinned, see)
    })
}

/// With a manifest, the first read of a block takes all of it, to check it.
fn read_local(job: &mut Job, local: &Local, goal: Goal, scratch: &mut Buffer) -> Result<Route> {
    let (file, block, mut agrees) = (job.file.clone(), job.block, true);
    let is_wanted = !job.targets.is_empty() || goal == Goal::Cache { verify: true };
    let unchecked = file.listed.as_ref().filter(|listed| is_wanted && !listed.passed[block].load(Relaxed));
    let range = match (job.targets.first(), job.targets.last()) {
        _ if unchecked.is_some() => job.range(),
        (Some(first), Some(last)) => first.offset / SECTOR * SECTOR..last.end(),
        _ => return Ok(Route::PageCache),
    };
    let mut hash = unchecked.map(|_| Sha256::new());
    let mut see = |offset, bytes: &[u8]| {
        hash.iter_mut().for_each(|hash| file.context.meters.hashing.time(bytes.len(), || hash.update(bytes)));
        agrees &= file.agrees_with_header(offset, bytes);
    };
    match read(job, &local.reader, &local.file, range, scratch, &mut see)? {
        Ok(route) if agrees => {
            if let Some((listed, hash)) = unchecked.zip(hash) {
                listed.passed[block].store(file.judge(block, Hash(hash.finalize().into()), TRIES)?, Relaxed);
            }
            Ok(route)
        }
        Ok(_) => Err(file.reject_header()),
        Err(Failure::Read(error)) if error.kind() == UnexpectedEof => Err(Error::changed(&file.label)),
        Err(Failure::Read(error)) => Err(Error::io("read", &file.label, &error)),
        Err(Failure::Direct(error)) => Err(no_direct_io(&file.label, &error)),
    }
}

/// `None` if the block cannot be read or fails its CRC.
fn read_cached(job: &mut Job, cached: &Cached, scratch: &mut Buffer) -> Result<Option<Route>> {
    let (file, range, mut crc, mut agrees) = (job.file.clone(), job.range(), Crc::default(), true);
    let mut see = |offset, bytes: &[u8]| {
        file.context.meters.hashing.time(bytes.len(), || crc.update(bytes));
        agrees &= file.agrees_with_header(offset, bytes);
    };
    match read(job, &cached.reader, cached.entry.file(), range, scratch, &mut see)? {
        Ok(_) if !cached.entry.check(job.block, crc.value()) => Ok(None),
        Ok(route) if agrees => Ok(Some(route)),
        Ok(_) => Err(file.reject_header()),
        Err(Failure::Read(_)) => Ok(None),
        Err(Failure::Direct(error)) => Err(no_direct_io(&file.label, &error)),
    }
}

fn no_direct_io(label: &str, error: &std::io::Error) -> Error {
    let message = format!("direct I/O does not work for `{label}`: {error}");
    Error::new(ErrorKind::Unsupported, message, "set --direct-io or MEGA_DIRECT_IO to auto")
}

/// Makes room in the cache for the block to be fetched again.
fn give_up_block(mut job: Job, cached: &Arc<Cached>, goal: Goal) -> Result<Job> {
    let (file, context) = (&job.file, &job.file.context);
    context.warn(&file.label, format!("part of `{}` is damaged in the cache, and has to be fetched again", file.label));
    // Whoever finds the block there again must not take it for the one that was proven.
    let _ = cached.entry.set_note(super::CHECKSUMS, &[]);
    let forget = || if cached.entry.forget(job.block)? { Ok(()) } else { file.replace(cached) };
    job.setbacks = if goal.tolerate(context, forget())?.is_some() { job.setbacks + 1 } else { PATIENCE };
    job.is_repair = true;
    if job.setbacks >= PATIENCE && goal != Goal::Memory {
        let message = format!("the cache's copy of `{}` is damaged each time it is written", file.label);
        return Err(Error::new(ErrorKind::Io, message, "check the disk that holds MEGA_CACHE_DIR"));
    }
    Ok(job)
}

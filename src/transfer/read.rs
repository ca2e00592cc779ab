//! Jobs whose blocks are on local disk. Each reader is a thread that takes jobs from a shared queue.

use std::collections::VecDeque;
use std::fs::File;
use std::io::ErrorKind::{NotFound, UnexpectedEof};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use mega_cache::Crc;
use sha2::{Digest, Sha256};

use super::feed::Feed;
use super::file::{Cached, Local, Origin};
use super::plan::Job;
use super::{Goal, Recheck, TRIES};
use crate::backend::nogds::{Direct, Failure, Reader, Route, SCRATCH, SECTOR};
use crate::base::ranges::length;
use crate::base::runtime::locked;
use crate::format::manifest::Hash;
use crate::memory::host::Buffer;
use crate::{Error, ErrorKind, Result};

/// After this many setbacks, a job goes round the cache.
pub(super) const PATIENCE: u8 = 3;

pub(super) type Queue = Arc<Mutex<VecDeque<Job>>>;

/// Why a reader stopped, if there were still jobs.
#[derive(Default)]
pub(super) struct Pause {
    /// It has had to wait for the disk, so more readers would help.
    pub reached_disk: bool,
    /// The jobs whose blocks the cache has no good copy of.
    pub missing: Vec<Job>,
}

/// Keeps up to `depth` reads under way. With `report_disk`, stops when it cannot.
pub(super) fn work(queue: &Queue, goal: Goal, depth: usize, report_disk: bool) -> Result<Pause> {
    let (mut scratch, uplink) = (Buffer::with_len(SCRATCH)?, locked(queue).front().and_then(|job| job.uplink.clone()));
    let _near = uplink.and_then(|uplink| uplink.go_near());
    let (mut feed, mut pause) = (Feed::new(queue, goal, depth), Pause::default());
    while let Some(job) = feed.next(&mut scratch) {
        let is_ahead = job.in_scratch.is_some();
        match carry_out(job, goal, &mut scratch)? {
            Ok(route) => pause.reached_disk |= report_disk && !is_ahead && !matches!(route, Route::PageCache),
            Err(job) => pause.missing.push(job),
        }
        if pause.reached_disk || !pause.missing.is_empty() {
            feed.close();
        }
    }
    Ok(pause)
}

/// Gives the job back if its block has to be fetched.
fn carry_out(mut job: Job, goal: Goal, scratch: &mut Buffer) -> Result<Result<Route, Job>> {
    let file = job.file.clone();
    let is_new = std::mem::take(&mut job.has_donors);
    if is_new {
        if goal.tolerate(&file.context, file.fill_from_donors(job.block, scratch, job.trail.is_some()))? != Some(true) {
            return Ok(Err(job));
        } else if job.targets.is_empty() {
            job.finish(true);
            return Ok(Ok(Route::PageCache));
        }
    }
    let route = match (&file.origin, file.cached()) {
        (Origin::Local(local), _) => read_local(&mut job, local, goal, scratch)?,
        (Origin::Remote(_), None) => return Ok(Err(Job { in_scratch: None, ..job })),
        (Origin::Remote(_), Some(cached)) => match read_cached(&mut job, &cached, scratch)? {
            Some(route) => route,
            None if !file.context.may_repair => return Ok(Err(job)),
            None => return give_up_block(job, &cached, goal).map(Err),
        },
    };
    if matches!(route, Route::PageCache) && !is_new {
        job.trail = None;
    }
    job.finish(file.as_remote().is_some());
    if let Route::FellBack(error) = &route {
        let message = format!("direct I/O failed for `{}` ({error}); reading through the page cache", file.label);
        file.context.reporter.warn("direct", message);
    }
    Ok(Ok(route))
}

/// The direct read into a scratch buffer that `job` would start with, if any.
pub(super) fn as_direct(job: &Job, goal: Goal) -> Option<Direct> {
    match (&job.file.origin, job.file.cached()) {
        _ if job.has_donors || job.uplink.is_some() => None,
        (Origin::Local(local), _) => {
            local.reader.as_direct(&*local.file().ok()?, local_range(job, is_checked(job, goal))?)
        }
        (Origin::Remote(_), cached) => cached.and_then(|it| it.reader.as_direct(&*it.entry.file().ok()?, job.range())),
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
    if let Some(read) = job.in_scratch.take().filter(|read| reader.has_planned(read, &range)) {
        reader.deliver(range.start, &scratch[..read.len()], &mut job.targets, see);
        return Ok(Ok(Route::Disk));
    }
    let Some(uplink) = &job.uplink else { return Ok(reader.read(file, range, &mut job.targets, scratch, see)) };
    // A bad block is sent too. The good one follows it in the same stream, or the read fails.
    let (offset, len) = (range.start, length(&range) as usize);
    // What a copy costs is the wait for a buffer that the GPU has finished with.
    let waiting = job.file.context.reporter.meters.copies.start(len as u64);
    uplink.send_block(&mut job.targets, offset, len, |pinned| {
        drop(waiting);
        reader.read(file, range, &mut [], pinned, see)
    })
}

/// Whether this reads a local block that a manifest lists, which takes all of it, to check it.
fn is_checked(job: &Job, goal: Goal) -> bool {
    let is_wanted = !job.targets.is_empty() || matches!(goal, Goal::Cache(Recheck::Unseen | Recheck::All));
    is_wanted && job.file.listed.is_some()
}

fn local_range(job: &Job, is_whole: bool) -> Option<Range<u64>> {
    let wanted = || Some(job.targets.first()?.offset / SECTOR * SECTOR..job.targets.last()?.end());
    if is_whole { Some(job.range()) } else { wanted() }
}

fn read_local(job: &mut Job, local: &Local, goal: Goal, scratch: &mut Buffer) -> Result<Route> {
    let (file, block, mut agrees) = (job.file.clone(), job.block, true);
    let passed = file.listed.as_ref().filter(|_| is_checked(job, goal)).map(|listed| &listed.passed[block]);
    let Some(range) = local_range(job, passed.is_some()) else { return Ok(Route::PageCache) };
    let mut hash = passed.filter(|passed| passed.get().is_none()).map(|_| Sha256::new());
    let mut crc = Crc::default();
    let mut see = |offset, bytes: &[u8]| {
        if passed.is_some() {
            let _hashing = file.context.reporter.meters.hashing.start(bytes.len() as u64);
            crc.update(bytes);
            if let Some(hash) = &mut hash {
                hash.update(bytes);
            }
        }
        agrees &= file.agrees_with_header(offset, bytes);
    };
    match read(job, &local.reader, &*local.file()?, range, scratch, &mut see)? {
        Ok(route) if agrees => {
            if let Some(hash) = hash {
                file.judge(block, Hash(hash.finalize().into()), TRIES)?;
            }
            if passed.is_some_and(|passed| *passed.get_or_init(|| crc.value()) != crc.value()) {
                return Err(file.mismatch(&job.range()));
            }
            Ok(route)
        }
        Ok(_) => Err(file.reject_header()),
        Err(Failure::Read(error)) if error.kind() == UnexpectedEof => Err(Error::changed(&file.label)),
        Err(Failure::Read(error)) => Err(Error::io("read", &file.label, &error)),
        Err(Failure::Direct(error)) => Err(no_direct_io(&file.label, &error)),
    }
}

/// `None` if the block cannot be read, fails its CRC, or is not the one that the file's verifier has seen.
fn read_cached(job: &mut Job, cached: &Cached, scratch: &mut Buffer) -> Result<Option<Route>> {
    let (file, range, mut crc, mut agrees) = (job.file.clone(), job.range(), Crc::default(), true);
    let mut hasher = file.verifier.block_hasher(job.block);
    let mut see = |offset, bytes: &[u8]| {
        let _hashing = file.context.reporter.meters.hashing.start(bytes.len() as u64);
        crc.update(bytes);
        if let Some(hasher) = &mut hasher {
            hasher.update(bytes);
        }
        agrees &= file.agrees_with_header(offset, bytes);
    };
    let data = match cached.entry.file() {
        Err(error) if error.kind() != NotFound => {
            return Err(Error::io("open the cache's copy of", &file.label, &error));
        }
        Err(_) => return Ok(None),
        Ok(data) => data,
    };
    match read(job, &cached.reader, &data, range, scratch, &mut see)? {
        Ok(_) if !cached.entry.check(job.block, crc.value()) => Ok(None),
        Ok(route) if agrees => Ok(file.verifier.admit(job.block, crc.value(), hasher).then_some(route)),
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
    context
        .reporter
        .warn(&file.label, format!("part of `{}` is damaged in the cache, and has to be fetched again", file.label));
    // Whoever finds the block there again must not take it for the one that was proven.
    let _ = cached.entry.set_note(super::proof::CHECKSUMS, &[]);
    let forget = || if cached.entry.forget(job.block)? { Ok(()) } else { file.replace(cached) };
    job.setbacks = if goal.tolerate(context, forget())?.is_some() { job.setbacks + 1 } else { PATIENCE };
    job.is_repair = true;
    if job.setbacks >= PATIENCE && goal != Goal::Memory {
        let message = format!("the cache's copy of `{}` is damaged each time it is written", file.label);
        return Err(Error::new(ErrorKind::Io, message, "check the disk that holds MEGA_CACHE_DIR"));
    }
    Ok(job)
}

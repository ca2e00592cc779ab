//! Reads one block from local disk into its targets, and checks it while its bytes are in the core's cache.
//!
//! A block of the cache must have the CRC that the cache has recorded; if not, it is fetched again. A block of a local
//! file must match the manifest, if there is one; if not, the transfer fails, since there is no other copy.

use std::fs::File;
use std::io::ErrorKind::{NotFound, UnexpectedEof};
use std::ops::Range;
use std::sync::Arc;

use mega_cache::Crc;
use sha2::{Digest, Sha256};

use super::small::read_cached_part;
use crate::backend::nogds::{DirectRead, ReadError, ReadFrom, Reader, Readers, SECTOR};
use crate::base::ranges::length;
use crate::file::{BlockCheck, LocalFile, MAX_TRIES, OpenEntry, Origin, OwnChecksumsMark, announce_reading};
use crate::format::manifest::Hash;
use crate::memory::host::Buffer;
use crate::memory::target::Target;
use crate::transfer::delta::{self, BuildOutcome};
use crate::transfer::goal::{Goal, Recheck};
use crate::transfer::job::{Job, MAX_CACHE_FAILURES, ServedBy};
use crate::{Error, ErrorKind, Result};

/// What has become of a job.
pub(super) enum Outcome {
    /// `from_disk` is false if the page cache had the block.
    Finished { from_disk: bool },
    /// Local disk has no good copy of the block.
    MustFetch(Job),
}

/// Carries out `job` on the calling thread. `scratch` is a buffer of a block's size.
pub(super) fn read_block(mut job: Job, goal: Goal, scratch: &mut Buffer) -> Result<Outcome> {
    let file = job.file.clone();
    let is_built = std::mem::take(&mut job.needs_building);
    if is_built {
        let outcome = delta::build_block(&file, job.block, scratch, job.page_releaser.is_some());
        if goal.tolerate(&file.context, outcome)? != Some(BuildOutcome::InCache) {
            return Ok(Outcome::MustFetch(job));
        }
        if job.targets.is_empty() {
            job.finish(ServedBy::Cache);
            return Ok(Outcome::Finished { from_disk: false });
        }
    }

    let read_from = if let Origin::Local(local) = &file.origin {
        read_local(&mut job, local, goal, scratch)?
    } else {
        let Some(open) = file.open_entry() else {
            job.finished_read = None;
            return Ok(Outcome::MustFetch(job));
        };
        let Some(read_from) = read_cached(&mut job, &open, scratch)? else {
            if !file.context.is_speculative {
                discard_damaged_block(&mut job, &open, goal)?;
            }
            return Ok(Outcome::MustFetch(job));
        };
        read_from
    };

    let from_disk = !matches!(read_from, ReadFrom::PageCache);
    if !from_disk && !is_built {
        // The pages were there before this transfer, so somebody may be using them.
        job.page_releaser = None;
    }
    job.finish(if file.is_local() { ServedBy::Source } else { ServedBy::Cache });
    if let ReadFrom::FellBack(error) = read_from {
        let message = format!("direct I/O failed for `{}` ({error}); reading through the page cache", file.label);
        file.context.reporter.warn("direct", message);
    }
    Ok(Outcome::Finished { from_disk })
}

/// The direct read into a scratch buffer that [`read_block`] would start with for `job`, if any.
pub(super) fn direct_read(job: &Job, goal: Goal) -> Option<DirectRead> {
    if job.needs_building || job.is_sparse || job.uploader.is_some() {
        return None;
    }
    if let Origin::Local(local) = &job.file.origin {
        return local.reader.as_direct(&*local.file().ok()?, local_range(job, goal)?, readers(job));
    }
    let open = job.file.open_entry()?;
    open.reader.as_direct(&*open.entry.file().ok()?, job.range(), readers(job))
}

/// How many loaders want the pages of the job's file. A prefetch that spares the page cache shares none.
fn readers(job: &Job) -> Readers {
    if job.page_releaser.is_some() { Readers::One } else { announce_reading(&job.file) }
}

/// Reads and checks a block of the cache. `None` if it cannot be read, fails its CRC, or is not the block that the
/// file's verifier has seen.
fn read_cached(job: &mut Job, open: &OpenEntry, scratch: &mut Buffer) -> Result<Option<ReadFrom>> {
    let file = job.file.clone();
    let read_part = |target: &mut Target| read_cached_part(&file, &open.entry, target.offset, target.window.host());
    if job.is_sparse && job.targets.iter_mut().all(read_part) {
        return Ok(Some(ReadFrom::PageCache));
    }
    let data = match open.entry.file() {
        Ok(data) => data,
        Err(error) if error.kind() == NotFound => return Ok(None),
        Err(error) => return Err(Error::io("open the cache's copy of", &file.label, &error)),
    };
    let mut crc = Crc::default();
    let mut hasher = file.verifier.block_hasher(job.block);
    let compares_header = file.awaits_header_comparison(job.block);
    let mut agrees_with_header = true;
    let mut inspect = |offset, bytes: &[u8]| {
        let _hashing = file.context.reporter.meters.hashing.start(bytes.len() as u64);
        crc.update(bytes);
        if let Some(hasher) = &mut hasher {
            hasher.update(bytes);
        }
        agrees_with_header &= file.agrees_with_header(offset, bytes);
    };
    let range = job.range();
    let read_from = match read_into_targets(job, &open.reader, &data, range, scratch, &mut inspect)? {
        Ok(read_from) => read_from,
        Err(ReadError::Read(_)) => return Ok(None),
        Err(ReadError::Direct(error)) => return Err(no_direct_io(&file.label, error)),
    };

    if !open.entry.check(job.block, crc.value()) {
        return Ok(None);
    }
    if !agrees_with_header {
        return Err(file.reject_header());
    }
    if compares_header {
        file.note_header_comparison(job.block);
    }
    Ok(file.verifier.admit(job.block, crc.value(), hasher).then_some(read_from))
}

/// Reads a block of a local file, and checks it if a manifest lists the file.
fn read_local(job: &mut Job, local: &LocalFile, goal: Goal, scratch: &mut Buffer) -> Result<ReadFrom> {
    let file = job.file.clone();
    let Some(range) = local_range(job, goal) else { return Ok(ReadFrom::PageCache) };
    let manifest = file.manifest_entry().filter(|_| is_checked_by_manifest(job, goal));
    // Only the first read of a block is hashed. Later ones are compared with the CRC that it had then.
    let is_first_read = manifest.is_some_and(|manifest| manifest.passed_crc(job.block).get().is_none());
    let mut sha256 = is_first_read.then(Sha256::new);
    let mut crc = Crc::default();
    let mut agrees_with_header = true;
    let mut inspect = |offset, bytes: &[u8]| {
        if manifest.is_some() {
            let _hashing = file.context.reporter.meters.hashing.start(bytes.len() as u64);
            crc.update(bytes);
            if let Some(sha256) = &mut sha256 {
                sha256.update(bytes);
            }
        }
        agrees_with_header &= file.agrees_with_header(offset, bytes);
    };
    let read_from = match read_into_targets(job, &local.reader, &*local.file()?, range, scratch, &mut inspect)? {
        Ok(read_from) => read_from,
        Err(ReadError::Read(error)) if error.kind() == UnexpectedEof => return Err(Error::changed(&file.label)),
        Err(ReadError::Read(error)) => return Err(Error::io("read", &file.label, &error)),
        Err(ReadError::Direct(error)) => return Err(no_direct_io(&file.label, error)),
    };

    if !agrees_with_header {
        return Err(file.reject_header());
    }
    if let Some(manifest) = manifest {
        let hash_passes = sha256.is_none_or(|sha256| {
            manifest.check_block(job.block, Hash(sha256.finalize().into()), MAX_TRIES) == BlockCheck::Passed
        });
        if !hash_passes || *manifest.passed_crc(job.block).get_or_init(|| crc.value()) != crc.value() {
            return Err(file.manifest_mismatch(&job.range()));
        }
    }
    Ok(read_from)
}

/// Whether the block of a local file is to be compared with a manifest.
fn is_checked_by_manifest(job: &Job, goal: Goal) -> bool {
    let is_wanted = !job.targets.is_empty() || goal.recheck() != Recheck::Unsealed;
    is_wanted && job.file.manifest_entry().is_some()
}

/// What has to be read of a local file's block: all of it for a check, else what the targets want. `None` if nothing.
fn local_range(job: &Job, goal: Goal) -> Option<Range<u64>> {
    if is_checked_by_manifest(job, goal) {
        return Some(job.range());
    }
    Some(job.targets.first()?.offset / SECTOR * SECTOR..job.targets.last()?.end())
}

/// Reads `range`, which starts on a sector, into the job's targets, and shows all its bytes to `inspect` in order.
///
/// The outer error is the GPU's. The inner one is the read's, which the caller may be able to make up for.
fn read_into_targets(
    job: &mut Job,
    reader: &Reader,
    file: &File,
    range: Range<u64>,
    scratch: &mut Buffer,
    inspect: &mut impl FnMut(u64, &[u8]),
) -> Result<Result<ReadFrom, ReadError>> {
    if let Some(read) = job.finished_read.take()
        && reader.has_planned(&read, &range)
    {
        reader.deliver(range.start, &scratch[..read.len()], &mut job.targets, inspect);
        return Ok(Ok(ReadFrom::Disk));
    }
    let readers = readers(job);
    let Some(uploader) = &job.uploader else {
        return Ok(reader.read(file, range, readers, &mut job.targets, scratch, inspect));
    };

    // A bad block is sent to the GPU too. The good one follows it in the same stream, or else the transfer fails.
    let offset = range.start;
    let len = length(&range) as usize;
    // What such a copy costs is the wait for a page-locked buffer that the GPU has finished with.
    let waiting = job.file.context.reporter.meters.copies.start(len as u64);
    uploader.send_block(&mut job.targets, offset, len, |buffer| {
        drop(waiting);
        reader.read(file, range, readers, &mut [], buffer, inspect)
    })
}

fn no_direct_io(label: &str, error: std::io::Error) -> Error {
    let message = format!("direct I/O does not work for `{label}`: {error}");
    Error::new(ErrorKind::Unsupported, message, "set --direct-io or MEGA_DIRECT_IO to auto").with_source(error)
}

/// Takes the job's block out of the cache, so that it can be fetched again.
fn discard_damaged_block(job: &mut Job, open: &Arc<OpenEntry>, goal: Goal) -> Result<()> {
    let file = &job.file;
    let message = format!("part of `{}` is damaged in the cache, and has to be fetched again", file.label);
    file.context.reporter.warn(&file.label, message);
    // Whoever finds the block there again must not take it for the one that passed the file's own checksums.
    OwnChecksumsMark::invalidate_note(&open.entry);

    let discarded = match open.entry.forget(job.block) {
        Ok(true) => Ok(()),
        // A sealed entry cannot be changed.
        Ok(false) => file.replace_entry(open),
        Err(error) => Err(error.into()),
    };
    let is_discarded = goal.tolerate(&file.context, discarded)?.is_some();
    job.cache_failures = if is_discarded { job.cache_failures + 1 } else { MAX_CACHE_FAILURES };
    job.is_repair = true;
    if job.cache_failures >= MAX_CACHE_FAILURES && goal.needs_cache() {
        let message = format!("the cache's copy of `{}` is damaged each time it is written", file.label);
        return Err(Error::new(ErrorKind::Io, message, "check the disk that holds MEGA_CACHE_DIR"));
    }
    Ok(())
}

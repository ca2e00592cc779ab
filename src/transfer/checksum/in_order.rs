//! Hashes a file from front to back while its blocks arrive in any order, for a checksum that is not a CRC.
//!
//! Finished jobs wait here for their turn. They hold no bytes of their own: each block is put together again from its
//! targets, so that the hash is of what the caller gets, and from the cache where no target wants it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use mega_cache::{BLOCK_SIZE, Crc, block_count};
use mega_drivers::Writable;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::Result;
use crate::base::ranges::length;
use crate::base::runtime::{blocking, locked};
use crate::file::{FileHasher, SourceFile};
use crate::memory::host::Buffer;
use crate::transfer::job::Job;

/// What the files of one transfer share for hashing: some cores, and a buffer for each core.
pub(crate) struct HashingPool {
    cores: Semaphore,
    /// Mappings rather than `Vec`s: the allocator would keep buffers of this size, and from then on the connections'
    /// too.
    buffers: Mutex<Vec<Buffer>>,
}

impl HashingPool {
    pub fn new(cores: usize) -> Self {
        Self { cores: Semaphore::new(cores), buffers: Mutex::default() }
    }

    fn take_buffer(&self) -> Result<Buffer> {
        let spare = locked(&self.buffers).pop();
        spare.map_or_else(|| Buffer::with_len(BLOCK_SIZE), Ok)
    }
}

/// Hashes `file` from its `finished_jobs`, and tells its verifier the result. If some block cannot be had, it tells
/// nothing.
pub(crate) async fn hash_in_order(
    file: Arc<SourceFile>,
    mut finished_jobs: UnboundedReceiver<Job>,
    pool: Arc<HashingPool>,
) -> Result<()> {
    let Some(checksum) = file.verifier.due_checksum() else { return Ok(()) };
    let mut hasher = FileHasher::new(checksum, file.size);
    let mut waiting = BTreeMap::new();
    for block in 0..block_count(file.size) {
        let job = loop {
            if let Some(job) = waiting.remove(&block) {
                break job;
            }
            let Some(job) = finished_jobs.recv().await else { return Ok(()) };
            waiting.insert(job.block, job);
        };
        let _core = pool.cores.acquire().await;
        let mut buffer = pool.take_buffer()?;
        let (advanced, buffer) = blocking(move || (hash_block(hasher, job, &mut buffer), buffer)).await;
        locked(&pool.buffers).push(buffer);
        let Some(advanced) = advanced? else { return Ok(()) };
        hasher = advanced;
    }
    file.verifier.record_hash(hasher.matches());
    Ok(())
}

/// Adds the block of `job` to `hasher`, and gives that back. `None` if the block cannot be had.
fn hash_block(mut hasher: FileHasher, mut job: Job, buffer: &mut [u8]) -> Result<Option<FileHasher>> {
    let Some(bytes) = reassemble(&mut job, buffer)? else { return Ok(None) };
    let file = &job.file;
    file.check_against_header(job.range().start, bytes)?;
    if !file.verifier.admit(job.block, Crc::of(bytes), None) {
        return Err(file.reject_checksum());
    }
    file.context.reporter.meters.hashing.time(bytes.len(), || hasher.update(bytes));
    job.release_pages();
    Ok(Some(hasher))
}

/// Puts the block together in `buffer` as the caller has got it. What no target holds comes from the header's bytes, or
/// else from the cache. `None` if the cache is needed and does not have it.
fn reassemble<'a>(job: &mut Job, buffer: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
    let range = job.range();
    let bytes = &mut buffer[..length(&range) as usize];
    let targets_start = job.targets.first().map_or(range.end, |target| target.offset);
    let before_targets = range.start as usize..targets_start as usize;
    let head = job.file.header_bytes().and_then(|header| header.head.get(before_targets)).unwrap_or_default();
    bytes[..head.len()].copy_from_slice(head);

    let target_bytes: usize = job.targets.iter().map(|target| target.window.len()).sum();
    let needs_cache = head.len() + target_bytes != bytes.len();
    if needs_cache && !job.file.entry().is_some_and(|entry| entry.read_whole(job.block, bytes)) {
        return Ok(None);
    }
    for target in &mut job.targets {
        let part = &mut bytes[(target.offset - range.start) as usize..][..target.window.len()];
        match target.window.slice_mut(0..part.len()) {
            Writable::Host(delivered) => part.copy_from_slice(delivered),
            Writable::Device(delivered) => delivered.read(part)?,
        }
    }
    Ok(Some(bytes))
}

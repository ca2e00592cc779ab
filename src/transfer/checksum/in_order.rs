//! Hashes a file from front to back while its blocks arrive in any order, for a checksum that is not a CRC. If that
//! is made from the hashes of an upload's parts, each part is hashed by itself, so that one file can use all cores.
//!
//! Finished jobs wait here for their turn. They hold no bytes of their own: each block is put together again from its
//! targets, so that the hash is of what the caller gets, and from the cache where no target wants it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use futures_util::future::try_join_all;
use mega_cache::{BLOCK_SIZE, Crc, blocks_of};
use mega_drivers::Writable;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::{Semaphore, oneshot};

use crate::Result;
use crate::base::ranges::length;
use crate::base::runtime::{blocking, locked};
use crate::file::{PartHasher, SourceFile, parts_match};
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

/// A finished job. Two parts share it if one ends within its block.
type SharedJob = Arc<Mutex<Job>>;

/// Hashes `file` from its `finished_jobs`, and tells its verifier the result. If some block cannot be had, it tells
/// nothing.
pub(crate) async fn hash_in_order(
    file: Arc<SourceFile>,
    mut finished_jobs: UnboundedReceiver<Job>,
    pool: Arc<HashingPool>,
) -> Result<()> {
    let Some(checksum) = file.verifier.due_checksum() else { return Ok(()) };
    let mut senders = HashMap::<usize, Vec<oneshot::Sender<SharedJob>>>::new();
    let mut parts = Vec::new();
    for hasher in PartHasher::for_each_part(checksum, file.size) {
        let mut jobs = Vec::new();
        for block in blocks_of(&hasher.remaining) {
            let (sender, job) = oneshot::channel();
            senders.entry(block).or_default().push(sender);
            jobs.push(job);
        }
        parts.push(hash_part(hasher, jobs, &pool));
    }
    let hand_out = async move {
        while let Some(job) = finished_jobs.recv().await {
            let to_parts = senders.remove(&job.block).unwrap_or_default();
            let shares = std::iter::repeat_n(Arc::new(Mutex::new(job)), to_parts.len());
            for (sender, share) in to_parts.into_iter().zip(shares) {
                // This fails if the part has been given up.
                let _ = sender.send(share);
            }
        }
        Ok(())
    };
    let ((), hashes) = tokio::try_join!(hand_out, try_join_all(parts))?;
    if let Some(hashes) = hashes.into_iter().collect::<Option<Vec<_>>>() {
        file.verifier.record_hash(parts_match(checksum, &hashes));
    }
    Ok(())
}

/// The hash of one part, from the `jobs` of its blocks. `None` if one of those cannot be had.
async fn hash_part(
    mut hasher: PartHasher,
    jobs: Vec<oneshot::Receiver<SharedJob>>,
    pool: &HashingPool,
) -> Result<Option<Vec<u8>>> {
    for job in jobs {
        let Ok(job) = job.await else { return Ok(None) };
        let _core = pool.cores.acquire().await;
        let mut buffer = pool.take_buffer()?;
        let (advanced, buffer) = blocking(move || (hash_block(hasher, job, &mut buffer), buffer)).await;
        locked(&pool.buffers).push(buffer);
        let Some(advanced) = advanced? else { return Ok(None) };
        hasher = advanced;
    }
    Ok(Some(hasher.finish()))
}

/// Adds the block of `job` to `hasher`, and gives that back. `None` if the block cannot be had.
fn hash_block(mut hasher: PartHasher, job: SharedJob, buffer: &mut [u8]) -> Result<Option<PartHasher>> {
    let mut own = locked(&job);
    let (file, block, offset) = (own.file.clone(), own.block, own.range().start);
    let Some(bytes) = reassemble(&mut own, buffer)? else { return Ok(None) };
    drop(own);
    file.check_against_header(offset, bytes)?;
    if !file.verifier.admit(block, Crc::of(bytes), None) {
        return Err(file.reject_checksum());
    }
    let (hashing, before) = (&file.context.reporter.meters.hashing, hasher.remaining.start);
    hashing.time(0, || hasher.update(offset, bytes));
    hashing.add_bytes(hasher.remaining.start - before);
    if let Some(Ok(job)) = Arc::into_inner(job).map(Mutex::into_inner) {
        job.release_pages();
    }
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

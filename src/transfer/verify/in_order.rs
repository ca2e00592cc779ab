//! Hashes a file from front to back while its blocks arrive in any order, for a checksum that is not a CRC.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use mega_cache::{BLOCK_SIZE, Crc, block_count};
use mega_drivers::Room;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::UnboundedReceiver;

use super::FileHasher;
use super::conclude::mismatch;
use crate::Result;
use crate::base::ranges::length;
use crate::base::runtime::{blocking, locked};
use crate::memory::host::Buffer;
use crate::transfer::SourceFile;
use crate::transfer::plan::Job;

/// What the files of one transfer share for hashing: some cores, and a buffer for each. They are mapped, since the
/// allocator would keep buffers of this size, and from then on the connections' too.
pub(in crate::transfer) struct Hashing {
    cores: Semaphore,
    buffers: Mutex<Vec<Buffer>>,
}

impl Hashing {
    pub fn new(cores: usize) -> Self {
        Self { cores: Semaphore::new(cores), buffers: Mutex::default() }
    }
}

/// Hashes `file` from its finished `jobs`, and tells its verifier. If some block is not to be had, it tells nothing.
pub(in crate::transfer) async fn hash(
    file: Arc<SourceFile>,
    mut jobs: UnboundedReceiver<Job>,
    hashing: Arc<Hashing>,
) -> Result<()> {
    let Some((checksum, size)) = file.verifier.due_checksum() else { return Ok(()) };
    let (mut hasher, mut early) = (FileHasher::new(checksum, size), BTreeMap::new());
    for block in 0..block_count(size) {
        let job = loop {
            if let Some(job) = early.remove(&block) {
                break job;
            }
            let Some(job) = jobs.recv().await else { return Ok(()) };
            early.insert(job.block, job);
        };
        let _core = hashing.cores.acquire().await;
        let mut buffer = locked(&hashing.buffers).pop().map_or_else(|| Buffer::with_len(BLOCK_SIZE), Ok)?;
        let (fed, buffer) = blocking(move || (feed(hasher, job, &mut buffer), buffer)).await;
        locked(&hashing.buffers).push(buffer);
        let Some(fed) = fed? else { return Ok(()) };
        hasher = fed;
    }
    file.verifier.note_hashed(hasher.matches());
    Ok(())
}

fn feed(mut hasher: FileHasher, mut job: Job, buffer: &mut [u8]) -> Result<Option<FileHasher>> {
    let bytes = &mut buffer[..length(&job.range()) as usize];
    if !assemble(&mut job, bytes)? {
        return Ok(None);
    }
    if !job.file.agrees_with_header(job.range().start, bytes) {
        return Err(job.file.reject_header());
    }
    if !job.file.verifier.admit(job.block, Crc::of(bytes), None) {
        return Err(mismatch(&job.file));
    }
    job.file.context.reporter.meters.hashing.time(bytes.len(), || hasher.update(bytes));
    job.release();
    Ok(Some(hasher))
}

/// Makes `bytes` the block as the caller got it, if it can. What no target holds comes from the header's bytes,
/// or else from the cache.
fn assemble(job: &mut Job, bytes: &mut [u8]) -> Result<bool> {
    let range = job.range();
    let before_targets = job.targets.first().map_or(range.end, |target| target.offset) as usize;
    let head = job.file.edges.get().and_then(|edges| edges.head.get(range.start as usize..before_targets));
    let head = head.unwrap_or_default();
    bytes[..head.len()].copy_from_slice(head);
    let is_covered = head.len() + job.targets.iter().map(|target| target.window.len()).sum::<usize>() == bytes.len();
    if !is_covered && !job.file.entry().is_some_and(|entry| entry.read_whole(job.block, bytes)) {
        return Ok(false);
    }
    for target in &mut job.targets {
        let part = &mut bytes[(target.offset - range.start) as usize..][..target.window.len()];
        match target.window.room(0..part.len()) {
            Room::Host(held) => part.copy_from_slice(held),
            Room::Device(held) => held.read(part)?,
        }
    }
    Ok(true)
}

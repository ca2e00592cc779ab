//! Checks a file against the hash that its store publishes, once, while its blocks arrive.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use mega_cache::{BLOCK_SIZE, Crc, block_count};
use mega_drivers::Room;
use mega_remote::{Digest, Version};
use sha2::Digest as _;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::UnboundedReceiver;

use super::ModelFile;
use super::plan::Job;
use crate::backends::host::Buffer;
use crate::ranges::length;
use crate::runtime::{blocking, locked};
use crate::{Error, Result};

impl ModelFile {
    pub(super) fn digest(&self) -> Option<&Digest> {
        match &self.info()?.version {
            Version::Commit { digest, .. } => Some(digest),
            _ => None,
        }
    }

    pub fn has_digest(&self) -> bool {
        self.digest().is_some()
    }

    /// Whether the file has a published hash that the cache's copy is not known to match.
    pub fn awaits_digest(&self) -> bool {
        let (Some(_), Some(remote)) = (self.digest(), self.as_remote()) else { return false };
        !self.entry().is_some_and(|entry| remote.proof.holds_for(&entry))
    }

    pub(super) fn save_proof(&self) {
        self.as_remote().zip(self.entry()).into_iter().for_each(|(remote, entry)| remote.proof.save(&entry));
    }

    pub(super) fn reject_digest(&self) -> Error {
        let error = self.reject("it does not match the hash that the hub publishes");
        self.rejected.get_or_init(|| error).clone()
    }

    pub fn check_not_rejected(&self) -> Result<()> {
        self.rejected.get().cloned().map_or(Ok(()), Err)
    }
}

enum State {
    Sha256(sha2::Sha256),
    GitBlob(sha1::Sha1),
}

/// A published hash being checked.
pub(crate) struct DigestCheck {
    state: State,
    published: String,
}

impl DigestCheck {
    pub fn new(file: &ModelFile) -> Option<Self> {
        let (state, published) = match file.digest()? {
            Digest::Sha256(hex) => (State::Sha256(sha2::Sha256::new()), hex),
            Digest::GitBlob(hex) => (State::GitBlob(sha1::Sha1::new_with_prefix(format!("blob {}\0", file.size))), hex),
        };
        Some(Self { state, published: published.clone() })
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match &mut self.state {
            State::Sha256(state) => state.update(bytes),
            State::GitBlob(state) => state.update(bytes),
        }
    }

    pub fn passes(self) -> bool {
        let computed = match self.state {
            State::Sha256(state) => hex::encode(state.finalize()),
            State::GitBlob(state) => hex::encode(state.finalize()),
        };
        computed.eq_ignore_ascii_case(&self.published)
    }
}

/// What the files of one transfer share for hashing: some cores, and a buffer for each. They are mapped, since the
/// allocator would keep buffers of this size, and from then on the connections' too.
pub(super) struct Hashing {
    cores: Semaphore,
    buffers: Mutex<Vec<Buffer>>,
}

impl Hashing {
    pub fn new(cores: usize) -> Self {
        Self { cores: Semaphore::new(cores), buffers: Mutex::default() }
    }
}

struct Hasher {
    check: DigestCheck,
    crcs: Vec<u8>,
}

/// Hashes `file` from its finished `jobs`, which may come in any order. False if some block was not to be had.
pub(super) async fn verify(
    file: Arc<ModelFile>,
    mut jobs: UnboundedReceiver<Job>,
    hashing: Arc<Hashing>,
) -> Result<bool> {
    let (Some(check), Some(remote)) = (DigestCheck::new(&file), file.as_remote()) else { return Ok(true) };
    let (mut hasher, mut early) = (Hasher { check, crcs: Vec::new() }, BTreeMap::new());
    for block in 0..block_count(file.size) {
        let job = loop {
            if let Some(job) = early.remove(&block) {
                break job;
            }
            let Some(job) = jobs.recv().await else { return Ok(false) };
            early.insert(job.block, job);
        };
        let _core = hashing.cores.acquire().await;
        let mut buffer = locked(&hashing.buffers).pop().map_or_else(|| Buffer::with_len(BLOCK_SIZE), Ok)?;
        let (fed, buffer) = blocking(move || (hasher.take(job, &mut buffer), buffer)).await;
        locked(&hashing.buffers).push(buffer);
        let Some(fed) = fed? else { return Ok(false) };
        hasher = fed;
    }
    if !hasher.check.passes() {
        return Err(file.reject_digest());
    }
    remote.proof.set(hasher.crcs, file.entry().as_deref());
    Ok(true)
}

impl Hasher {
    fn take(mut self, mut job: Job, buffer: &mut [u8]) -> Result<Option<Self>> {
        let bytes = &mut buffer[..length(&job.range()) as usize];
        if !assemble(&mut job, bytes)? {
            return Ok(None);
        }
        if !job.file.agrees_with_header(job.range().start, bytes) {
            return Err(job.file.reject_header());
        }
        job.file.context.meters.hashing.time(bytes.len(), || self.check.update(bytes));
        self.crcs.extend(Crc::of(bytes).to_le_bytes());
        job.release();
        Ok(Some(self))
    }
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

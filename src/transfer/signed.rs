//! Hashes whole files against their signed digests, and so learns a signed hash for each of their blocks.
//!
//! A signature has one hash for a whole file, which cannot check a part of it. But once a file has matched, the hashes
//! that its blocks had in that same pass are as good as signed, and every later read is checked against them.
//!
//! The cache remembers a pass, so that a warm start does not repeat it:
//!
//! - For a file in a manifest that is not signed, the pass shows the manifest's hashes to be true. That holds for good,
//!   and a link records it.
//! - Any other file has an entry that runs without a signature may write to, unchecked. So its hashes go into a note,
//!   and only once the entry is sealed. A sealed entry is never written to again, and one that replaces it has no
//!   notes.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::StreamExt;
use mega_cache::{Key, block_count};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::goal::is_cache_failure;
use super::plan::Plan;
use super::run::cache_and_seal;
use super::scan::{Blocks, blocks_at_source, files_at_once};
use super::whole::blocks_in_cache;
use crate::Result;
use crate::base::ranges::overlap;
use crate::base::runtime::{all, blocking};
use crate::context::Context;
use crate::file::{HashedBlock, SourceFile};
use crate::format::manifest::{FileChecksums, Sha};
use crate::format::signature::{DigestCheck, FileDigest};

const NOTE: &str = "signed";

/// Whether files are brought into the cache as they are hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caching {
    On,
    Off,
}

/// The hashes of a file that has matched a signed digest. Its serialised form, which the note holds, is fixed.
#[derive(Serialize, Deserialize)]
struct SignedHashes {
    /// The [id](FileDigest::id) of that digest.
    digest: Sha,
    sha256: Sha,
    blocks: Vec<Sha>,
}

impl SignedHashes {
    fn into_checksums(self, size: u64) -> FileChecksums {
        FileChecksums { size, sha256: self.sha256, etag: None, header: vec![], blocks: self.blocks, chunks: vec![] }
    }
}

/// Fails unless each of `files` has its digest. Returns them, in any order, with signed hashes for their blocks.
pub(crate) async fn hash_against_signature(
    context: &Arc<Context>,
    files: Vec<(Arc<SourceFile>, &FileDigest)>,
    caching: Caching,
) -> Result<Vec<Arc<SourceFile>>> {
    let mut signed = Vec::new();
    let mut unknown = Vec::new();
    for (file, digest) in files {
        match recall(&file, digest) {
            Some(file) => signed.push(file),
            None => unknown.push((file, digest)),
        }
    }
    if unknown.is_empty() {
        return Ok(signed);
    }
    if caching == Caching::On {
        let plans = unknown.iter().map(|(file, _)| Plan::whole(file)).collect();
        match cache_and_seal(context, plans, true).await {
            // The files are then hashed at their source, and fetched again when they are read.
            Err(error) if is_cache_failure(&error) => context.reporter.warn_uncached(&error),
            other => _ = other?,
        }
    }
    let passes = unknown.into_iter().map(|(file, digest)| hash_whole(file, digest)).collect();
    signed.extend(all(passes, files_at_once(context)).await?);
    Ok(signed)
}

/// Whether `file`, which is read at its source, has `digest`. The cache has no part in it.
pub(crate) async fn matches_signature(file: &Arc<SourceFile>, digest: &FileDigest) -> Result<bool> {
    Ok(Pass::new(file, digest).run(file, blocks_at_source(file)).await?.check.finish().is_some())
}

/// The name of the link which says that a file with these `checksums` has `digest`.
fn link_name(checksums: &FileChecksums, digest: &FileDigest) -> Key {
    let header = serde_json::to_string(&checksums.header).expect("checksums are plain data");
    let content = checksums.content_key().to_string();
    Key::of(["signed".into(), digest.id().to_string(), content, checksums.sha256.to_string(), header])
}

/// `file` with signed block hashes, if the cache remembers a pass that still holds.
fn recall(file: &Arc<SourceFile>, digest: &FileDigest) -> Option<Arc<SourceFile>> {
    if !file.uses_cache() {
        return None;
    }
    if let Some(checksums) = file.manifest_checksums() {
        file.context.cache.link(&link_name(checksums, digest))?;
        file.verifier.record_signed();
        return Some(file.clone());
    }
    let open = file.open_entry().filter(|open| open.entry.is_sealed())?;
    let noted: SignedHashes = serde_json::from_slice(&open.entry.note(NOTE)?).ok()?;
    let holds = noted.digest == digest.id() && noted.blocks.len() == block_count(file.size);
    holds.then(|| file.with_signed_checksums(noted.into_checksums(file.size), Some(open)))
}

/// Reads all of `file`, from the cache if that has it. Returns it with signed block hashes, or fails.
async fn hash_whole(file: Arc<SourceFile>, digest: &FileDigest) -> Result<Arc<SourceFile>> {
    let requests_before = file.request_count.load(Relaxed);
    let mut hashed_entry = file.open_entry().filter(|open| open.entry.is_complete());
    let was_sealed = hashed_entry.as_ref().is_some_and(|open| open.entry.is_sealed());
    let blocks = if hashed_entry.is_some() { blocks_in_cache(&file) } else { blocks_at_source(&file) };
    let Pass { check, blocks, header } = Pass::new(&file, digest).run(&file, blocks).await?;
    let Some(sha256) = check.finish() else {
        let may_be_damaged_on_the_way = file.manifest_checksums().is_none() && !file.verifier.has_passed();
        if may_be_damaged_on_the_way && !file.is_offline() {
            file.discard();
        }
        return Err(file.signature_mismatch());
    };

    if let Some(listed) = file.manifest_checksums() {
        let header = header.into_iter().map(|(_, hasher)| hasher.finalize());
        let has_true_header = listed.header.iter().zip(header).all(|((.., listed), found)| listed.0 == found[..]);
        if listed.blocks != blocks || listed.sha256 != sha256 || !has_true_header {
            return Err(file.manifest_mismatch(&(0..file.size)));
        }
        if file.uses_cache() {
            // The link lasts as long as the entry. Without it, the next run hashes the file again.
            let _ = file.context.cache.set_link(&link_name(listed, digest), file.entry_key());
        }
        file.verifier.record_signed();
        return Ok(file);
    }

    // If a block had to be fetched again, the entry may not hold the bytes that were hashed.
    hashed_entry.take_if(|_| file.request_count.load(Relaxed) != requests_before);
    let hashes = SignedHashes { digest: digest.id(), sha256, blocks };
    if let Some(open) = &hashed_entry
        && was_sealed
    {
        // Without the note, the next run hashes the file again.
        let _ = open.entry.set_note(NOTE, &serde_json::to_vec(&hashes).expect("hashes are plain data"));
    }
    Ok(file.with_signed_checksums(hashes.into_checksums(file.size), hashed_entry))
}

/// What is computed in one read of a file from front to back.
struct Pass {
    check: DigestCheck,
    blocks: Vec<Sha>,
    /// A hasher for each range of the header that the file's manifest has a hash for.
    header: Vec<(Range<u64>, Sha256)>,
}

impl Pass {
    fn new(file: &SourceFile, digest: &FileDigest) -> Self {
        let listed = file.manifest_checksums().into_iter().flat_map(|checksums| &checksums.header);
        let header = listed.map(|(offset, size, _)| (*offset..offset + size, Sha256::new())).collect();
        Self { check: DigestCheck::new(digest), blocks: Vec::new(), header }
    }

    /// Takes all `blocks` of `file`. They count towards progress.
    async fn run(mut self, file: &SourceFile, mut blocks: Blocks) -> Result<Self> {
        let reporter = &file.context.reporter;
        reporter.add_total(file.size);
        while let Some(block) = blocks.next().await.transpose()? {
            reporter.add_done(block.bytes.len() as u64);
            let hashing = reporter.meters.hashing.clone();
            let update = move || {
                hashing.time(block.bytes.len(), || self.update(&block));
                self
            };
            self = blocking(update).await;
        }
        Ok(self)
    }

    fn update(&mut self, block: &HashedBlock) {
        self.check.update(&block.bytes);
        self.blocks.push(block.sha256);
        for (range, hasher) in &mut self.header {
            if let Some((_, in_block)) = overlap(range, &block.range) {
                hasher.update(&block.bytes[in_block]);
            }
        }
    }
}

//! What a folder's manifest says about one file, and the checks of the file's blocks against it.
//!
//! Such a file's entry in the cache is named by its content, so files with the same bytes share one. That is safe
//! because every writer of such an entry checks a block's SHA-256 before it writes the block's last bytes: a complete
//! block has passed.
//!
//! But an object can be replaced under an unchanged manifest, and must not then be answered from the cache. An object
//! that is suspected of this gets an entry of its own, so that all its bytes are fetched and checked.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::{Cache, Key, OwnedPath};
use mega_remote::{StorePath, Version};

use super::delta_sources::DeltaSources;
use crate::base::runtime::locked;
use crate::format::manifest::{FileChecksums, Manifest, Sha};
use crate::format::signature::SIGNATURE;

/// How often bytes that fail their check are read before giving up. With a quarter of all replies damaged, one block in
/// 65,000 fails this often. A load then starts over once.
pub(crate) const MAX_TRIES: u8 = 8;

/// The result of comparing a block with its hash in the manifest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BlockCheck {
    Passed,
    /// It may have been damaged on the way.
    TryAgain,
    /// It has failed too often, or too many of the file's blocks have.
    GiveUp,
}

/// Which entry of the cache holds a file that a manifest lists.
pub(super) struct EntryChoice {
    pub key: Key,
    /// Whether the object may have been replaced since the manifest was written.
    pub is_suspected: bool,
}

/// One file's checksums from a manifest, and how its blocks have fared against them.
pub(crate) struct ManifestEntry {
    pub checksums: Arc<FileChecksums>,
    /// False if the checksums are instead those that the file had when it matched its signature. They then have no
    /// hashes of its header or its chunks.
    pub is_from_manifest: bool,
    /// Whether the object has the ETag that the manifest records, or in a registry the hash. `None` if it records no
    /// ETag for this location.
    has_recorded_etag: Option<bool>,
    /// The name of the cache's link to the first version that it saw at this address with this content. `None` if
    /// the manifest's ETag makes it needless, or there is no manifest.
    first_version_link: Option<Key>,
    entry_choice: OnceLock<EntryChoice>,
    /// For a local file, the CRC of each block that has passed since it was opened. Empty for a remote file.
    passed_crcs: Vec<OnceLock<u32>>,
    passed_count: AtomicU32,
    failed_count: AtomicU32,
    delta_sources: Mutex<Option<Arc<DeltaSources>>>,
    /// Whether its chunks have been indexed, so that later files can be built from them.
    pub is_indexed: AtomicBool,
}

impl ManifestEntry {
    /// The entry for the file `name`, if `manifest` lists it. `remote` is the folder and version of a remote file.
    pub(super) fn new(manifest: &Manifest, name: &str, remote: Option<(&StorePath, &Version)>) -> Option<Self> {
        // A model is signed after its manifest is written, so the signature in a manifest is an earlier one.
        let checksums = manifest.files.get(name).filter(|_| name != SIGNATURE)?.clone();
        let mut has_recorded_etag = None;
        let mut link_parts = Vec::new();
        if let Some((folder, version)) = remote {
            if manifest.is_patch_only(name) {
                // It has no object that could have been replaced.
                has_recorded_etag = Some(true);
            } else if let Some(digest) = version.sha256() {
                has_recorded_etag = Some(digest == checksums.sha256.to_string());
            } else if manifest.location == Some(folder.join("").to_string()) {
                has_recorded_etag = checksums.etag.as_ref().map(|etag| version.tag() == Some(etag));
            }
            link_parts.extend(folder.join(name).identity());
        }
        link_parts.push(checksums.sha256.to_string());
        Some(Self {
            is_from_manifest: true,
            has_recorded_etag,
            first_version_link: Some(Key::of(link_parts)).filter(|_| has_recorded_etag.is_none()),
            ..Self::with_checksums(checksums, remote.is_none())
        })
    }

    /// The entry for a file that had `checksums` when it matched its signature. The cache keeps it under `entry_key`.
    pub(super) fn signed(checksums: FileChecksums, entry_key: Key, is_local: bool) -> Self {
        let entry_choice = EntryChoice { key: entry_key, is_suspected: false }.into();
        Self { entry_choice, ..Self::with_checksums(Arc::new(checksums), is_local) }
    }

    fn with_checksums(checksums: Arc<FileChecksums>, is_local: bool) -> Self {
        let mut passed_crcs = Vec::new();
        if is_local {
            passed_crcs.resize_with(checksums.blocks.len(), OnceLock::new);
        }
        Self {
            checksums,
            is_from_manifest: false,
            has_recorded_etag: None,
            first_version_link: None,
            entry_choice: OnceLock::new(),
            passed_crcs,
            passed_count: AtomicU32::new(0),
            failed_count: AtomicU32::new(0),
            delta_sources: Mutex::default(),
            is_indexed: AtomicBool::new(false),
        }
    }

    /// Whether the object has the ETag that the manifest records for it.
    pub(super) fn has_recorded_etag(&self) -> bool {
        self.has_recorded_etag == Some(true)
    }

    /// Whether the manifest was written for another upload of the file.
    pub(super) fn is_for_another_upload(&self) -> bool {
        self.has_recorded_etag == Some(false)
    }

    /// Chooses the cache's entry for the file whose key is `file_key`. The first call decides.
    pub(super) fn entry_choice(&self, cache: &Cache, file_key: &Key) -> &EntryChoice {
        self.entry_choice.get_or_init(|| {
            let content = self.checksums.content_key();
            // A copy of a folder has new ETags. Then the first version that this cache sees is taken to be right.
            let is_expected = self.has_recorded_etag.unwrap_or_else(|| self.is_first_version(cache, file_key));
            if is_expected {
                EntryChoice { key: content, is_suspected: false }
            } else {
                EntryChoice { key: Key::of([content.to_string(), file_key.to_string()]), is_suspected: true }
            }
        })
    }

    /// Whether `file_key` is the first version that the cache has seen at this address. If there is none yet, it
    /// becomes so.
    fn is_first_version(&self, cache: &Cache, file_key: &Key) -> bool {
        let Some(link) = &self.first_version_link else { return true };
        if let Some(first) = cache.link(link) {
            return first == *file_key;
        }
        // Without the link, a later replacement goes unnoticed, and the manifest's version is loaded.
        let _ = cache.set_link(link, file_key);
        true
    }

    /// The cache's link to the first version seen at this address, unless the manifest's ETag makes it needless.
    pub(super) fn first_version_link(&self) -> Option<OwnedPath> {
        self.first_version_link.as_ref().map(OwnedPath::link)
    }

    /// Compares the `hash` of `block` with the manifest. `tries` counts the times that it has been read, with this one.
    pub fn check_block(&self, block: usize, hash: Sha, tries: u8) -> BlockCheck {
        if hash == self.checksums.blocks[block] {
            self.passed_count.fetch_add(1, Relaxed);
            return BlockCheck::Passed;
        }
        let failed_count = self.failed_count.fetch_add(1, Relaxed) + 1;
        // A file that is another one altogether should not be fetched eight times.
        let is_another_file = failed_count > 24 + 3 * self.passed_count.load(Relaxed);
        if tries >= MAX_TRIES || is_another_file { BlockCheck::GiveUp } else { BlockCheck::TryAgain }
    }

    /// The CRC that `block` of a local file had when it passed. Later reads are compared with it instead of being
    /// hashed.
    pub fn passed_crc(&self, block: usize) -> &OnceLock<u32> {
        &self.passed_crcs[block]
    }

    /// The file's delta sources. `find` is called only if they are not open already.
    pub fn delta_sources(&self, find: impl FnOnce() -> DeltaSources) -> Arc<DeltaSources> {
        locked(&self.delta_sources).get_or_insert_with(|| Arc::new(find())).clone()
    }

    /// Closes the delta sources, so that they can be evicted.
    pub(super) fn close_delta_sources(&self) {
        *locked(&self.delta_sources) = None;
    }
}

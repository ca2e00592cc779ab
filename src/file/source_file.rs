//! [`SourceFile`]: one version of one file, wherever its bytes are.
//!
//! The version is fixed when the value is made. A read gets bytes of that version, or fails.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::{Entry, Key, OwnedPath, block_range};
use mega_remote::{Object, ObjectInfo, StorePath, Version};
use tokio::sync::OnceCell;

use super::cache_handle::{CacheHandle, CachedBlocks, OpenEntry};
use super::encoded::Encoded;
use super::errors::differs_from_manifest;
use super::local::LocalFile;
use super::manifest_entry::{EntryChoice, ManifestEntry};
use super::memory::MemoryFile;
use super::verify::Verifier;
use crate::base::runtime::locked;
use crate::context::Context;
use crate::format::layout::is_document;
use crate::format::manifest::{FileChecksums, Manifest};
use crate::format::{Header, HeaderBytes};
use crate::{Error, ErrorKind, Result};

/// Whether a file of `size` bytes is supported. The cache keeps a table with a row for each block, so a store's claim
/// of a huge size must not be trusted.
pub(crate) fn is_within_limit(size: u64) -> bool {
    size <= 8 << 40
}

/// Where a file's bytes come from.
pub(crate) enum Origin {
    /// A local filesystem. The cache has no part in it.
    Local(LocalFile),
    /// A store, by way of the cache.
    Cached(Arc<Object>, CacheHandle),
    /// A store, with the cache neither read nor written. This is for checking what the store really has.
    Direct(Arc<Object>),
    /// The caller's memory. Such a file is only ever pushed, and no transfer reads it.
    Memory(MemoryFile),
}

/// One version of one file of a source.
pub(crate) struct SourceFile {
    pub context: Arc<Context>,
    /// The path below the model's folder.
    pub name: String,
    /// The path or URL that messages show.
    pub label: String,
    pub size: u64,
    /// Equal for two files exactly when they are the same version at the same address.
    pub key: Key,
    pub origin: Origin,
    pub verifier: Verifier,
    /// How many requests for its blocks have been made.
    pub request_count: AtomicU64,
    /// The size of the model that it is part of. Nothing is evicted for a model that cannot fit.
    pub footprint: AtomicU64,
    /// Whether the load that reads it has fetched it beforehand as a small shard, and counted its progress then.
    pub was_fetched_early: AtomicBool,
    /// The result of parsing its header, which is done once.
    pub header: OnceCell<Result<Arc<Header>>>,
    /// The bytes that the header was parsed from. Every later read of them must give the same.
    header_bytes: OnceLock<HeaderBytes>,
    /// The blocks that hold some of those bytes, and have been read whole and compared with them.
    compared_blocks: Mutex<HashSet<usize>>,
    /// Whether its data, or the cache's copy, is on a disk of this machine.
    pub is_on_own_disk: OnceLock<bool>,
    /// Why the file is known to be wrong. Tensors that were read before may be wrong too, so every later read fails.
    rejection: OnceLock<Error>,
    manifest_entry: Option<ManifestEntry>,
    encoded: Option<Arc<Encoded>>,
}

/// Opening a file.
impl SourceFile {
    /// Opens the local file `name` in `folder`. It is checked against `manifest`, if that lists it.
    pub fn local(context: &Arc<Context>, folder: &Path, name: &str, manifest: Option<&Manifest>) -> Result<Arc<Self>> {
        let local = LocalFile::open(context, folder.join(name))?;
        let label = local.path.display().to_string();
        let file = Self::new(context, name.into(), label, Origin::Local(local))?;
        let manifest_entry = manifest.and_then(|manifest| ManifestEntry::new(manifest, name, None));
        Ok(Arc::new(file.with_manifest_entry(manifest_entry)))
    }

    /// The object `info` in `folder`, to be read through the cache. It is checked against `manifest`, if that lists it.
    pub fn remote(
        context: &Arc<Context>,
        folder: &StorePath,
        mut info: ObjectInfo,
        manifest: Option<&Manifest>,
    ) -> Result<Arc<Self>> {
        let remote = Some((folder, &info.version));
        let mut manifest_entry = manifest.and_then(|manifest| ManifestEntry::new(manifest, &info.name, remote));
        if is_document(&info.name) {
            // An edit of a README must not stop a rollout.
            manifest_entry.take_if(|entry| entry.checksums.size != info.size || entry.is_for_another_upload());
        }
        if let (Some(entry), Version::Unpinned { clue, .. }) = (&manifest_entry, &info.version) {
            info.version = Version::Hashed { sha256: entry.checksums.sha256.to_string(), clue: clue.clone() };
        }
        let name = info.name.clone();
        let label = folder.join(&name).to_string();
        let origin = Origin::Cached(Arc::new(folder.object(info)), CacheHandle::default());
        let mut file = Self::new(context, name, label, origin)?.with_manifest_entry(manifest_entry);
        if file.manifest_entry.is_some() {
            file.encoded = manifest.and_then(|manifest| Encoded::new(context, folder, manifest, &file.name));
        }
        Ok(Arc::new(file))
    }

    /// The file `name` of `manifest`, which is that of `folder`, without asking the store whether it has an object.
    pub fn listed(context: &Arc<Context>, folder: &StorePath, manifest: &Manifest, name: &str) -> Result<Arc<Self>> {
        let checksums = &manifest.files[name];
        let info = ObjectInfo::hashed(name.into(), checksums.size, checksums.sha256.to_string());
        Self::remote(context, folder, info, Some(manifest))
    }

    /// The file `name` that has `contents`.
    pub fn in_memory(context: &Arc<Context>, name: &str, contents: MemoryFile) -> Result<Arc<Self>> {
        Self::new(context, name.into(), format!("{name} in memory"), Origin::Memory(contents)).map(Arc::new)
    }

    /// The object `info` in `folder`, to be read from its store alone.
    pub fn direct(context: &Arc<Context>, folder: &StorePath, info: ObjectInfo) -> Result<Arc<Self>> {
        let name = info.name.clone();
        let label = folder.join(&name).to_string();
        Self::new(context, name, label, Origin::Direct(Arc::new(folder.object(info)))).map(Arc::new)
    }

    /// The same version of this file, but read from its store alone. A local file is returned as it is.
    pub fn bypassing_cache(self: &Arc<Self>) -> Result<Arc<Self>> {
        let Origin::Cached(object, _) = &self.origin else { return Ok(self.clone()) };
        let direct = Self::new(&self.context, self.name.clone(), self.label.clone(), Origin::Direct(object.clone()))?;
        Ok(Arc::new(Self { encoded: self.patch_only().cloned(), ..direct }))
    }

    /// The same version of this file, whose every read is checked against `checksums`, which it had when it matched its
    /// signature. Nothing is kept of what earlier reads have found, such as its header.
    ///
    /// `hashed_entry` is its entry in the cache, if that holds exactly the bytes that matched. Otherwise that entry may
    /// have any bytes, so the file gets one that is named by its content.
    pub fn with_signed_checksums(&self, checksums: FileChecksums, hashed_entry: Option<Arc<OpenEntry>>) -> Arc<Self> {
        let entry_key = if hashed_entry.is_some() { self.key.clone() } else { checksums.content_key() };
        let origin = match &self.origin {
            Origin::Local(local) => Origin::Local(local.same_version(&self.context)),
            Origin::Cached(object, _) => Origin::Cached(object.clone(), CacheHandle::starting_with(hashed_entry)),
            Origin::Direct(object) => Origin::Direct(object.clone()),
            Origin::Memory(_) => unreachable!("a file in memory has no signature"),
        };
        let entry = ManifestEntry::signed(checksums, entry_key, self.is_local());
        let file = Self::new(&self.context, self.name.clone(), self.label.clone(), origin);
        let file = file.expect("its size has been accepted before").with_manifest_entry(Some(entry));
        file.verifier.record_signed();
        file.footprint.store(self.footprint.load(Relaxed), Relaxed);
        Arc::new(file)
    }

    fn new(context: &Arc<Context>, name: String, label: String, origin: Origin) -> Result<Self> {
        let (size, key) = match &origin {
            Origin::Local(local) => (local.size, Key::of([&label, &local.stamp])),
            Origin::Cached(object, _) | Origin::Direct(object) => (object.info().size, Key::of(object.identity())),
            Origin::Memory(contents) => (contents.size(), Key::of([fastrand::u128(..).to_string()])),
        };
        if !is_within_limit(size) {
            let message = format!("`{label}` has {size} bytes, past the limit of 8 TiB for one file");
            return Err(Error::new(ErrorKind::Unsupported, message, "split the model into shards"));
        }
        let verifier = match &origin {
            Origin::Cached(object, _) => Verifier::by_store(object),
            Origin::Local(_) | Origin::Direct(_) | Origin::Memory(_) => Verifier::default(),
        };
        Ok(Self {
            context: context.clone(),
            name,
            label,
            size,
            key,
            origin,
            verifier,
            request_count: AtomicU64::new(0),
            footprint: AtomicU64::new(0),
            was_fetched_early: AtomicBool::new(false),
            header: OnceCell::new(),
            header_bytes: OnceLock::new(),
            compared_blocks: Mutex::default(),
            is_on_own_disk: OnceLock::new(),
            rejection: OnceLock::new(),
            manifest_entry: None,
            encoded: None,
        })
    }

    /// A file of the wrong size fails only when it is read, since it may be a companion that nobody wants.
    fn with_manifest_entry(mut self, entry: Option<ManifestEntry>) -> Self {
        let Some(entry) = entry else { return self };
        if entry.checksums.size == self.size {
            self.manifest_entry = Some(entry);
            self.verifier = Verifier::by_manifest();
        } else {
            let how = format!("in size: it should have {} bytes, and has {}", entry.checksums.size, self.size);
            self.rejection = differs_from_manifest(&self.label, &how).into();
        }
        self
    }
}

/// Its origin and version.
impl SourceFile {
    /// Whether its bytes are on this machine, in a file or in memory.
    pub fn is_local(&self) -> bool {
        matches!(self.origin, Origin::Local(_) | Origin::Memory(_))
    }

    pub fn is_remote(&self) -> bool {
        !self.is_local()
    }

    /// Whether nothing of it may be fetched, because mega is offline, or is so for this file's store.
    pub fn is_offline(&self) -> bool {
        self.context.options.offline || self.object().is_some_and(Object::is_offline)
    }

    /// Whether it is read through the cache. That does not mean that the cache has any of it yet.
    pub fn uses_cache(&self) -> bool {
        matches!(self.origin, Origin::Cached(..))
    }

    /// The object in the store, for a remote file.
    pub fn object(&self) -> Option<&Object> {
        match &self.origin {
            Origin::Local(_) | Origin::Memory(_) => None,
            Origin::Cached(object, _) | Origin::Direct(object) => Some(object),
        }
    }

    /// What the store has said about a remote file: its name, size and version.
    pub fn info(&self) -> Option<&ObjectInfo> {
        self.object().map(Object::info)
    }

    /// Whether the store gives no way to tell this version from the next.
    pub fn lacks_etag(&self) -> bool {
        self.info().is_some_and(|info| matches!(info.version, Version::Unpinned { .. }))
    }

    /// Whether its version is a hash of it, which the hub or a registry publishes.
    pub fn has_digest(&self) -> bool {
        self.info().is_some_and(|info| info.version.commit().is_some())
    }

    /// Whether it is in a registry's archive that has been unpacked to the cache.
    pub fn is_unpacked(&self) -> bool {
        self.info().is_some_and(|info| matches!(&info.version, Version::Layer(layer) if layer.is_unpacked()))
    }

    /// Whether every request for it is answered from its first byte, so that there should be only one.
    pub fn needs_one_stream(&self) -> bool {
        self.object().is_some_and(Object::needs_one_stream)
    }

    /// When it was written, in seconds since 1970. `None` if that is unknown, or says nothing about its version.
    pub fn modified(&self) -> Option<u64> {
        match &self.origin {
            Origin::Local(local) => local.modified(),
            Origin::Cached(object, _) | Origin::Direct(object) => object.info().modified,
            Origin::Memory(_) => None,
        }
    }

    /// Fails if it is a local file that has been written to since it was opened.
    pub fn check_unwritten(&self) -> Result<()> {
        if let Origin::Local(local) = &self.origin { local.check_unwritten() } else { Ok(()) }
    }

    /// Fails if it is a local file that has been written to since it was opened, or whose path leads to another file.
    pub fn check_unmoved(&self) -> Result<()> {
        if let Origin::Local(local) = &self.origin { local.check_unmoved() } else { Ok(()) }
    }

    /// Whether it is the local file at `path`.
    pub fn is_at(&self, path: &Path) -> bool {
        matches!(&self.origin, Origin::Local(local) if local.is_at(path))
    }
}

/// Its copy in the cache.
impl SourceFile {
    /// The key of its entry in the cache. With a manifest, this differs from [`key`](Self::key).
    pub fn entry_key(&self) -> &Key {
        self.entry_choice().map_or(&self.key, |choice| &choice.key)
    }

    fn entry_choice(&self) -> Option<&EntryChoice> {
        self.manifest_entry.as_ref().map(|entry| entry.entry_choice(&self.context.cache, &self.key))
    }

    /// Its entry in the cache with the reader for it, if there is one that can be opened.
    pub fn open_entry(&self) -> Option<Arc<OpenEntry>> {
        let Origin::Cached(_, handle) = &self.origin else { return None };
        handle.find(&self.context, self.entry_key(), self.size)
    }

    /// Its entry in the cache, if there is one that can be opened.
    pub fn entry(&self) -> Option<Arc<Entry>> {
        self.open_entry().map(|open| open.entry.clone())
    }

    /// Its entry in the cache, which is created empty if there is none. The file must [use the
    /// cache](Self::uses_cache).
    pub fn create_entry(&self) -> Result<Arc<Entry>> {
        let Origin::Cached(_, handle) = &self.origin else { unreachable!("the file does not use the cache") };
        Ok(handle.find_or_create(&self.context, self.entry_key(), self.size)?.entry.clone())
    }

    /// Switches from `old` to a new entry that has its good blocks, unless that has happened already. This copies the
    /// blocks, so it takes long.
    pub fn replace_entry(&self, old: &Arc<OpenEntry>) -> Result<()> {
        let Origin::Cached(_, handle) = &self.origin else { return Ok(()) };
        handle.replace(&self.context, old, |new| self.verifier.rewrite_note(new))
    }

    /// Removes its entry from the cache.
    pub fn discard(&self) {
        if let (Origin::Cached(_, handle), Some(entry)) = (&self.origin, self.entry()) {
            // In a cache that cannot be changed, the next run finds the same fault again.
            let _ = entry.discard();
            handle.close();
        }
    }

    /// The blocks that the cache has of it at this moment.
    pub fn cached_blocks(&self) -> CachedBlocks {
        CachedBlocks::new(self.size, self.entry().map(|entry| entry.fills()).unwrap_or_default())
    }

    /// Whether every byte is on local disk.
    pub fn is_on_disk(&self) -> bool {
        self.is_local() || self.size == 0 || self.entry().is_some_and(|entry| entry.is_complete())
    }

    /// Whether [`with_whole`](Self::with_whole) has a file to lend.
    pub fn can_be_lent(&self) -> bool {
        self.with_whole(|_, _| ()).is_ok()
    }

    /// Lends the local file, or the sealed entry in the cache, with its path. Fails if the entry is not sealed, awaits
    /// its check, or has been removed, replaced or written to by another process.
    pub fn with_whole<T>(&self, borrow: impl FnOnce(&File, &Path) -> T) -> Result<T> {
        if let Origin::Local(local) = &self.origin {
            return Ok(borrow(&*local.file()?, &local.path));
        }
        let entry = self.entry().filter(|_| !self.is_unfit_to_seal());
        entry.and_then(|entry| entry.with_sealed(borrow)).ok_or_else(|| self.lost())
    }

    /// The error for an entry that another process has removed or changed while it was in use.
    pub fn lost(&self) -> Error {
        Error::removed(format!("`{}` was changed or removed in the cache while it was in use", self.label))
    }
}

/// What its bytes are checked against.
impl SourceFile {
    pub fn manifest_entry(&self) -> Option<&ManifestEntry> {
        self.manifest_entry.as_ref()
    }

    /// Its checksums, if a manifest lists it.
    pub fn manifest_checksums(&self) -> Option<&Arc<FileChecksums>> {
        self.manifest_entry.as_ref().filter(|entry| entry.is_from_manifest).map(|entry| &entry.checksums)
    }

    /// The checksums that each of its blocks is checked against: a manifest's, or those from matching its signature.
    pub fn block_checksums(&self) -> Option<&Arc<FileChecksums>> {
        self.manifest_entry.as_ref().map(|entry| &entry.checksums)
    }

    /// Whether it is the very object that its manifest was written for, going by its ETag.
    pub fn has_etag_in_manifest(&self) -> bool {
        self.manifest_entry.as_ref().is_some_and(ManifestEntry::has_recorded_etag)
    }

    /// The cache's link to the first version seen at its address, if a manifest lists the file without its ETag.
    pub fn first_version_link(&self) -> Option<OwnedPath> {
        self.manifest_entry.as_ref()?.first_version_link()
    }

    /// Whether it is an object that may have been replaced since its manifest was written.
    pub fn is_suspected(&self) -> bool {
        self.is_remote() && self.entry_choice().is_some_and(|choice| choice.is_suspected)
    }

    /// Its patches and packs, if they are to be used. A file that may have been replaced must come from its own object,
    /// to show whether it has.
    pub fn encoded(&self) -> Option<&Arc<Encoded>> {
        self.encoded.as_ref().filter(|encoded| encoded.is_promising() && !self.is_suspected())
    }

    /// Says when its manifest was written. If that has no ETag for it, only the times can show that it has not been
    /// replaced since, which its patches and packs would hide.
    pub fn compare_with_manifest_time(&self, written: Option<u64>) {
        let is_older = self.modified().zip(written).is_some_and(|(ours, theirs)| ours <= theirs);
        if let Some(encoded) = &self.encoded
            && self.first_version_link().is_some()
            && !is_older
        {
            encoded.set_aside();
        }
    }

    /// Its patches and packs, if it has no object of its own.
    pub fn patch_only(&self) -> Option<&Arc<Encoded>> {
        self.encoded.as_ref().filter(|encoded| encoded.is_patch_only)
    }

    /// Closes the entries of the cache that it can be built from, so that they can be evicted.
    pub fn close_delta_sources(&self) {
        if let Some(manifest) = &self.manifest_entry {
            manifest.close_delta_sources();
        }
        if let Some(encoded) = &self.encoded {
            encoded.close_bases();
        }
    }

    /// Whether it has, or may have, a published checksum that neither this run nor another has compared it with.
    pub fn is_due_for_check(&self) -> bool {
        if let Some(entry) = self.entry() {
            self.verifier.read_notes(&entry);
        }
        self.verifier.is_due()
    }

    /// Whether the cache's copy must not be sealed or lent yet: it is due for its check, or some of its blocks are not
    /// the ones that passed.
    pub fn is_unfit_to_seal(&self) -> bool {
        self.is_due_for_check()
            || self.entry().is_some_and(|entry| !self.verifier.contradicted_blocks(&entry).is_empty())
    }

    /// The bytes that its header was parsed from, once it has been.
    pub fn header_bytes(&self) -> Option<&HeaderBytes> {
        self.header_bytes.get()
    }

    /// Records the bytes that its header was parsed from. Only the first call counts.
    pub fn set_header_bytes(&self, bytes: HeaderBytes) {
        self.header_bytes.get_or_init(|| bytes);
    }

    /// Whether `block` holds some of the header, and has yet to be compared with it.
    pub fn awaits_header_comparison(&self, block: usize) -> bool {
        self.header_bytes().is_some_and(|header| header.overlaps(&block_range(self.size, block)))
            && !locked(&self.compared_blocks).contains(&block)
    }

    pub fn note_header_comparison(&self, block: usize) {
        locked(&self.compared_blocks).insert(block);
    }

    /// Fails as `corrupt` if `bytes`, read at `offset`, differ from those that the header was parsed from.
    pub fn check_against_header(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        if self.agrees_with_header(offset, bytes) { Ok(()) } else { Err(self.reject_header()) }
    }

    /// Whether `bytes`, read at `offset`, equal those that the header was parsed from, where the two overlap. Always
    /// true with a manifest, since both are then checked against that.
    pub fn agrees_with_header(&self, offset: u64, bytes: &[u8]) -> bool {
        self.manifest_entry.is_some() || self.header_bytes().is_none_or(|header| header.agrees_with(offset, bytes))
    }
}

/// Bytes that have failed a check.
impl SourceFile {
    /// Fails if the file has another size than its manifest says, or has failed its published checksum.
    pub fn check_not_rejected(&self) -> Result<()> {
        self.rejection.get().cloned().map_or(Ok(()), Err)
    }

    /// Removes all of the file from the cache, and returns the error for bytes that are known to be wrong.
    pub fn reject(&self, evidence: &str) -> Error {
        if let Err(changed) = self.check_unwritten() {
            return changed;
        }
        if let Some(entry) = self.entry() {
            // In a cache that cannot be changed, the next run finds the same fault again.
            let _ = entry.discard_with_links();
        }
        self.discard();
        let hint = "if this happens again, the file is damaged at its source or on the way: upload or copy it again";
        Error::new(ErrorKind::Corrupt, format!("`{}` is damaged: {evidence}", self.label), hint)
    }

    /// [Rejects](Self::reject) the file because two reads of its header differ.
    pub fn reject_header(&self) -> Error {
        self.reject("two reads of its header differ")
    }

    /// [Rejects](Self::reject) the file because it fails its published checksum. Every later read of it fails too.
    pub fn reject_checksum(&self) -> Error {
        let checksum = match self.info().map(|info| &info.version) {
            Some(Version::Commit { .. }) => "the hash that the hub publishes",
            Some(Version::Layer(_)) => "the digest of its layer",
            _ => "the checksum that its store has",
        };
        let error = self.reject(&format!("it does not match {checksum}"));
        self.rejection.get_or_init(|| error).clone()
    }

    /// The error for a file that does not have the bytes that were signed.
    pub fn signature_mismatch(&self) -> Error {
        let hint = "it has been changed or damaged since it was signed: put it back, or have the model signed again";
        Error::new(ErrorKind::Corrupt, format!("`{}` does not match its signature", self.label), hint)
    }

    /// The error for a `range` that differs from the manifest.
    pub fn manifest_mismatch(&self, range: &Range<u64>) -> Error {
        if let Err(changed) = self.check_unwritten() {
            return changed;
        }
        if self.verifier.is_signed() {
            return self.signature_mismatch().with_suffix(&format!(" in bytes {} to {}", range.start, range.end));
        }
        let cause = if self.is_suspected() { ", and has been replaced since that was written" } else { "" };
        differs_from_manifest(&self.label, &format!("in bytes {} to {}{cause}", range.start, range.end))
    }
}

//! One version of one file of a model, and its copy on local disk.

use std::fs::{self, File};
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::UNIX_EPOCH;

use mega_cache::{Entry, Key, Pooled, block_range};
use mega_remote::{Object, ObjectInfo, Place, Version};
use tokio::sync::OnceCell;

use super::listed::{Listed, contradiction};
use super::verify::Verifier;
use crate::backend::nogds::Reader;
use crate::base::os;
use crate::base::runtime::locked;
use crate::context::Context;
use crate::format::layout::is_document;
use crate::format::manifest::Manifest;
use crate::format::{Header, HeaderBytes};
use crate::{Error, ErrorKind, Result};

/// The cache keeps a table with a row for each block, and trusts no claim of a larger size.
pub(crate) fn is_within_limit(size: u64) -> bool {
    size <= 8 << 40
}

pub(crate) struct SourceFile {
    pub context: Arc<Context>,
    /// The path below the model's folder.
    pub name: String,
    /// The path or URL that messages show.
    pub label: String,
    pub size: u64,
    /// Equal for two files exactly when they are the same version at the same address.
    pub key: Key,
    pub(super) origin: Origin,
    pub verifier: Verifier,
    /// How many requests for its blocks have been made.
    pub fetches: AtomicU64,
    /// The size of the model that it is part of. Nothing is evicted for a model that cannot fit.
    pub footprint: AtomicU64,
    /// Whether the load that reads it has fetched it beforehand, with a [crowd](super::crowd), and counted it then.
    pub came_early: AtomicBool,
    /// What the header was parsed from. Every later read of these bytes must agree with it.
    pub(super) edges: OnceLock<HeaderBytes>,
    /// Read once.
    pub(super) header: OnceCell<Result<Arc<Header>>>,
    /// Its failure to match its published checksum. Tensors that were read before may be wrong, so every read repeats it.
    pub(super) rejected: OnceLock<Error>,
    pub(super) listed: Option<Listed>,
    pub(super) is_at_source: bool,
}

pub(super) enum Origin {
    Local(Local),
    Remote(Box<Remote>),
}

pub(super) struct Local {
    path: PathBuf,
    stamp: String,
    file: Pooled<File>,
    pub reader: Reader,
}

impl Local {
    /// If it has had to be closed, fails unless its path still leads to it.
    pub fn file(&self) -> Result<Arc<File>> {
        let reopen = || match File::open(&self.path)? {
            file if os::stamp(&file.metadata()?) == self.stamp => Ok(file),
            _ => Err(NotFound.into()),
        };
        self.file.get(reopen).map_err(|error| match error.kind() {
            NotFound => Error::changed(&self.path.display().to_string()),
            _ => Error::io("open", self.path.display(), &error),
        })
    }
}

pub(super) struct Remote {
    pub object: Arc<Object>,
    cached: Mutex<Option<Arc<Cached>>>,
    /// Taken before `cached`, and held while an entry is copied.
    replacing: Mutex<()>,
}

/// A remote file's entry in the cache.
pub(super) struct Cached {
    pub entry: Arc<Entry>,
    pub reader: Reader,
    pub seal_is_scheduled: AtomicBool,
}

impl SourceFile {
    pub fn local(context: &Arc<Context>, folder: &Path, name: &str, manifest: Option<&Manifest>) -> Result<Arc<Self>> {
        let path = folder.join(name);
        let label = path.display().to_string();
        let failed = |error| Error::io("open", &label, &error);
        // Opening a pipe would wait for its writer.
        if !fs::metadata(&path).map_err(failed)?.is_file() {
            let hint = "name a weight file, an index, or the folder that holds them";
            return Err(Error::new(ErrorKind::InvalidFormat, format!("`{label}` is not an ordinary file"), hint));
        }
        let file = Pooled::new(context.cache.descriptors(), 1);
        let meta = file.get(|| File::open(&path)).and_then(|file| file.metadata()).map_err(failed)?;
        let (stamp, reader) = (os::stamp(&meta), Reader::new(context));
        let key = Key::of([&label, &stamp]);
        let (origin, listed) = (
            Origin::Local(Local { path, stamp, file, reader }),
            manifest.and_then(|manifest| Listed::new(manifest, name, None)),
        );
        Self::new(context, name.into(), label, meta.len(), key, origin).map(|file| file.listed_as(listed))
    }

    pub fn remote(
        context: &Arc<Context>,
        folder: &Place,
        mut info: ObjectInfo,
        manifest: Option<&Manifest>,
    ) -> Result<Arc<Self>> {
        let listed = manifest.and_then(|manifest| Listed::new(manifest, &info.name, Some((folder, &info.version))));
        // An edit of a README must not stop a rollout.
        let listed = listed.filter(|it| !(is_document(&info.name) && (it.sums.size != info.size || it.is_replaced())));
        if let (Some(listed), Version::Unpinned { clue, .. }) = (&listed, &info.version) {
            info.version = Version::Hashed { sha256: listed.sums.sha256.to_string(), clue: clue.clone() };
        }
        Self::pinned(context, folder, info).map(|file| file.listed_as(listed))
    }

    /// A remote file that is read with no part for the cache.
    pub fn at_source(context: &Arc<Context>, folder: &Place, info: ObjectInfo) -> Result<Arc<Self>> {
        Self::pinned(context, folder, info)
            .map(|file| Arc::new(Self { is_at_source: true, verifier: Verifier::default(), ..file }))
    }

    fn pinned(context: &Arc<Context>, folder: &Place, info: ObjectInfo) -> Result<Self> {
        let (name, label, size) = (info.name.clone(), folder.join(&info.name).to_string(), info.size);
        let object = Arc::new(folder.object(info));
        let key = Key::of(object.identity());
        let verifier = Verifier::by_store(&object);
        let remote = Remote { object, cached: Mutex::default(), replacing: Mutex::default() };
        Self::new(context, name, label, size, key, Origin::Remote(Box::new(remote)))
            .map(|file| Self { verifier, ..file })
    }

    /// A file of the wrong size fails when it is read, since it may be a companion that nobody wants.
    fn listed_as(mut self, listed: Option<Listed>) -> Arc<Self> {
        match listed {
            Some(Listed { sums, .. }) if sums.size != self.size => {
                let how = format!("in size: it should have {} bytes, and has {}", sums.size, self.size);
                self.rejected = contradiction(&self.label, &how).into();
            }
            Some(listed) => (self.listed, self.verifier) = (Some(listed), Verifier::by_manifest()),
            None => {}
        }
        Arc::new(self)
    }

    fn new(context: &Arc<Context>, name: String, label: String, size: u64, key: Key, origin: Origin) -> Result<Self> {
        if !is_within_limit(size) {
            let message = format!("`{label}` has {size} bytes, past the limit of 8 TiB for one file");
            return Err(Error::new(ErrorKind::Unsupported, message, "split the model into shards"));
        }
        Ok(Self {
            context: context.clone(),
            name,
            label,
            size,
            key,
            origin,
            verifier: Verifier::default(),
            fetches: AtomicU64::new(0),
            footprint: AtomicU64::new(0),
            came_early: AtomicBool::new(false),
            edges: OnceLock::new(),
            header: OnceCell::new(),
            rejected: OnceLock::new(),
            listed: None,
            is_at_source: false,
        })
    }

    pub(super) fn as_remote(&self) -> Option<&Remote> {
        match &self.origin {
            Origin::Local(_) => None,
            Origin::Remote(remote) => Some(remote),
        }
    }

    /// The pin of a remote file.
    pub fn info(&self) -> Option<&ObjectInfo> {
        self.as_remote().map(|remote| remote.object.info())
    }

    /// Whether the store gives no way to tell this version from the next.
    pub fn is_unpinned(&self) -> bool {
        self.info().is_some_and(|info| matches!(info.version, Version::Unpinned { .. }))
    }

    /// When it was written, in seconds since 1970. `None` also for a local file whose time says nothing of its version:
    /// a link, as in a hub snapshot, or a read-only one, as in a prefetched folder.
    pub fn modified(&self) -> Option<u64> {
        match &self.origin {
            Origin::Remote(remote) => remote.object.info().modified,
            Origin::Local(local) => {
                let meta = fs::symlink_metadata(&local.path).ok()?;
                let since = meta.modified().ok()?.duration_since(UNIX_EPOCH).ok()?;
                (meta.is_file() && !meta.permissions().readonly()).then_some(since.as_secs())
            }
        }
    }

    /// Whether it is a file of a commit, which the hub has a hash of.
    pub fn has_digest(&self) -> bool {
        self.info().is_some_and(|info| matches!(info.version, Version::Commit { .. }))
    }

    /// Whether it has, or may have, a published checksum that neither this run nor another has compared it with.
    pub fn is_due_for_check(&self) -> bool {
        if let Some(entry) = self.entry() {
            self.verifier.read_notes(&entry);
        }
        self.verifier.is_due()
    }

    /// Whether the cache's copy must not be sealed or lent yet: it is due, or has other blocks than those that passed.
    pub fn awaits_check(&self) -> bool {
        self.is_due_for_check()
            || self.entry().is_some_and(|entry| !self.verifier.contradicted_blocks(&entry).is_empty())
    }

    pub fn check_not_rejected(&self) -> Result<()> {
        self.rejected.get().cloned().map_or(Ok(()), Err)
    }

    pub(super) fn needs_one_stream(&self) -> bool {
        self.as_remote().is_some_and(|remote| remote.object.needs_one_stream())
    }

    pub(super) fn hold(&self, entry: Arc<Entry>) -> Arc<Cached> {
        let reader = Reader::new(&self.context);
        Arc::new(Cached { entry, reader, seal_is_scheduled: AtomicBool::new(false) })
    }

    /// The cache's entry, if it has one that can be opened.
    pub(super) fn cached(&self) -> Option<Arc<Cached>> {
        let mut cached = locked(&self.as_remote()?.cached);
        if cached.is_none() && !self.is_at_source {
            *cached = self.context.cache.find(self.entry_key(), self.size).ok().flatten().map(|entry| self.hold(entry));
        }
        cached.clone()
    }

    /// The cache's entry, which is made if there is none.
    pub(super) fn create(&self, remote: &Remote) -> Result<Arc<Cached>> {
        let mut cached = locked(&remote.cached);
        match &*cached {
            Some(cached) => Ok(cached.clone()),
            None => Ok(cached.insert(self.hold(self.context.cache.open(self.entry_key(), self.size)?)).clone()),
        }
    }

    pub(super) fn create_entry(&self) -> Result<Arc<Entry>> {
        self.create(self.as_remote().expect("only remote files have entries")).map(|cached| cached.entry.clone())
    }

    /// Moves on from `old` to a new entry that has its good blocks, unless that has happened already. Takes long.
    pub(super) fn replace(&self, old: &Arc<Cached>) -> Result<()> {
        let Some(remote) = self.as_remote() else { return Ok(()) };
        let _alone = locked(&remote.replacing);
        if self.cached().is_some_and(|current| Arc::ptr_eq(&current, old)) {
            let fresh = self.hold(old.entry.replace()?);
            self.verifier.move_note(&fresh.entry);
            *locked(&remote.cached) = Some(fresh);
        }
        Ok(())
    }

    /// Takes what the cache has of this file out of it.
    pub fn discard(&self) {
        if let (Some(cached), Some(remote)) = (self.cached(), self.as_remote()) {
            // In a cache that cannot be changed, the next run finds the same fault again.
            let _ = cached.entry.discard();
            *locked(&remote.cached) = None;
        }
    }

    pub fn entry(&self) -> Option<Arc<Entry>> {
        self.cached().map(|cached| cached.entry.clone())
    }

    /// Tells of each block whether the cache has it now.
    pub(super) fn cached_blocks(&self) -> impl Fn(usize) -> bool + use<> {
        let (fills, size) = (self.entry().map(|entry| entry.fills()).unwrap_or_default(), self.size);
        move |block| fills.get(block).is_some_and(|fill| fill.covers(&block_range(size, block)))
    }

    /// Whether every byte is on local disk.
    pub fn is_on_disk(&self) -> bool {
        self.as_remote().is_none() || self.size == 0 || self.entry().is_some_and(|entry| entry.is_complete())
    }

    /// Whether [`SourceFile::with_whole`] has a file to lend.
    pub fn is_whole(&self) -> bool {
        self.with_whole(|_, _| ()).is_ok()
    }

    /// Lends the local file, or the sealed entry that [`store`](super::store) has made, with its path. Fails if another
    /// process has removed, replaced or written to that entry since.
    pub fn with_whole<T>(&self, borrow: impl FnOnce(&File, &Path) -> T) -> Result<T> {
        let lent = match &self.origin {
            Origin::Local(local) => Some(borrow(&*local.file()?, &local.path)),
            Origin::Remote(_) => self.entry().filter(|_| !self.awaits_check()).and_then(|it| it.with_sealed(borrow)),
        };
        lent.ok_or_else(|| self.lost())
    }

    /// The error for an entry that another process has taken from under the work.
    pub fn lost(&self) -> Error {
        Error::removed(format!("`{}` was changed or removed in the cache while it was in use", self.label))
    }

    /// Fails if a local file has been written to since it was opened.
    pub fn check_unwritten(&self) -> Result<()> {
        let Origin::Local(local) = &self.origin else { return Ok(()) };
        let file = local.file()?;
        self.check_stamp(|_| file.metadata())
    }

    /// Also fails if its path leads to another file now.
    pub fn check_unmoved(&self) -> Result<()> {
        self.check_stamp(|local| fs::metadata(&local.path))
    }

    /// Whether this is the local file at `path`.
    pub fn is_at(&self, path: &Path) -> bool {
        self.as_remote().is_none() && self.check_stamp(|_| fs::metadata(path)).is_ok()
    }

    fn check_stamp(&self, now: impl Fn(&Local) -> std::io::Result<fs::Metadata>) -> Result<()> {
        match &self.origin {
            Origin::Local(local) if !now(local).is_ok_and(|meta| os::stamp(&meta) == local.stamp) => {
                Err(Error::changed(&self.label))
            }
            _ => Ok(()),
        }
    }

    pub fn edges(&self) -> Option<&HeaderBytes> {
        self.edges.get()
    }

    /// With a manifest, each is checked against that instead.
    pub(super) fn agrees_with_header(&self, offset: u64, bytes: &[u8]) -> bool {
        self.listed.is_some() || self.edges.get().is_none_or(|edges| edges.agrees_with(offset, bytes))
    }

    /// The error for bytes that are known to be wrong. Nothing of the file stays in the cache.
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

    pub(super) fn reject_header(&self) -> Error {
        self.reject("two reads of its header differ")
    }
}

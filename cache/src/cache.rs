//! [`Cache`], the crate's public face. Each method hands its work to the module that does that job.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crate::context::CacheContext;
use crate::disk::access;
use crate::disk::descriptors::DescriptorPool;
use crate::disk::dir::CacheDir;
use crate::disk::layout::PAGE;
use crate::entry::handle::Entry;
use crate::entry::{folders, open, seal};
use crate::error::{Error, Result};
use crate::eviction::commands::{self, Pruning};
use crate::eviction::make_room::make_room_on_full_disk;
use crate::eviction::remove::Removed;
use crate::eviction_lock::EvictionLock;
use crate::inventory::scan::take_inventory;
use crate::inventory::summary::Inventory;
use crate::key::{Key, ModelId};
use crate::metadata::catalog::{self, CatalogEntry};
use crate::metadata::hold::Hold;
use crate::metadata::pins::{self, PinScope, PreviousVersion};
use crate::metadata::{links, records};
use crate::shared_state::{self, Counts};
use crate::space::{self, Shortfall, SpaceRequest};

/// A cache folder, which any number of processes may share. Nothing is created in it until something is stored.
#[derive(Clone, Debug)]
pub struct Cache {
    context: Arc<CacheContext>,
}

/// The folder and its settings.
impl Cache {
    /// The cache in the folder `root`. This does no I/O.
    ///
    /// Without a `limit` on its size, it leaves a tenth of its disk free. Unless it `is_public`, what it stores is
    /// closed to users outside the folder's owner and group. A process that holds the eviction lock, and shows no sign
    /// of life for `lock_timeout`, is taken to be stopped and is not waited for.
    pub fn new(root: &Path, limit: Option<u64>, is_public: bool, lock_timeout: Duration) -> Self {
        let context = CacheContext {
            dir: CacheDir::new(root, is_public),
            limit,
            eviction_lock: EvictionLock::new(lock_timeout),
            expendable: Mutex::default(),
            descriptors: Arc::default(),
        };
        Self { context: Arc::new(context) }
    }

    fn dir(&self) -> &CacheDir {
        &self.context.dir
    }

    /// The cache's folder.
    pub fn root(&self) -> &Path {
        self.dir().root()
    }

    /// The pool that limits how many files the entries keep open. Other files that may be as many can join it.
    pub fn descriptors(&self) -> &Arc<DescriptorPool> {
        &self.context.descriptors
    }

    /// Fails if this user may not look into the cache, which would otherwise pass for an empty one.
    pub fn check_readable(&self) -> Result<()> {
        self.dir().check_readable()
    }

    /// Whether users outside the owner and the group may enter the cache's folder.
    pub fn lets_others_enter(&self) -> bool {
        access::others_can_enter(self.root())
    }

    /// Whether users outside the owner and the group can read all the files of `folder`, which is in the cache, once
    /// they have reached the cache's own folder.
    pub fn lets_others_read(&self, folder: &Path) -> bool {
        access::others_can_read(self.root(), folder)
    }

    /// The counters, summed over every process that could write to the cache.
    pub fn counts(&self) -> Counts {
        shared_state::read_counts(self.dir())
    }

    /// Adds `more` to the counters, if the cache exists and can be written.
    pub fn count(&self, more: Counts) {
        shared_state::add_counts(self.dir(), more);
    }
}

/// Entries, and folders that link to them.
impl Cache {
    /// Opens the entry `key`, whose object has `size` bytes, if there is one.
    pub fn find(&self, key: &Key, size: u64) -> Result<Option<Arc<Entry>>> {
        open::find(&self.context, key, size)
    }

    /// Opens the entry `key`, whatever its size. One that cannot be opened counts as absent.
    pub fn find_any(&self, key: &Key) -> Option<Arc<Entry>> {
        open::find_any_size(&self.context, key)
    }

    /// Opens the entry `key`, and creates an empty one if there is none. On a full disk, it evicts enough for that.
    pub fn open(&self, key: &Key, size: u64) -> Result<Arc<Entry>> {
        match open::find_or_create(&self.context, key, size) {
            Err(error) if error.is_full() => {
                // The disk may be too full even to create the lock's file. Eviction then goes on without the lock.
                let _guard = self.context.lock_eviction();
                make_room_on_full_disk(&self.context, 4 * PAGE)?;
                open::find_or_create(&self.context, key, size)
            }
            other => other,
        }
    }

    /// Waits until the sealed `entries` would survive a power cut as sealed, whichever process sealed them.
    pub fn sync_sealed(&self, entries: &[Arc<Entry>]) -> Result<()> {
        seal::sync_sealed(self.dir(), entries)
    }

    /// Returns the folder `key`, with a link to each of the sealed `files` under its name.
    ///
    /// A new folder appears whole. In one that exists, links that no longer lead to the entries are mended.
    pub fn link_folder(&self, key: &Key, files: &[(&str, Arc<Entry>)]) -> Result<PathBuf> {
        folders::link_folder(self.dir(), key, files)
    }

    /// The root of the cache in whose folders or sealed entries `path` lies, if there is one. `path` must have no
    /// symbolic links in it.
    pub fn root_above(path: &Path) -> Option<&Path> {
        folders::root_above(path)
    }

    /// For each of `paths` that is a hard or symbolic link to a sealed entry of the cache at `root`, the CRCs of that
    /// entry's blocks. It is `None` for other paths, and for data that has been written to since it was sealed.
    pub fn crcs_of_links(root: &Path, paths: &[PathBuf]) -> Vec<Option<Vec<u32>>> {
        folders::crcs_of_links(root, paths)
    }
}

/// Records, links, the catalog, holds and pins.
impl Cache {
    /// The record of one version of `source`.
    pub fn record(&self, source: &Key, version: &Key) -> Option<Vec<u8>> {
        records::get(self.dir(), source, version)
    }

    /// All records of `source`, the most recently stored first.
    pub fn records(&self, source: &Key) -> Vec<Vec<u8>> {
        records::list(self.dir(), source)
    }

    /// Stores a record, and makes it the most recent of its source. With `durable`, waits until it is on disk.
    pub fn put_record(&self, source: &Key, version: &Key, bytes: &[u8], durable: bool) -> Result<()> {
        records::put(self.dir(), source, version, bytes, durable)
    }

    /// Removes a record, if it is there and the cache can be written.
    pub fn remove_record(&self, source: &Key, version: &Key) {
        records::remove(self.dir(), source, version);
    }

    /// The key that [`Cache::set_link`] has stored for `from`. It is only a hint: that entry may be gone.
    pub fn link(&self, from: &Key) -> Option<Key> {
        links::get(self.dir(), from)
    }

    /// Stores a link that leads from the key `from` to the key `to`.
    pub fn set_link(&self, from: &Key, to: &Key) -> Result<()> {
        links::set(self.dir(), from, to)
    }

    /// The catalog entry of the model `id`.
    pub fn catalog_entry(&self, id: &ModelId) -> Option<CatalogEntry> {
        catalog::get(self.dir(), id)
    }

    /// Stores the catalog entry of the model `id`, and makes now its last use. The model keeps the owned paths that it
    /// had before.
    ///
    /// A new model may wait for an eviction that is under way. With `durable`, this waits until the file is on disk.
    pub fn put_catalog_entry(&self, id: &ModelId, entry: CatalogEntry, durable: bool) -> Result<()> {
        catalog::put(&self.context, id, entry, durable)
    }

    /// Removes the catalog entry and the record of `id`, and leaves its cached files to the caller. Returns false if it
    /// is held, is the version that was pinned, or cannot be removed.
    pub fn forget(&self, id: &ModelId) -> bool {
        commands::forget(self.dir(), id)
    }

    /// Keeps the model `id` from being evicted while the result lives, whether or not it is cached yet. It may wait for
    /// an eviction of that model that has already begun.
    pub fn hold(&self, id: &ModelId) -> Hold {
        Hold::new(&self.context, id)
    }

    /// Pins the source of `id` at that version, with [`PinScope::Source`], and waits until the pin is on disk.
    pub fn pin(&self, id: &ModelId) -> Result<()> {
        self.pin_with(id, PinScope::Source, PreviousVersion::Release)
    }

    /// Replaces the pin of the source of `id` with one at that version, and waits until it is on disk.
    pub fn pin_with(&self, id: &ModelId, scope: PinScope, previous: PreviousVersion) -> Result<()> {
        pins::pin(&self.context, id, scope, previous)
    }

    /// Removes the pin of `source`, if it has one.
    pub fn unpin(&self, source: &Key) -> Result<()> {
        pins::unpin(self.dir(), source)
    }

    /// Lets this handle and its clones evict the pinned models of `sources`, after all that are not pinned. It lasts
    /// until the next call.
    ///
    /// Unlike unpinning, this writes nothing. So after a failure or a kill, what was not evicted is still pinned.
    pub fn set_expendable(&self, sources: HashSet<Key>) {
        *self.context.expendable.lock().unwrap_or_else(PoisonError::into_inner) = sources;
    }
}

/// Space and eviction.
impl Cache {
    /// Takes an inventory of everything in the cache. This reads every folder, but writes nothing and takes no lock.
    pub fn inventory(&self) -> Result<Inventory> {
        take_inventory(&self.context)
    }

    /// Reserves space for `requests`, which belong to a model that takes `footprint` bytes in all. It evicts if that
    /// frees enough, and may wait for another process.
    ///
    /// Returns a [`Shortfall`] if the requests do not all fit. Then none is granted, or with `allow_partial` those that
    /// fit are.
    pub fn reserve(&self, requests: &[SpaceRequest], footprint: u64, allow_partial: bool) -> Result<Option<Shortfall>> {
        space::reserve(&self.context, requests, footprint, allow_partial)
    }

    /// Whether this process has written something without a reservation, for which [`Cache::charge_writes`] has yet to
    /// charge.
    pub fn has_uncharged_writes(&self) -> bool {
        self.dir().has_uncharged()
    }

    /// Adds what was written without a reservation to the shared total of space in use, and evicts if that has taken
    /// the cache 1% past its limit.
    pub fn charge_writes(&self) -> Result<()> {
        space::charge_unreserved(&self.context)
    }

    /// Removes the models that `choose` picks from a new inventory, even if they are pinned or in use.
    pub fn remove<E: From<Error>>(
        &self,
        choose: impl FnOnce(&Inventory) -> std::result::Result<HashSet<ModelId>, E>,
    ) -> std::result::Result<Removed, E> {
        commands::remove_models(&self.context, choose)
    }

    /// Removes old versions and partly cached models, and evicts down to the limit. It spares what is pinned or in use.
    pub fn prune(&self, pruning: Pruning) -> Result<Removed> {
        commands::prune(&self.context, pruning)
    }
}

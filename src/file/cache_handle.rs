//! A remote file's way to its entry in the cache.
//!
//! The entry is opened on first use and kept open, which spares it from eviction. It may be replaced or discarded while
//! others read it, so each reader takes its own reference, and asks again for each block.
//!
//! Lock order: `replacing`, then `current`.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use mega_cache::{Entry, Fill, Key, Presence, block_range};

use crate::Result;
use crate::backend::nogds::Reader;
use crate::base::runtime::locked;
use crate::context::Context;

/// An entry of the cache, with the reader of its data.
pub(crate) struct OpenEntry {
    pub entry: Arc<Entry>,
    pub reader: Reader,
    /// Whether a load has already arranged for it to be sealed.
    pub seal_is_scheduled: AtomicBool,
}

impl OpenEntry {
    pub fn new(context: &Context, entry: Arc<Entry>) -> Arc<Self> {
        Arc::new(Self { entry, reader: context.file_reader(), seal_is_scheduled: AtomicBool::new(false) })
    }
}

/// Holds the current entry of one file. Each call must be given the same key and size.
#[derive(Default)]
pub(crate) struct CacheHandle {
    current: Mutex<Option<Arc<OpenEntry>>>,
    /// Held while an entry is copied, so that only one thread copies it and readers are not held up.
    replacing: Mutex<()>,
    /// Set once the file is part of an open model.
    pub(super) presence: OnceLock<Arc<Presence>>,
}

impl CacheHandle {
    /// A handle that starts with `entry`, instead of looking in the cache.
    pub(super) fn starting_with(entry: Option<Arc<OpenEntry>>) -> Self {
        Self { current: Mutex::new(entry), ..Self::default() }
    }

    /// The entry, if the cache has one that can be opened.
    pub(super) fn find(&self, context: &Context, key: &Key, size: u64) -> Option<Arc<OpenEntry>> {
        let mut current = locked(&self.current);
        if current.is_none()
            && let Ok(Some(entry)) = context.cache.find(key, size)
        {
            *current = Some(OpenEntry::new(context, entry));
        }
        current.clone()
    }

    /// The entry, which is created empty if the cache has none.
    pub(super) fn find_or_create(&self, context: &Context, key: &Key, size: u64) -> Result<Arc<OpenEntry>> {
        let mut current = locked(&self.current);
        if let Some(open) = &*current {
            return Ok(open.clone());
        }
        let open = OpenEntry::new(context, context.cache.open(key, size)?);
        *current = Some(open.clone());
        Ok(open)
    }

    /// Copies the good blocks of `old` to a new entry and switches to it, unless `old` is not the current entry.
    /// `prepare` is given the new entry before any reader is.
    pub(super) fn replace(&self, context: &Context, old: &Arc<OpenEntry>, prepare: impl FnOnce(&Entry)) -> Result<()> {
        let _replacing = locked(&self.replacing);
        let is_current = locked(&self.current).as_ref().is_some_and(|current| Arc::ptr_eq(current, old));
        if is_current {
            let new = OpenEntry::new(context, old.entry.replace()?);
            prepare(&new.entry);
            *locked(&self.current) = Some(new);
        }
        Ok(())
    }

    /// Lets go of the entry, so that the next call looks in the cache again.
    pub(super) fn close(&self) {
        *locked(&self.current) = None;
    }
}

/// Which blocks of a file the cache had in full at one moment.
pub(crate) struct CachedBlocks {
    size: u64,
    /// The entry's table. Empty if there is no entry.
    fills: Vec<Fill>,
}

impl CachedBlocks {
    pub fn new(size: u64, fills: Vec<Fill>) -> Self {
        Self { size, fills }
    }

    pub fn contains(&self, block: usize) -> bool {
        self.fills.get(block).is_some_and(|fill| fill.covers(&block_range(self.size, block)))
    }
}

//! Sealing syncs a complete entry, makes its data read-only ("frozen") and renames its folder. After that the data is
//! never written again, so it can be mapped and linked.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::entry::{Files, PARTIAL, SEALED, STAMP};
use crate::files::sync_one;
use crate::space::RESERVED;
use crate::{At, Cache, Entry, Key, Result, block_range, os};

/// How an attempt to seal ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seal {
    /// This handle's data is sealed.
    Done,
    /// A block is missing.
    Incomplete,
    /// A block is still locked; try again.
    Busy,
    /// The data is damaged, or is no longer the cache's copy: call [`Entry::replace`].
    Unfit,
}

/// A complete entry that is to be sealed later. Meanwhile it is not open, and so can be evicted.
#[derive(Debug)]
pub struct Unsealed {
    cache: Cache,
    key: Key,
    data: fs::Metadata,
    checked: Vec<bool>,
}

impl Unsealed {
    /// Seals it, if it is still there and can be.
    pub fn seal(self) {
        let Self { cache, key, data, checked } = self;
        let Ok(entry) = Entry::open(&cache, &key, data.len(), PARTIAL) else { return };
        if entry.metadata().is_ok_and(|now| os::same_file(&now, &data) && os::stamp(&now) == os::stamp(&data)) {
            entry.checked.iter().zip(checked).for_each(|(ours, then)| ours.store(then, Relaxed));
            let _ = entry.seal();
        }
    }
}

impl Cache {
    /// Waits until the names of sealed `entries` are on disk too, whoever sealed them.
    pub fn sync_sealed(&self, entries: &[Arc<Entry>]) -> Result<()> {
        for folder in entries.iter().map(|entry| self.path(SEALED, &entry.key)) {
            sync_one(&folder.join(STAMP)).and_then(|()| sync_one(&folder))?;
        }
        if entries.is_empty() { Ok(()) } else { self.sync(&self.area(SEALED)) }
    }
}

impl Entry {
    /// Lends the sealed data, with its path. `None` if it is not sealed, or is written to meanwhile, as it can be where
    /// locks do nothing.
    pub fn with_sealed<T>(&self, borrow: impl FnOnce(&File, &Path) -> T) -> Option<T> {
        let data = self.file().ok()?;
        let stamp = || data.metadata().ok().map(|meta| os::stamp(&meta));
        let (before, path) = (stamp()?, self.data_path().filter(|_| self.is_sealed())?);
        Some(borrow(&data, &path)).filter(|_| stamp() == Some(before))
    }

    /// What it takes to seal this entry after it has been closed.
    pub fn to_seal_later(&self) -> Option<Unsealed> {
        let checked = self.checked.iter().map(|block| block.load(Relaxed)).collect();
        Some(Unsealed { cache: self.cache.clone(), key: self.key.clone(), data: self.metadata().ok()?, checked })
    }

    /// Seals a complete entry, waiting for the disk. A sealed one whose stamp has moved is checked and stamped again.
    pub fn seal(&self) -> Result<Seal> {
        if self.is_sealed() {
            return Ok(Seal::Done);
        }
        let frozen = self.is_frozen();
        if !self.is_complete() {
            return Ok(if frozen { Seal::Unfit } else { Seal::Incomplete });
        }
        let (label, _) = (self.label(), self.cache.access()?);
        let files = self.files().at("open", &label)?;
        let meta = files.data.metadata().at("read", &label)?;
        let mut buffer = Vec::new();
        let mut is_good = |block| (!frozen && self.is_checked(block)) || self.read(block, &mut buffer);
        if meta.len() != self.size || !(0..self.checked.len()).all(&mut is_good) {
            return Ok(Seal::Unfit);
        }
        self.sync(&files).at("write", &label)?;

        // Held to the end, so that no thread claims a block while this handle locks them all.
        let claims = self.claims();
        let all = 0..self.checked.len().max(1) as u64;
        if !claims.is_empty() || !os::try_lock(&files.table, os::Lock::Sole, all.clone()) {
            return Ok(Seal::Busy);
        }
        let outcome = self.publish(&files.data, &meta);
        os::unlock(&files.table, all);
        if matches!(outcome, Ok(Seal::Done)) {
            self.take_passed_links();
        }
        outcome
    }

    /// Waits until the disk has `block`, and takes it out of the page cache. If that fails, so does sealing.
    pub fn page_out(&self, block: usize) {
        let range = block_range(self.size, block);
        let Ok(data) = self.file() else { return };
        match os::finish_writeback(&data, range.clone()) {
            None => os::drop_pages(&data, range),
            Some(number) => {
                self.failed_write.get_or_init(|| number);
                self.drop_unwritten(&data);
            }
        }
    }

    /// Pages that could not be written count as clean, and would show the next sealer what the disk lacks. An error does
    /// not say which they are.
    fn drop_unwritten(&self, data: &File) {
        os::finish_writeback(data, 0..self.size);
        os::drop_pages(data, 0..self.size);
    }

    fn sync(&self, files: &Files) -> io::Result<()> {
        let earlier = || self.failed_write.get().map_or(Ok(()), |number| Err(io::Error::from_raw_os_error(*number)));
        files.data.sync_all().and_then(|()| earlier()).inspect_err(|_| self.drop_unwritten(&files.data))?;
        files.table.sync_all()
    }

    /// The last step of sealing. `checked` describes the data as it was when its blocks were checked.
    fn publish(&self, data: &File, checked: &fs::Metadata) -> Result<Seal> {
        let Some(folder) = self.folder() else { return Ok(Seal::Unfit) };
        let stamp = os::stamp(checked);
        if !self.is_complete() || os::stamp(&data.metadata().at("read", &folder)?) != stamp {
            return Ok(Seal::Busy);
        }
        let mut permissions = checked.permissions();
        permissions.set_readonly(true);
        // Only the owner may do this. For others, being in the sealed area is what freezes the data.
        let _ = data.set_permissions(permissions);
        let stamped = self.cache.publish_file(&folder.join(STAMP), stamp.as_bytes());
        if self.is_sealed() {
            return Ok(Seal::Done);
        }
        stamped?;
        let sealed = self.cache.path(SEALED, &self.key);
        self.remove_note(RESERVED);
        self.cache.publish_dir(&folder, &sealed)?;
        Ok(if self.is_in(SEALED) { Seal::Done } else { Seal::Unfit })
    }
}

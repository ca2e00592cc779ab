//! Sealing a complete entry, after which its data is never written again and so can be mapped and linked.
//!
//! The steps are: check the blocks that this handle has not seen, sync the files, lock all blocks, make the data
//! read-only ("frozen"), record its stamp, and move the folder from `partial` to `sealed`. After a kill at any step,
//! the next process can do them all again.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::folders;
use super::handle::{Entry, EntryFiles};
use super::notes::RESERVED;
use crate::context::CacheContext;
use crate::disk::dir::{CacheDir, sync_one};
use crate::disk::layout::{PARTIAL, SEALED, STAMP};
use crate::disk::os::{self, Lock};
use crate::error::{At, Result};
use crate::key::Key;
use crate::table::block_range;

/// How an attempt to seal an entry ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SealOutcome {
    /// This handle's data is sealed.
    Done,
    /// A block is missing.
    Incomplete,
    /// A writer still has a block locked. Try again.
    Busy,
    /// The data is damaged, or is no longer the cache's copy. Call [`Entry::replace`].
    Unfit,
}

/// A complete entry that is to be sealed later. It is not open meanwhile, and so can be evicted.
#[derive(Debug)]
pub struct Unsealed {
    context: Arc<CacheContext>,
    key: Key,
    /// The metadata of the data file when the entry was closed.
    data: fs::Metadata,
    /// Which blocks had been checked by then.
    checked: Vec<bool>,
}

impl Unsealed {
    /// Seals the entry, if it is still there and unchanged. Failures are ignored.
    pub fn seal(self) {
        let Self { context, key, data, checked } = self;
        let Ok(entry) = Entry::open(&context, &key, data.len(), PARTIAL) else { return };
        let Ok(now) = entry.metadata() else { return };
        if os::same_file(&now, &data) && os::stamp(&now) == os::stamp(&data) {
            for (block, is_checked) in checked.into_iter().enumerate().take(entry.block_count()) {
                entry.set_checked(block, is_checked);
            }
            let _ = entry.seal();
        }
    }
}

/// Waits until the stamps and folders of the sealed `entries` are on disk too, whichever process sealed them.
pub(crate) fn sync_sealed(dir: &CacheDir, entries: &[Arc<Entry>]) -> Result<()> {
    for entry in entries {
        let folder = dir.key_path(SEALED, &entry.key);
        sync_one(&folder.join(STAMP))?;
        sync_one(&folder)?;
    }
    if entries.is_empty() { Ok(()) } else { dir.sync(&dir.path(SEALED)) }
}

impl Entry {
    /// Calls `borrow` with the sealed data file and its path.
    ///
    /// Returns `None` if the entry is not sealed, or if the data was written to during the call, which can happen on a
    /// filesystem whose locks do nothing.
    pub fn with_sealed<T>(&self, borrow: impl FnOnce(&File, &Path) -> T) -> Option<T> {
        let data = self.file().ok()?;
        let stamp = || data.metadata().ok().map(|meta| os::stamp(&meta));
        let before = stamp()?;
        let path = self.data_path().filter(|_| self.is_sealed())?;
        let borrowed = borrow(&data, &path);
        (stamp() == Some(before)).then_some(borrowed)
    }

    /// Remembers what is needed to seal this entry after it has been closed.
    pub fn to_seal_later(&self) -> Option<Unsealed> {
        let checked = (0..self.block_count()).map(|block| self.is_checked(block)).collect();
        Some(Unsealed { context: self.context.clone(), key: self.key.clone(), data: self.metadata().ok()?, checked })
    }

    /// Seals a complete entry, and waits for the disk. A sealed entry whose data has been touched since is checked and
    /// stamped again.
    pub fn seal(&self) -> Result<SealOutcome> {
        if self.is_sealed() {
            return Ok(SealOutcome::Done);
        }
        let is_frozen = self.is_frozen();
        if !self.is_complete() {
            return Ok(if is_frozen { SealOutcome::Unfit } else { SealOutcome::Incomplete });
        }
        self.context.dir.access()?;
        let path = self.error_path();
        let files = self.files().at("open", &path)?;
        let meta = files.data.metadata().at("read", &path)?;
        let mut buffer = Vec::new();
        // Frozen data that needs sealing again has been touched, so earlier checks of it do not count.
        let is_good = |block| (!is_frozen && self.is_checked(block)) || self.read(block, &mut buffer);
        if meta.len() != self.size || !(0..self.block_count()).all(is_good) {
            return Ok(SealOutcome::Unfit);
        }
        self.sync(&files).at("write", &path)?;

        // This guard is kept to the end, so that no thread claims a block while this handle has locked them all.
        let claims = self.claims();
        let all_blocks = 0..self.block_count().max(1) as u64;
        if !claims.is_empty() || !os::try_lock(&files.table, Lock::Exclusive, all_blocks.clone()) {
            return Ok(SealOutcome::Busy);
        }
        let outcome = self.freeze_and_move(&files.data, &meta);
        os::unlock(&files.table, all_blocks);
        if matches!(outcome, Ok(SealOutcome::Done)) {
            folders::restore_links(self);
        }
        outcome
    }

    /// Waits until `block` is on disk, and takes it out of the page cache. If the write has failed, sealing will too.
    pub fn page_out(&self, block: usize) {
        let range = block_range(self.size, block);
        let Ok(data) = self.file() else { return };
        match os::finish_writeback(&data, range.clone()) {
            Ok(()) => os::drop_pages(&data, range),
            Err(error) => {
                self.writeback_error.get_or_init(|| error);
                self.drop_all_pages(&data);
            }
        }
    }

    /// Takes all the data out of the page cache, after a write to disk has failed.
    ///
    /// The kernel marks the pages that it could not write as clean, and does not say which they are. If they stayed,
    /// the next process to seal the entry would check bytes that the disk lacks.
    fn drop_all_pages(&self, data: &File) {
        let _ = os::finish_writeback(data, 0..self.size);
        os::drop_pages(data, 0..self.size);
    }

    /// Waits until the data and the table are on disk. Fails if any earlier write of the data has failed.
    fn sync(&self, files: &EntryFiles) -> io::Result<()> {
        let earlier_error = || self.writeback_error.get().map(|error| io::Error::from(*error));
        if let Some(error) = files.data.sync_all().err().or_else(earlier_error) {
            self.drop_all_pages(&files.data);
            return Err(error);
        }
        files.table.sync_all()
    }

    /// The last steps of sealing, with all blocks locked. `checked` is the data's metadata from before it was checked.
    fn freeze_and_move(&self, data: &File, checked: &fs::Metadata) -> Result<SealOutcome> {
        let dir = &self.context.dir;
        let Some(folder) = self.folder() else { return Ok(SealOutcome::Unfit) };
        let stamp = os::stamp(checked);
        if !self.is_complete() || os::stamp(&data.metadata().at("read", &folder)?) != stamp {
            return Ok(SealOutcome::Busy);
        }
        let mut permissions = checked.permissions();
        permissions.set_readonly(true);
        // Only the file's owner may do this. For other users, the move to the sealed area is what freezes the data.
        let _ = data.set_permissions(permissions);
        let stamped = dir.replace_file(&folder.join(STAMP), stamp.as_bytes());
        // It may have needed only a new stamp, or another process may have sealed it meanwhile.
        if self.is_sealed() {
            return Ok(SealOutcome::Done);
        }
        stamped?;
        self.remove_note(RESERVED);
        dir.move_folder(&folder, &dir.key_path(SEALED, &self.key))?;
        Ok(if self.is_in(SEALED) { SealOutcome::Done } else { SealOutcome::Unfit })
    }
}

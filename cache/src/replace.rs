//! Replacing an entry that cannot be mended in place.
//!
//! The old files are never written to. Whoever still maps them keeps their bytes, and whoever still writes to them
//! harms nothing. This is apart from the `entry` module because the new entry needs space, which may take an eviction.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::disk::os;
use crate::entry::handle::Entry;
use crate::entry::writer::Claim;
use crate::entry::{folders, open, reservation};
use crate::error::{At, Result};
use crate::space::{self, SpaceRequest};

impl Entry {
    /// Removes an entry whose data is wrong, from the cache and from the models' folders that link to it. The file
    /// returns to those folders once it has been fetched again and sealed.
    pub fn discard_with_links(&self) -> Result<()> {
        self.discard()?;
        if self.metadata().is_ok_and(|meta| os::has_names(&meta)) {
            let fresh = open::find_or_create(&self.context, &self.key, self.size)?;
            folders::unlink_damaged(self, &fresh)?;
        }
        Ok(())
    }

    /// Replaces this entry with a new, partial one that starts with copies of its good blocks.
    ///
    /// Processes that replace the same entry all arrive at the same new one.
    pub fn replace(&self) -> Result<Arc<Self>> {
        let guard = self.context.lock_eviction()?;
        let was_in_cache = self.folder().is_some();
        self.discard()?;
        let fresh = open::find_or_create(&self.context, &self.key, self.size)?;
        folders::unlink_damaged(self, &fresh)?;
        let has_space = |block: &usize| self.reserved[*block].load(Relaxed) || self.fill(*block).len > 0;
        let blocks: Vec<_> = (0..self.block_count()).filter(has_space).collect();
        if was_in_cache {
            // The new entry takes over the old one's space, whatever the limit.
            reservation::allocate(&fresh, &blocks)?;
            drop(guard);
        } else {
            // The old one was removed earlier, and its space may have been given away since.
            drop(guard);
            let request = SpaceRequest { entry: fresh.clone(), blocks };
            if space::reserve(&self.context, &[request], 0, false)?.is_some() {
                let error = io::Error::new(ErrorKind::StorageFull, "the cache is at its limit");
                return Err(error).at("write", &self.error_path());
            }
        }
        copy_good_blocks(self, &fresh)?;
        Ok(fresh)
    }
}

/// Copies each block of `old` that passes its CRC, unless `fresh` has as much of it or another writer is at work on it.
fn copy_good_blocks(old: &Entry, fresh: &Arc<Entry>) -> Result<()> {
    let mut buffer = Vec::new();
    for block in 0..old.block_count() {
        if let Claim::Won(mut writer) = fresh.claim(block)?
            && old.read(block, &mut buffer)
            && buffer.len() as u64 > writer.written()
        {
            // What another writer has begun may yet fail the manifest's hash, so it is not built on.
            writer.restart()?;
            writer.append(&buffer)?;
        }
    }
    Ok(())
}

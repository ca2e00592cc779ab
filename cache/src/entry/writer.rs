//! Filling one block of a partial entry.
//!
//! A writer locks the block, so that only one process fetches it. It writes the data first and the table second, so
//! that after a kill the table lists only bytes that were written, and the next writer can go on from there.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::handle::{Entry, EntryFiles};
use crate::checkpoints::{Checkpoints, StoredCheckpoints};
use crate::disk::mapped::MappedRange;
use crate::disk::os::{self, Lock};
use crate::error::{At, Result};
use crate::table::{Crc, Fill, ROW, block_range};

/// The table is updated after this many bytes, so a kill loses little even with hundreds of blocks in flight.
const RECORD_EVERY: u32 = 256 << 10;
/// Writes that start and end at multiples of this get the page cache's large pages, and cost about 15% less.
const ALIGN: usize = 64 << 10;
/// If so many threads are in line to `write` to the file, a block that begins is written as a [`MappedRange`].
const LONGEST_QUEUE: usize = 2;

/// The answer to [`Entry::claim`].
#[derive(Debug)]
pub enum Claim {
    /// The block is the caller's to fill.
    Won(Box<Writer>),
    /// Another thread or process is filling it.
    Busy,
    /// There is nothing to fill: read it.
    Present,
}

/// The exclusive right to append to one block. Dropping it keeps what was written.
#[derive(Debug)]
pub struct Writer {
    entry: Arc<Entry>,
    /// Keeps the pool from closing the files, which would release the lock.
    files: Arc<EntryFiles>,
    block: usize,
    /// The CRC of the bytes that are written.
    checkpoints: Checkpoints,
    /// How many bytes of the block are in the data file.
    written: u32,
    /// How many of those the table lists.
    recorded: u32,
    /// The bytes that follow the written ones, and wait for enough more to reach a multiple of [`ALIGN`].
    buffered: Vec<u8>,
    /// The block, if it is being written through a mapping.
    mapped: Option<MappedRange>,
    /// Whether this writer has written or checked every byte so far.
    has_seen_all: bool,
}

/// The byte of the table file whose lock stands for `block`.
fn lock_range(block: usize) -> Range<u64> {
    block as u64..block as u64 + 1
}

impl Entry {
    /// Asks for the right to fill `block`, without waiting.
    pub fn claim(self: &Arc<Self>, block: usize) -> Result<Claim> {
        let is_present = || self.fill(block).covers(&block_range(self.size, block)) || self.is_frozen();
        if is_present() {
            return Ok(Claim::Present);
        }
        Ok(match Writer::try_lock(self, block)? {
            None => Claim::Busy,
            // The last writer may have finished it just before the lock was taken.
            Some(_) if is_present() => Claim::Present,
            Some(writer) => Claim::Won(Box::new(writer)),
        })
    }

    /// Marks a block that has failed its check as missing, unless another writer is already at work on it.
    ///
    /// Returns false if the entry is frozen, and so has to be replaced instead.
    pub fn forget(self: &Arc<Self>, block: usize) -> Result<bool> {
        if self.is_frozen() {
            return Ok(false);
        }
        if let Some(mut writer) = Writer::try_lock(self, block)? {
            if self.is_frozen() {
                return Ok(false);
            }
            writer.restart()?;
        }
        Ok(true)
    }
}

impl Writer {
    /// Locks `block` of `entry`. `None` if another thread or process has it locked.
    fn try_lock(entry: &Arc<Entry>, block: usize) -> Result<Option<Self>> {
        entry.check_writable()?;
        let files = entry.files().at("open", &entry.error_path())?;
        let mut claims = entry.claims();
        if claims.contains(&block) || !os::try_lock(&files.table, Lock::Exclusive, lock_range(block)) {
            return Ok(None);
        }
        claims.insert(block);
        let fill = entry.fill(block);
        Ok(Some(Self {
            entry: entry.clone(),
            files,
            block,
            checkpoints: Checkpoints::resume(fill.len as usize, fill.crc),
            written: fill.len,
            recorded: fill.len,
            buffered: Vec::new(),
            mapped: None,
            has_seen_all: fill.len == 0,
        }))
    }

    /// Where the block lies in the object.
    fn range(&self) -> Range<u64> {
        block_range(self.entry.size, self.block)
    }

    /// How many bytes of the block are in the data file.
    pub fn written(&self) -> u64 {
        self.written.into()
    }

    /// How many bytes of the block it has accepted, written or buffered, and their CRC. This is right after a failed
    /// write too.
    pub fn taken(&self) -> (u64, Crc) {
        let mut crc = self.checkpoints.crc().clone();
        crc.update(&self.buffered);
        (self.written() + self.buffered.len() as u64, crc)
    }

    /// Reads the start of the block that an earlier writer left. If that fails its CRC, the block is emptied.
    pub fn resume(&mut self) -> Result<Vec<u8>> {
        // The table is not read again: where locks do nothing, another writer may have changed it.
        let mut start = vec![0; self.written as usize];
        let read = os::read_at(&self.files.data, &mut start, self.range().start);
        let found = Checkpoints::of(&start);
        if read.is_ok() && found.crc().value() == self.checkpoints.crc().value() {
            self.checkpoints = found;
        } else {
            start.clear();
            self.restart()?;
        }
        self.has_seen_all = true;
        Ok(start)
    }

    /// Empties the block.
    pub fn restart(&mut self) -> Result<()> {
        self.checkpoints = Checkpoints::default();
        self.written = 0;
        self.has_seen_all = true;
        self.buffered.clear();
        self.entry.set_checked(self.block, false);
        self.update_table()
    }

    /// Adds the next bytes of the block. The last few may be buffered until more come, unless they complete the block.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let range = self.range();
        let block_len = (range.end - range.start) as usize;
        let end = self.written as usize + self.buffered.len() + bytes.len();
        assert!(end <= block_len, "bytes past the end of their block");
        let unaligned = if end == block_len { 0 } else { end % ALIGN };
        let (now, later) = bytes.split_at(bytes.len().saturating_sub(unaligned));
        if !now.is_empty() {
            self.write(now)?;
        }
        self.buffered.extend_from_slice(later);
        Ok(())
    }

    /// Writes the buffered bytes, and then `bytes`. After a failure, the buffered bytes are still buffered.
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let range = self.range();
        if self.written == 0 && !self.entry.reserved[self.block].swap(true, Relaxed) {
            self.entry.context.dir.add_uncharged(range.end - range.start);
        }
        if let Err(error) = self.write_data(bytes) {
            return Err(error).at("write", &self.entry.error_path());
        }
        let buffered = std::mem::take(&mut self.buffered);
        self.checkpoints.update(&buffered);
        self.checkpoints.update(bytes);
        self.written += (buffered.len() + bytes.len()) as u32;
        let is_complete = range.start + self.written() == range.end;
        self.entry.set_checked(self.block, is_complete && self.has_seen_all);
        if is_complete && let Some(stored) = self.checkpoints.to_stored() {
            self.entry.context.dir.add_uncharged(stored.0.len() as u64);
            // Without them, a reader takes the whole block.
            let _ = os::write_at(&self.files.table, &stored.0, StoredCheckpoints::offset(self.entry.size, self.block));
        }
        if is_complete || self.written - self.recorded >= RECORD_EVERY {
            self.update_table()?;
        }
        Ok(())
    }

    /// Puts the buffered bytes and `bytes` into the data file.
    fn write_data(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (data, queue) = (&self.files.data, &self.entry.write_queue);
        if self.written == 0 && queue.load(Relaxed) >= LONGEST_QUEUE {
            self.mapped = MappedRange::new(data, self.range()).ok();
        }
        if self.mapped.as_ref().is_some_and(|block| block.write_both_at(&self.buffered, bytes, self.written as usize)) {
            return Ok(());
        }
        // If the disk is at fault, this finds out why.
        self.mapped = None;
        let offset = self.range().start + self.written();
        queue.fetch_add(1, Relaxed);
        let result = os::write_both_at(data, &self.buffered, bytes, offset);
        queue.fetch_sub(1, Relaxed);
        result
    }

    /// Starts writing the block to disk, so that dirty pages do not pile up.
    pub fn start_writeback(&self) {
        os::start_writeback(&self.files.data, self.range());
    }

    fn update_table(&mut self) -> Result<()> {
        let row = Fill { len: self.written, crc: self.checkpoints.crc().value() }.encode();
        if let Err(error) = os::write_at(&self.files.table, &row, (self.block * ROW) as u64) {
            return Err(error).at("write", &self.entry.error_path());
        }
        self.recorded = self.written;
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // If these fail, the table keeps an earlier length, which is still true.
        if !self.buffered.is_empty() {
            let _ = self.write(&[]);
        }
        if self.written != self.recorded {
            let _ = self.update_table();
        }
        os::unlock(&self.files.table, lock_range(self.block));
        self.entry.claims().remove(&self.block);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{BLOCK_SIZE, Cache, Key, SealOutcome};

    #[test]
    fn blocks_that_meet_a_queue_are_mapped_and_read_back_like_the_others() {
        let (folder, mut bytes) = (tempfile::tempdir().unwrap(), vec![0; 2 * BLOCK_SIZE as usize + 100_001]);
        fastrand::Rng::with_seed(2).fill(&mut bytes);
        let cache = Cache::new(folder.path(), None, false, Duration::from_secs(10));
        let entry = cache.open(&Key::of(["object"]), bytes.len() as u64).unwrap();
        for (block, whole) in bytes.chunks(BLOCK_SIZE as usize).enumerate() {
            entry.write_queue.store(if block == 1 { 0 } else { LONGEST_QUEUE }, Relaxed);
            let mut writer = Writer::try_lock(&entry, block).unwrap().unwrap();
            whole.chunks(77_777).for_each(|piece| writer.append(piece).unwrap());
            assert_eq!(writer.mapped.is_some(), block != 1);
            let mut read = Vec::new();
            assert!(entry.read(block, &mut read) && read == whole);
        }
        assert!(matches!(entry.seal().unwrap(), SealOutcome::Done));
    }
}

//! Filling one block of a partial entry, under its lock: data first, table second.

use std::collections::HashSet;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, PoisonError};

use crate::entry::Files;
use crate::table::ROW;
use crate::{At, Crc, Entry, Fill, Result, block_range, os};

/// The table follows the data this closely, so a kill loses little even with hundreds of blocks in flight.
const RECORD_EVERY: u32 = 256 << 10;
/// Writes that start and end on such bounds get the page cache's large pages, and cost about 15% less.
const ALIGN: usize = 64 << 10;

/// The answer to a request to fill a block.
#[derive(Debug)]
pub enum Claim {
    /// The block is the caller's to fill.
    Won(Box<Writer>),
    /// Someone else is filling it.
    Busy,
    /// There is nothing to fill: read it.
    Present,
}

/// The sole right to append to one block. Dropping it keeps what was written.
#[derive(Debug)]
pub struct Writer {
    entry: Arc<Entry>,
    /// Closing them would give up the lock.
    files: Arc<Files>,
    block: usize,
    crc: Crc,
    written: u32,
    recorded: u32,
    /// The bytes that follow the written ones, and fall short of the next bound.
    held: Vec<u8>,
    /// Whether every byte so far went through this writer.
    seen_all: bool,
}

impl Entry {
    pub(crate) fn claims(&self) -> MutexGuard<'_, HashSet<usize>> {
        self.claims.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks for the right to fill `block`, without waiting.
    pub fn claim(self: &Arc<Self>, block: usize) -> Result<Claim> {
        let is_present = || self.fill(block).covers(&block_range(self.size, block)) || self.is_frozen();
        if is_present() {
            return Ok(Claim::Present);
        }
        Ok(match self.lock(block)? {
            None => Claim::Busy,
            Some(_) if is_present() => Claim::Present,
            Some(writer) => Claim::Won(Box::new(writer)),
        })
    }

    /// Marks a block that failed its check as missing. False if the entry is past changing, and must be replaced.
    pub fn forget(self: &Arc<Self>, block: usize) -> Result<bool> {
        if self.is_frozen() {
            return Ok(false);
        }
        match self.lock(block)? {
            Some(_) if self.is_frozen() => Ok(false),
            Some(mut writer) => writer.restart().map(|()| true),
            None => Ok(true),
        }
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        self.read_only.map_or(Ok(()), |kind| Err(io::Error::from(kind)).at("write", &self.label()))
    }

    fn lock(self: &Arc<Self>, block: usize) -> Result<Option<Writer>> {
        self.check_writable()?;
        let files = self.files().at("open", &self.label())?;
        let mut claims = self.claims();
        if claims.contains(&block) || !os::try_lock(&files.table, os::Lock::Sole, block as u64..block as u64 + 1) {
            return Ok(None);
        }
        claims.insert(block);
        let Fill { len, crc } = self.fill(block);
        let (entry, crc, held) = (self.clone(), Crc::resume(crc), Vec::new());
        Ok(Some(Writer { entry, files, block, crc, written: len, recorded: len, held, seen_all: len == 0 }))
    }
}

impl Writer {
    /// How many bytes of the block are there.
    pub fn written(&self) -> u64 {
        self.written.into()
    }

    /// How many bytes of the block it has taken, and their CRC. That holds after a failure too.
    pub fn taken(&self) -> (u64, Crc) {
        let mut crc = self.crc.clone();
        crc.update(&self.held);
        (self.written() + self.held.len() as u64, crc)
    }

    /// The start of the block as an earlier run left it. If that fails its check, the block starts again, empty.
    pub fn resume(&mut self) -> Result<Vec<u8>> {
        // Not by the table's row as it is now: where locks do nothing, another writer may have moved that.
        let (mut start, offset) = (vec![0; self.written as usize], block_range(self.entry.size, self.block).start);
        if os::read_at(&self.files.data, &mut start, offset).is_err() || Crc::of(&start) != self.crc.value() {
            start.clear();
            self.restart()?;
        }
        self.seen_all = true;
        Ok(start)
    }

    /// Empties the block.
    pub fn restart(&mut self) -> Result<()> {
        (self.crc, self.written, self.seen_all) = (Crc::default(), 0, true);
        self.held.clear();
        self.entry.set_checked(self.block, false);
        self.record()
    }

    /// Adds the next bytes of the block. The last few may wait for more, unless they complete it.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let range = block_range(self.entry.size, self.block);
        let (end, len) = (self.written as usize + self.held.len() + bytes.len(), (range.end - range.start) as usize);
        assert!(end <= len, "bytes past the end of their block");
        let (now, later) = bytes.split_at(bytes.len().saturating_sub(if end == len { 0 } else { end % ALIGN }));
        if !now.is_empty() {
            self.write(now)?;
        }
        self.held.extend_from_slice(later);
        Ok(())
    }

    /// Writes what is held, and then `bytes`. After a failure, what was held still is.
    fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let (range, held) = (block_range(self.entry.size, self.block), std::mem::take(&mut self.held));
        if self.written == 0 && !self.entry.reserved[self.block].swap(true, Relaxed) {
            self.entry.cache.charge_later(range.end - range.start);
        }
        if let Err(error) = os::write_both_at(&self.files.data, &held, bytes, range.start + self.written()) {
            self.held = held;
            return Err(error).at("write", &self.entry.label());
        }
        [&held, bytes].into_iter().for_each(|part| self.crc.update(part));
        self.written += (held.len() + bytes.len()) as u32;
        let full = range.start + self.written() == range.end;
        self.entry.set_checked(self.block, full && self.seen_all);
        if full || self.written - self.recorded >= RECORD_EVERY { self.record() } else { Ok(()) }
    }

    /// Sends the block on its way to the disk, so that dirty pages do not pile up.
    pub fn start_writeback(&self) {
        os::start_writeback(&self.files.data, block_range(self.entry.size, self.block));
    }

    fn record(&mut self) -> Result<()> {
        let row = Fill { len: self.written, crc: self.crc.value() }.encode();
        if let Err(error) = os::write_at(&self.files.table, &row, (self.block * ROW) as u64) {
            return Err(error).at("write", &self.entry.label());
        }
        self.recorded = self.written;
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // On failure the row stays at an earlier length, which is still true.
        if !self.held.is_empty() {
            let _ = self.write(&[]);
        }
        if self.written != self.recorded {
            let _ = self.record();
        }
        os::unlock(&self.files.table, self.block as u64..self.block as u64 + 1);
        self.entry.claims().remove(&self.block);
    }
}

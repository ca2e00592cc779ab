//! An open entry: its files, where it is now, and checked reads of its blocks.
//!
//! Other processes may seal, remove or replace an entry at any time. So a handle knows its data by inode, and looks up
//! its folder afresh whenever it needs a path.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::io::Errno;

use super::notes;
use crate::checkpoints::{CHECKPOINT_EVERY, Checkpoints, StoredCheckpoints};
use crate::context::CacheContext;
use crate::disk::descriptors::Pooled;
use crate::disk::fork::CloseOnFork;
use crate::disk::layout::{DATA, PARTIAL, SEALED, STAMP, TABLE};
use crate::disk::os::{self, Lock};
use crate::error::{At, Result};
use crate::key::Key;
use crate::table::{BLOCK_SIZE, Crc, Fill, ROW, block_count, block_range};

/// A shared lock on this range of the data file, far past its end, says that the entry is in use. A mapping keeps the
/// lock alive, because it keeps the open file alive.
pub(crate) const IN_USE: Range<u64> = 1 << 62..(1 << 62) + 1;

/// An open entry. Eviction spares it, and it stays readable if another process removes or replaces it.
///
/// Neither is true while its [pool](crate::DescriptorPool) has closed its files. Then only a [`Hold`](crate::Hold) on
/// its model protects it, and if it is removed all the same, it appears to have no blocks.
#[derive(Debug)]
pub struct Entry {
    pub(crate) context: Arc<CacheContext>,
    pub(crate) key: Key,
    pub(crate) size: u64,
    files: Pooled<EntryFiles>,
    /// The metadata of the data file when it was first opened, which tells it from other files.
    identity: fs::Metadata,
    /// The areas that its folder can be in. A sealed entry never moves back.
    areas: &'static [&'static str],
    /// Why the files could be opened only for reading, if that is so.
    read_only: Option<ErrorKind>,
    /// The blocks that are claimed through this handle. The kernel's locks do not keep its own threads apart.
    claims: Mutex<HashSet<usize>>,
    /// For each block, whether this handle wrote all of it or saw it pass its CRC.
    checked: Vec<AtomicBool>,
    /// The checkpoints that this handle has worked out, for blocks that have none stored.
    own_checkpoints: Mutex<HashMap<usize, StoredCheckpoints>>,
    /// For each block, whether this handle has had its space charged.
    pub(crate) reserved: Vec<AtomicBool>,
    /// How many threads are in a system call that writes the data.
    pub(super) write_queue: AtomicUsize,
    /// The first error from writing to disk. The kernel reports such an error only once, so a later sync would pass.
    pub(super) writeback_error: OnceLock<Errno>,
}

/// The two files that every entry has.
#[derive(Debug)]
pub(super) struct EntryFiles {
    pub data: CloseOnFork,
    pub table: CloseOnFork,
}

impl EntryFiles {
    /// Opens the files for writing, unless `read_only` gives a reason not to. If writing is refused, they are opened
    /// for reading, and `read_only` is set to the reason.
    fn open(folder: &Path, read_only: &mut Option<ErrorKind>) -> io::Result<Self> {
        let mut open = |name: &str| {
            let path = folder.join(name);
            if read_only.is_none() {
                match File::options().read(true).write(true).open(&path) {
                    Err(error) if error.kind() != ErrorKind::NotFound => *read_only = Some(error.kind()),
                    other => return other,
                }
            }
            File::open(&path)
        };
        Ok(Self { data: open(DATA)?.into(), table: open(TABLE)?.into() })
    }
}

/// An entry's data file, which stays open for as long as this lives.
#[derive(Debug)]
pub struct DataFile(Arc<EntryFiles>);

impl Deref for DataFile {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0.data
    }
}

impl Entry {
    /// Opens the entry `key` in `area`, without marking it as in use.
    pub(super) fn open(context: &Arc<CacheContext>, key: &Key, size: u64, area: &str) -> io::Result<Self> {
        let folder = context.dir.key_path(area, key);
        let is_writable = area == PARTIAL && context.dir.access_if_present().is_ok();
        let mut read_only = if is_writable { None } else { Some(ErrorKind::PermissionDenied) };
        let files = Pooled::new(&context.descriptors, 2);
        let identity = files.get(|| EntryFiles::open(&folder, &mut read_only))?.data.metadata()?;
        let flag_for_each_block = || (0..block_count(size)).map(|_| AtomicBool::new(false)).collect();
        Ok(Self {
            context: context.clone(),
            key: key.clone(),
            size,
            files,
            identity,
            areas: if area == SEALED { &[SEALED] } else { &[PARTIAL, SEALED] },
            read_only,
            claims: Mutex::default(),
            checked: flag_for_each_block(),
            own_checkpoints: Mutex::default(),
            reserved: flag_for_each_block(),
            write_queue: AtomicUsize::new(0),
            writeback_error: OnceLock::new(),
        })
    }

    /// Tells evictions in all processes to spare this entry while its files are open.
    pub(super) fn mark_in_use(&self) {
        if let Ok(files) = self.files() {
            os::try_lock(&files.data, Lock::Shared, IN_USE);
        }
    }

    /// The open files. This fails only if the pool has closed them, and they cannot be opened again.
    pub(super) fn files(&self) -> io::Result<Arc<EntryFiles>> {
        // The first try fails if the entry is sealed, and so renamed, at that moment.
        self.files.get(|| self.reopen().or_else(|_| self.reopen()))
    }

    fn reopen(&self) -> io::Result<EntryFiles> {
        let folder = self.folder().ok_or(ErrorKind::NotFound)?;
        let files = EntryFiles::open(&folder, &mut self.read_only.clone())?;
        os::try_lock(&files.data, Lock::Shared, IN_USE);
        let meta = files.data.metadata()?;
        // The table was opened second. It belongs to this data only if the data is still in the cache.
        let is_same_inode = os::same_file(&self.identity, &meta) && self.folder().is_some();
        // While nobody had the file open, it may have been deleted and its inode given to a new file.
        if is_same_inode && meta.created().ok() == self.identity.created().ok() {
            Ok(files)
        } else {
            Err(ErrorKind::NotFound.into())
        }
    }

    /// The file that holds the object's bytes. Check what is read from it with [`Entry::check`].
    pub fn file(&self) -> io::Result<DataFile> {
        self.files().map(DataFile)
    }

    /// The current metadata of the data file.
    pub fn metadata(&self) -> io::Result<fs::Metadata> {
        self.files()?.data.metadata()
    }

    /// The current path of the data file. `None` if the entry was removed or replaced.
    pub fn data_path(&self) -> Option<PathBuf> {
        self.folder().map(|folder| folder.join(DATA))
    }

    /// The entry's current folder. `None` if it was removed or replaced.
    pub(crate) fn folder(&self) -> Option<PathBuf> {
        let area = self.areas.iter().find(|area| self.is_in(area))?;
        Some(self.context.dir.key_path(area, &self.key))
    }

    pub(super) fn is_in(&self, area: &str) -> bool {
        self.has_data_at(&self.context.dir.key_path(area, &self.key).join(DATA))
    }

    /// Whether `path` leads to this entry's data file.
    pub(super) fn has_data_at(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|there| os::same_file(&self.identity, &there))
    }

    /// The path by which errors name this entry.
    pub(crate) fn error_path(&self) -> PathBuf {
        self.context.dir.key_path(PARTIAL, &self.key)
    }

    pub(crate) fn block_count(&self) -> usize {
        self.checked.len()
    }

    /// Fails, with the reason, if the files could be opened only for reading.
    pub(super) fn check_writable(&self) -> Result<()> {
        match self.read_only {
            Some(reason) => Err(io::Error::from(reason)).at("write", &self.error_path()),
            None => Ok(()),
        }
    }

    pub(super) fn claims(&self) -> MutexGuard<'_, HashSet<usize>> {
        self.claims.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the data will never be written again, so that a block that is missing has been lost.
    pub fn is_frozen(&self) -> bool {
        self.metadata().is_ok_and(|meta| meta.permissions().readonly()) || self.is_in(SEALED)
    }

    /// Whether the entry is sealed, and its data has not been touched since.
    pub fn is_sealed(&self) -> bool {
        let stamp = fs::read_to_string(self.context.dir.key_path(SEALED, &self.key).join(STAMP));
        let (Ok(stamp), Ok(meta)) = (stamp, self.metadata()) else { return false };
        os::matches_stamp(&meta, &stamp) && self.is_in(SEALED)
    }

    /// The table's row for `block`. A row that cannot be read counts as empty.
    pub(crate) fn fill(&self, block: usize) -> Fill {
        let mut row = [0; ROW];
        match self.files().and_then(|files| os::read_at(&files.table, &mut row, (block * ROW) as u64)) {
            Ok(()) => Fill::decode(row, &block_range(self.size, block)),
            Err(_) => Fill::default(),
        }
    }

    /// The table's row for each block.
    pub fn fills(&self) -> Vec<Fill> {
        let mut rows = vec![[0; ROW]; self.block_count()];
        if self.files().and_then(|files| os::read_at(&files.table, rows.as_flattened_mut(), 0)).is_err() {
            // Some of the rows may still be readable.
            return (0..rows.len()).map(|block| self.fill(block)).collect();
        }
        rows.iter().enumerate().map(|(block, row)| Fill::decode(*row, &block_range(self.size, block))).collect()
    }

    /// How many bytes of the object are there, according to the table.
    pub fn filled(&self) -> u64 {
        self.fills().iter().map(|fill| u64::from(fill.len)).sum()
    }

    /// Whether every byte of the object is there, according to the table.
    pub fn is_complete(&self) -> bool {
        self.filled() == self.size
    }

    /// Compares `crc`, which the caller has computed over all of `block` as read from [`Entry::file`], with the table.
    pub fn check(&self, block: usize, crc: u32) -> bool {
        let fill = self.fill(block);
        let is_good = fill.covers(&block_range(self.size, block)) && fill.crc == crc;
        self.set_checked(block, is_good);
        is_good
    }

    /// Whether this handle wrote all of `block`, or saw it pass its CRC.
    pub fn is_checked(&self, block: usize) -> bool {
        self.checked[block].load(Relaxed)
    }

    pub(super) fn set_checked(&self, block: usize, is_good: bool) {
        self.checked[block].store(is_good, Relaxed);
    }

    /// Reads as much of `block` as is there into `buffer`. Returns false if that cannot be read or fails its CRC.
    pub fn read(&self, block: usize, buffer: &mut Vec<u8>) -> bool {
        let fill = self.fill(block);
        buffer.resize(fill.len as usize, 0);
        self.read_and_check(block, fill, buffer)
    }

    /// Reads all of `block` into `into`, which has the block's length. Returns false if the block is incomplete, cannot
    /// be read or fails its CRC.
    pub fn read_whole(&self, block: usize, into: &mut [u8]) -> bool {
        let fill = self.fill(block);
        fill.len as usize == into.len() && self.read_and_check(block, fill, into)
    }

    /// Fills `into` with the bytes at `offset`, which lie within one block, and reads little more to check them. Returns
    /// the CRC of that whole block. `None` if the block is incomplete, or the bytes cannot be read or fail their check.
    pub fn read_part(&self, offset: u64, into: &mut [u8]) -> Option<u32> {
        let block = (offset / BLOCK_SIZE) as usize;
        let range = block_range(self.size, block);
        let fill = Some(self.fill(block)).filter(|fill| fill.covers(&range))?;
        let checkpoints = self.checkpoints(block, fill)?;

        let wanted = (offset - range.start) as usize;
        let start = wanted / CHECKPOINT_EVERY * CHECKPOINT_EVERY;
        let end = (wanted + into.len()).next_multiple_of(CHECKPOINT_EVERY).min(fill.len as usize);
        let mut bytes = vec![0; end - start];
        os::read_at(&self.files().ok()?.data, &mut bytes, range.start + start as u64).ok()?;
        into.copy_from_slice(&bytes[wanted - start..][..into.len()]);
        checkpoints.confirm(start, &bytes).then_some(fill.crc)
    }

    /// The checkpoints of the complete `block`. If it has none, it is read whole, once.
    fn checkpoints(&self, block: usize, fill: Fill) -> Option<StoredCheckpoints> {
        let mut stored = StoredCheckpoints::blank(fill.len as usize);
        let read = os::read_at(&self.files().ok()?.table, &mut stored.0, StoredCheckpoints::offset(self.size, block));
        if read.is_ok() && stored.belong_to(fill.crc) {
            return Some(stored);
        }
        let own = || self.own_checkpoints.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = own().get(&block).filter(|known| known.belong_to(fill.crc)) {
            return Some(known.clone());
        }
        let mut bytes = vec![0; fill.len as usize];
        if !self.read_and_check(block, fill, &mut bytes) {
            return None;
        }
        let found = Checkpoints::of(&bytes).to_stored()?;
        own().insert(block, found.clone());
        Some(found)
    }

    fn read_and_check(&self, block: usize, fill: Fill, into: &mut [u8]) -> bool {
        let range = block_range(self.size, block);
        let read = self.files().and_then(|files| os::read_at(&files.data, into, range.start));
        let is_good = read.is_ok() && Crc::of(into) == fill.crc;
        self.set_checked(block, is_good && fill.covers(&range));
        is_good
    }

    /// The bytes that [`Entry::set_note`] has stored under `name`, unless they are missing or damaged.
    pub fn note(&self, name: &str) -> Option<Vec<u8>> {
        notes::read(&self.folder()?, name)
    }

    /// Stores a few bytes beside the data under `name`. A note is only a shortcut: it is lost if the entry is replaced.
    pub fn set_note(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let stored = notes::encode(bytes);
        let write = || match self.folder() {
            Some(folder) => self.context.dir.replace_file(&notes::path(&folder, name), &stored),
            None => Ok(()),
        };
        // The first try fails if the entry is sealed, and so renamed, at that moment.
        write().or_else(|_| write())
    }

    /// Tries to remove a note. Use it only for one that does no harm if it stays.
    pub(super) fn remove_note(&self, name: &str) {
        if let Some(folder) = self.folder() {
            let _ = fs::remove_file(notes::path(&folder, name));
        }
    }

    /// Whether this entry replaces a damaged file of some model's folder, which lacks the file until this is sealed.
    pub fn is_awaited_by_folder(&self) -> bool {
        self.note(notes::LINKED).is_some()
    }

    /// Removes the entry from the cache, unless another has already taken its place.
    pub fn discard(&self) -> Result<()> {
        match self.folder() {
            Some(folder) => self.context.dir.remove_atomically(&folder),
            None => Ok(()),
        }
    }
}

//! One version of one object: its bytes at their own offsets, and a table of its blocks.
//!
//! A partial entry gains blocks until it is sealed. Whatever goes wrong beyond one block of a partial (a damaged sealed
//! file, a writer that is stopped while it holds a lock) has one cure, [`Entry::replace`].

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use crate::files::PAGE;
use crate::fork::Unshared;
use crate::table::ROW;
use crate::{At, Cache, Claim, Crc, Fill, Key, Pooled, Result, Want, block_count, block_range, os};

pub(crate) const PARTIAL: &str = "partial";
pub(crate) const SEALED: &str = "sealed";
pub(crate) const DATA: &str = "data";
pub(crate) const TABLE: &str = "table";
pub(crate) const STAMP: &str = "stamp";
/// A shared lock on this range of the data says that it is in use. Mappings keep it, as they keep the open file.
pub(crate) const IN_USE: Range<u64> = 1 << 62..(1 << 62) + 1;

/// An open entry. Eviction spares it, and it stays readable if another process removes or replaces it.
///
/// Neither holds while its [pool](crate::DescriptorPool) has closed its files. A hold on its model then spares it, and
/// if it is removed all the same, it has no blocks.
#[derive(Debug)]
pub struct Entry {
    pub(crate) cache: Cache,
    pub(crate) key: Key,
    pub(crate) size: u64,
    files: Pooled<Files>,
    /// Of the data when it was opened, to tell it from other files.
    identity: fs::Metadata,
    /// Where its folder can be: a sealed one never moves back.
    areas: &'static [&'static str],
    /// Why the files could be opened only for reading.
    pub(crate) read_only: Option<ErrorKind>,
    /// Blocks claimed through this handle. Kernel locks do not keep its own threads apart.
    pub(crate) claims: Mutex<HashSet<usize>>,
    /// Blocks that this handle wrote or saw pass their CRC.
    pub(crate) checked: Vec<AtomicBool>,
    /// Blocks whose room this handle has had charged.
    pub(crate) reserved: Vec<AtomicBool>,
    /// The number of an error from the disk. The kernel reports one only once, so a later sync would pass.
    pub(crate) failed_write: OnceLock<i32>,
}

#[derive(Debug)]
pub(crate) struct Files {
    pub data: Unshared,
    pub table: Unshared,
}

/// An entry's data, which stays open for as long as this lives.
#[derive(Debug)]
pub struct Data(Arc<Files>);

impl Deref for Data {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0.data
    }
}

impl Files {
    /// Opens them for writing, unless `read_only` gives a reason not to. It is set if that fails.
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

fn note_path(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.note"))
}

pub(crate) fn read_note(folder: &Path, name: &str) -> Option<Vec<u8>> {
    let stored = fs::read(note_path(folder, name)).ok()?;
    let (crc, bytes) = stored.split_first_chunk()?;
    (u32::from_le_bytes(*crc) == Crc::of(bytes)).then(|| bytes.to_vec())
}

impl Cache {
    /// Opens the entry for `key`, if there is one.
    pub fn find(&self, key: &Key, size: u64) -> Result<Option<Arc<Entry>>> {
        // Sealed comes twice, because a partial may be sealed between the first two looks.
        for area in [SEALED, PARTIAL, SEALED] {
            match Entry::open(self, key, size, area) {
                Ok(entry) => {
                    entry.mark_in_use();
                    if entry.folder().is_some() {
                        return Ok(Some(Arc::new(entry)));
                    }
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error).at("open", &self.path(area, key)),
            }
        }
        Ok(None)
    }

    /// The same, for an entry whose size is not known. One that cannot be opened counts as absent.
    pub fn find_any(&self, key: &Key) -> Option<Arc<Entry>> {
        let data = [SEALED, PARTIAL].iter().find_map(|area| fs::metadata(self.path(area, key).join(DATA)).ok())?;
        self.find(key, data.len()).ok().flatten()
    }

    /// Opens the entry for `key`, creating an empty one if there is none. On a full disk, it evicts to make that room.
    pub fn open(&self, key: &Key, size: u64) -> Result<Arc<Entry>> {
        match self.create(key, size) {
            Err(error) if error.is_full() => {
                let _turn = self.take_turn();
                self.make_room_on_disk(4 * PAGE).and_then(|()| self.create(key, size))
            }
            other => other,
        }
    }

    fn create(&self, key: &Key, size: u64) -> Result<Arc<Entry>> {
        let (partial, sealed) = (self.path(PARTIAL, key), self.path(SEALED, key));
        for _ in 0..8 {
            if let Some(entry) = self.find(key, size)? {
                return Ok(entry);
            }
            for folder in [&partial, &sealed] {
                let has_both = || folder.join(DATA).exists() && folder.join(TABLE).exists();
                // One that is sealed or removed between the looks seems to lack them too, hence the last look.
                if folder.exists() && !has_both() && folder.exists() {
                    self.retire(folder)?;
                }
            }
            let (scratch, rows) = (self.scratch()?, (block_count(size) * ROW) as u64);
            self.charge_later(2 * PAGE + rows);
            scratch.access.create_dirs(&scratch.path).at("create", &partial)?;
            for (name, len) in [(DATA, size), (TABLE, rows)] {
                let file = scratch.access.create_file(&scratch.path.join(name));
                file.and_then(|file| file.set_len(len)).at("create", &partial)?;
            }
            if self.publish_dir(&scratch.path, &partial)? && sealed.join(DATA).exists() {
                self.retire(&partial)?;
            }
        }
        Err(io::Error::other("it keeps being removed")).at("open", &partial)
    }
}

impl Entry {
    pub(crate) fn open(cache: &Cache, key: &Key, size: u64, area: &str) -> io::Result<Self> {
        let (folder, is_writable) = (cache.path(area, key), area == PARTIAL && cache.access_if_present().is_ok());
        let mut read_only = (!is_writable).then_some(ErrorKind::PermissionDenied);
        let files = Pooled::new(cache.descriptors(), 2);
        let identity = files.get(|| Files::open(&folder, &mut read_only))?.data.metadata()?;
        let areas = if area == SEALED { &[SEALED][..] } else { &[PARTIAL, SEALED] };
        let [checked, reserved] = [(); 2].map(|()| (0..block_count(size)).map(|_| AtomicBool::new(false)).collect());
        let (cache, key) = (cache.clone(), key.clone());
        Ok(Self {
            cache,
            key,
            size,
            files,
            identity,
            areas,
            read_only,
            claims: Mutex::default(),
            checked,
            reserved,
            failed_write: OnceLock::new(),
        })
    }

    fn mark_in_use(&self) {
        if let Ok(files) = self.files() {
            os::try_lock(&files.data, os::Lock::Shared, IN_USE);
        }
    }

    /// Fails only if they have been closed, and cannot be opened again.
    pub(crate) fn files(&self) -> io::Result<Arc<Files>> {
        let reopen = || {
            let files = Files::open(&self.folder().ok_or(ErrorKind::NotFound)?, &mut self.read_only.clone())?;
            os::try_lock(&files.data, os::Lock::Shared, IN_USE);
            // The table is opened second, so the data must still be in the folder that it came from.
            let meta = files.data.metadata()?;
            let is_ours = os::same_file(&self.identity, &meta) && self.folder().is_some();
            // The inode of a file that nobody has open can be given to the next one.
            if is_ours && meta.created().ok() == self.identity.created().ok() {
                Ok(files)
            } else {
                Err(ErrorKind::NotFound.into())
            }
        };
        // The folder may be renamed under the first try.
        self.files.get(|| reopen().or_else(|_: io::Error| reopen()))
    }

    /// The object's bytes. Check what is read from it with [`Entry::check`].
    pub fn file(&self) -> io::Result<Data> {
        self.files().map(Data)
    }

    /// Of the data, as it is now.
    pub fn metadata(&self) -> io::Result<fs::Metadata> {
        self.files()?.data.metadata()
    }

    /// Where the data is now, unless it was removed or replaced.
    pub fn data_path(&self) -> Option<PathBuf> {
        self.folder().map(|folder| folder.join(DATA))
    }

    pub(crate) fn folder(&self) -> Option<PathBuf> {
        self.areas.iter().find(|area| self.is_in(area)).map(|area| self.cache.path(area, &self.key))
    }

    pub(crate) fn is_in(&self, area: &str) -> bool {
        self.is_at(&self.cache.path(area, &self.key).join(DATA))
    }

    pub(crate) fn is_at(&self, path: &Path) -> bool {
        fs::metadata(path).is_ok_and(|there| os::same_file(&self.identity, &there))
    }

    /// The path that errors name.
    pub(crate) fn label(&self) -> PathBuf {
        self.cache.path(PARTIAL, &self.key)
    }

    /// Whether the data is past being written, so that a block that is missing has been lost.
    pub fn is_frozen(&self) -> bool {
        self.metadata().is_ok_and(|meta| meta.permissions().readonly()) || self.is_in(SEALED)
    }

    /// Whether the entry is sealed and its data has not been touched since.
    pub fn is_sealed(&self) -> bool {
        let recorded = fs::read_to_string(self.cache.path(SEALED, &self.key).join(STAMP));
        matches!((recorded, self.metadata()), (Ok(stamp), Ok(meta)) if os::fits_stamp(&meta, &stamp))
            && self.is_in(SEALED)
    }

    /// The table's row for `block`. One that cannot be read counts as empty.
    pub(crate) fn fill(&self, block: usize) -> Fill {
        let mut row = [0; ROW];
        let read = self.files().and_then(|files| os::read_at(&files.table, &mut row, (block * ROW) as u64));
        read.map_or(Fill::default(), |()| Fill::decode(row, &block_range(self.size, block)))
    }

    /// The whole table.
    pub fn fills(&self) -> Vec<Fill> {
        let mut rows = vec![[0; ROW]; self.checked.len()];
        if self.files().and_then(|files| os::read_at(&files.table, rows.as_flattened_mut(), 0)).is_err() {
            return (0..rows.len()).map(|block| self.fill(block)).collect();
        }
        rows.iter().enumerate().map(|(block, row)| Fill::decode(*row, &block_range(self.size, block))).collect()
    }

    /// How many bytes the table lists.
    pub fn filled(&self) -> u64 {
        self.fills().iter().map(|fill| u64::from(fill.len)).sum()
    }

    /// Whether the table lists every byte.
    pub fn is_complete(&self) -> bool {
        self.filled() == self.size
    }

    /// Whether `crc`, computed over all of `block` as read from [`Entry::file`], is the recorded one.
    pub fn check(&self, block: usize, crc: u32) -> bool {
        let fill = self.fill(block);
        let good = fill.covers(&block_range(self.size, block)) && fill.crc == crc;
        self.set_checked(block, good);
        good
    }

    /// Whether this handle wrote `block` or saw it pass its check.
    pub fn is_checked(&self, block: usize) -> bool {
        self.checked[block].load(Relaxed)
    }

    pub(crate) fn set_checked(&self, block: usize, good: bool) {
        self.checked[block].store(good, Relaxed);
    }

    /// Reads as much of `block` as the table lists into `buffer`. False if that fails its CRC or cannot be read.
    pub fn read(&self, block: usize, buffer: &mut Vec<u8>) -> bool {
        let fill = self.fill(block);
        buffer.resize(fill.len as usize, 0);
        self.read_as(fill, block, buffer)
    }

    /// The same for all of `block`, whose length `into` has.
    pub fn read_whole(&self, block: usize, into: &mut [u8]) -> bool {
        let fill = self.fill(block);
        fill.len as usize == into.len() && self.read_as(fill, block, into)
    }

    fn read_as(&self, fill: Fill, block: usize, into: &mut [u8]) -> bool {
        let range = block_range(self.size, block);
        let read = self.files().and_then(|files| os::read_at(&files.data, into, range.start));
        let good = read.is_ok() && Crc::of(into) == fill.crc;
        self.set_checked(block, good && fill.covers(&range));
        good
    }

    /// Small bytes that were stored beside the blocks under `name`, if they are whole.
    pub fn note(&self, name: &str) -> Option<Vec<u8>> {
        read_note(&self.folder()?, name)
    }

    /// For a note that does no harm if it stays.
    pub(crate) fn remove_note(&self, name: &str) {
        self.folder().map(|folder| fs::remove_file(note_path(&folder, name)));
    }

    /// Stores small bytes beside the blocks. A note is a shortcut, and is lost when the entry is replaced.
    pub fn set_note(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let stored = [&Crc::of(bytes).to_le_bytes(), bytes].concat();
        let write = || match self.folder() {
            Some(folder) => self.cache.publish_file(&note_path(&folder, name), &stored),
            None => Ok(()),
        };
        // The folder may be renamed under the first try.
        write().or_else(|_| write())
    }

    /// Removes the entry from the cache, unless another has already taken its place.
    pub fn discard(&self) -> Result<()> {
        self.folder().map_or(Ok(()), |folder| self.cache.retire(&folder))
    }

    /// The same for data that is wrong, which also leaves the folders that have it until it has been fetched again.
    pub fn discard_with_links(&self) -> Result<()> {
        self.discard()?;
        if self.metadata().is_ok_and(|meta| os::has_names(&meta)) {
            self.pass_links_to(&*self.cache.create(&self.key, self.size)?)?;
        }
        Ok(())
    }

    /// Goes round this entry through a new file that starts with its good blocks.
    ///
    /// Whoever still maps the old file keeps its bytes, and whoever still writes to it harms nothing. Processes that
    /// replace the same entry arrive at the same new one.
    pub fn replace(&self) -> Result<Arc<Self>> {
        let turn = self.cache.take_turn()?;
        let has_room = self.folder().is_some();
        self.discard()?;
        let fresh = self.cache.create(&self.key, self.size)?;
        self.pass_links_to(&fresh)?;
        let is_taken = |block: &usize| self.reserved[*block].load(Relaxed) || self.fill(*block).len > 0;
        let blocks: Vec<_> = (0..self.checked.len()).filter(is_taken).collect();
        // It takes this one's room, whatever the limit. If this one was removed earlier, that may have been given away.
        if has_room {
            fresh.allocate(&blocks)?;
        }
        drop(turn);
        if !has_room && self.cache.reserve(&[Want { entry: fresh.clone(), blocks }], 0, false)?.is_some() {
            return Err(io::Error::new(ErrorKind::StorageFull, "the cache is at its limit")).at("write", &self.label());
        }
        let mut buffer = Vec::new();
        for block in 0..self.checked.len() {
            if let Claim::Won(mut writer) = fresh.claim(block)?
                && self.read(block, &mut buffer)
                && buffer.len() as u64 > writer.written()
            {
                // Another writer's start may yet fail its manifest, so it is not built on.
                writer.restart()?;
                writer.append(&buffer)?;
            }
        }
        Ok(fresh)
    }
}

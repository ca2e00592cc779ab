//! The `nogds` backend: plain `pread`, from many threads.
//!
//! What is in the page cache is read straight into its tensor. What is not is read with direct I/O, which is faster and
//! leaves the memory to the model. A direct read goes through an aligned scratch buffer, since tensors are not aligned
//! in their files. While [several](Readers) loaders read a file, all go through the page cache, to read the disk once.
//!
//! Either way, the caller is shown every byte of the range, in order, so that it can check them. Targets here are
//! always in host memory: for a GPU, the caller passes a page-locked buffer as the scratch buffer, and uploads that.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use mega_cache::{BLOCK_SIZE, DescriptorPool, Pooled};
use memmap2::{MmapOptions, MmapRaw};

use crate::DirectIo;
use crate::base::os;
use crate::base::ranges::length;
use crate::base::stats::Meters;
use crate::memory::target::{Target, scatter};

/// Bytes are read and shown to the caller in pieces of this size, which are checked while still in the core's cache.
const PIECE: usize = 256 << 10;
/// Direct I/O needs offsets, lengths and addresses in whole sectors. No disk's sector is larger than this.
pub(crate) const SECTOR: u64 = 4096;

/// The size of the scratch buffer that [`Reader::read`] needs.
pub(crate) const SCRATCH: u64 = BLOCK_SIZE;

/// Reads one file. It does not keep that file open: each call is passed a descriptor, always of the same file.
pub(crate) struct Reader {
    mode: DirectIo,
    meters: Arc<Meters>,
    /// A second descriptor of the file, for direct I/O. It is opened on first use, and its pool may close it again.
    direct_file: Pooled<File>,
    /// A mapping of the file, which is never read. It is needed to ask which pages are in the page cache.
    map: OnceLock<Option<MmapRaw>>,
    /// Whether a direct read has failed, after which no more are tried.
    direct_failed: AtomicBool,
}

/// How many loaders on this machine are reading a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Readers {
    One,
    Several,
}

/// A direct read that is yet to be made, of at most a block.
pub(crate) struct DirectRead {
    /// A descriptor that bypasses the page cache.
    pub file: Arc<File>,
    /// The bytes that are wanted. They start on a sector.
    pub range: Range<u64>,
}

impl DirectRead {
    pub fn len(&self) -> usize {
        length(&self.range) as usize
    }
}

/// Where the bytes of a successful read came from.
#[derive(Debug)]
pub(crate) enum ReadFrom {
    /// They were in the page cache.
    PageCache,
    /// They had to be read from the disk, with direct I/O or without.
    Disk,
    /// They were read through the page cache, because direct I/O has just failed with this error.
    FellBack(io::Error),
}

/// Why a read failed.
#[derive(Debug)]
pub(crate) enum ReadError {
    /// The file cannot be read, or ends early.
    Read(io::Error),
    /// The options demand direct I/O, and that does not work here.
    Direct(io::Error),
}

impl Reader {
    /// A reader that counts its work in `meters`, and keeps its descriptor for direct I/O in the pool `descriptors`.
    pub fn new(mode: DirectIo, meters: &Arc<Meters>, descriptors: &Arc<DescriptorPool>) -> Self {
        Self {
            mode,
            meters: meters.clone(),
            direct_file: Pooled::new(descriptors, 1),
            map: OnceLock::new(),
            direct_failed: AtomicBool::new(false),
        }
    }

    /// Reads `range` of `file` into `targets`, and calls `inspect` with the offset and the bytes of each piece of the
    /// range, in order.
    ///
    /// The range must lie within one block, and the targets within the range. If there are no targets and the range
    /// starts on a sector, its bytes are left at the start of `scratch`.
    pub fn read(
        &self,
        file: &File,
        range: Range<u64>,
        readers: Readers,
        targets: &mut [Target],
        scratch: &mut [u8],
        inspect: &mut impl FnMut(u64, &[u8]),
    ) -> Result<ReadFrom, ReadError> {
        let needs_disk = self.needs_disk(file, &range);
        let mut from = if needs_disk { ReadFrom::Disk } else { ReadFrom::PageCache };
        if needs_disk && self.may_go_direct(readers) {
            match self.read_direct(file, &range, scratch) {
                Ok(bytes) => {
                    self.deliver(range.start, bytes, targets, inspect);
                    return Ok(from);
                }
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(ReadError::Read(error)),
                Err(error) if self.mode == DirectIo::On => return Err(ReadError::Direct(error)),
                Err(error) => {
                    self.direct_failed.store(true, Relaxed);
                    from = ReadFrom::FellBack(error);
                }
            }
        }
        self.read_buffered(file, range, targets, scratch, inspect).map_err(ReadError::Read)?;
        Ok(from)
    }

    /// The direct read that [`Reader::read`] would make for `range`, which must start on a sector. The caller can make
    /// it ahead of time through io_uring, and pass the bytes to [`Reader::deliver`].
    pub fn as_direct(&self, file: &File, range: Range<u64>, readers: Readers) -> Option<DirectRead> {
        if !self.may_go_direct(readers) || !self.needs_disk(file, &range) {
            return None;
        }
        Some(DirectRead { file: self.open_direct(file).ok()?, range })
    }

    /// Whether `read` came from this reader's [`Reader::as_direct`], and is of `range`.
    pub fn has_planned(&self, read: &DirectRead, range: &Range<u64>) -> bool {
        read.range == *range && self.direct_file.holds(&read.file)
    }

    /// Finishes a direct read of `bytes` at `start` in the file: shows each piece to `inspect` and copies it to
    /// `targets`.
    pub fn deliver(&self, start: u64, bytes: &[u8], targets: &mut [Target], inspect: &mut impl FnMut(u64, &[u8])) {
        for (offset, piece) in (start..).step_by(PIECE).zip(bytes.chunks(PIECE)) {
            inspect(offset, piece);
            if !targets.is_empty() {
                let _copying = self.meters.copies.start(piece.len() as u64);
                scatter(targets, offset, piece).expect("a copy within the host cannot fail");
            }
        }
    }

    fn may_go_direct(&self, readers: Readers) -> bool {
        match self.mode {
            DirectIo::On => true,
            DirectIo::Auto => readers == Readers::One && !self.direct_failed.load(Relaxed),
            DirectIo::Off => false,
        }
    }

    /// Whether `range` will come from the disk: because it is not in the page cache, or because that is always
    /// bypassed.
    fn needs_disk(&self, file: &File, range: &Range<u64>) -> bool {
        if self.mode == DirectIo::On {
            return true;
        }
        let Some(map) = self.map.get_or_init(|| MmapOptions::new().map_raw_read_only(file).ok()) else { return false };
        !os::is_resident(file, map, sample_offset(range.start as usize..range.end as usize))
    }

    fn open_direct(&self, file: &File) -> io::Result<Arc<File>> {
        self.direct_file.get(|| os::reopen_direct(file, false))
    }

    /// Reads the sectors that hold `range` into `scratch`, and returns the bytes of `range` among them.
    fn read_direct<'a>(&self, file: &File, range: &Range<u64>, scratch: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let direct_file = self.open_direct(file)?;
        let aligned_start = range.start / SECTOR * SECTOR;
        let skipped = (range.start - aligned_start) as usize;
        let needed = (range.end - aligned_start) as usize;
        let into = &mut scratch[..needed.next_multiple_of(SECTOR as usize)];
        self.meters.disk_reads.attempt(needed, || read_at_least(&direct_file, into, aligned_start, needed))?;
        Ok(&scratch[skipped..needed])
    }

    /// Reads `range` through the page cache, straight into `targets`.
    fn read_buffered(
        &self,
        file: &File,
        range: Range<u64>,
        targets: &mut [Target],
        scratch: &mut [u8],
        inspect: &mut impl FnMut(u64, &[u8]),
    ) -> io::Result<()> {
        if targets.is_empty() {
            return self.read_pieces(file, range.start, &mut scratch[..length(&range) as usize], inspect);
        }
        let mut position = range.start;
        for target in targets {
            self.read_gap(file, position..target.offset, scratch, inspect)?;
            self.read_pieces(file, target.offset, target.window.host(), inspect)?;
            position = target.end();
        }
        self.read_gap(file, position..range.end, scratch, inspect)
    }

    /// Reads bytes that no target wants, only for `inspect`. They all pass through the first piece of `scratch`.
    fn read_gap(
        &self,
        file: &File,
        gap: Range<u64>,
        scratch: &mut [u8],
        inspect: &mut impl FnMut(u64, &[u8]),
    ) -> io::Result<()> {
        for offset in gap.clone().step_by(PIECE) {
            let len = PIECE.min((gap.end - offset) as usize);
            self.read_pieces(file, offset, &mut scratch[..len], inspect)?;
        }
        Ok(())
    }

    /// Fills `into` with the bytes from `start` on, a piece at a time, and shows each piece to `inspect`.
    fn read_pieces(
        &self,
        file: &File,
        start: u64,
        into: &mut [u8],
        inspect: &mut impl FnMut(u64, &[u8]),
    ) -> io::Result<()> {
        for (offset, piece) in (start..).step_by(PIECE).zip(into.chunks_mut(PIECE)) {
            self.meters.disk_reads.attempt(piece.len(), || {
                fault_in_huge_pages(piece);
                read_exact(file, piece, offset)
            })?;
            inspect(offset, piece);
        }
        Ok(())
    }
}

/// The offset at which to ask whether `range` is in the page cache. It is in the middle half, which the kernel's
/// read-ahead for neighbouring ranges does not reach. It is random, since asking about a page can read it in.
fn sample_offset(range: Range<usize>) -> usize {
    range.start + range.len() / 4 + fastrand::usize(..=range.len() / 2)
}

/// Whether most of `file` is in the page cache, going by a few of its pages.
pub(super) fn is_mostly_resident(file: &File) -> bool {
    const SAMPLES: usize = 16;
    let Ok(map) = MmapOptions::new().map_raw_read_only(file) else { return true };
    let step = map.len() / SAMPLES;
    let offsets = (0..SAMPLES).map(|sample| sample_offset(step * sample..step * (sample + 1)));
    offsets.filter(|offset| os::is_resident(file, &map, *offset)).count() > SAMPLES / 2
}

/// Writes to both ends of `piece`, so that the kernel allocates the one or two huge pages that it lies in.
///
/// If `pread` is the first to write to a page, the kernel zeroes it under a lock on the whole address space, and then
/// one thread's `mmap` or `malloc` stops all readers. A fault from user code locks only its own mapping.
fn fault_in_huge_pages(piece: &mut [u8]) {
    if let [first, .., last] = piece {
        *first = 0;
        *last = 0;
    }
}

/// Fills `into` with the bytes of `file` at `offset`. Fails with `UnexpectedEof` if the file ends first.
pub(crate) fn read_exact(file: &File, into: &mut [u8], offset: u64) -> io::Result<()> {
    read_at_least(file, into, offset, into.len())
}

/// Reads until at least `needed` bytes of `into` are filled, going on after short and interrupted reads.
fn read_at_least(file: &File, into: &mut [u8], offset: u64, needed: usize) -> io::Result<()> {
    let mut done = 0;
    while done < needed {
        match os::read_at(file, &mut into[done..], offset + done as u64) {
            Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

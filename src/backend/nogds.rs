//! NoGDS: plain `pread`, from many threads.
//!
//! What is in the page cache is read straight into its tensor. What is not is read with direct I/O, which is faster and
//! leaves the memory to the model; that goes through an aligned buffer, since tensors are not aligned in their files.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use mega_cache::{BLOCK_SIZE, Pooled};
use memmap2::{MmapOptions, MmapRaw};

use crate::DirectIo;
use crate::base::os;
use crate::base::ranges::length;
use crate::base::stats::Meters;
use crate::context::Context;
use crate::memory::target::{Target, scatter};

/// Bytes are checked in pieces that are still in the core's own cache.
const PIECE: usize = 256 << 10;
/// Direct I/O needs offsets, lengths and addresses in whole sectors; none is larger than this.
pub(crate) const SECTOR: u64 = 4096;

/// The size of the scratch buffer that [`Reader::read`] needs.
pub(crate) const SCRATCH: u64 = BLOCK_SIZE;

/// Reads one file. The file is passed to each call, and must always be the same.
pub(crate) struct Reader {
    mode: DirectIo,
    meters: Arc<Meters>,
    direct: Pooled<File>,
    /// Never touched: it is there to ask which pages are resident.
    map: OnceLock<Option<MmapRaw>>,
    direct_failed: AtomicBool,
}

/// A direct read of at most a block, which starts on a sector.
pub(crate) struct Direct {
    pub file: Arc<File>,
    pub range: Range<u64>,
}

impl Direct {
    pub fn len(&self) -> usize {
        length(&self.range) as usize
    }
}

/// How a read went.
#[derive(Debug)]
pub(crate) enum Route {
    PageCache,
    Disk,
    /// Through the page cache, because direct I/O has just failed for this reason.
    FellBack(io::Error),
}

#[derive(Debug)]
pub(crate) enum Failure {
    Read(io::Error),
    /// Direct I/O was demanded and does not work here.
    Direct(io::Error),
}

impl Reader {
    pub fn new(context: &Context) -> Self {
        Self {
            mode: context.options.direct_io,
            meters: context.reporter.meters.clone(),
            direct: Pooled::new(context.cache.descriptors(), 1),
            map: OnceLock::new(),
            direct_failed: AtomicBool::new(false),
        }
    }

    /// Reads `range`, which lies in one block and covers `targets`, and shows all its bytes to `see`, in order.
    /// With no targets, a range that starts on a sector is left at the start of `scratch`.
    pub fn read(
        &self,
        file: &File,
        range: Range<u64>,
        targets: &mut [Target],
        scratch: &mut [u8],
        see: &mut impl FnMut(u64, &[u8]),
    ) -> Result<Route, Failure> {
        let on_disk = self.is_on_disk(file, &range);
        let mut route = if on_disk { Route::Disk } else { Route::PageCache };
        if on_disk && self.may_go_direct() {
            match self.read_direct(file, &range, scratch) {
                Ok(bytes) => {
                    self.deliver(range.start, bytes, targets, see);
                    return Ok(route);
                }
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Err(Failure::Read(error)),
                Err(error) if self.mode == DirectIo::On => return Err(Failure::Direct(error)),
                Err(error) => {
                    self.direct_failed.store(true, Relaxed);
                    route = Route::FellBack(error);
                }
            }
        }
        read_buffered(&self.meters, file, range, targets, scratch, see).map(|()| route).map_err(Failure::Read)
    }

    /// The direct read that [`Reader::read`] would make for `range`, which starts on a sector.
    pub fn as_direct(&self, file: &File, range: Range<u64>) -> Option<Direct> {
        let direct = (self.may_go_direct() && self.is_on_disk(file, &range)).then(|| self.direct(file))?;
        Some(Direct { file: direct.ok()?, range })
    }

    /// Whether `read` is this reader's, and of `range`.
    pub fn has_planned(&self, read: &Direct, range: &Range<u64>) -> bool {
        read.range == *range && self.direct.holds(&read.file)
    }

    /// What follows a direct read of `bytes` at `start`.
    pub fn deliver(&self, start: u64, bytes: &[u8], targets: &mut [Target], see: &mut impl FnMut(u64, &[u8])) {
        for (offset, piece) in (start..).step_by(PIECE).zip(bytes.chunks(PIECE)) {
            see(offset, piece);
            let _copy = (!targets.is_empty()).then(|| self.meters.copies.start(piece.len() as u64));
            scatter(targets, offset, piece).expect("a copy within the host cannot fail");
        }
    }

    fn may_go_direct(&self) -> bool {
        self.mode != DirectIo::Off && !self.direct_failed.load(Relaxed)
    }

    /// Goes by a page in the middle, which the read-ahead of neighbouring reads does not reach.
    fn is_on_disk(&self, file: &File, range: &Range<u64>) -> bool {
        let map = || self.map.get_or_init(|| MmapOptions::new().map_raw_read_only(file).ok()).as_ref();
        let page = near_middle(range.start as usize..range.end as usize);
        self.mode == DirectIo::On || map().is_some_and(|map| !os::is_resident(file, map, page))
    }

    fn direct(&self, file: &File) -> io::Result<Arc<File>> {
        self.direct.get(|| os::reopen_direct(file, false))
    }

    fn read_direct<'a>(&self, file: &File, range: &Range<u64>, scratch: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let direct = self.direct(file)?;
        let start = range.start / SECTOR * SECTOR;
        let (skip, needed) = ((range.start - start) as usize, (range.end - start) as usize);
        let into = &mut scratch[..needed.next_multiple_of(SECTOR as usize)];
        self.meters.disk_reads.attempt(needed, || read_at_least(&direct, into, start, needed))?;
        Ok(&scratch[skip..needed])
    }
}

fn near_middle(range: Range<usize>) -> usize {
    range.start + range.len() / 4 + fastrand::usize(..=range.len() / 2)
}

/// Whether most of a file is in the page cache, going by a few pages.
pub(crate) fn is_mostly_resident(file: &File) -> bool {
    let Ok(map) = MmapOptions::new().map_raw_read_only(file) else { return true };
    let step = map.len() / 16;
    (0..16).filter(|sample| os::is_resident(file, &map, near_middle(step * sample..step * (sample + 1)))).count() > 8
}

fn read_buffered(
    meters: &Meters,
    file: &File,
    range: Range<u64>,
    targets: &mut [Target],
    scratch: &mut [u8],
    see: &mut impl FnMut(u64, &[u8]),
) -> io::Result<()> {
    let mut read = |offset: u64, into: &mut [u8]| {
        (offset..).step_by(PIECE).zip(into.chunks_mut(PIECE)).try_for_each(|(offset, piece)| {
            let len = piece.len();
            let read = || read_exact(file, with_huge_pages_made(piece), offset);
            meters.disk_reads.attempt(len, read).map(|()| see(offset, piece))
        })
    };
    if targets.is_empty() {
        return read(range.start, &mut scratch[..length(&range) as usize]);
    }
    let mut at = range.start;
    for target in targets.iter_mut().map(Some).chain([None]) {
        // What nobody wants passes through one piece of memory.
        let gap_end = target.as_ref().map_or(range.end, |target| target.offset);
        for offset in (at..gap_end).step_by(PIECE) {
            read(offset, &mut scratch[..PIECE.min((gap_end - offset) as usize)])?;
        }
        if let Some(target) = target {
            read(target.offset, target.window.host())?;
            at = target.end();
        }
    }
    Ok(())
}

/// A page that `pread` is first to write is zeroed under a lock on the whole address space, and then one thread's `mmap` or
/// `malloc` stops all readers. A fault from here locks only its own mapping.
fn with_huge_pages_made(piece: &mut [u8]) -> &mut [u8] {
    if let [first, .., last] = piece {
        (*first, *last) = (0, 0);
    }
    piece
}

pub(crate) fn read_exact(file: &File, into: &mut [u8], offset: u64) -> io::Result<()> {
    read_at_least(file, into, offset, into.len())
}

/// Goes on through short and interrupted reads.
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

//! Pages of memory and of the page cache: asking the kernel about them, and giving it advice.
//!
//! Advice changes only the speed, so its failures are ignored. rustix lacks `sync_file_range`, `mincore`, `getrusage`
//! and `malloc_trim`, and reaches `preadv2` under another symbol than the one that the tests' preloaded libraries
//! replace. So those are called through libc.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use memmap2::MmapRaw;
use rustix::mm::{Advice, madvise};
pub(crate) use rustix::param::page_size;

/// Starts to write a range of `file` to disk, so that dirty pages do not pile up until the sync. It skips a range
/// under 1 MiB.
pub(crate) fn start_writeback(file: &File, offset: u64, len: u64) {
    if len >= 1 << 20 {
        // SAFETY: the call takes no pointers.
        unsafe { libc::sync_file_range(file.as_raw_fd(), offset as _, len as _, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

/// Gives the heap's free pages back. glibc keeps them for the thread that had them, where no other can use them.
pub(crate) fn trim_heap() {
    // SAFETY: the call takes no pointers.
    #[cfg(target_env = "gnu")]
    let _ = unsafe { libc::malloc_trim(0) };
}

/// Whether the page of `file` at `offset` is in the page cache. `map` is a mapping of the whole file. Where the kernel
/// will not tell, the answer is yes.
///
/// Asking can start to read the page in, so callers should not ask about the same one each time.
pub(crate) fn is_resident(file: &File, map: &MmapRaw, offset: usize) -> bool {
    let offset = offset.min(map.len().saturating_sub(1));
    // For a file that the caller may only read, `mincore` calls every page resident. So only its no can be trusted.
    !is_absent_by_mincore(map, offset) && can_read_without_disk(file, offset)
}

fn is_absent_by_mincore(map: &MmapRaw, offset: usize) -> bool {
    let page = map.as_mut_ptr().wrapping_add(offset / page_size() * page_size());
    let mut state = 0;
    // SAFETY: the range is one page of `map`, so the kernel writes one byte, to `state`.
    let status = unsafe { libc::mincore(page.cast(), 1, &mut state) };
    status == 0 && state & 1 == 0
}

/// Tries a read of one byte that is not allowed to wait. If the page is absent, this starts to read it in.
fn can_read_without_disk(file: &File, offset: usize) -> bool {
    let mut byte = 0u8;
    let into = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let sectors_before = sectors_read();
    // SAFETY: the kernel writes at most one byte, to `byte`.
    let count = unsafe { libc::preadv2(file.as_raw_fd(), &into, 1, offset as _, libc::RWF_NOWAIT) };
    if count < 0 {
        return io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock;
    }
    // A fast disk can answer within the call, which then succeeds although the page was absent.
    sectors_read() == sectors_before
}

/// How many sectors this thread has asked disks for. Zero if the kernel does not count them.
fn sectors_read() -> libc::c_long {
    // SAFETY: zeros are a valid `rusage`, and the call writes only to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_inblock
    }
}

/// Asks for huge pages in a part of an anonymous mapping.
pub(crate) fn prefer_huge_pages(map: &MmapRaw, offset: usize, len: usize) {
    let _ = map.advise_range(memmap2::Advice::HugePage, offset, len);
}

/// Asks the kernel to allocate the pages at `addresses` at once, rather than when each is first written.
pub(crate) fn make_pages(addresses: Range<usize>) {
    let start = addresses.start / page_size() * page_size();
    let len = addresses.end - start;
    // SAFETY: this advice changes no byte, and fails where nothing writable is mapped.
    let _ = unsafe { madvise(std::ptr::without_provenance_mut(start), len, Advice::LinuxPopulateWrite) };
}

/// Gives whole pages of a private mapping back to the system.
///
/// # Safety
/// Nothing may use these pages' contents afterwards.
pub(crate) unsafe fn release_pages(map: &MmapRaw, offset: usize, len: usize) {
    // SAFETY: the caller is done with the contents, which is all that `MADV_DONTNEED` takes away.
    let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, len) };
}

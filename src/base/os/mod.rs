//! This crate's operating-system calls.
#![allow(unsafe_code)]

mod mounts;
pub(crate) mod numa;

use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use memmap2::MmapRaw;

pub(crate) use self::mounts::{filesystem_type, mounts_of_type};
use crate::{Error, Result};

pub(crate) fn user_cache_dir() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    named.or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

/// `path` from the root, with a leading `~` expanded: service files and Python pass it on as it is.
pub(crate) fn absolute(path: &Path) -> Result<PathBuf> {
    let expanded = path.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    std::path::absolute(expanded.as_deref().unwrap_or(path)).map_err(|error| Error::io("find", path.display(), &error))
}

/// Asking reads several files, so the answer is kept.
pub(crate) fn cores() -> usize {
    static CORES: OnceLock<usize> = OnceLock::new();
    *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, Into::into))
}

fn sysconf(name: libc::c_int) -> Option<u64> {
    // SAFETY: `sysconf` takes no pointers.
    u64::try_from(unsafe { libc::sysconf(name) }).ok()
}

pub(crate) fn page_size() -> usize {
    sysconf(libc::_SC_PAGESIZE).map_or(4096, |size| size as usize)
}

/// The machine's memory, or the lowest cgroup limit above this process.
pub(crate) fn memory_limit() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let physical = sysconf(libc::_SC_PHYS_PAGES).map(|pages| pages * page_size() as u64);
    cgroup_limit(Path::new("/sys/fs/cgroup"), &groups).into_iter().chain(physical).min()
}

fn cgroup_limit(root: &Path, groups: &str) -> Option<u64> {
    let mut files = Vec::new();
    for (controllers, group) in groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/")) {
        for group in Path::new(group).ancestors() {
            if controllers.is_empty() {
                files.extend(["memory.max", "memory.high"].map(|name| root.join(group).join(name)));
            } else if controllers.split(',').any(|name| name == "memory") {
                files.push(root.join("memory").join(group).join("memory.limit_in_bytes"));
            }
        }
    }
    files.iter().filter_map(|path| fs::read_to_string(path).ok()?.trim().parse().ok()).min()
}

/// Raises the soft limit on open files, if `count` more might not fit under it. False if they cannot.
pub(crate) fn allow_open_files(count: usize) -> bool {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is a valid `rlimit` for both calls.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 && limit.rlim_cur / 2 < count as libc::rlim_t {
            limit.rlim_cur = limit.rlim_max.min(limit.rlim_cur + count as libc::rlim_t);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
    limit.rlim_cur >= count as libc::rlim_t
}

/// Has the table of descriptors hold `count`. Each time that it doubles, a process with threads waits for the kernel,
/// some 10 ms in which no file or connection can be opened.
pub(crate) fn grow_descriptor_table(count: libc::c_int) -> bool {
    // SAFETY: the calls take no pointers, and what is closed has just been opened. A failure closes -1.
    File::open("/")
        .is_ok_and(|any| unsafe { libc::close(libc::fcntl(any.as_raw_fd(), libc::F_DUPFD_CLOEXEC, count)) == 0 })
}

/// The first process of a container gets only the signals that it handles, so it would outlive SIGTERM and Ctrl-C.
#[cfg(feature = "cli")]
pub(crate) fn let_signals_end_init() {
    extern "C" fn end(signal: libc::c_int) {
        // SAFETY: `_exit` may be called in a handler.
        unsafe { libc::_exit(128 + signal) }
    }
    for signal in [libc::SIGTERM, libc::SIGINT].into_iter().filter(|_| std::process::id() == 1) {
        // SAFETY: `end` has a handler's signature, and touches no state.
        unsafe { libc::signal(signal, end as extern "C" fn(_) as libc::sighandler_t) };
    }
}

/// Changes when the file is written to or replaced.
pub(crate) fn stamp(meta: &Metadata) -> String {
    format!("{} {} {}.{:09}", meta.ino(), meta.len(), meta.mtime(), meta.mtime_nsec())
}

pub(crate) fn read_at(file: &File, into: &mut [u8], offset: u64) -> io::Result<usize> {
    file.read_at(into, offset)
}

pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

pub(crate) fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Starts to write a range out, so that dirty pages do not pile up until the sync. It is only advice.
pub(crate) fn start_writeback(file: &File, offset: u64, len: u64) {
    if len >= 1 << 20 {
        // SAFETY: the call takes no pointers.
        unsafe { libc::sync_file_range(file.as_raw_fd(), offset as _, len as _, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

/// A second descriptor of `file` that bypasses the page cache. It works for a file that was renamed or deleted.
pub(crate) fn reopen_direct(file: &File, write: bool) -> io::Result<File> {
    File::options()
        .read(true)
        .write(write)
        .custom_flags(libc::O_DIRECT)
        .open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}

/// Whether the page of the mapped file at `offset` is in the page cache. Where the kernel will not tell, it says yes.
pub(crate) fn is_resident(file: &File, map: &MmapRaw, offset: usize) -> bool {
    let (mut state, offset) = (0, offset.min(map.len().saturating_sub(1)));
    let page = map.as_mut_ptr().wrapping_add(offset / page_size() * page_size());
    // SAFETY: the range is one page of `map`, so the kernel writes one byte, to `state`.
    let status = unsafe { libc::mincore(page.cast(), 1, &mut state) };
    if status == 0 && state & 1 == 0 {
        return false;
    }
    // Of a file that the caller may only read, every page is called resident. A read that may not wait tells the
    // truth, but starts to bring the page in: so callers should not ask about the same one each time. A fast disk can
    // even answer within the call.
    let (into, before) = (libc::iovec { iov_base: (&raw mut state).cast(), iov_len: 1 }, sectors_read());
    // SAFETY: the kernel writes at most one byte, to `state`.
    let read = unsafe { libc::preadv2(file.as_raw_fd(), &into, 1, offset as _, libc::RWF_NOWAIT) };
    if read >= 0 { sectors_read() == before } else { io::Error::last_os_error().kind() != io::ErrorKind::WouldBlock }
}

/// How many this thread has asked of disks. Zero if the kernel does not count them.
fn sectors_read() -> libc::c_long {
    // SAFETY: zeros are a valid `rusage`, and the call writes only to it.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_inblock
    }
}

/// Asks for huge pages in a part of an anonymous mapping. It is only advice.
pub(crate) fn prefer_huge_pages(map: &MmapRaw, offset: usize, len: usize) {
    let _ = map.advise_range(memmap2::Advice::HugePage, offset, len);
}

/// Has the pages at `addresses` made now, rather than when they are first written. It is only advice.
pub(crate) fn make_pages(addresses: Range<usize>) {
    let start = addresses.start / page_size() * page_size();
    // SAFETY: this advice changes no byte, and fails where nothing writable is mapped.
    unsafe { libc::madvise(std::ptr::without_provenance_mut(start), addresses.end - start, libc::MADV_POPULATE_WRITE) };
}

/// Gives whole pages of a private mapping back to the system.
///
/// # Safety
/// Nothing may use these pages' contents afterwards.
pub(crate) unsafe fn release_pages(map: &MmapRaw, offset: usize, len: usize) {
    // SAFETY: the caller is done with the contents, which is all that `MADV_DONTNEED` takes away.
    let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, len) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_cgroup_limit_on_the_way_up_counts() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("pod/app")).unwrap();
        fs::write(root.path().join("pod/app/memory.max"), "max\n").unwrap();
        assert_eq!(cgroup_limit(root.path(), "0::/pod/app\n"), None);
        fs::write(root.path().join("pod/memory.max"), "1000\n").unwrap();
        fs::write(root.path().join("memory.max"), "5000\n").unwrap();
        assert_eq!(cgroup_limit(root.path(), "0::/pod/app\n"), Some(1000));
    }
}

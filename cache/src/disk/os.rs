//! The cache's system calls.
//!
//! Most go through rustix. Locks on byte ranges of an open file, and `sync_file_range`, are called through libc,
//! because rustix lacks them.
#![allow(unsafe_code)]

use std::fs::{File, Metadata};
use std::io::{self, IoSlice};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{Advice, CWD, FallocateFlags, RenameFlags, Timespec, Timestamps, UTIME_NOW};
use rustix::io::{Errno, FdFlags};
use rustix::process::Resource;

pub(crate) use std::os::unix::fs::symlink;

/// A file's device and inode numbers.
pub(crate) type FileId = (u64, u64);

/// The size of a filesystem in bytes, without the part that it keeps for the superuser.
#[derive(Clone, Copy, Debug)]
pub struct Disk {
    /// Used and free space together.
    pub(crate) size: u64,
    /// What can still be written.
    pub free: u64,
}

/// The kinds of lock on a range of a file.
#[derive(Clone, Copy)]
pub(crate) enum Lock {
    Shared,
    Exclusive,
}

/// Measures the filesystem that holds `path`.
pub fn disk(path: &Path) -> io::Result<Disk> {
    let stats = rustix::fs::statvfs(path)?;
    let blocks = stats.f_blocks.saturating_sub(stats.f_bfree).saturating_add(stats.f_bavail);
    Ok(Disk { size: blocks.saturating_mul(stats.f_frsize), free: stats.f_bavail.saturating_mul(stats.f_frsize) })
}

/// The soft limit on the number of this process's open files.
pub fn open_file_limit() -> usize {
    let limit = rustix::process::getrlimit(Resource::Nofile).current;
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

/// Whether this process runs as the superuser.
pub(crate) fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// The group that this process's new files get, unless their folder says otherwise.
pub(crate) fn group() -> u32 {
    rustix::process::getegid().as_raw()
}

/// Renames `from` to `to`, and fails if `to` exists.
pub(crate) fn rename_no_replace(from: &Path, to: &Path) -> io::Result<()> {
    match rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS lacks the flag.
        Err(Errno::INVAL | Errno::NOSYS) if !to.exists() => std::fs::rename(from, to),
        other => Ok(other?),
    }
}

/// Sets the file's times to now, which anyone may do who can write to it.
pub(crate) fn touch(file: &File) -> io::Result<()> {
    let now = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
    Ok(rustix::fs::futimens(file, &Timestamps { last_access: now, last_modification: now })?)
}

/// Leaves a copy of the descriptor open for good, across `exec`, under a number that shell scripts do not use.
pub(crate) fn keep_through_exec(file: &File) -> io::Result<()> {
    let copy_from = |lowest| rustix::io::fcntl_dupfd_cloexec(file, lowest);
    let copy = copy_from(200).or_else(|_| copy_from(10))?;
    rustix::io::fcntl_setfd(&copy, FdFlags::empty())?;
    let _ = copy.into_raw_fd();
    Ok(())
}

pub(crate) fn file_id(meta: &Metadata) -> FileId {
    (meta.dev(), meta.ino())
}

pub(crate) fn same_file(a: &Metadata, b: &Metadata) -> bool {
    file_id(a) == file_id(b)
}

/// Whether an open file still has a name in some folder.
pub(crate) fn has_names(meta: &Metadata) -> bool {
    meta.nlink() > 0
}

/// The disk space that a file takes, which is less than its length if it has holes.
pub(crate) fn allocated(meta: &Metadata) -> u64 {
    meta.blocks() * 512
}

/// When a file was last written, renamed or linked.
pub(crate) fn changed_at(meta: &Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(meta.ctime().max(0) as u64)
}

/// A file's size and modification time as text, which changes whenever the file is written to.
pub(crate) fn stamp(meta: &Metadata) -> String {
    format!("{} {}.{:09}\n", meta.len(), meta.mtime(), meta.mtime_nsec())
}

/// Whether a file still has the `recorded` stamp. Archives and image layers keep only whole seconds, so a time with no
/// fraction matches any in that second.
pub(crate) fn matches_stamp(meta: &Metadata, recorded: &str) -> bool {
    let current = stamp(meta);
    current == recorded || current.strip_suffix("000000000\n").is_some_and(|seconds| recorded.starts_with(seconds))
}

pub(crate) fn read_at(file: &File, into: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(into, offset)
}

pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Writes `first` and then `second` at `offset`, in one system call unless that falls short.
pub(crate) fn write_both_at(file: &File, first: &[u8], second: &[u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    if !first.is_empty() {
        done = match rustix::io::pwritev(file, &[IoSlice::new(first), IoSlice::new(second)], offset) {
            Err(Errno::INTR) => 0,
            written => written?,
        };
    }
    write_at(file, first.get(done..).unwrap_or_default(), offset + done as u64)?;
    let done_of_second = done.saturating_sub(first.len());
    write_at(file, &second[done_of_second..], offset + (first.len() + done_of_second) as u64)
}

/// Locks `range` for this open file, until [`unlock`] or until the file is closed. Returns false if another open file
/// has a conflicting lock. On a filesystem without locks, everyone succeeds.
pub(crate) fn try_lock(file: &File, lock: Lock, range: Range<u64>) -> bool {
    let kind = match lock {
        Lock::Shared => libc::F_RDLCK,
        Lock::Exclusive => libc::F_WRLCK,
    };
    let refusal = lock_call(file, libc::F_OFD_SETLK, kind, range).err().and_then(|error| error.raw_os_error());
    !matches!(refusal, Some(libc::EAGAIN | libc::EACCES))
}

pub(crate) fn unlock(file: &File, range: Range<u64>) {
    // This fails only where locking did.
    let _ = lock_call(file, libc::F_OFD_SETLK, libc::F_UNLCK, range);
}

/// Whether another open file has a lock on part of `range`.
pub(crate) fn is_locked(file: &File, range: Range<u64>) -> bool {
    // The kernel reports such a lock's holder as -1, and otherwise leaves the 0 that was passed in.
    lock_call(file, libc::F_OFD_GETLK, libc::F_WRLCK, range).is_ok_and(|found| found.l_pid != 0)
}

fn lock_call(file: &File, command: libc::c_int, kind: libc::c_int, range: Range<u64>) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.start as _,
        l_len: (range.end - range.start) as _,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and `lock` outlives the call.
    check_status(unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) })?;
    Ok(lock)
}

/// Allocates disk space for `range` ahead of the writes. Only a lack of space is an error, since some filesystems
/// cannot allocate ahead.
pub(crate) fn allocate(file: &File, range: Range<u64>) -> io::Result<()> {
    match rustix::fs::fallocate(file, FallocateFlags::empty(), range.start, range.end - range.start) {
        Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error.into()),
        _ => Ok(()),
    }
}

/// Starts writing `range` to disk. It waits only while the disk's queue is full. Errors show at the next sync.
pub(crate) fn start_writeback(file: &File, range: Range<u64>) {
    let _ = sync_file_range(file, range, libc::SYNC_FILE_RANGE_WRITE);
}

/// Writes `range` to disk, and waits for that. Fails if any write to the file has failed.
pub(crate) fn finish_writeback(file: &File, range: Range<u64>) -> Result<(), Errno> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    match sync_file_range(file, range, flags).err().and_then(|error| Errno::from_io_error(&error)) {
        // Sandboxes and some filesystems lack the call, which says nothing about the data.
        None | Some(Errno::NOSYS | Errno::PERM | Errno::INVAL | Errno::OPNOTSUPP | Errno::INTR) => Ok(()),
        Some(error) => Err(error),
    }
}

fn sync_file_range(file: &File, range: Range<u64>, flags: libc::c_uint) -> io::Result<()> {
    let length = range.end - range.start;
    // SAFETY: the descriptor is open, and no memory is passed.
    check_status(unsafe { libc::sync_file_range(file.as_raw_fd(), range.start as _, length as _, flags) })
}

/// Takes the pages of `range` out of the page cache, if they are clean and nobody maps them.
pub(crate) fn drop_pages(file: &File, range: Range<u64>) {
    let _ = rustix::fs::fadvise(file, range.start, NonZeroU64::new(range.end - range.start), Advice::DontNeed);
}

fn check_status(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

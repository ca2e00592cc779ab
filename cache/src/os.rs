//! The cache's operating-system calls.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{File, Metadata};
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

pub(crate) use std::os::unix::fs::symlink;

pub(crate) type FileId = (u64, u64);

/// A filesystem, in bytes, less what it keeps for the superuser.
#[derive(Clone, Copy, Debug)]
pub struct Disk {
    /// In all.
    pub(crate) size: u64,
    /// What can still be written.
    pub free: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Lock {
    Shared,
    Sole,
}

fn checked(status: libc::c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// The filesystem that holds `path`.
pub fn disk(path: &Path) -> io::Result<Disk> {
    let path = c_path(path)?;
    // SAFETY: the structure is plain numbers, and it and the path outlive the call.
    let room = unsafe {
        let mut room: libc::statvfs = std::mem::zeroed();
        checked(libc::statvfs(path.as_ptr(), &mut room)).map(|()| room)?
    };
    let blocks = room.f_blocks.saturating_sub(room.f_bfree).saturating_add(room.f_bavail);
    Ok(Disk { size: blocks.saturating_mul(room.f_frsize), free: room.f_bavail.saturating_mul(room.f_frsize) })
}

/// The soft limit on this process's descriptors.
pub fn open_file_limit() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 1024, rlim_max: 0 };
    // SAFETY: `limit` is a valid `rlimit`, which a failure leaves as it is.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    limit.rlim_cur.try_into().unwrap_or(usize::MAX)
}

pub(crate) fn is_root() -> bool {
    // SAFETY: the call takes nothing, and cannot fail.
    unsafe { libc::geteuid() == 0 }
}

/// The group that this process's new files get, unless their folder says otherwise.
pub(crate) fn group() -> u32 {
    // SAFETY: the call takes nothing, and cannot fail.
    unsafe { libc::getegid() }
}

/// Renames, unless `to` exists.
pub(crate) fn rename_new(from: &Path, to: &Path) -> io::Result<()> {
    let (old, new, here) = (c_path(from)?, c_path(to)?, libc::AT_FDCWD);
    // SAFETY: both paths outlive the call. Older C libraries have no wrapper for it.
    let status =
        unsafe { libc::syscall(libc::SYS_renameat2, here, old.as_ptr(), here, new.as_ptr(), libc::RENAME_NOREPLACE) };
    match checked(status as _) {
        // NFS lacks the flag.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOSYS)) && !to.exists() => {
            std::fs::rename(from, to)
        }
        other => other,
    }
}

/// Sets the file's times to now, which anyone may who can write to it.
pub(crate) fn touch(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and null stands for now.
    checked(unsafe { libc::futimens(file.as_raw_fd(), std::ptr::null()) })
}

/// Leaves a copy of the descriptor open, with a number that shell scripts do not use.
pub(crate) fn keep_through_exec(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and no memory is passed.
    let copy = |lowest: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_DUPFD, lowest) };
    if copy(200) >= 0 || copy(10) >= 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub(crate) fn file_id(meta: &Metadata) -> FileId {
    (meta.dev(), meta.ino())
}

pub(crate) fn same_file(a: &Metadata, b: &Metadata) -> bool {
    file_id(a) == file_id(b)
}

/// Whether some folder still has the open file.
pub(crate) fn has_names(meta: &Metadata) -> bool {
    meta.nlink() > 0
}

pub(crate) fn allocated(meta: &Metadata) -> u64 {
    meta.blocks() * 512
}

/// When it was last written, renamed or linked.
pub(crate) fn changed(meta: &Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(meta.ctime().max(0) as u64)
}

/// Changes whenever the file is written to.
pub(crate) fn stamp(meta: &Metadata) -> String {
    format!("{} {}.{:09}\n", meta.len(), meta.mtime(), meta.mtime_nsec())
}

/// Archives and image layers keep whole seconds only.
pub(crate) fn fits_stamp(meta: &Metadata, recorded: &str) -> bool {
    let now = stamp(meta);
    now == recorded || now.strip_suffix("000000000\n").is_some_and(|seconds| recorded.starts_with(seconds))
}

pub(crate) fn read_at(file: &File, into: &mut [u8], offset: u64) -> io::Result<()> {
    file.read_exact_at(into, offset)
}

pub(crate) fn write_at(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Writes `first` and then `second`, in one call if that takes it all.
pub(crate) fn write_both_at(file: &File, first: &[u8], second: &[u8], offset: u64) -> io::Result<()> {
    let mut done = 0;
    if !first.is_empty() {
        let parts = [first, second].map(IoSlice::new);
        // SAFETY: an `IoSlice` is an `iovec`, and both outlive the call.
        let count = unsafe { libc::pwritev(file.as_raw_fd(), parts.as_ptr().cast(), 2, offset as _) };
        match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
            count => done = count.unwrap_or(0),
        }
    }
    write_at(file, first.get(done..).unwrap_or_default(), offset + done as u64)?;
    let done = done.saturating_sub(first.len());
    write_at(file, &second[done..], offset + (first.len() + done) as u64)
}

/// Locks `range` for this open file until [`unlock`] or the holder's death. False if another holds part of it.
/// Where the filesystem has no locks, everyone gets them.
pub(crate) fn try_lock(file: &File, lock: Lock, range: Range<u64>) -> bool {
    let kind = if matches!(lock, Lock::Sole) { libc::F_WRLCK } else { libc::F_RDLCK };
    let refused = lock_call(file, libc::F_OFD_SETLK, kind, range).err().and_then(|error| error.raw_os_error());
    !matches!(refused, Some(libc::EAGAIN | libc::EACCES))
}

pub(crate) fn unlock(file: &File, range: Range<u64>) {
    // This fails only where locking did.
    let _ = lock_call(file, libc::F_OFD_SETLK, libc::F_UNLCK, range);
}

/// Whether another open file has a lock on part of `range`. The kernel then names its holder as -1.
pub(crate) fn is_locked(file: &File, range: Range<u64>) -> bool {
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
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) }).map(|()| lock)
}

/// Takes disk space for `range` ahead of the writes. Only a lack of space is an error.
pub(crate) fn reserve(file: &File, range: Range<u64>) -> io::Result<()> {
    // SAFETY: the descriptor is open, and no memory is passed.
    let status = unsafe { libc::fallocate(file.as_raw_fd(), 0, range.start as _, (range.end - range.start) as _) };
    let error = io::Error::last_os_error();
    if status != 0 && matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::EDQUOT)) { Err(error) } else { Ok(()) }
}

/// Starts writing `range` to disk. It waits only while the disk's queue is full; errors surface at the next sync.
pub(crate) fn start_writeback(file: &File, range: Range<u64>) {
    let (start, length) = (range.start as _, (range.end - range.start) as _);
    // SAFETY: the descriptor is open, and no memory is passed.
    unsafe { libc::sync_file_range(file.as_raw_fd(), start, length, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Writes `range` to disk, and waits for that. Returns the error's number if a write to the file has failed.
pub(crate) fn finish_writeback(file: &File, range: Range<u64>) -> Option<i32> {
    let how = libc::SYNC_FILE_RANGE_WAIT_BEFORE | libc::SYNC_FILE_RANGE_WRITE | libc::SYNC_FILE_RANGE_WAIT_AFTER;
    let (start, length) = (range.start as _, (range.end - range.start) as _);
    // SAFETY: the descriptor is open, and no memory is passed.
    let number = checked(unsafe { libc::sync_file_range(file.as_raw_fd(), start, length, how) }).err()?.raw_os_error();
    // Sandboxes and some filesystems lack the call.
    number.filter(|number| ![libc::ENOSYS, libc::EPERM, libc::EINVAL, libc::EOPNOTSUPP, libc::EINTR].contains(number))
}

/// Takes the clean pages of `range` that nobody maps out of the page cache.
pub(crate) fn drop_pages(file: &File, range: Range<u64>) {
    let (start, length) = (range.start as _, (range.end - range.start) as _);
    // SAFETY: the descriptor is open, and no memory is passed.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), start, length, libc::POSIX_FADV_DONTNEED) };
}

//! The cache's operating-system calls.
#![allow(unsafe_code)]

use std::fs::{DirBuilder, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::Path;

pub(crate) use std::os::unix::fs::symlink;

/// Creates `path` for its owner alone: weights are often private. An existing folder keeps its mode.
pub(crate) fn create_private_dir(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub(crate) fn same_file(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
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

/// Locks `range` for this open file until [`unlock`] or the holder's death. False if another holds part of it.
/// Where the filesystem has no locks, everyone gets them.
pub(crate) fn try_lock(file: &File, range: Range<u64>) -> bool {
    let refused = set_lock(file, libc::F_WRLCK, range).err().and_then(|error| error.raw_os_error());
    !matches!(refused, Some(libc::EAGAIN | libc::EACCES))
}

pub(crate) fn unlock(file: &File, range: Range<u64>) {
    // This fails only where locking did.
    let _ = set_lock(file, libc::F_UNLCK, range);
}

fn set_lock(file: &File, kind: libc::c_int, range: Range<u64>) -> io::Result<()> {
    let lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: range.start as _,
        l_len: (range.end - range.start) as _,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and `lock` outlives the call, which only reads it.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &lock) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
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

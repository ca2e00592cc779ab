//! Filesystems: where they are mounted, and their room.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

/// Each mount point and its type, in the order of mounting.
fn mounts() -> Vec<(PathBuf, String)> {
    let table = std::fs::read("/proc/self/mounts").unwrap_or_default();
    let mount = |line: &str| {
        let mut fields = line.split(' ').skip(1);
        Some((fields.next()?.replace("\\040", " ").into(), fields.next()?.into()))
    };
    String::from_utf8_lossy(&table).lines().filter_map(mount).collect()
}

pub(crate) fn mounts_of_type(wanted: &str) -> impl Iterator<Item = PathBuf> {
    mounts().into_iter().filter(move |(_, kind)| kind == wanted).map(|(point, _)| point)
}

/// The type of the filesystem that `path` is on, and the bytes that this user could still write to it.
#[cfg_attr(not(feature = "cli"), expect(dead_code))]
pub(crate) fn describe_filesystem(path: &Path) -> std::io::Result<(String, u64)> {
    let (path, file) = (path.canonicalize()?, std::fs::File::open(path)?);
    let above = mounts().into_iter().filter(|(point, _)| path.starts_with(point));
    let kind = above.max_by_key(|(point, _)| point.as_os_str().len()).map_or("unknown".into(), |(_, kind)| kind);
    // SAFETY: the structure is plain numbers, and outlives the call.
    let (status, room) = unsafe {
        let mut room: libc::statvfs = std::mem::zeroed();
        (libc::fstatvfs(file.as_raw_fd(), &mut room), room)
    };
    if status == 0 {
        Ok((kind, room.f_bavail.saturating_mul(room.f_frsize)))
    } else {
        Err(std::io::Error::last_os_error())
    }
}

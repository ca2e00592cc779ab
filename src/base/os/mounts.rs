//! Filesystems: where they are mounted, and their types.

use std::fs::File;
use std::path::{Path, PathBuf};

/// A line of the mount table.
pub(crate) struct Mount {
    pub device: String,
    point: PathBuf,
    pub filesystem: String,
    /// With commas between them.
    pub options: String,
}

/// All mounts, in the order in which they were made.
fn mounts() -> Vec<Mount> {
    let table = std::fs::read("/proc/self/mounts").unwrap_or_default();
    // A line starts with the device, the mount point, the type and the options. A space in a path is written in octal.
    let parse = |line: &str| {
        let mut fields = line.split(' ');
        let device = fields.next()?.into();
        let point = fields.next()?.replace("\\040", " ").into();
        Some(Mount { device, point, filesystem: fields.next()?.into(), options: fields.next()?.into() })
    };
    String::from_utf8_lossy(&table).lines().filter_map(parse).collect()
}

/// The mount points of all filesystems of the type `wanted`.
pub(crate) fn mounts_of_type(wanted: &str) -> impl Iterator<Item = PathBuf> {
    mounts().into_iter().filter(move |mount| mount.filesystem == wanted).map(|mount| mount.point)
}

/// The mount that holds `path`.
pub(crate) fn mount_of(path: &Path) -> Option<Mount> {
    let path = path.canonicalize().unwrap_or(path.into());
    let above = mounts().into_iter().filter(|mount| path.starts_with(&mount.point));
    above.max_by_key(|mount| mount.point.as_os_str().len())
}

/// Whether `file` is on a kind of filesystem that is known to need no network or server.
pub(crate) fn is_on_own_disk(file: &File) -> bool {
    // ext4, XFS, Btrfs, ZFS, tmpfs and overlayfs.
    const TYPES: [u32; 6] = [0xef53, 0x5846_5342, 0x9123_683e, 0x2fc1_2fc1, 0x0102_1994, 0x794c_7630];
    rustix::fs::fstatfs(file).is_ok_and(|filesystem| TYPES.contains(&(filesystem.f_type as u32)))
}

/// The type of the filesystem that holds `path`, such as `ext4`, or the words "an unknown filesystem".
pub(crate) fn filesystem_type(path: &Path) -> String {
    mount_of(path).map_or("an unknown filesystem".into(), |mount| mount.filesystem)
}

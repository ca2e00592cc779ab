//! Filesystems: where they are mounted, and their types.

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

/// The type of the filesystem that holds `path`, such as `ext4`, or the words "an unknown filesystem".
pub(crate) fn filesystem_type(path: &Path) -> String {
    mount_of(path).map_or("an unknown filesystem".into(), |mount| mount.filesystem)
}

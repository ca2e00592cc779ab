//! Filesystems: where they are mounted, and their types.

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

pub(crate) fn filesystem_type(path: &Path) -> String {
    let path = path.canonicalize().unwrap_or(path.into());
    let above = mounts().into_iter().filter(|(point, _)| path.starts_with(point));
    above.max_by_key(|(point, _)| point.as_os_str().len()).map_or("an unknown filesystem".into(), |(_, kind)| kind)
}

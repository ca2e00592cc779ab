//! Where the bytes of a file are wanted in memory, and copying them there.

use std::ops::Range;

use mega_drivers::Room;

use super::host;
use super::region::Window;
use crate::base::ranges::overlap;

/// Memory that wants the bytes of a file from `offset` on.
#[derive(Debug)]
pub(crate) struct Target {
    pub offset: u64,
    pub window: Window,
}

impl Target {
    pub fn end(&self) -> u64 {
        self.offset + self.window.len() as u64
    }
}

/// What `targets`, which are in file order, want of `len` bytes at `offset`: each room, and its range of those bytes.
pub(crate) fn overlaps(
    targets: &mut [Target],
    offset: u64,
    len: usize,
) -> impl Iterator<Item = (Room<'_>, Range<usize>)> {
    let (first, end) = (targets.partition_point(|target| target.end() <= offset), offset + len as u64);
    targets[first..].iter_mut().take_while(move |target| target.offset < end).filter_map(move |target| {
        let (ours, theirs) = overlap(&(target.offset..target.end()), &(offset..end))?;
        Some((target.window.room(ours), theirs))
    })
}

/// Copies `bytes`, which lie at `offset` in the file, to the targets that want them, and waits.
pub(crate) fn scatter(targets: &mut [Target], offset: u64, bytes: &[u8]) -> mega_drivers::Result<()> {
    scatter_by(<[u8]>::copy_from_slice, targets, offset, bytes)
}

/// The same, for targets whose pages were made some time ago.
pub(crate) fn scatter_far(targets: &mut [Target], offset: u64, bytes: &[u8]) -> mega_drivers::Result<()> {
    scatter_by(host::copy_past_caches, targets, offset, bytes)
}

fn scatter_by(
    copy: impl Fn(&mut [u8], &[u8]),
    targets: &mut [Target],
    offset: u64,
    bytes: &[u8],
) -> mega_drivers::Result<()> {
    let mut to_gpu = Vec::new();
    for (room, part) in overlaps(targets, offset, bytes.len()) {
        match room {
            Room::Host(room) => copy(room, &bytes[part]),
            Room::Device(slice) => to_gpu.push((slice, &bytes[part])),
        }
    }
    to_gpu.first().map_or(Ok(()), |(slice, _)| slice.gpu().write(&to_gpu))
}

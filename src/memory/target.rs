//! Where in memory the bytes of a file are wanted, and copying them there.
//!
//! A slice of targets is always for one file, in the order of their offsets, and with no two that overlap.

use std::ops::Range;

use mega_drivers::Writable;

use super::host;
use super::window::Window;
use crate::base::ranges::overlap;

/// Memory that is to be filled with a range of a file.
#[derive(Debug)]
pub(crate) struct Target {
    /// Where the range starts in the file. Its length is that of the window.
    pub offset: u64,
    pub window: Window,
}

impl Target {
    /// Where the range ends in the file.
    pub fn end(&self) -> u64 {
        self.offset + self.window.len() as u64
    }
}

/// Where the `len` bytes at `offset` in the file belong. For each of `targets` that wants some of them, it yields the
/// memory to write to, and the range of those bytes that goes there.
pub(crate) fn overlaps(
    targets: &mut [Target],
    offset: u64,
    len: usize,
) -> impl Iterator<Item = (Writable<'_>, Range<usize>)> {
    let end = offset + len as u64;
    let first = targets.partition_point(|target| target.end() <= offset);
    targets[first..].iter_mut().take_while(move |target| target.offset < end).filter_map(move |target| {
        let (in_target, in_bytes) = overlap(&(target.offset..target.end()), &(offset..end))?;
        Some((target.window.slice_mut(in_target), in_bytes))
    })
}

/// Copies `bytes`, which lie at `offset` in the file, to the targets that want them, and waits until they have arrived.
pub(crate) fn scatter(targets: &mut [Target], offset: u64, bytes: &[u8]) -> mega_drivers::Result<()> {
    scatter_with(<[u8]>::copy_from_slice, targets, offset, bytes)
}

/// Does what [`scatter`] does, but bypasses the core's caches. That is faster for targets whose pages were allocated
/// some time ago, and so have left those caches.
pub(crate) fn scatter_non_temporal(targets: &mut [Target], offset: u64, bytes: &[u8]) -> mega_drivers::Result<()> {
    scatter_with(host::copy_non_temporal, targets, offset, bytes)
}

fn scatter_with(
    copy_on_host: impl Fn(&mut [u8], &[u8]),
    targets: &mut [Target],
    offset: u64,
    bytes: &[u8],
) -> mega_drivers::Result<()> {
    let mut gpu_copies = Vec::new();
    for (destination, part) in overlaps(targets, offset, bytes.len()) {
        match destination {
            Writable::Host(to) => copy_on_host(to, &bytes[part]),
            Writable::Device(to) => gpu_copies.push((to, &bytes[part])),
        }
    }
    // All targets of a read are on one device, so one call makes all these copies and waits once.
    match gpu_copies.first() {
        Some((to, _)) => to.gpu().write(&gpu_copies),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::host::Buffer;
    use crate::memory::region::Memory;
    use crate::memory::window::PendingMemory;

    #[test]
    fn each_target_gets_only_the_bytes_of_its_own_range() {
        let mut memory = PendingMemory::new(Memory::Host(Buffer::with_len(8).unwrap()));
        let mut window = memory.window();
        let mut targets = [Target { offset: 10, window: window.take(4) }, Target { offset: 16, window }];
        scatter(&mut targets, 12, &[12, 13, 14, 15, 16, 17, 18]).unwrap();
        scatter(&mut targets, 20, &[20, 21]).unwrap();
        drop(targets);
        assert_eq!(*memory.finish().into_host(), [0, 0, 12, 13, 16, 17, 18, 0]);
    }
}

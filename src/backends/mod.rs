//! From ranges of a local file to memory.

pub(crate) mod memory;
pub(crate) mod nogds;

use memory::Window;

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

/// Copies `bytes`, which lie at `offset` in the file, to the targets that want them. `targets` are in file order.
pub(crate) fn scatter(targets: &mut [Target], offset: u64, bytes: &[u8]) {
    let (first, end) = (targets.partition_point(|target| target.end() <= offset), offset + bytes.len() as u64);
    for target in targets[first..].iter_mut().take_while(|target| target.offset < end) {
        let (from, to) = (target.offset.max(offset), target.end().min(end));
        let part = |base: u64| (from - base) as usize..(to - base) as usize;
        target.window[part(target.offset)].copy_from_slice(&bytes[part(offset)]);
    }
}

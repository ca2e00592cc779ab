//! Lets many threads fill one tensor's memory at once, each through a [`Window`] on its own part.
//!
//! The invariant behind the `unsafe` here: the windows on a memory never overlap, and nothing else touches its bytes
//! while any of them lives. A window keeps the memory allocated, so a thread may outlive a cancelled read.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use mega_drivers::Writable;

use super::region::Memory;

/// Memory that is being filled. It cannot be read until all its windows are gone.
#[derive(Debug)]
pub(crate) struct PendingMemory {
    memory: Arc<Memory>,
}

impl PendingMemory {
    pub fn new(memory: Memory) -> Self {
        Self { memory: Arc::new(memory) }
    }

    /// A window on all of it. Panics if an earlier window still lives.
    pub fn window(&mut self) -> Window {
        let len = Arc::get_mut(&mut self.memory).expect("a finished transfer holds no windows").len();
        Window { memory: self.memory.clone(), range: 0..len }
    }

    /// The filled memory. Panics if a window still lives.
    pub fn finish(self) -> Memory {
        Arc::into_inner(self.memory).expect("a finished transfer holds no windows")
    }
}

/// Exclusive access to a range of some [`PendingMemory`].
#[derive(Debug)]
pub(crate) struct Window {
    memory: Arc<Memory>,
    range: Range<usize>,
}

impl Window {
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Splits off the first `len` bytes as a window of their own. This one keeps the rest.
    pub fn take(&mut self, len: usize) -> Self {
        assert!(len <= self.len(), "a window past the end of its memory");
        let taken = self.range.start..self.range.start + len;
        self.range.start = taken.end;
        Self { memory: self.memory.clone(), range: taken }
    }

    /// The addresses of its bytes, if they are on the host.
    pub fn host_addresses(&self) -> Option<Range<usize>> {
        let Memory::Host(buffer) = &*self.memory else { return None };
        Some(buffer.start.addr() + self.range.start..buffer.start.addr() + self.range.end)
    }

    /// All its bytes, for writing. Panics if they are on a GPU.
    pub fn host(&mut self) -> &mut [u8] {
        let Writable::Host(bytes) = self.slice_mut(0..self.len()) else { unreachable!("the memory is on a GPU") };
        bytes
    }

    /// The bytes in `part`, which counts from the start of the window, for writing.
    pub fn slice_mut(&mut self, part: Range<usize>) -> Writable<'_> {
        assert!(part.start <= part.end && part.end <= self.len());
        let start = self.range.start + part.start;
        match &*self.memory {
            Memory::Host(buffer) => {
                // SAFETY: the part lies in this window, which by the module's invariant alone can reach those bytes.
                Writable::Host(unsafe { std::slice::from_raw_parts_mut(buffer.start.add(start), part.len()) })
            }
            Memory::Gpu(memory) => Writable::Device(memory.all().part(start..start + part.len())),
        }
    }
}

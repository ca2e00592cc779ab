//! A tensor's memory, wherever it is. While it is being filled, it is cut into [`Window`]s that threads own.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use mega_drivers::cuda::{DeviceMemory, Gpu, Idle};
use mega_drivers::{Room, Staged};

use super::host::Buffer;
use crate::base::ranges::length;
use crate::{Device, Result};

#[derive(Debug)]
pub(crate) enum Memory {
    Host(Buffer),
    Gpu(DeviceMemory),
}

impl Memory {
    /// Host memory, for a GPU that shares the host's page tables.
    pub fn shared_with(gpu: &'static Gpu, buffer: Buffer) -> Self {
        assert!(gpu.shares_host_memory());
        let (address, len) = (buffer.start.expose_provenance() as u64, buffer.len);
        // SAFETY: such a GPU reaches all host memory, and the buffer, now boxed away, is never dereferenced again.
        Self::Gpu(unsafe { DeviceMemory::foreign(gpu, address, len, Box::new((Idle(gpu), buffer))) })
    }

    pub fn device(&self) -> Device {
        match self {
            Self::Host(_) => Device::Cpu,
            Self::Gpu(memory) => Device::Cuda(memory.all().gpu().ordinal()),
        }
    }

    pub fn addresses(&self) -> Range<u64> {
        match self {
            Self::Host(buffer) => {
                let start = buffer.start.expose_provenance() as u64;
                start..start + buffer.len as u64
            }
            Self::Gpu(memory) => memory.all().addresses(),
        }
    }

    pub fn len(&self) -> usize {
        length(&self.addresses()) as usize
    }

    pub fn part(&self, range: Range<usize>) -> Staged<'_> {
        match self {
            Self::Host(buffer) => Staged::Host(&buffer[range]),
            Self::Gpu(memory) => Staged::Device(memory.all().part(range)),
        }
    }

    /// For memory that was allocated on the host.
    pub fn into_host(self) -> Buffer {
        let Self::Host(buffer) = self else { unreachable!("the memory is on a GPU") };
        buffer
    }

    /// Overwrites it with `bytes`, of the same length, and waits.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let room = match self {
            Self::Host(buffer) => Room::Host(buffer),
            Self::Gpu(memory) => Room::Device(memory.all()),
        };
        Ok(room.fill(Staged::Host(bytes))?)
    }

    /// Shows all the bytes to `see`, in order.
    pub fn visit(&self, mut see: impl FnMut(&[u8])) -> Result<()> {
        const PIECE: usize = 4 << 20;
        let mut copy = Vec::new();
        for start in (0..self.len()).step_by(PIECE) {
            let range = start..self.len().min(start + PIECE);
            match self.part(range.clone()) {
                Staged::Host(bytes) => see(bytes),
                Staged::Device(slice) => {
                    copy.resize(range.len(), 0);
                    slice.read(&mut copy)?;
                    see(&copy);
                }
            }
        }
        Ok(())
    }
}

/// Memory that is being filled. It cannot be read until all its windows are gone.
#[derive(Debug)]
pub(crate) struct Filling {
    memory: Arc<Memory>,
}

impl Filling {
    pub fn new(memory: Memory) -> Self {
        Self { memory: Arc::new(memory) }
    }

    /// All of it. Earlier windows must be gone.
    pub fn window(&mut self) -> Window {
        let len = Arc::get_mut(&mut self.memory).expect("a finished transfer holds no windows").len();
        Window { memory: self.memory.clone(), range: 0..len }
    }

    pub fn finish(self) -> Memory {
        Arc::into_inner(self.memory).expect("a finished transfer holds no windows")
    }
}

/// Sole access to a part of some memory.
#[derive(Debug)]
pub(crate) struct Window {
    memory: Arc<Memory>,
    range: Range<usize>,
}

impl Window {
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Cuts the first `len` bytes off.
    pub fn take(&mut self, len: usize) -> Self {
        assert!(len <= self.len(), "a window past the end of its memory");
        self.range.start += len;
        Self { memory: self.memory.clone(), range: self.range.start - len..self.range.start }
    }

    /// Where it is, if it is on the host.
    pub fn host_addresses(&self) -> Option<Range<usize>> {
        let Memory::Host(buffer) = &*self.memory else { return None };
        Some(buffer.start.addr() + self.range.start..buffer.start.addr() + self.range.end)
    }

    /// All of a window on memory that was allocated on the host.
    pub fn host(&mut self) -> &mut [u8] {
        let Room::Host(bytes) = self.room(0..self.len()) else { unreachable!("the memory is on a GPU") };
        bytes
    }

    pub fn room(&mut self, part: Range<usize>) -> Room<'_> {
        assert!(part.start <= part.end && part.end <= self.len());
        let start = self.range.start + part.start;
        match &*self.memory {
            Memory::Host(buffer) => {
                // SAFETY: windows never overlap, and their `Filling` does not dereference the buffer while one lives.
                Room::Host(unsafe { std::slice::from_raw_parts_mut(buffer.start.add(start), part.len()) })
            }
            Memory::Gpu(memory) => Room::Device(memory.all().part(start..start + part.len())),
        }
    }
}

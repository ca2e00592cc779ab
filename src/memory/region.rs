//! [`Memory`]: the bytes of one tensor, on the host or on a GPU.
#![allow(unsafe_code)]

use std::ops::Range;

use mega_drivers::cuda::{DeviceMemory, Gpu, SyncOnDrop};
use mega_drivers::{Staged, Writable};

use super::device::Device;
use super::host::Buffer;
use crate::Result;
use crate::base::ranges::length;

/// The bytes of one tensor, which this owns.
#[derive(Debug)]
pub(crate) enum Memory {
    Host(Buffer),
    Gpu(DeviceMemory),
}

impl Memory {
    /// Presents `buffer` as memory of `gpu`, without a copy. The GPU must be one that shares the host's page tables.
    pub fn shared_with(gpu: &'static Gpu, buffer: Buffer) -> Self {
        assert!(gpu.shares_host_memory());
        let address = buffer.start.expose_provenance() as u64;
        let len = buffer.len;
        // SAFETY: such a GPU reaches all host memory, and the buffer, once boxed as the owner, is never dereferenced.
        Self::Gpu(unsafe { DeviceMemory::foreign(gpu, address, len, Box::new((SyncOnDrop(gpu), buffer))) })
    }

    pub fn device(&self) -> Device {
        match self {
            Self::Host(_) => Device::Cpu,
            Self::Gpu(memory) => Device::Cuda(memory.all().gpu().ordinal()),
        }
    }

    /// The addresses of its bytes, on its own device.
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

    /// The bytes in `range`, for reading.
    pub fn part(&self, range: Range<usize>) -> Staged<'_> {
        match self {
            Self::Host(buffer) => Staged::Host(&buffer[range]),
            Self::Gpu(memory) => Staged::Device(memory.all().part(range)),
        }
    }

    /// Its buffer. Panics if it is on a GPU.
    pub fn into_host(self) -> Buffer {
        let Self::Host(buffer) = self else { unreachable!("the memory is on a GPU") };
        buffer
    }

    /// Overwrites it with `bytes`, of the same length, and waits until they have arrived.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let destination = match self {
            Self::Host(buffer) => Writable::Host(buffer),
            Self::Gpu(memory) => Writable::Device(memory.all()),
        };
        Ok(destination.fill(Staged::Host(bytes))?)
    }

    /// Calls `inspect` with all its bytes, in order, a piece at a time. Those on a GPU are first copied to the host.
    pub fn visit(&self, mut inspect: impl FnMut(&[u8])) -> Result<()> {
        const PIECE: usize = 4 << 20;
        let mut copy = Vec::new();
        for start in (0..self.len()).step_by(PIECE) {
            let range = start..self.len().min(start + PIECE);
            match self.part(range.clone()) {
                Staged::Host(bytes) => inspect(bytes),
                Staged::Device(slice) => {
                    copy.resize(range.len(), 0);
                    slice.read(&mut copy)?;
                    inspect(&copy);
                }
            }
        }
        Ok(())
    }
}

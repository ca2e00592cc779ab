//! Staging buffers for cuFile.
//!
//! Each span gets a buffer that is registered on its own. No request of a batch then needs an offset into a buffer,
//! which libcufile 1.20 ignores for host memory, while it still reports success.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;

use memmap2::MmapMut;

use super::ffi::{Functions, failure};
use crate::cuda::{DeviceMemory, DeviceSlice, Gpu};
use crate::driver::Writable;
use crate::error::Result;
use crate::util::length;

/// Offsets, sizes and addresses must be multiples of this for a transfer to be direct.
pub(super) const ALIGNMENT: u64 = 4096;

/// The length of `span`, rounded up to the alignment.
pub(super) fn padded_length(span: &Range<u64>) -> usize {
    length(span).next_multiple_of(ALIGNMENT as usize)
}

/// Aligned memory for one span.
pub(super) enum StagingBuffer {
    /// cuFile needs no registration for host memory.
    Host(MmapMut),
    Device {
        functions: &'static Functions,
        memory: DeviceMemory,
    },
}

/// `len` bytes of `memory`, from its first aligned byte on.
fn aligned(memory: &DeviceMemory, len: usize) -> DeviceSlice<'_> {
    let skip = (memory.all().address.next_multiple_of(ALIGNMENT) - memory.all().address) as usize;
    memory.all().part(skip..skip + len)
}

fn device_pointer(memory: &DeviceMemory) -> *mut c_void {
    std::ptr::without_provenance_mut(aligned(memory, 0).address as usize)
}

impl StagingBuffer {
    /// Allocates `len` bytes on `gpu`, or else on the host.
    pub fn new(functions: &'static Functions, gpu: Option<&'static Gpu>, len: usize) -> Result<Self> {
        let Some(gpu) = gpu else {
            return MmapMut::map_anon(len).map(Self::Host).map_err(|error| failure("get a buffer", error));
        };
        // The driver rounds a large allocation up to 2 MiB, so room to align it is added only if that is needed.
        let mut memory = DeviceMemory::allocate(gpu, len)?;
        if !memory.all().address.is_multiple_of(ALIGNMENT) {
            drop(memory);
            memory = DeviceMemory::allocate(gpu, len + ALIGNMENT as usize)?;
        }
        let _current = gpu.enter()?;
        // SAFETY: the range is inside `memory`, which is deregistered before it is freed.
        unsafe { (functions.register_buffer)(device_pointer(&memory), len, 0) }.doing("register a buffer")?;
        Ok(Self::Device { functions, memory })
    }

    /// The address to give to cuFile.
    pub fn pointer(&mut self) -> *mut c_void {
        match self {
            Self::Host(map) => map.as_mut_ptr().cast(),
            Self::Device { memory, .. } => device_pointer(memory),
        }
    }

    pub fn first_bytes(&mut self, len: usize) -> Writable<'_> {
        match self {
            Self::Host(map) => Writable::Host(&mut map[..len]),
            Self::Device { memory, .. } => Writable::Device(aligned(memory, len)),
        }
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        if let Self::Device { functions, memory } = self
            && let Ok(_current) = memory.all().gpu.enter()
        {
            // SAFETY: this is the address that was registered.
            unsafe { (functions.deregister_buffer)(device_pointer(memory)) };
        }
    }
}

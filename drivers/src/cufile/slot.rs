//! One staging buffer, registered on its own. No batch request then needs an offset into a buffer, which libcufile 1.20
//! ignores for host memory while it reports success.

use std::ffi::c_void;

use memmap2::MmapMut;

use super::ALIGNMENT;
use super::ffi::{Functions, failure};
use crate::cuda::{DeviceMemory, DeviceSlice, Gpu};
use crate::{Result, Room};

pub(super) enum Slot {
    /// cuFile needs no registration for host memory.
    Host(MmapMut),
    Device {
        functions: &'static Functions,
        memory: DeviceMemory,
    },
}

/// The allocation from its first aligned byte on.
fn aligned(memory: &DeviceMemory, len: usize) -> DeviceSlice<'_> {
    let skip = (memory.all().address.next_multiple_of(ALIGNMENT) - memory.all().address) as usize;
    memory.all().part(skip..skip + len)
}

fn device_pointer(memory: &DeviceMemory) -> *mut c_void {
    std::ptr::without_provenance_mut(aligned(memory, 0).address as usize)
}

impl Slot {
    pub fn new(functions: &'static Functions, gpu: Option<&'static Gpu>, len: usize) -> Result<Self> {
        let Some(gpu) = gpu else {
            return MmapMut::map_anon(len).map(Self::Host).map_err(|error| failure("get a buffer", error));
        };
        let (memory, _current) = (DeviceMemory::allocate(gpu, len + ALIGNMENT as usize)?, gpu.enter()?);
        // SAFETY: the range is inside `memory`, which is deregistered before it is freed.
        unsafe { (functions.register_buffer)(device_pointer(&memory), len, 0) }.doing("register a buffer")?;
        Ok(Self::Device { functions, memory })
    }

    pub fn pointer(&mut self) -> *mut c_void {
        match self {
            Self::Host(map) => map.as_mut_ptr().cast(),
            Self::Device { memory, .. } => device_pointer(memory),
        }
    }

    pub fn staging(&mut self, len: usize) -> Room<'_> {
        match self {
            Self::Host(map) => Room::Host(&mut map[..len]),
            Self::Device { memory, .. } => Room::Device(aligned(memory, len)),
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Self::Device { functions, memory } = self
            && let Ok(_current) = memory.all().gpu.enter()
        {
            // SAFETY: this is the address that was registered.
            unsafe { (functions.deregister_buffer)(device_pointer(memory)) };
        }
    }
}

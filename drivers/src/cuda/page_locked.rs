//! Page-locked host memory, which a GPU can copy from while the host does other work. CUDA also calls it pinned.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::Range;

use cudarc::driver::sys;

use super::ffi::output;
use super::gpu::Gpu;
use super::memory::DeviceSlice;
use crate::error::Result;

/// Direct I/O needs this alignment, which the driver does not promise.
const ALIGNMENT: usize = 4096;

/// A page-aligned, page-locked buffer. Its bytes cannot be reached while a copy from it is under way.
#[derive(Debug)]
pub struct PageLockedBuffer {
    gpu: &'static Gpu,
    allocation: *mut c_void,
    len: usize,
    /// Fires when the copies from the buffer have finished.
    event: sys::CUevent,
    is_sending: bool,
}

// SAFETY: it owns its bytes, and the driver's handles may be used from any thread.
unsafe impl Send for PageLockedBuffer {}

impl PageLockedBuffer {
    /// Allocates `len` zeroed bytes.
    pub fn allocate(gpu: &'static Gpu, len: usize) -> Result<Self> {
        // A thread that waits for the event sleeps, which leaves its core to the readers.
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        // SAFETY: the driver writes one handle.
        let event = gpu.call("make an event", || output(|event| unsafe { (gpu.api.cuEventCreate)(event, flags) }))?;
        let mut buffer = Self { gpu, allocation: std::ptr::null_mut(), len, event, is_sending: false };
        // No flags are given, because computing a CRC over write-combined memory would be slow.
        // SAFETY: the bytes are zeroed before anything reads them.
        unsafe {
            let allocate = || output(|start| (gpu.api.cuMemHostAlloc)(start, len + ALIGNMENT, 0));
            buffer.allocation = gpu.call("pin host memory", allocate)?;
            buffer.start().write_bytes(0, len);
        }
        Ok(buffer)
    }

    /// The first aligned byte of the allocation.
    fn start(&self) -> *mut u8 {
        self.allocation.cast::<u8>().map_addr(|address| address.next_multiple_of(ALIGNMENT))
    }

    fn wait(&mut self) -> Result<()> {
        if self.is_sending {
            // SAFETY: the event lives as long as `self`.
            self.gpu.call("finish copying", || unsafe { (self.gpu.api.cuEventSynchronize)(self.event) }.result())?;
            self.is_sending = false;
        }
        Ok(())
    }

    /// Waits until the copies from the buffer have finished, and returns its bytes.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        self.wait()?;
        // SAFETY: they are initialised and ours, and the GPU is done with them.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) })
    }

    /// Starts to copy each range of the buffer to its slice of the GPU's memory.
    pub fn send<'a>(&mut self, mut copies: impl Iterator<Item = (DeviceSlice<'a>, Range<usize>)>) -> Result<()> {
        self.is_sending = true;
        // SAFETY: `bytes` and `drop` wait for the event, which is recorded behind these copies even if one fails.
        self.gpu.call("copy to memory", || unsafe {
            let bytes = std::slice::from_raw_parts(self.start(), self.len);
            let started = copies.try_for_each(|(to, range)| {
                assert!(std::ptr::eq(to.gpu, self.gpu));
                to.start_write(&bytes[range])
            });
            started.and((self.gpu.api.cuEventRecord)(self.event, self.gpu.stream).result())
        })
    }
}

impl Drop for PageLockedBuffer {
    fn drop(&mut self) {
        // If the wait fails, the GPU may still read the memory, so it is leaked.
        if self.wait().is_ok() {
            // SAFETY: both came from the driver, and nothing uses them now.
            let _ = self.gpu.call("free pinned memory", || unsafe {
                (self.gpu.api.cuEventDestroy_v2)(self.event).result()?;
                if self.allocation.is_null() { Ok(()) } else { (self.gpu.api.cuMemFreeHost)(self.allocation).result() }
            });
        }
    }
}

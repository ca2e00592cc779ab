//! Memory that a GPU addresses.
//!
//! The host never dereferences it, so a copy into it needs no exclusive borrow.
#![allow(unsafe_code)]

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Range;

use cudarc::driver::result::DriverError;
use cudarc::driver::sys::{self, CUresult};

use super::ffi::output;
use super::gpu::Gpu;
use crate::error::Result;

/// An allocation on a GPU. Freeing it first waits for all work on that GPU, since other libraries' kernels may still be
/// using it.
pub struct DeviceMemory {
    whole: DeviceSlice<'static>,
    /// What keeps the memory alive, if this crate did not allocate it.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

/// A part of a [`DeviceMemory`].
#[derive(Clone, Copy, Debug)]
pub struct DeviceSlice<'a> {
    pub(crate) gpu: &'static Gpu,
    pub(crate) address: u64,
    pub(crate) len: usize,
    memory: PhantomData<&'a ()>,
}

impl DeviceMemory {
    /// Allocates `len` bytes, which are uninitialised and aligned to 256.
    ///
    /// They come from `cuMemAlloc`, because neither GPUDirect nor other GPUs can reach memory from a pool.
    pub fn allocate(gpu: &'static Gpu, len: usize) -> Result<Self> {
        // SAFETY: the host never reads the bytes in place.
        Self::own(gpu, len, |address| unsafe { (gpu.api.cuMemAlloc_v2)(address, len) })
    }

    /// Allocates `len` uninitialised bytes of managed memory, which the driver moves between the host and the GPU.
    /// They start out on the GPU, if that allows it.
    pub fn managed(gpu: &'static Gpu, len: usize) -> Result<Self> {
        let flags = sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32;
        // SAFETY: the host never reads the bytes in place.
        let memory = Self::own(gpu, len, |address| unsafe { (gpu.api.cuMemAllocManaged)(address, len, flags) })?;
        if len > 0 {
            // SAFETY: the range is the allocation.
            let prefetch =
                || unsafe { (gpu.api.cuMemPrefetchAsync)(memory.whole.address, len, gpu.device, gpu.stream) };
            // Some GPUs refuse this. The first kernel that uses the pages then has to wait for them.
            let _ = gpu.call("prefetch memory", || prefetch().result());
        }
        Ok(memory)
    }

    fn own(gpu: &'static Gpu, len: usize, get: impl FnOnce(*mut u64) -> CUresult) -> Result<Self> {
        let address = if len == 0 { 0 } else { gpu.call(&format!("allocate {len} bytes"), || output(get))? };
        Ok(Self { whole: DeviceSlice { gpu, address, len, memory: PhantomData }, owner: None })
    }

    /// Wraps memory that `owner` keeps alive. Before `owner` is dropped, only this crate's own copies are waited for.
    ///
    /// # Safety
    /// `gpu` must be able to reach `len` bytes at `address` until `owner` is dropped, and no Rust reference may cover
    /// them.
    pub unsafe fn foreign(gpu: &'static Gpu, address: u64, len: usize, owner: Box<dyn Any + Send + Sync>) -> Self {
        Self { whole: DeviceSlice { gpu, address, len, memory: PhantomData }, owner: Some(owner) }
    }

    /// The owner that was given to [`DeviceMemory::foreign`], if it is a `T`. Nothing is waited for.
    ///
    /// # Safety
    /// No copy to or from this memory may be under way.
    pub unsafe fn into_owner<T: Any>(mut self) -> std::result::Result<T, Self> {
        let Some(owner) = self.owner.take_if(|owner| owner.is::<T>()) else { return Err(self) };
        std::mem::forget(self);
        Ok(*owner.downcast().expect("its type has been checked"))
    }

    /// The whole allocation, as a slice.
    pub fn all(&self) -> DeviceSlice<'_> {
        self.whole
    }
}

impl std::fmt::Debug for DeviceMemory {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.whole.fmt(f)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let DeviceSlice { gpu, address, len, .. } = self.whole;
        // These fail when the context is lost, and its memory with it, or in a forked child.
        let _ = if self.owner.is_none() { gpu.finish_all() } else { gpu.finish_copies() };
        if self.owner.is_none() && len > 0 {
            // SAFETY: the address came from the driver, and nothing uses it now.
            let _ = gpu.call("free memory", || unsafe { (gpu.api.cuMemFree_v2)(address) }.result());
        }
    }
}

impl DeviceSlice<'_> {
    /// The GPU that it is on.
    pub fn gpu(self) -> &'static Gpu {
        self.gpu
    }

    /// Its addresses on that GPU.
    pub fn addresses(self) -> Range<u64> {
        self.address..self.address + self.len as u64
    }

    /// The bytes `range` of this slice.
    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len, "a range past the end of device memory");
        Self { address: self.address + range.start as u64, len: range.len(), ..self }
    }

    /// Copies it to the host, after all copies that this crate has started.
    pub fn read(self, into: &mut [u8]) -> Result<()> {
        assert_eq!(into.len(), self.len);
        let Self { gpu, address, len, .. } = self;
        // SAFETY: the lengths are equal, and `into` stays borrowed until the stream has finished.
        let copy =
            || unsafe { (gpu.api.cuMemcpyDtoHAsync_v2)(into.as_mut_ptr().cast(), address, len, gpu.stream) }.result();
        gpu.call("copy from memory", copy).and(gpu.finish_copies())
    }

    /// Starts a copy from `source`, which is on the same GPU. [`Gpu::finish_copies`] waits for it.
    pub fn start_copy(self, source: DeviceSlice<'_>) -> Result<()> {
        assert!(source.len == self.len && std::ptr::eq(source.gpu, self.gpu));
        // SAFETY: the lengths are equal, and neither allocation is let go before the stream has finished.
        self.gpu.call("copy", || unsafe {
            (self.gpu.api.cuMemcpyDtoDAsync_v2)(self.address, source.address, self.len, self.gpu.stream).result()
        })
    }

    /// Starts a copy from `bytes` on the host. The caller has entered the GPU's context.
    ///
    /// # Safety
    /// `bytes` must stay as they are until the copy has finished.
    pub(super) unsafe fn start_write(self, bytes: &[u8]) -> std::result::Result<(), DriverError> {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: the lengths are equal, and the caller keeps the source.
        unsafe { (self.gpu.api.cuMemcpyHtoDAsync_v2)(self.address, bytes.as_ptr().cast(), self.len, self.gpu.stream) }
            .result()
    }
}

impl Gpu {
    /// Copies each run of host bytes to its slice of this GPU's memory, and waits until that is done.
    pub fn write(&self, copies: &[(DeviceSlice<'_>, &[u8])]) -> Result<()> {
        assert!(copies.iter().all(|(to, _)| std::ptr::eq(to.gpu, self)));
        // SAFETY: the sources stay borrowed until the stream has finished, which is waited for after a failure too.
        let start = || copies.iter().try_for_each(|(to, bytes)| unsafe { to.start_write(bytes) });
        self.call("copy to memory", start).and(self.finish_copies())
    }
}

//! [`Tensor`]: a tensor's description together with the memory that holds it.

use mega_drivers::cuda::{DeviceMemory, Gpu};

use super::device::Device;
use super::host::Buffer;
use super::region::Memory;
use crate::format::TensorInfo;
use crate::{Error, Result};

/// A tensor in memory. The caller owns it: it is writable, aligned, and stays valid whatever happens to the model or
/// the cache.
///
/// Freeing one that is on a GPU waits for all work on that GPU.
#[derive(Debug)]
pub struct Tensor {
    pub(crate) info: TensorInfo,
    pub(crate) data: Memory,
}

impl Tensor {
    /// A tensor in host memory, with a copy of `bytes`.
    pub fn from_bytes(info: TensorInfo, bytes: &[u8]) -> Result<Self> {
        if bytes.len() as u64 != info.size {
            let message = format!("tensor `{}` needs {} bytes, not {}", info.name, info.size, bytes.len());
            return Err(Error::argument(message, "check its dtype and shape"));
        }
        Ok(Self { info, data: Memory::Host(Buffer::copy_of(bytes)?) })
    }

    /// A tensor in memory that the caller has allocated, to read into or to save.
    ///
    /// `owner` keeps that memory alive, and is dropped when the tensor is. That can be a little after a failed or
    /// cancelled call has returned, and until then the memory may still be written to.
    ///
    /// # Safety
    /// There must be `info.size` initialised bytes at `address` on `device` until `owner` is dropped. Nothing else may
    /// write to them while the tensor is read, or use them while it is written.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(
        info: TensorInfo,
        device: Device,
        address: u64,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let len = info.size as usize;
        let owner = Box::new(owner);
        // SAFETY: both constructors ask for just what the caller has promised.
        let data = unsafe {
            match device {
                Device::Cpu => {
                    Memory::Host(Buffer::foreign(std::ptr::with_exposed_provenance_mut(address as usize), len, owner))
                }
                Device::Cuda(ordinal) => Memory::Gpu(DeviceMemory::foreign(Gpu::get(ordinal)?, address, len, owner)),
            }
        };
        Ok(Self { info, data })
    }

    /// Its description and its memory, for a caller that keeps only the second.
    #[doc(hidden)]
    pub fn into_parts(self) -> (TensorInfo, TensorMemory) {
        (self.info, TensorMemory(self.data))
    }

    /// Its name, dtype and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// The device whose memory holds it.
    pub fn device(&self) -> Device {
        self.data.device()
    }

    /// The address of its first element, on its device. On a GPU it is a multiple of 16, in the primary context.
    pub fn address(&self) -> u64 {
        self.data.addresses().start
    }

    /// The elements, row-major and little-endian. `None` if they are not in host memory.
    pub fn bytes(&self) -> Option<&[u8]> {
        if let Memory::Host(buffer) = &self.data { Some(buffer) } else { None }
    }

    /// The elements, for writing. `None` if they are not in host memory.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        if let Memory::Host(buffer) = &mut self.data { Some(buffer) } else { None }
    }

    /// A copy of the elements in host memory. For a tensor on a GPU, it first waits for all work on that GPU.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.data.len());
        if let Memory::Gpu(memory) = &self.data {
            memory.all().gpu().finish_all()?;
        }
        self.data.visit(|piece| bytes.extend_from_slice(piece))?;
        Ok(bytes)
    }
}

/// The memory of a [`Tensor`]. Not part of the stable interface.
#[doc(hidden)]
#[derive(Debug)]
pub struct TensorMemory(Memory);

impl TensorMemory {
    /// The owner that was given to [`Tensor::from_raw`], if that is a `T` and the memory is on a GPU. Unlike dropping
    /// the memory, this does not wait for the copies of other reads.
    #[allow(unsafe_code)]
    pub fn into_gpu_owner<T: 'static>(self) -> Result<T, Self> {
        let Memory::Gpu(memory) = self.0 else { return Err(self) };
        // SAFETY: a read makes a tensor only when its copies have finished, and every method waits for its own.
        unsafe { memory.into_owner() }.map_err(|memory| Self(Memory::Gpu(memory)))
    }

    /// As [`Tensor::device`].
    pub fn device(&self) -> Device {
        self.0.device()
    }

    /// As [`Tensor::address`].
    pub fn address(&self) -> u64 {
        self.0.addresses().start
    }
}

//! Tensors and their descriptions.

use mega_drivers::cuda::{DeviceMemory, Gpu};

use super::host::Buffer;
use super::region::Memory;
use crate::format::{self, Stop};
use crate::{Dtype, Error, Result};

/// A kind of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Host memory.
    #[default]
    Cpu,
    /// The NVIDIA GPU with this number.
    Cuda(usize),
}

impl std::str::FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let device = match &*text.trim().to_ascii_lowercase() {
            "cpu" | "cpu:0" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            name => name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| Error::argument(format!("the device cannot be `{text}`"), "use cpu or cuda:N"))
    }
}

impl std::fmt::Display for Device {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// What a header says of a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// Unique in its model.
    pub name: String,
    /// The type of the elements.
    pub dtype: Dtype,
    /// Outermost first; empty for a scalar.
    pub shape: Vec<u64>,
    /// The size in memory, in bytes.
    pub size: u64,
}

impl TensorInfo {
    /// Works out the size.
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: Vec<u64>) -> Result<Self> {
        let name = name.into();
        let invalid = |_: Stop| Error::argument(format!("tensor `{name}` has an impossible shape"), "check its shape");
        format::describe(name.clone(), dtype, shape).map_err(invalid)
    }

    pub(crate) fn describe(&self) -> String {
        format!("{} {:?}", self.dtype, self.shape)
    }
}

/// A tensor in memory. It is the caller's: writable, aligned, and valid whatever happens to the model or the cache.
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

    /// A tensor in memory that is the caller's, to read into or to save. `owner` is dropped when the tensor is, which
    /// can be a little after a failed or cancelled call has returned: until then it may be written to.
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
        let (len, owner) = (info.size as usize, Box::new(owner));
        // SAFETY: the caller's promise.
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

    /// Name, type and shape.
    pub fn info(&self) -> &TensorInfo {
        &self.info
    }

    /// Where it is.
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

    /// A copy of the elements, wherever they are.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.data.len());
        if let Memory::Gpu(memory) = &self.data {
            memory.all().gpu().finish_all()?;
        }
        self.data.visit(|piece| bytes.extend_from_slice(piece)).map(|()| bytes)
    }
}

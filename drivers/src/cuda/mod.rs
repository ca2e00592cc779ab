//! GPUs and their memory, through the CUDA driver.
//!
//! All copies to and from a GPU go through one stream of this crate's, in the GPU's primary context, which PyTorch uses
//! too. A call makes that context current only while it lasts, so it is safe on the caller's own threads.

mod crc32c;
mod ffi;
mod gpu;
mod memory;
mod page_locked;

pub use self::crc32c::Crc32c;
pub use self::gpu::{Gpu, SyncOnDrop, describe, visible_gpus};
pub use self::memory::{DeviceMemory, DeviceSlice};
pub use self::page_locked::PageLockedBuffer;

//! GPUs and their memory, through cudarc's thin layer over the CUDA driver.
//!
//! All copies to and from a GPU go through one stream of this crate's, in the GPU's primary context, which PyTorch uses
//! too. A call makes that context current only while it lasts, so it is safe on the caller's own threads.

mod gpu;
mod memory;
mod page_locked;

pub use self::gpu::{Gpu, SyncOnDrop, describe};
pub use self::memory::{DeviceMemory, DeviceSlice};
pub use self::page_locked::PageLockedBuffer;

//! Tensors, and the host and GPU memory that holds them.
//!
//! A read allocates a `Memory` for each tensor (`host`, `gpu`). While that is being filled, it is split into windows
//! that different threads own (`window`), each paired with its offset in a file (`target`). Bytes are copied into the
//! windows directly, or for a GPU through page-locked buffers (`upload`). The full memory then becomes a `Tensor`.

pub(crate) mod device;
pub(crate) mod gpu;
pub(crate) mod host;
pub(crate) mod region;
pub(crate) mod target;
pub(crate) mod tensor;
pub(crate) mod upload;
pub(crate) mod window;

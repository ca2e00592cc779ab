//! Tensors, and the host and device memory that holds them.

pub(crate) mod host;
pub(crate) mod region;
pub(crate) mod slabs;
pub(crate) mod target;
pub(crate) mod tensor;
pub(crate) mod upload;

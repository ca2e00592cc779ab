//! From ranges of a local file to host or device memory, and back.

pub(crate) mod destination;
pub(crate) mod nogds;
pub(crate) mod ring;
pub(crate) mod staged;
pub(crate) mod write;

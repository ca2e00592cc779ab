//! Backends: the ways to move ranges of a local file into host or GPU memory, and back.
//!
//! - `nogds` reads with `pread`, or through io_uring (`ring`). It shows its caller every byte in order, so its reads
//!   can be checked against any checksum.
//! - `staged` runs any of the drivers in `mega_drivers`: cuFile, memory mappings, 3FS and DirectStorage. Their reads
//!   can be checked against CRCs, which `gpu_crc` computes for bytes that are on a GPU.
//! - `choice` says which backend a file should get, and `device` starts that backend's driver for one device.
//! - `write` saves memory to a file.

pub(crate) mod choice;
pub(crate) mod device;
pub(crate) mod gpu_crc;
pub(crate) mod nogds;
pub(crate) mod ring;
pub(crate) mod staged;
pub(crate) mod write;

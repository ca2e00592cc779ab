//! The checksums that a weight file has of itself, as MEGA and ZIP files do.
//!
//! One that covers just what a read brings into memory is checked there. A *wide* one covers more, such as the hash of
//! a whole payload or the CRC of a storage that several tensors view. It takes a [scan](ChecksumScan) of the file,
//! which is made only for a shard that is wanted whole. Either way, a cached file that has passed is marked, and is not
//! checked again.
//!
//! The checksums of a manifest, a store or the hub are not checked here, but by the file's `Verifier`.

mod decode;
mod scan;
mod shard;

pub(super) use self::decode::{Fault, decode};
pub(super) use self::scan::SCAN_WINDOW;
pub(crate) use self::scan::{ChecksumScan, FailedChecksum, has_checksums};
pub(crate) use self::shard::{ShardChecker, Thoroughness};

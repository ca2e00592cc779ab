//! Whether the bytes that a read returns were compared with a checksum that their source publishes.
//!
//! **To add a kind of checksum,** give `Algorithm` in `remote/src/checksum.rs` a variant, and have the store that
//! publishes it report it (for S3, in `HEADERS` of `stores/s3/checksums.rs`). The compiler then points at its length,
//! at `RunningChecksum::new` in `hasher.rs`, which computes it, and at `CrcKind::of` in `crc.rs`, which says whether it
//! is a CRC. Nothing in `transfer` has to change.
//!
//! A manifest has a hash for each block, so a block passes or fails as it arrives. A store or the hub has one checksum
//! for a whole file, whose blocks may come in any order, over several reads, and partly from other processes. For such
//! a file the [`Verifier`] keeps two things about each block that it is shown:
//!
//! - Its CRC-32C, which every later read of the block must have too. So whatever is concluded about the file holds for
//!   all bytes that were handed out, and goes on holding for the cache's copy.
//! - Its share of the store's checksum, if that is a CRC. A hash cannot be joined from shares, so the transfer computes
//!   each part from front to back with a [`PartHasher`], and reports the result.
//!
//! Once every block has been seen, the transfer asks for the comparison. The CRC-32Cs of a file that has passed go into
//! a note in the cache, so that later runs neither ask the store for its checksum nor compute it.
//!
//! [`Verifier::verdict`] is the only place where bytes come to be called verified.

mod crc;
mod hasher;
mod seen_blocks;
mod verdict;
mod verifier;

pub(crate) use self::crc::join_crc32c;
pub(crate) use self::hasher::{BlockHasher, FileHasher, PartHasher, parts_match};
pub use self::verdict::CheckedBy;
pub(crate) use self::verdict::{Evidence, Verdict};
pub(crate) use self::verifier::Verifier;

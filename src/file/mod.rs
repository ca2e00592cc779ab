//! One immutable file of a source, and the checks of its bytes.
//!
//! A [`SourceFile`] is one version of one file. Its [`Origin`] says where its bytes are: in a local file, in a store
//! with a copy in the cache, in a store alone, or for a push in the caller's memory. It is shared by all reads of the
//! file, and holds what they learn about it:
//!
//! | part | what it knows |
//! |---|---|
//! | [`OpenEntry`] | the file's entry in the cache, which is replaced if it is damaged |
//! | [`ManifestEntry`] | the hash of each block, if a manifest lists the file or it has matched its signature |
//! | [`Verifier`](verify::Verifier) | which bytes have been compared with a published checksum |
//! | [`HeaderNotes`] | the bytes that the header was parsed from, as the cache keeps them |
//! | [`DeltaSources`] | other files in the cache that have some of the same chunks |
//! | [`Encoded`](encoded::Encoded) | the patches and packs that its blocks can be decoded from |
//! | [`Presence`](mega_cache::Presence) | whether other loaders are reading the same model |
//!
//! This layer schedules nothing and fills no cache. `transfer` does that, and shows each block to these checks.

mod cache_handle;
mod delta_sources;
pub(crate) mod encoded;
mod errors;
mod header_notes;
mod local;
mod manifest_entry;
mod memory;
mod own_checksums_mark;
mod peers;
mod source_file;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod unchecked;
mod verify;

pub(crate) use self::cache_handle::{CachedBlocks, OpenEntry};
pub(crate) use self::delta_sources::{ChunkRef, DeltaSources};
pub(crate) use self::errors::offline_error;
pub(crate) use self::header_notes::{HeaderNotes, forget_header};
pub(crate) use self::local::LocalFile;
pub(crate) use self::manifest_entry::{BlockCheck, MAX_TRIES, ManifestEntry};
pub(crate) use self::memory::MemoryFile;
pub(crate) use self::own_checksums_mark::{OwnChecksumsMark, block_crcs};
pub(crate) use self::peers::{announce_reading, share_presence};
pub(crate) use self::source_file::{Origin, SourceFile, is_within_limit};
pub(crate) use self::unchecked::HashedBlock;
pub use self::verify::CheckedBy;
pub(crate) use self::verify::{BlockHasher, Evidence, FileHasher, PartHasher, Verdict, join_crc32c, parts_match};

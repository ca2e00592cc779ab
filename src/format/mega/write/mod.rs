//! Encodes MEGA files: the header of a weight file, a footer to append to one, and the header of a `.megakv` file.
//!
//! Each writer returns bytes, which its caller puts on disk.

mod encoder;
mod footer;
mod kv;
#[cfg(test)]
mod tests;
mod weights;

pub use self::encoder::{MetadataEntry, TypedValues};
pub use self::footer::{FileWrite, MegaLayout};
pub use self::kv::{EncodedKvCache, KvEntry, encode_kv_cache};
pub(crate) use self::weights::{PADDING, can_hold, header};
pub(crate) use super::spec::DIRECTORY_FORMAT;

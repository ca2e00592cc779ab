//! The patches and packs that a file's blocks can be decoded from.
//!
//! | module | job |
//! |---|---|
//! | `encoded_file` | knows which of a file's encodings are worth trying |
//! | `object` | reads one patch, pack or whole copy from the store |
//! | `cached_bases` | finds the earlier contents in the cache that a chain of patches leads to |
//! | `recipe` | works out which bytes of which objects make up a block |
//! | `rebuild` | fetches those bytes, and puts the block together |
//!
//! What comes out is unchecked. The caller compares it with the manifest's hash of the block.

mod cached_bases;
mod encoded_file;
mod object;
mod rebuild;
mod recipe;

pub(crate) use self::encoded_file::{Encoded, Start};
pub(crate) use self::object::{EncodedObject, Pacing};
pub(crate) use self::rebuild::{Batch, batch_size};

//! File formats: the parsers and writers of weight files, of indexes, of patches and packs, and of mega's manifest and
//! journal, the parser of model signatures, and the rules that tell from names alone which files of a folder make up a
//! model (`layout`).
//!
//! Nothing here does I/O. A parser is given the parts of a file that have been read, as [`HeaderBytes`]. It returns a
//! [`Header`], which says where each tensor lies, or a [`Stop`], which asks for more bytes or refuses the file. Files
//! are not trusted: whatever their bytes, a parser must not panic, hang, or allocate past the bounds in `limits`.
//!
//! # Adding a weight format
//!
//! Write a module beside `gguf`, which is the shortest example, with a function
//! `parse(&HeaderBytes) -> Parsed<Header>` that ends in [`Header::finish`]. Then enter it in `registry`, which is the
//! place that lists the formats, by their first bytes and by their file names. Loading sees only the `Header`, and
//! needs no change. Add a small sample file to `tests::fuzz`. Three more places may matter:
//!
//! - `base/dtype.rs`, if the format has new dtypes;
//! - `ops/push/plan/weights.rs`, if pushing it should replace the same weights in another format;
//! - `FILE_ENDINGS` in `remote/src/stores/browser_urls.rs`, which tells a file on a mirror of the hub from a page.

mod checksum;
mod cursor;
pub(crate) mod encoding;
mod extent;
mod gguf;
mod header;
mod header_bytes;
mod header_cache;
mod index;
mod json;
pub(crate) mod layout;
mod limits;
pub(crate) mod manifest;
mod mega;
mod placeholder;
mod pytorch;
mod registry;
mod safetensors;
pub(crate) mod signature;
mod stop;
mod tensor_info;
mod view;

pub(crate) use self::checksum::{Checker, Checksum, crc32};
pub(crate) use self::encoding::planes::unshuffle;
pub(crate) use self::extent::{Codec, Extent};
pub(crate) use self::header::{Header, TensorLayout};
pub(crate) use self::header_bytes::HeaderBytes;
pub(crate) use self::header_cache::HeaderCache;
pub(crate) use self::index::{Index, check_index, parse_components, parse_index};
pub(crate) use self::limits::max_decoded_size;
pub(crate) use self::mega::{PAYLOAD_SHA256, write as write_mega};
pub(crate) use self::placeholder::refuse_lfs_pointer;
pub(crate) use self::registry::{has_weight_signature, parse_header};
pub(crate) use self::safetensors::write_header as write_safetensors_header;
pub(crate) use self::stop::{Parsed, Refusal, Stop};
pub use self::tensor_info::TensorInfo;
pub use self::view::Cut;
pub(crate) use self::view::{SMALL_GAP, View};

#[cfg(test)]
mod tests;

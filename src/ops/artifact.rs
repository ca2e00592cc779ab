//! Single MEGA files, for the Python package: finding a payload, appending a footer, and encoding a `.megakv` file.
//!
//! The caller opens, locks, reads and writes the file. This is not part of the stable interface.

use std::ops::Range;

pub use crate::format::write_mega::{
    EncodedKvCache, FileWrite, KvEntry, MegaLayout, MetadataEntry, TypedValues, encode_kv_cache,
};
use crate::format::{HeaderBytes, Stop};
use crate::{Error, ErrorKind};

/// How much of a file is read before the parser asks for more. Most headers are shorter.
const FIRST_READ: u64 = 64 << 10;

/// Parses a `.mega` file of `size` bytes. `read` returns exactly the bytes of a range, and errors call the file
/// `label`.
pub fn read_layout<E: From<Error>>(
    label: &str,
    size: u64,
    mut read: impl FnMut(Range<u64>) -> Result<Vec<u8>, E>,
) -> Result<MegaLayout, E> {
    let mut file = HeaderBytes::new(size);
    file.head = read(0..size.min(FIRST_READ))?;
    if !file.head.starts_with(MegaLayout::MAGIC) {
        let message = format!("`{label}` is not a MEGA weight file");
        let hint = "name a `.mega` file; `convert_model` makes them";
        return Err(Error::new(ErrorKind::InvalidFormat, message, hint).into());
    }
    loop {
        match MegaLayout::parse(&file) {
            Ok(layout) => return Ok(layout),
            Err(Stop::NeedHead(len)) => file.head = read(0..len)?,
            Err(Stop::NeedTail(len)) => file.tail = read(size - len..size)?,
            Err(Stop::NeedPieces(_)) => unreachable!("a MEGA file has all its metadata at its ends"),
            Err(Stop::Refused(refusal)) => return Err(refusal.about(label).into()),
        }
    }
}

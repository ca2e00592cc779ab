//! Notes: small files beside an entry's data, each of which starts with the CRC of the rest.
//!
//! A note is only a shortcut. One that is damaged counts as missing.

use std::fs;
use std::path::{Path, PathBuf};

use crate::table::Crc;

/// The note with a byte for each block, which is 1 if the block's space is reserved. An entry has it unless all its
/// space is allocated.
pub(crate) const RESERVED: &str = "reserved";
/// The note that says where a replaced entry was linked: a line for each path below the `folders` area.
pub(crate) const LINKED: &str = "linked";

/// The path of the note `name` in an entry's `folder`.
pub(crate) fn path(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.note"))
}

/// What is stored for a note that says `bytes`.
pub(crate) fn encode(bytes: &[u8]) -> Vec<u8> {
    [&Crc::of(bytes).to_le_bytes(), bytes].concat()
}

/// The note `name` in an entry's `folder`, unless it is missing or damaged.
pub(crate) fn read(folder: &Path, name: &str) -> Option<Vec<u8>> {
    let stored = fs::read(path(folder, name)).ok()?;
    let (crc, bytes) = stored.split_first_chunk()?;
    (u32::from_le_bytes(*crc) == Crc::of(bytes)).then(|| bytes.to_vec())
}

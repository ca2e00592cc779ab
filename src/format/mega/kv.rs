//! Parses a `.megakv` sidecar: the tensors of an attention cache, each with its place in a sequence.
//!
//! What a record says beyond dtype and shape is returned in the metadata, under a key that the file does not have.

use serde_json::json;

use super::fields::{ChecksumField, ExtentFields, Preamble, invalid_tensor};
use crate::format::cursor::{Cursor, Metadata};
use crate::format::limits::CONTAINER;
use crate::format::tensor_info::{checked_info, dtype_named};
use crate::format::{Header, HeaderBytes, Parsed};

/// The added key. Its value maps each tensor's name to its place.
const PLACES: &str = "mega.kv.entries";
/// How many metadata values a place counts as: its key, and an object of five keys and five numbers.
const VALUES_IN_PLACE: u64 = 1 + CONTAINER + 10;

pub(in crate::format) fn parse(file: &HeaderBytes) -> Parsed<Header> {
    let mut cursor = Cursor::new(file);
    let Preamble { tensor_count, metadata } = Preamble::read(&mut cursor)?;
    let mut header = Header { metadata, ..Header::default() };
    let mut places = Metadata::new();
    for _ in 0..tensor_count {
        let name = cursor.str64()?;
        let place = json!({
            "layer": cursor.u32()?,
            "role": cursor.u32()?,
            "sequence": cursor.u64()?,
            "token_start": cursor.u64()?,
            "token_count": cursor.u64()?,
        });
        let shape = cursor.dimensions(&name)?;
        let dtype = dtype_named(&name, &cursor.str64()?)?;
        let info = checked_info(name, dtype, shape)?;
        let offset = cursor.u64()?;
        let size = cursor.u64()?;
        let stored_size = cursor.u64()?;
        let flags = cursor.u32()?;
        let codec = cursor.u32()?;
        let shuffle_width = cursor.u32()?;
        let reserved = cursor.u32()?;
        let checksum = ChecksumField::read(&mut cursor)?;

        if size != info.size {
            return Err(invalid_tensor(&info.name, "has a size that does not fit its shape and dtype"));
        }
        if reserved != 0 {
            return Err(invalid_tensor(&info.name, "has unknown fields"));
        }
        cursor.count_values(VALUES_IN_PLACE)?;
        places.insert(info.name.clone(), place);
        let fields = ExtentFields { offset, stored_size, flags, codec, shuffle_width, checksum };
        let extent = fields.extent(&info.name, 0..size)?;
        header.push(info, [extent]);
    }
    header.metadata.insert(PLACES.into(), places.into());
    header.len = cursor.at;
    let data_start = cursor.data_start(&header.metadata)?;
    header.finish(data_start..file.size)
}

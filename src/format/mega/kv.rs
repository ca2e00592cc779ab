//! The `.megakv` sidecar: tensors of an attention cache, each with its place in a sequence.

use serde_json::json;

use super::{Fields, begin, fault};
use crate::format::cursor::{Cursor, Metadata};
use crate::format::limits::CONTAINER;
use crate::format::{Header, HeaderBytes, Parsed, describe, dtype_named};

/// The metadata key that is added for what the records say beyond dtype and shape.
const ENTRIES: &str = "mega.kv.entries";
/// Each of those is a key, and an object of five keys and five numbers.
const VALUES_IN_ENTRY: u64 = 1 + CONTAINER + 10;

pub(in crate::format) fn parse(edges: &HeaderBytes) -> Parsed<Header> {
    let mut cursor = Cursor::new(edges);
    let (count, metadata) = begin(&mut cursor)?;
    let (mut header, mut entries) = (Header { metadata, ..Header::default() }, Metadata::new());
    for _ in 0..count {
        let (name, layer, role) = (cursor.str64()?, cursor.u32()?, cursor.u32()?);
        let (sequence, start, tokens) = (cursor.u64()?, cursor.u64()?, cursor.u64()?);
        let (shape, dtype) = (cursor.dimensions(&name)?, dtype_named(&name, &cursor.str64()?)?);
        let info = describe(name, dtype, shape)?;
        let (offset, size, stored_size) = (cursor.u64()?, cursor.u64()?, cursor.u64()?);
        let (flags, codec, shuffle_width, reserved) = (cursor.u32()?, cursor.u32()?, cursor.u32()?, cursor.u32()?);
        let checksum = (cursor.u32()?, cursor.array()?);
        if size != info.size {
            return Err(fault(&info.name, "has a size that does not fit its shape and dtype"));
        }
        if reserved != 0 {
            return Err(fault(&info.name, "has unknown fields"));
        }
        let entry =
            json!({"layer": layer, "role": role, "sequence": sequence, "token_start": start, "token_count": tokens});
        cursor.count_values(VALUES_IN_ENTRY)?;
        entries.insert(info.name.clone(), entry);
        let extent =
            Fields { offset, stored_size, flags, codec, shuffle_width, checksum }.extent(&info.name, 0..size)?;
        header.push(info, [extent]);
    }
    header.metadata.insert(ENTRIES.into(), entries.into());
    header.len = cursor.at;
    let data_start = cursor.data_start(&header.metadata)?;
    header.finish(data_start..edges.size)
}

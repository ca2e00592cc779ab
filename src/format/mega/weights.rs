//! Parses a `.mega` weight file: its metadata, its tensors' records and its tables, with the footer applied.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::Value;

use super::fields::{ChecksumField, ExtentFields, Preamble, invalid_tensor};
use super::footer;
use super::spec::{
    ALL_FIELDS, CHUNK_TABLE, CHUNKED, DIRECTORY_FORMAT, HAS_CHECKSUM, HAS_CODEC, HAS_FLAGS, HAS_SHUFFLE_WIDTH,
    HAS_STORAGE, HAS_STORED_SIZE, HINT_TABLES, PAYLOAD_CRC32, PAYLOAD_SHA256, TABLE_FORMAT, WHOLE,
};
use crate::TensorInfo;
use crate::format::cursor::{Cursor, Metadata, number};
use crate::format::tensor_info::{checked_info, dtype_named};
use crate::format::{Checksum, Codec, Extent, Header, HeaderBytes, Parsed, Stop, limits};

/// A tensor's record, with the extents that have been found for it so far.
struct Record {
    info: TensorInfo,
    is_chunked: bool,
    /// Applies to its chunks too, whose rows have no such field.
    shuffle_width: u32,
    extents: Vec<Extent>,
}

pub(in crate::format) fn parse(file: &HeaderBytes) -> Parsed<Header> {
    parse_with_payload(file).map(|(header, _)| header)
}

/// The header, and the payload's range: all between header and footer, which hashes and signatures cover.
pub(super) fn parse_with_payload(file: &HeaderBytes) -> Parsed<(Header, Range<u64>)> {
    let mut cursor = Cursor::new(file);
    let Preamble { tensor_count, mut metadata } = Preamble::read(&mut cursor)?;
    require(&metadata, DIRECTORY_FORMAT.0, DIRECTORY_FORMAT.1)?;
    let mut records = (0..tensor_count).map(|_| read_record(&mut cursor)).collect::<Parsed<Vec<_>>>()?;
    read_chunks(&mut cursor, row_count(&metadata, CHUNK_TABLE)?, &mut records)?;
    for (table, row_size) in HINT_TABLES {
        cursor.take(row_count(&metadata, table)?.saturating_mul(row_size))?;
    }

    let mut payload = cursor.data_start(&metadata)?..file.size;
    if let Some(footer) = footer::parse(file)? {
        metadata.extend(footer.metadata);
        payload.end = footer.payload_end;
    }
    if payload.start > payload.end {
        return Err(Stop::truncated(format_args!("at least {}", payload.start), payload.end));
    }

    let checksums = [
        payload_checksum(&metadata, PAYLOAD_SHA256, sha256_in)?,
        payload_checksum(&metadata, PAYLOAD_CRC32, crc32_in)?,
    ];
    let payload_checks = checksums.into_iter().flatten().map(|checksum| (payload.clone(), checksum)).collect();
    let mut header = Header { metadata, payload_checks, len: cursor.at, ..Header::default() };
    for record in records {
        header.push(record.info, record.extents);
    }
    Ok((header.finish(payload.clone())?, payload))
}

/// Refuses the file unless `key` has the text `value`.
fn require(metadata: &Metadata, key: &str, value: &str) -> Parsed<()> {
    if metadata.get(key).and_then(Value::as_str) != Some(value) {
        return Err(Stop::invalid(format_args!("its `{key}` is not `{value}`")));
    }
    Ok(())
}

/// How many rows `table` has: none, if the metadata does not count them.
fn row_count(metadata: &Metadata, table: &str) -> Parsed<u64> {
    let Some(count) = number(metadata, &format!("{table}.count"))? else { return Ok(0) };
    require(metadata, &format!("{table}.format"), TABLE_FORMAT)?;
    Ok(count)
}

fn read_record(cursor: &mut Cursor<'_>) -> Parsed<Record> {
    let name = cursor.str32()?;
    let mask = cursor.u32()?;
    // The file has the innermost dimension first.
    let mut shape = cursor.dimensions(&name)?;
    shape.reverse();
    let dtype = dtype_named(&name, &cursor.str32()?)?;
    let info = checked_info(name, dtype, shape)?;
    if mask & !ALL_FIELDS != 0 {
        return Err(invalid_tensor(&info.name, "has unknown fields"));
    }

    let has = |field: u32| mask & field != 0;
    let offset = cursor.u64()?;
    let storage = if has(HAS_STORAGE) { cursor.str32()? } else { WHOLE.into() };
    let fields = ExtentFields {
        offset,
        stored_size: if has(HAS_STORED_SIZE) { cursor.u64()? } else { info.size },
        flags: if has(HAS_FLAGS) { cursor.u32()? } else { 0 },
        codec: if has(HAS_CODEC) { cursor.u32()? } else { 0 },
        shuffle_width: if has(HAS_SHUFFLE_WIDTH) { cursor.u32()? } else { 0 },
        checksum: if has(HAS_CHECKSUM) { ChecksumField::read(cursor)? } else { ChecksumField::default() },
    };
    let extents = match storage.as_str() {
        WHOLE => vec![fields.extent(&info.name, 0..info.size)?],
        CHUNKED => Vec::new(),
        // The file's other tensors can still be read.
        unknown => {
            let stored = Extent::plain(offset, fields.stored_size);
            vec![Extent { size: info.size, codec: Codec::Unknown(unknown.into()), ..stored }]
        }
    };
    Ok(Record { info, is_chunked: storage == CHUNKED, shuffle_width: fields.shuffle_width, extents })
}

/// Reads `count` rows of the chunk table, and gives each chunked tensor its extents, in order.
fn read_chunks(cursor: &mut Cursor<'_>, count: u64, records: &mut [Record]) -> Parsed<()> {
    let mut seen = HashSet::new();
    for _ in 0..limits::CHUNKS.check(count)? {
        let tensor = cursor.u32()?;
        let chunk = cursor.u32()?;
        let start = cursor.u64()?;
        let size = cursor.u64()?;
        let offset = cursor.u64()?;
        let stored_size = cursor.u64()?;
        let codec = cursor.u32()?;
        let flags = cursor.u32()?;
        let checksum_kind = cursor.u32()?;
        let reserved = cursor.u32()?;
        let checksum = ChecksumField { kind: checksum_kind, bytes: cursor.array()? };

        let Some(record) = records.get_mut(tensor as usize).filter(|record| record.is_chunked) else {
            let what = format_args!("it has a chunk of tensor {tensor}, which is absent or not chunked");
            return Err(Stop::invalid(what));
        };
        let is_well_formed = size > 0 && stored_size > 0 && reserved == 0 && start.checked_add(size).is_some();
        if !is_well_formed || !seen.insert((tensor, chunk)) {
            return Err(invalid_tensor(&record.info.name, "has a chunk that is empty, repeated or malformed"));
        }
        let fields = ExtentFields { offset, stored_size, flags, codec, shuffle_width: record.shuffle_width, checksum };
        record.extents.push(fields.extent(&record.info.name, start..start + size)?);
    }

    for record in records.iter_mut().filter(|record| record.is_chunked) {
        record.extents.sort_by_key(|extent| extent.at);
        if !cover_exactly(&record.extents, record.info.size) {
            return Err(invalid_tensor(&record.info.name, "has chunks that do not cover it exactly once"));
        }
    }
    Ok(())
}

/// Whether `extents` decode to `size` bytes, back to back.
fn cover_exactly(extents: &[Extent], size: u64) -> bool {
    let mut end = 0;
    for extent in extents {
        if extent.at != end {
            return false;
        }
        end += extent.size;
    }
    end == size
}

/// The checksum that `decode` finds in the value of `key`, if the metadata has that key.
fn payload_checksum(
    metadata: &Metadata,
    key: &str,
    decode: fn(&Value) -> Option<Checksum>,
) -> Parsed<Option<Checksum>> {
    let Some(value) = metadata.get(key) else { return Ok(None) };
    match decode(value) {
        Some(checksum) => Ok(Some(checksum)),
        None => Err(Stop::invalid(format_args!("its `{key}` is not a checksum"))),
    }
}

fn sha256_in(value: &Value) -> Option<Checksum> {
    let bytes = hex::decode(value.as_str()?).ok()?;
    bytes.try_into().ok().map(Checksum::Sha256)
}

/// A CRC-32 is a number, or text in decimal or after `0x`.
fn crc32_in(value: &Value) -> Option<Checksum> {
    let number = match value.as_str() {
        None => value.as_u64()?,
        Some(text) => match text.to_ascii_lowercase().strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok()?,
            None => text.parse().ok()?,
        },
    };
    number.try_into().ok().map(Checksum::Crc32)
}

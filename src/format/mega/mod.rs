//! MEGA, version 1: typed metadata, a tensor directory, optional tables, the payload, and an optional footer.

mod footer;
pub(super) mod kv;
pub(crate) mod write;

use std::collections::HashSet;
use std::ops::Range;

use serde_json::Value;

use super::cursor::Kind::{self, *};
use super::cursor::{Cursor, Metadata, number};
use super::{Checksum, Codec, Extent, Header, HeaderBytes, Parsed, Stop, describe, dtype_named, limits};
use crate::TensorInfo;
use crate::base::ranges::length;

const KINDS: [Kind; 13] = [U8, I8, U16, I16, U32, I32, U64, I64, F32, F64, Bool, Text, Array];
pub(crate) const DIRECTORY_FORMAT: (&str, &str) = ("mega.tensor_info.format", "self_describing");
const WHOLE: &str = "raw_dense";
const CHUNKED: &str = "chunked_raw_dense";
const CHUNKS: &str = "mega.chunk_directory";
/// The tables that follow the chunks, by the prefix of their keys, with the size of a row. They are only hints.
const HINTS: [(&str, u64); 2] = [("mega.segment_directory", 72), ("mega.moe.expert_table", 32)];
pub(crate) const PAYLOAD_SHA256: &str = "mega.hash.payload.sha256";
const PAYLOAD_CRC32: &str = "mega.hash.payload.crc32";

/// The fields that describe stored bytes, in a tensor's record or a chunk's.
#[derive(Default)]
struct Fields {
    offset: u64,
    stored_size: u64,
    flags: u32,
    codec: u32,
    shuffle_width: u32,
    checksum: (u32, [u8; 32]),
}

impl Fields {
    /// The extent that yields `decoded` of `tensor`.
    fn extent(&self, tensor: &str, decoded: Range<u64>) -> Parsed<Extent> {
        let (size, width) = (length(&decoded), self.shuffle_width);
        let codec = match (self.flags & !2, self.codec) {
            (0, 0) => Codec::None,
            (1, 1) => Codec::Zstd,
            _ => return Err(fault(tensor, "has flags and a codec that are unknown or disagree")),
        };
        let shuffle = (self.flags & 2 != 0).then_some(width);
        if shuffle.is_some() && (width == 0 || !size.is_multiple_of(width.into())) {
            return Err(fault(tensor, "has a shuffle width that does not divide its size"));
        }
        let checksum = match self.checksum {
            (0, _) => None,
            (1, [a, b, c, d, ..]) => Some(Checksum::Crc32(u32::from_le_bytes([a, b, c, d]))),
            (2, hash) => Some(Checksum::Sha256(hash)),
            _ => return Err(fault(tensor, "has an unknown kind of checksum")),
        };
        let stored = Extent::plain(self.offset, self.stored_size);
        match (Extent { at: decoded.start, size, codec, shuffle, checksum, ..stored }) {
            extent if extent.is_possible() => Ok(extent),
            extent if extent.codec == Codec::None => {
                Err(fault(tensor, "has a stored size that does not fit its shape and dtype"))
            }
            _ => {
                Err(Stop::too_large(&format!("a tensor `{tensor}` of {size} bytes,"), "what its stored bytes can hold"))
            }
        }
    }
}

fn fault(tensor: &str, what: &str) -> Stop {
    Stop::invalid(format_args!("tensor `{tensor}` {what}"))
}

struct Record {
    info: TensorInfo,
    /// For a chunked tensor, the shuffle width of its chunks.
    chunked: Option<u32>,
    extents: Vec<Extent>,
}

/// Reads the magic, the version and the metadata. Returns the number of tensors too.
fn begin(cursor: &mut Cursor<'_>) -> Parsed<(u64, Metadata)> {
    let (_magic, version) = (cursor.u32()?, cursor.u32()?);
    if version != 1 {
        return Err(Stop::unsupported(
            format!("is version {version} of the MEGA format"),
            "this build reads version 1",
        ));
    }
    let (tensor_count, metadata_count) = (cursor.tensor_count()?, cursor.u64()?);
    Ok((tensor_count, cursor.metadata(&KINDS, metadata_count)?))
}

pub(super) fn parse(edges: &HeaderBytes) -> Parsed<Header> {
    let mut cursor = Cursor::new(edges);
    let (tensor_count, mut metadata) = begin(&mut cursor)?;
    expect(&metadata, DIRECTORY_FORMAT.0, DIRECTORY_FORMAT.1)?;
    let mut records = (0..tensor_count).map(|_| record(&mut cursor)).collect::<Parsed<Vec<_>>>()?;
    read_chunks(&mut cursor, rows(&metadata, CHUNKS)?, &mut records)?;
    for (prefix, row) in HINTS {
        cursor.take(rows(&metadata, prefix)?.saturating_mul(row))?;
    }
    let payload = cursor.data_start(&metadata)?..footer::apply(edges, &mut metadata)?;
    if payload.start > payload.end {
        return Err(Stop::truncated(format_args!("at least {}", payload.start), payload.end));
    }
    let payload_checks = payload_checksums(&metadata)?.map(|checksum| (payload.clone(), checksum)).collect();
    let mut header = Header { metadata, payload_checks, len: cursor.at, ..Header::default() };
    records.into_iter().for_each(|record| header.push(record.info, record.extents));
    header.finish(payload)
}

fn expect(metadata: &Metadata, key: &str, value: &str) -> Parsed<()> {
    let found = metadata.get(key).filter(|found| *found == value);
    found.map(drop).ok_or_else(|| Stop::invalid(format_args!("its `{key}` is not `{value}`")))
}

/// How many rows the table has whose keys start with `prefix`.
fn rows(metadata: &Metadata, prefix: &str) -> Parsed<u64> {
    let Some(count) = number(metadata, &format!("{prefix}.count"))? else { return Ok(0) };
    expect(metadata, &format!("{prefix}.format"), "v1").map(|()| count)
}

fn record(cursor: &mut Cursor<'_>) -> Parsed<Record> {
    let (name, mask) = (cursor.str32()?, cursor.u32()?);
    let mut shape = cursor.dimensions(&name)?;
    shape.reverse();
    let dtype = dtype_named(&name, &cursor.str32()?)?;
    let info = describe(name, dtype, shape)?;
    if mask >= 0x40 {
        return Err(fault(&info.name, "has unknown fields"));
    }
    let offset = cursor.u64()?;
    let storage = if mask & 0x01 != 0 { cursor.str32()? } else { WHOLE.into() };
    let stored_size = if mask & 0x02 != 0 { cursor.u64()? } else { info.size };
    let mut optional = |bit: u32| if mask & bit != 0 { cursor.u32() } else { Ok(0) };
    let (flags, codec, shuffle_width) = (optional(0x04)?, optional(0x08)?, optional(0x10)?);
    let checksum = if mask & 0x20 != 0 { (cursor.u32()?, cursor.array()?) } else { Default::default() };
    let fields = Fields { offset, stored_size, flags, codec, shuffle_width, checksum };
    let extents = match &*storage {
        WHOLE => vec![fields.extent(&info.name, 0..info.size)?],
        CHUNKED => Vec::new(),
        other => {
            vec![Extent { size: info.size, codec: Codec::Unknown(other.into()), ..Extent::plain(offset, stored_size) }]
        }
    };
    Ok(Record { info, chunked: (storage == CHUNKED).then_some(shuffle_width), extents })
}

fn read_chunks(cursor: &mut Cursor<'_>, count: u64, records: &mut [Record]) -> Parsed<()> {
    let mut ids = HashSet::new();
    for _ in 0..limits::CHUNKS.check(count)? {
        let (tensor, chunk, at, size) = (cursor.u32()?, cursor.u32()?, cursor.u64()?, cursor.u64()?);
        let (offset, stored_size, codec, flags) = (cursor.u64()?, cursor.u64()?, cursor.u32()?, cursor.u32()?);
        let (kind, reserved, bytes) = (cursor.u32()?, cursor.u32()?, cursor.array()?);
        let Some(Record { info, chunked: Some(width), extents }) = records.get_mut(tensor as usize) else {
            return Err(Stop::invalid(format_args!(
                "it has a chunk of tensor {tensor}, which is absent or not chunked"
            )));
        };
        let end = at.checked_add(size).filter(|_| size > 0 && stored_size > 0 && reserved == 0);
        let end = end.filter(|_| ids.insert((tensor, chunk)));
        let end = end.ok_or_else(|| fault(&info.name, "has a chunk that is empty, repeated or malformed"))?;
        let fields = Fields { offset, stored_size, flags, codec, shuffle_width: *width, checksum: (kind, bytes) };
        extents.push(fields.extent(&info.name, at..end)?);
    }
    for Record { info, extents, .. } in records.iter_mut().filter(|record| record.chunked.is_some()) {
        extents.sort_by_key(|extent| extent.at);
        if extents.iter().try_fold(0, |end, extent| (extent.at == end).then(|| end + extent.size)) != Some(info.size) {
            return Err(fault(&info.name, "has chunks that do not cover it exactly once"));
        }
    }
    Ok(())
}

fn payload_checksums(metadata: &Metadata) -> Parsed<impl Iterator<Item = Checksum> + use<>> {
    let read = |key: &str, parse: fn(&Value) -> Option<Checksum>| {
        let malformed = || Stop::invalid(format_args!("its `{key}` is not a checksum"));
        metadata.get(key).map(|value| parse(value).ok_or_else(malformed)).transpose()
    };
    let sha256 =
        read(PAYLOAD_SHA256, |value| hex::decode(value.as_str()?).ok()?.try_into().ok().map(Checksum::Sha256))?;
    let crc32 = read(PAYLOAD_CRC32, |value| {
        let of_text = |text: &str| match text.to_ascii_lowercase().strip_prefix("0x") {
            Some(digits) => u64::from_str_radix(digits, 16).ok(),
            None => text.parse().ok(),
        };
        value.as_u64().or_else(|| of_text(value.as_str()?))?.try_into().ok().map(Checksum::Crc32)
    })?;
    Ok(sha256.into_iter().chain(crc32))
}

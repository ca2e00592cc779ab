//! MEGA, version 1: typed metadata, a tensor directory, optional tables, the payload, and an optional footer.

use std::collections::HashSet;

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::{Checksum, Edges, Header, MAX_HEADER, MAX_RANK, Parsed, Stop, Stored, describe};
use crate::ErrorKind;

/// A one-byte value in the file takes far more in memory. The largest tokenizers need about a million.
const MAX_VALUES: u64 = 4_000_000;
const MAX_NESTING: u32 = 16;
const TRAILER: u64 = 68;
/// The optional tables, by the prefix of their keys, with the size of a row.
const TABLES: [(&str, u64); 3] =
    [("mega.chunk_directory", 88), ("mega.segment_directory", 72), ("mega.moe.expert_table", 32)];

type Metadata = Map<String, Value>;

/// Reads fields from the start of `edges`, asking for more as it runs out.
struct Cursor<'a> {
    edges: &'a Edges,
    at: u64,
    values: u64,
}

impl<'a> Cursor<'a> {
    fn new(edges: &'a Edges) -> Self {
        Self { edges, at: 0, values: 0 }
    }

    fn skip(&mut self, len: u64) -> Parsed<u64> {
        self.at = self.at.saturating_add(len);
        if self.at > MAX_HEADER {
            Err(Stop::too_large("a header", format_args!("{MAX_HEADER} bytes")))
        } else {
            Ok(self.at)
        }
    }

    fn take(&mut self, len: u64) -> Parsed<&'a [u8]> {
        let start = self.at as usize;
        match self.edges.first(self.skip(len)?) {
            Ok(bytes) => Ok(&bytes[start..]),
            // No field gives the header's length, so guess generously.
            Err(Stop::NeedHead(needed)) => Err(Stop::NeedHead((needed * 3).min(self.edges.size).min(MAX_HEADER))),
            Err(stop) => Err(stop),
        }
    }

    fn array<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        Ok(bytes)
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn text(&mut self, len: u64) -> Parsed<String> {
        str::from_utf8(self.take(len)?).map(Into::into).map_err(|_| Stop::invalid("it has text that is not UTF-8"))
    }

    fn str32(&mut self) -> Parsed<String> {
        self.u32().and_then(|len| self.text(len.into()))
    }

    fn str64(&mut self) -> Parsed<String> {
        self.u64().and_then(|len| self.text(len))
    }

    /// Checks a count of items before any is read.
    fn count(&mut self) -> Parsed<u64> {
        let count = self.u64()?;
        self.values = self.values.saturating_add(count);
        if self.values > MAX_VALUES {
            Err(Stop::too_large("a count of tensors and values", MAX_VALUES))
        } else {
            Ok(count)
        }
    }

    fn value(&mut self, kind: u32, depth: u32) -> Parsed<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => self.u64()?.into(),
            7 => i64::from_le_bytes(self.array()?).into(),
            8 => f32::from_le_bytes(self.array()?).into(),
            9 => f64::from_le_bytes(self.array()?).into(),
            10 => (self.array()? != [0]).into(),
            11 => self.str64()?.into(),
            12 if depth == MAX_NESTING => return Err(Stop::too_large("arrays nested", MAX_NESTING)),
            12 => {
                let (kind, count) = (self.u32()?, self.count()?);
                Value::Array((0..count).map(|_| self.value(kind, depth + 1)).collect::<Parsed<_>>()?)
            }
            _ => return Err(Stop::invalid(format_args!("it has the unknown metadata type {kind}"))),
        })
    }

    fn metadata(&mut self, count: u64) -> Parsed<Metadata> {
        let mut metadata = Metadata::new();
        for _ in 0..count {
            let (key, kind) = (self.str64()?, self.u32()?);
            if metadata.insert(key.clone(), self.value(kind, 0)?).is_some() {
                return Err(Stop::invalid(format_args!("the metadata key `{key}` appears twice")));
            }
        }
        Ok(metadata)
    }

    /// A tensor, with its range counted from the start of the payload.
    fn tensor(&mut self) -> Parsed<Stored> {
        let (name, mask, rank) = (self.str32()?, self.u32()?, self.u32()?);
        // `describe` refuses one dimension too many, so there is no need to read more.
        let mut shape = (0..rank.min(MAX_RANK as u32 + 1)).map(|_| self.u64()).collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        let dtype = if shape.len() > MAX_RANK { "U8".into() } else { self.str32()? };
        let info = describe(name, &dtype, shape)?;
        let fault = |what| Stop::invalid(format_args!("tensor `{}` {what}", info.name));
        if mask >= 0x40 {
            return Err(fault("has unknown fields"));
        }
        let offset = self.u64()?;
        let storage = if mask & 0x01 != 0 { self.str32()? } else { "raw_dense".into() };
        let stored_size = if mask & 0x02 != 0 { self.u64()? } else { info.size };
        let mut optional = |bit: u32| if mask & bit != 0 { self.u32() } else { Ok(0) };
        let (flags, codec, _shuffle_width) = (optional(0x04)?, optional(0x08)?, optional(0x10)?);
        let checksum = match if mask & 0x20 != 0 { (self.u32()?, self.array()?) } else { (0, [0; 32]) } {
            (0, _) => None,
            (1, [a, b, c, d, ..]) => Some(Checksum::Crc32(u32::from_le_bytes([a, b, c, d]))),
            (2, hash) => Some(Checksum::Sha256(hash)),
            _ => return Err(fault("has an unknown kind of checksum")),
        };
        let encoding = match (&*storage, flags, codec) {
            ("raw_dense", 0, 0) if stored_size == info.size => None,
            ("raw_dense", 0, 0) => return Err(fault("has a stored size that does not fit its shape and dtype")),
            ("raw_dense", 1, 1) => Some("zstd".into()),
            ("raw_dense", 2, 0) => Some("byte shuffle".into()),
            ("raw_dense", 3, 1) => Some("zstd with byte shuffle".into()),
            ("raw_dense", ..) => return Err(fault("has flags and a codec that are unknown or disagree")),
            _ => Some(storage),
        };
        let range = offset..offset.checked_add(stored_size).ok_or_else(|| fault("is impossibly large"))?;
        Ok(Stored { info, range, checksum, encoding })
    }
}

pub(super) fn parse(edges: &Edges) -> Parsed<Header> {
    let mut cursor = Cursor::new(edges);
    let (_magic, version) = (cursor.u32()?, cursor.u32()?);
    if version != 1 {
        let what = format!("is version {version} of the MEGA format");
        return Err(Stop::refused(ErrorKind::Unsupported, what, "this build reads version 1"));
    }
    let (tensor_count, metadata_count) = (cursor.count()?, cursor.count()?);
    let mut metadata = cursor.metadata(metadata_count)?;
    if metadata.get("mega.tensor_info.format").is_none_or(|format| format != "self_describing") {
        return Err(Stop::invalid("its `mega.tensor_info.format` is not `self_describing`"));
    }
    let mut tensors = (0..tensor_count).map(|_| cursor.tensor()).collect::<Parsed<Vec<_>>>()?;

    let number = |key: &str| {
        let not_a_number = || Stop::invalid(format_args!("its `{key}` is not a whole number"));
        metadata.get(key).map(|value| value.as_u64().ok_or_else(not_a_number)).transpose()
    };
    for (prefix, row) in TABLES {
        if let Some(count) = number(&format!("{prefix}.count"))? {
            if metadata.get(&format!("{prefix}.format")).is_none_or(|format| format != "v1") {
                return Err(Stop::invalid(format_args!("its `{prefix}.format` is not `v1`")));
            }
            cursor.skip(count.saturating_mul(row))?;
        }
    }
    let data_start = cursor.at.checked_next_multiple_of(number("general.alignment")?.unwrap_or(32));
    let data_start = data_start.ok_or_else(|| Stop::invalid("its `general.alignment` is zero or absurd"))?;
    let payload_end = apply_footer(edges, &mut metadata)?;
    place(&mut tensors, data_start, payload_end)?;
    let has_payload_hash = metadata.keys().any(|key| key.starts_with("mega.hash.payload."));
    Ok(Header { tensors, metadata, has_payload_hash, len: cursor.at })
}

/// Counts the tensors' ranges from the start of the file, and checks them.
fn place(tensors: &mut [Stored], data_start: u64, payload_end: u64) -> Parsed<()> {
    let needed = tensors.iter().map(|tensor| tensor.range.end).max().unwrap_or(0).saturating_add(data_start);
    if needed > payload_end {
        return Err(Stop::truncated(format_args!("at least {needed}"), payload_end));
    }
    for tensor in &mut *tensors {
        tensor.range = tensor.range.start + data_start..tensor.range.end + data_start;
    }
    let mut names = HashSet::new();
    if let Some(twice) = tensors.iter().find(|tensor| !names.insert(&tensor.info.name)) {
        return Err(Stop::invalid(format_args!("tensor `{}` appears twice", twice.info.name)));
    }
    // A chunked tensor's own range locates nothing.
    let located =
        |tensor: &&Stored| !tensor.range.is_empty() && tensor.encoding.as_deref() != Some("chunked_raw_dense");
    let mut by_offset: Vec<_> = tensors.iter().filter(located).collect();
    by_offset.sort_by_key(|tensor| tensor.range.start);
    match by_offset.array_windows().find(|[a, b]| a.range.end > b.range.start) {
        Some([a, b]) => Err(Stop::invalid(format_args!("tensors `{}` and `{}` overlap", a.info.name, b.info.name))),
        None => Ok(()),
    }
}

/// Adds the footer's entries, if there is one, to `metadata`. Returns where the payload ends.
fn apply_footer(edges: &Edges, metadata: &mut Metadata) -> Parsed<u64> {
    let whole = |bytes: &[u8]| Edges { size: bytes.len() as u64, head: bytes.into(), tail: Vec::new() };
    if edges.size < TRAILER || !edges.last(TRAILER)?.starts_with(b"MGTF") {
        return Ok(edges.size);
    }
    let trailer = whole(&edges.last(TRAILER)?[4..]);
    let mut cursor = Cursor::new(&trailer);
    let (generation, offset, len, payload_end) = (cursor.u64()?, cursor.u64()?, cursor.u64()?, cursor.u64()?);
    let in_bounds = payload_end <= offset && offset.saturating_add(len) <= edges.size - TRAILER;
    if [generation, len, payload_end].contains(&0) || !in_bounds {
        return Err(Stop::invalid("its footer is out of bounds"));
    }
    if edges.size - offset > MAX_HEADER {
        return Err(Stop::too_large("a footer", format_args!("{MAX_HEADER} bytes")));
    }
    let overlay = whole(&edges.last(edges.size - offset)?[..len as usize]);
    if Sha256::digest(&overlay.head)[..] != cursor.array::<32>()? {
        return Err(Stop::refused(ErrorKind::Corrupt, "has a footer that fails its SHA-256", "upload the file again"));
    }
    let mut cursor = Cursor::new(&overlay);
    let (magic, count) = (cursor.array()?, cursor.count()?);
    let entries = cursor.metadata(count)?;
    if &magic != b"MGTF" || cursor.at != len {
        return Err(Stop::invalid("its footer is malformed"));
    }
    let of_table =
        |key: &str| TABLES.iter().any(|(prefix, _)| matches!(key.strip_prefix(prefix), Some(".count" | ".format")));
    let is_structural =
        |key: &&String| of_table(key) || ["general.alignment", "mega.tensor_info.format"].contains(&&***key);
    if let Some(key) = entries.keys().find(is_structural) {
        return Err(Stop::invalid(format_args!("its footer replaces `{key}`")));
    }
    metadata.extend(entries);
    Ok(payload_end)
}

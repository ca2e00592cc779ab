//! safetensors: the header's length in eight bytes, the header in JSON, then the tensors back to back.
//!
//! The tensors must account for every byte after the header, with no gap and no overlap.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::de::{Error as _, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use super::cursor::little_endian;
use super::json::Metadata;
use super::limits::{MAX_HEADER, MAX_RANK, TENSORS, VALUES, check_header_len};
use super::tensor_info::{check_tensors, checked_info, dtype_named};
use super::{Extent, Header, HeaderBytes, Parsed, Stop, TensorInfo};
use crate::{Error, ErrorKind};

const METADATA_KEY: &str = "__metadata__";

/// What the header says of one tensor.
#[derive(Deserialize)]
struct Record<'a> {
    #[serde(borrow)]
    dtype: Cow<'a, str>,
    shape: Shape,
    /// Its start and its end, counted from the end of the header.
    data_offsets: (u64, u64),
}

/// A tensor's dimensions. If there are too many, only one more than the limit is kept, which is enough to refuse them.
#[derive(Default)]
struct Shape(Vec<u64>);

impl<'de> Deserialize<'de> for Shape {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Shape {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of dimensions")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut seq: A) -> Result<Self, A::Error> {
        while let Some(length) = seq.next_element()? {
            if self.0.len() <= MAX_RANK {
                self.0.push(length);
            }
        }
        Ok(self)
    }
}

/// The header as written. It has its own visitor, since parsing into a map would hide a repeated name.
#[derive(Default)]
struct Directory<'a> {
    records: Vec<(String, Record<'a>)>,
    metadata: Map<String, Value>,
}

impl<'de> Visitor<'de> for Directory<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let twice = |name: &str| A::Error::custom(format_args!("`{name}` appears twice"));
        let mut has_metadata = false;
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_KEY {
                if std::mem::replace(&mut has_metadata, true) {
                    return Err(twice(&name));
                }
                self.metadata = map.next_value::<Option<Metadata>>()?.unwrap_or_default().0;
            } else {
                self.records.push((name, map.next_value()?));
                TENSORS.check_in_json(self.records.len() as u64)?;
            }
        }
        let mut names = HashSet::with_capacity(self.records.len());
        if let Some((name, _)) = self.records.iter().find(|(name, _)| !names.insert(name)) {
            return Err(twice(name));
        }
        Ok(self)
    }
}

/// Whether `file` starts as safetensors does: with a length below 1 TiB, then with what can start a JSON object.
pub(super) fn has_plausible_start(file: &HeaderBytes) -> Parsed<bool> {
    let start = file.first(9)?;
    Ok(little_endian(&start[..8]) < 1 << 40 && matches!(start[8], b'{' | b' ' | b'\n' | b'\r' | b'\t'))
}

pub(super) fn parse(file: &HeaderBytes) -> Parsed<Header> {
    let len = little_endian(file.first(8)?);
    if len > MAX_HEADER {
        return Err(Stop::too_large(&format!("a header of {len} bytes,"), MAX_HEADER));
    }
    let data_start = 8 + len;
    let Directory { mut records, metadata } = parse_json(&file.first(data_start)?[8..])
        .map_err(|error| Stop::invalid(format_args!("in its header, {error}")))?;

    records.sort_by_key(|(_, record)| record.data_offsets);
    let mut header = Header { metadata, len, ..Header::default() };
    header.tensors.reserve_exact(records.len());
    header.extents.reserve_exact(records.len());
    let mut end = data_start;
    for (name, Record { dtype, shape, data_offsets: (from, to) }) in records {
        let dtype = dtype_named(&name, &dtype)?;
        let info = checked_info(name, dtype, shape.0)?;
        let invalid = |what| Stop::invalid(format_args!("tensor `{}` {what}", info.name));
        if from != end - data_start {
            return Err(invalid("does not start where the one before it ends"));
        }
        if to.checked_sub(from) != Some(info.size) {
            return Err(invalid("has offsets that do not fit its shape and dtype"));
        }
        end = end.checked_add(info.size).ok_or_else(|| invalid("is impossibly large"))?;
        header.push(info, [Extent::plain(from, to - from)]);
    }
    if end > file.size {
        return Err(Stop::truncated(end, file.size));
    }
    if end < file.size {
        return Err(Stop::invalid(format_args!("its header accounts for {end} bytes, and it has {}", file.size)));
    }
    header.finish(data_start..end)
}

fn parse_json(bytes: &[u8]) -> serde_json::Result<Directory<'_>> {
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let directory = json.deserialize_map(Directory::default())?;
    json.end()?;
    Ok(directory)
}

/// The bytes that come before the tensors, in a file that has `tensors` in this order. They are padded to a multiple of
/// 4 KiB, so that direct I/O can start at the first tensor.
pub(crate) fn write_header<'a>(
    tensors: impl Iterator<Item = &'a TensorInfo>,
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<u8>, Error> {
    let tensors: Vec<_> = tensors.collect();
    check_tensors(tensors.iter().copied())?;
    // Each entry is a key and a value.
    VALUES.check_to_write(2 * metadata.len() as u64)?;
    // The metadata goes in even if it is empty, so that no tensor can take its key.
    let mut header = Map::from_iter([(METADATA_KEY.into(), json!(metadata))]);
    let mut end = 0;
    for TensorInfo { name, dtype, shape, size } in tensors {
        if dtype.is_quantised() {
            let message = format!("tensor `{name}` is {dtype}, which safetensors cannot hold");
            return Err(Error::new(ErrorKind::Unsupported, message, "dequantise it first"));
        }
        let record = json!({"dtype": dtype.name(), "shape": shape, "data_offsets": [end, end + size]});
        if header.insert(name.clone(), record).is_some() {
            return Err(Error::argument(format!("the tensor name `{name}` is taken"), "give each tensor its own name"));
        }
        end += size;
    }
    if metadata.is_empty() {
        header.shift_remove(METADATA_KEY);
    }
    let mut json = Value::Object(header).to_string().into_bytes();
    json.resize((8 + json.len()).next_multiple_of(4096) - 8, b' ');
    check_header_len(json.len())?;
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

//! safetensors: a length, a JSON header, then tensors back to back.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use serde::de::{Error as _, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value, json};

use super::cursor::little_endian;
use super::json::Metadata;
use super::limits::{TENSORS, VALUES};
use super::{
    Extent, Header, HeaderBytes, MAX_HEADER, MAX_RANK, Parsed, Stop, check_header_len, check_tensors, describe,
    dtype_named,
};
use crate::{Error, ErrorKind, TensorInfo};

#[derive(Deserialize)]
struct Record {
    dtype: String,
    shape: Shape,
    data_offsets: (u64, u64),
}

/// Of a shape that is too long, only enough is kept to refuse it.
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

/// The header as written. A map type would hide a repeated name.
#[derive(Default)]
struct Directory {
    records: Vec<(String, Record)>,
    metadata: Map<String, Value>,
}

impl<'de> Visitor<'de> for Directory {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        let mut names = HashSet::new();
        while let Some(name) = map.next_key::<String>()? {
            if !names.insert(name.clone()) {
                return Err(A::Error::custom(format_args!("`{name}` appears twice")));
            }
            if name == "__metadata__" {
                self.metadata = map.next_value::<Option<Metadata>>()?.unwrap_or_default().0;
            } else {
                self.records.push((name, map.next_value()?));
                TENSORS.check_in_json(self.records.len() as u64)?;
            }
        }
        Ok(self)
    }
}

pub(super) fn parse(edges: &HeaderBytes) -> Parsed<Header> {
    let start = edges.first(9)?;
    let len = little_endian(&start[..8]);
    if !matches!(start[8], b'{' | b' ' | b'\n' | b'\r' | b'\t') || len >> 40 != 0 {
        let hint = "name a weight file, an index, or the folder that holds them";
        return Err(Stop::refused(ErrorKind::InvalidFormat, "is not a safetensors, MEGA, GGUF or PyTorch file", hint));
    }
    if len > MAX_HEADER {
        return Err(Stop::too_large(&format!("a header of {len} bytes,"), MAX_HEADER));
    }
    let data_start = 8 + len;
    let mut json = serde_json::Deserializer::from_slice(&edges.first(data_start)?[8..]);
    let directory = json.deserialize_map(Directory::default()).and_then(|directory| json.end().map(|()| directory));
    let Directory { mut records, metadata } =
        directory.map_err(|e| Stop::invalid(format_args!("in its header, {e}")))?;

    records.sort_by_key(|(_, record)| record.data_offsets);
    let (mut header, mut end) = (Header { metadata, len, ..Header::default() }, data_start);
    for (name, Record { dtype, shape, data_offsets: (from, to) }) in records {
        let dtype = dtype_named(&name, &dtype)?;
        let info = describe(name, dtype, shape.0)?;
        let fault = |what| Stop::invalid(format_args!("tensor `{}` {what}", info.name));
        if from != end - data_start {
            return Err(fault("does not start where the one before it ends"));
        }
        if to.checked_sub(from) != Some(info.size) {
            return Err(fault("has offsets that do not fit its shape and dtype"));
        }
        end = end.checked_add(info.size).ok_or_else(|| fault("is impossibly large"))?;
        header.push(info, [Extent::plain(from, to - from)]);
    }
    if end > edges.size {
        return Err(Stop::truncated(end, edges.size));
    }
    if end < edges.size {
        return Err(Stop::invalid(format_args!("its header accounts for {end} bytes, and it has {}", edges.size)));
    }
    header.finish(data_start..end)
}

/// The start of a file that has `tensors` in this order. It ends on 4 KiB, where direct I/O can start.
pub(crate) fn write_header<'a>(
    tensors: impl Iterator<Item = &'a TensorInfo>,
    metadata: &BTreeMap<String, String>,
) -> Result<Vec<u8>, Error> {
    let tensors: Vec<_> = tensors.collect();
    check_tensors(tensors.iter().copied())?;
    // Each entry is a key and a value.
    VALUES.check_to_write(2 * metadata.len() as u64)?;
    let (mut header, mut end) = (Map::from_iter([("__metadata__".into(), json!(metadata))]), 0);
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
    header.retain(|name, _| name != "__metadata__" || !metadata.is_empty());
    let mut json = Value::Object(header).to_string().into_bytes();
    json.resize((8 + json.len()).next_multiple_of(4096) - 8, b' ');
    check_header_len(json.len())?;
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

//! Writes the header. Its length depends on names, shapes and counts alone, so it can be written after the payload.

use serde_json::Value;

pub(crate) use super::DIRECTORY_FORMAT;
use super::footer::{TRAILER, is_structural};
use super::{CHUNKED, CHUNKS, KINDS, WHOLE};
use crate::base::ranges::length;
use crate::format::cursor::{Kind, Metadata};
use crate::format::{Checksum, Codec, Extent, check_header_len, check_tensors, limits};
use crate::{Dtype, Result, TensorInfo};

/// Zeros to put after the payload, so that its last bytes cannot be taken for a footer.
pub(crate) const PADDING: u64 = TRAILER;

pub(crate) fn can_hold(dtype: Dtype) -> bool {
    use Dtype::*;
    !dtype.is_quantised() && !matches!(dtype, F6E2M3 | F6E3M2 | F8E4M3Fnuz | F8E5M2Fnuz | C64)
}

/// All that comes before the payload. Extents count from its start; a tensor with several is chunked.
pub(crate) fn header(tensors: &[(&TensorInfo, &[Extent])], metadata: &Metadata, alignment: u64) -> Result<Vec<u8>> {
    let chunked = || (0u32..).zip(tensors).filter(|(_, (_, extents))| extents.len() > 1);
    let mut metadata = metadata.clone();
    metadata.retain(|key, _| !is_structural(key));
    metadata.insert("general.alignment".into(), alignment.into());
    metadata.insert(DIRECTORY_FORMAT.0.into(), DIRECTORY_FORMAT.1.into());
    if let count @ 1.. = chunked().map(|(_, (_, extents))| extents.len()).sum::<usize>() {
        limits::CHUNKS.check_to_write(count as u64)?;
        metadata.extend([(format!("{CHUNKS}.count"), count.into()), (format!("{CHUNKS}.format"), "v1".into())]);
    }
    check_tensors(tensors.iter().map(|(info, _)| *info))?;
    limits::VALUES.check_to_write(limits::count_values(&metadata))?;

    let mut out = Out(b"MEGA".into());
    out.u32(1).u64(tensors.len() as u64).u64(metadata.len() as u64);
    for (key, value) in &metadata {
        let kind = kind_of(&[value]);
        out.str64(key).kind(kind).value(kind, value);
    }
    for (info, extents) in tensors {
        out.str32(&info.name).u32(0x3f).u32(info.shape.len() as u32);
        info.shape.iter().rev().for_each(|len| _ = out.u64(*len));
        let (storage, extent) = if let [one] = extents { (WHOLE, one) } else { (CHUNKED, &Extent::default()) };
        let (compressed, (kind, checksum)) = (u32::from(extent.codec == Codec::Zstd), checksum(extent));
        out.str32(info.dtype.name()).u64(extent.range.start).str32(storage).u64(length(&extent.range));
        out.u32(compressed).u32(compressed).u32(0).u32(kind).bytes(&checksum);
    }
    for (tensor, (_, extents)) in chunked() {
        for (chunk, extent) in (0..).zip(*extents) {
            let (compressed, (kind, checksum)) = (u32::from(extent.codec == Codec::Zstd), checksum(extent));
            out.u32(tensor).u32(chunk).u64(extent.at).u64(extent.size);
            out.u64(extent.range.start).u64(length(&extent.range));
            out.u32(compressed).u32(compressed).u32(kind).u32(0).bytes(&checksum);
        }
    }
    check_header_len(out.0.len())?;
    out.0.resize(out.0.len().next_multiple_of(alignment as usize), 0);
    Ok(out.0)
}

fn checksum(extent: &Extent) -> (u32, [u8; 32]) {
    match extent.checksum {
        None => (0, [0; 32]),
        Some(Checksum::Crc32(crc)) => (1, std::array::from_fn(|at| crc.to_le_bytes().get(at).copied().unwrap_or(0))),
        Some(Checksum::Sha256(hash)) => (2, hash),
    }
}

/// The type that holds all of `values`. What none does is written as JSON text.
fn kind_of(values: &[&Value]) -> Kind {
    type Test = fn(&Value) -> bool;
    let fits: [(Kind, Test); 6] = [
        (Kind::U32, |value| value.as_u64().is_some_and(|number| number <= u32::MAX.into())),
        (Kind::U64, Value::is_u64),
        (Kind::I64, Value::is_i64),
        (Kind::F64, Value::is_number),
        (Kind::Bool, Value::is_boolean),
        (Kind::Array, Value::is_array),
    ];
    fits.iter().find(|(_, fits)| values.iter().all(|value| fits(value))).map_or(Kind::Text, |(kind, _)| *kind)
}

struct Out(Vec<u8>);

impl Out {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn u32(&mut self, number: u32) -> &mut Self {
        self.bytes(&number.to_le_bytes())
    }

    fn u64(&mut self, number: u64) -> &mut Self {
        self.bytes(&number.to_le_bytes())
    }

    fn str32(&mut self, text: &str) -> &mut Self {
        self.u32(text.len() as u32).bytes(text.as_bytes())
    }

    fn str64(&mut self, text: &str) -> &mut Self {
        self.u64(text.len() as u64).bytes(text.as_bytes())
    }

    fn kind(&mut self, kind: Kind) -> &mut Self {
        self.u32(KINDS.iter().take_while(|other| **other != kind).count() as u32)
    }

    fn value(&mut self, kind: Kind, value: &Value) -> &mut Self {
        match (kind, value) {
            (Kind::U32, _) => self.u32(value.as_u64().unwrap_or_default() as u32),
            (Kind::U64, _) => self.u64(value.as_u64().unwrap_or_default()),
            (Kind::I64, _) => self.u64(value.as_i64().unwrap_or_default().cast_unsigned()),
            (Kind::F64, _) => self.u64(value.as_f64().unwrap_or_default().to_bits()),
            (Kind::Bool, _) => self.bytes(&[u8::from(*value == true)]),
            (Kind::Array, Value::Array(items)) => {
                let kind = kind_of(&items.iter().collect::<Vec<_>>());
                items.iter().fold(self.kind(kind).u64(items.len() as u64), |out, item| out.value(kind, item))
            }
            (_, Value::String(text)) => self.str64(text),
            _ => self.str64(&value.to_string()),
        }
    }
}

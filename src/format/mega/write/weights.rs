//! Encodes the header of a `.mega` file.
//!
//! Every record has all optional fields. So the header's length depends on names, shapes and counts alone, and a
//! writer can leave room for it, write the payload, and then write the header with the checksums.

use super::encoder::{Encoder, MetadataEntry};
use crate::base::ranges::length;
use crate::format::cursor::Metadata;
use crate::format::limits::check_header_len;
use crate::format::mega::fields::ChecksumField;
use crate::format::mega::spec::{
    ALIGNMENT, ALL_FIELDS, CHUNK_TABLE, CHUNKED, COMPRESSED, DIRECTORY_FORMAT, NO_CODEC, SHUFFLED, TABLE_FORMAT,
    TRAILER_SIZE, WEIGHTS_MAGIC, WHOLE, ZSTD, is_structural,
};
use crate::format::tensor_info::check_tensors;
use crate::format::{Codec, Extent, limits};
use crate::{Dtype, Result, TensorInfo};

/// How many zeros to put after the payload, so that its last bytes cannot be taken for a footer.
pub(crate) const PADDING: u64 = TRAILER_SIZE;

/// Whether the format has `dtype`.
pub(crate) fn can_hold(dtype: Dtype) -> bool {
    use Dtype::*;
    !dtype.is_quantised() && !matches!(dtype, F6E2M3 | F6E3M2 | F8E4M3Fnuz | F8E5M2Fnuz | C64)
}

/// All that comes before the payload. Extents count from the payload's start, and a tensor with several is chunked.
///
/// Keys of `metadata` that describe the header's layout are replaced. Fails if a parser would refuse the header's size.
pub(crate) fn header(tensors: &[(&TensorInfo, &[Extent])], metadata: &Metadata, alignment: u64) -> Result<Vec<u8>> {
    let chunk_count: usize = tensors.iter().map(|(_, extents)| chunks_in(extents).len()).sum();
    let mut metadata = metadata.clone();
    metadata.retain(|key, _| !is_structural(key));
    metadata.insert(ALIGNMENT.into(), alignment.into());
    metadata.insert(DIRECTORY_FORMAT.0.into(), DIRECTORY_FORMAT.1.into());
    if chunk_count > 0 {
        limits::CHUNKS.check_to_write(chunk_count as u64)?;
        metadata.insert(format!("{CHUNK_TABLE}.count"), chunk_count.into());
        metadata.insert(format!("{CHUNK_TABLE}.format"), TABLE_FORMAT.into());
    }
    check_tensors(tensors.iter().map(|(info, _)| *info))?;
    limits::VALUES.check_to_write(limits::count_values(&metadata))?;

    let entries: Vec<_> = metadata.iter().map(|(key, value)| MetadataEntry::from_json(key, value).encode()).collect();
    let mut out = Encoder::default();
    out.preamble(WEIGHTS_MAGIC, tensors.len(), &entries);
    for (info, extents) in tensors {
        write_record(&mut out, info, extents);
    }
    for (tensor, (_, extents)) in (0..).zip(tensors) {
        for (chunk, extent) in (0..).zip(chunks_in(extents)) {
            write_chunk(&mut out, tensor, chunk, extent);
        }
    }

    let mut header = out.finish();
    check_header_len(header.len())?;
    header.resize(header.len().next_multiple_of(alignment as usize), 0);
    Ok(header)
}

/// Those of a tensor's extents that go into the chunk table: all or none.
fn chunks_in(extents: &[Extent]) -> &[Extent] {
    if extents.len() > 1 { extents } else { &[] }
}

fn write_record(out: &mut Encoder, info: &TensorInfo, extents: &[Extent]) {
    // A chunked tensor's own record describes no bytes.
    let (storage, extent) = match extents {
        [whole] => (WHOLE, whole),
        _ => (CHUNKED, &Extent::default()),
    };
    let (flags, codec) = flags_and_codec(extent);
    let shuffle_width = extents.iter().find_map(|extent| extent.shuffle).unwrap_or(0);
    let checksum = ChecksumField::of(extent.checksum);
    out.str32(&info.name).u32(ALL_FIELDS).dimensions(info.shape.iter().rev().copied()).str32(info.dtype.name());
    out.u64(extent.range.start).str32(storage).u64(length(&extent.range));
    out.u32(flags).u32(codec).u32(shuffle_width).u32(checksum.kind).bytes(&checksum.bytes);
}

fn write_chunk(out: &mut Encoder, tensor: u32, chunk: u32, extent: &Extent) {
    let (flags, codec) = flags_and_codec(extent);
    let reserved = 0;
    let checksum = ChecksumField::of(extent.checksum);
    out.u32(tensor).u32(chunk).u64(extent.at).u64(extent.size);
    out.u64(extent.range.start).u64(length(&extent.range));
    out.u32(codec).u32(flags).u32(checksum.kind).u32(reserved).bytes(&checksum.bytes);
}

fn flags_and_codec(extent: &Extent) -> (u32, u32) {
    let shuffled = if extent.shuffle.is_some() { SHUFFLED } else { 0 };
    if extent.codec == Codec::Zstd { (COMPRESSED | shuffled, ZSTD) } else { (shuffled, NO_CODEC) }
}

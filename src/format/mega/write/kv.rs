//! Encodes the header of a `.megakv` sidecar, and refuses one that the parser would.

use sha2::{Digest, Sha256};

use super::encoder::{Encoder, MetadataEntry, TypedValues, merge};
use crate::format::mega::fields::ChecksumField;
use crate::format::mega::footer::EncodedEntry;
use crate::format::mega::kv;
use crate::format::mega::spec::{ALIGNMENT, COMPRESSED, CRC32, KV_MAGIC, NO_CHECKSUM, SHA256};
use crate::format::tensor_info::checked_info;
use crate::format::{Checksum, HeaderBytes, Stop, crc32};
use crate::{Dtype, Error, ErrorKind, Result};

/// One tensor of a sidecar.
#[derive(Clone, Debug)]
pub struct KvEntry<'a> {
    /// Unique in the file.
    pub name: &'a str,
    /// The bytes as they are to be stored: if `flags` says so, compressed already.
    pub data: &'a [u8],
    /// Of the decoded tensor.
    pub dtype: Dtype,
    /// Of the decoded tensor, outermost dimension first.
    pub shape: &'a [u64],
    /// The model's layer that it belongs to.
    pub layer: u32,
    /// 1 for keys and 2 for values.
    pub role: u32,
    /// The sequence that it belongs to.
    pub sequence: u64,
    /// Its first token's position in the sequence.
    pub token_start: u64,
    /// How many tokens it covers.
    pub token_count: u64,
    /// The sum of 1 if `data` is compressed, and 2 if it is shuffled.
    pub flags: u32,
    /// 0 for none and 1 for zstd.
    pub codec: u32,
    /// The bytes in each of the elements that were shuffled.
    pub shuffle_width: u32,
    /// The checksum to write: 0 for none, 1 for CRC-32 and 2 for SHA-256.
    pub checksum_kind: u32,
    /// If given, what that checksum must come to.
    pub expected_checksum: Option<&'a [u8]>,
}

/// A sidecar without its entries' data. The file is `header`, and then each entry's data and its padding.
#[derive(Debug)]
pub struct EncodedKvCache {
    /// All that comes before the first entry's data.
    pub header: Vec<u8>,
    /// How many zeros follow each entry's data.
    pub paddings: Vec<usize>,
}

/// Encodes a sidecar whose entries start at multiples of `alignment`, which is not zero. Errors call the file `label`.
pub fn encode_kv_cache(
    label: &str,
    entries: &[KvEntry<'_>],
    metadata: &[MetadataEntry],
    alignment: u32,
) -> Result<EncodedKvCache> {
    let mut out = Encoder::default();
    out.preamble(KV_MAGIC, entries.len(), &with_defaults(metadata, alignment)?);
    let mut paddings = Vec::new();
    let mut payload_size = 0;
    for entry in entries {
        write_record(&mut out, label, entry, payload_size)?;
        let padded_size = entry.data.len().next_multiple_of(alignment as usize);
        paddings.push(padded_size - entry.data.len());
        payload_size += padded_size as u64;
    }
    let mut header = out.finish();
    header.resize(header.len().next_multiple_of(alignment as usize), 0);

    // The parser knows the rules for flags and codecs, and its own limits.
    let mut file = HeaderBytes::new(header.len() as u64 + payload_size);
    file.head = header;
    kv::parse(&file).map_err(|stop| blame_caller(stop, label))?;
    Ok(EncodedKvCache { header: file.head, paddings })
}

/// The keys that every sidecar has, with `metadata` applied.
fn with_defaults(metadata: &[MetadataEntry], alignment: u32) -> Result<Vec<EncodedEntry>> {
    let alignment = MetadataEntry::new(ALIGNMENT, TypedValues::U32(vec![alignment]));
    if metadata.iter().any(|entry| entry.key == ALIGNMENT && *entry != alignment) {
        return Err(Error::argument("`general.alignment` differs from `alignment`", "leave it out of `metadata`"));
    }
    let text = |key: &str, value: &str| MetadataEntry::from_json(key, &value.into());
    let defaults = [alignment, text("mega.artifact.kind", "kvcache"), text("megakv.format", "v1")];
    Ok(merge(defaults.iter().map(MetadataEntry::encode).collect(), metadata))
}

/// Writes the record of an `entry` whose data lies at `offset` in the payload.
fn write_record(out: &mut Encoder, label: &str, entry: &KvEntry<'_>, offset: u64) -> Result<()> {
    let KvEntry { name, dtype, shape, .. } = *entry;
    let size = checked_info(name.into(), dtype, shape.into()).map_err(|stop| blame_caller(stop, label))?.size;
    let stored_size = entry.data.len() as u64;
    if entry.flags & COMPRESSED == 0 && stored_size != size {
        let message =
            format!("entry '{name}' has {stored_size} bytes, and {dtype} of the shape {shape:?} takes {size}");
        return Err(Error::argument(message, "check `shape` and `logical_dtype`"));
    }
    let checksum = checksum_of(entry)?;
    let reserved = 0;

    out.str64(name).u32(entry.layer).u32(entry.role).u64(entry.sequence).u64(entry.token_start).u64(entry.token_count);
    out.dimensions(shape.iter().copied()).str64(dtype.name()).u64(offset).u64(size).u64(stored_size);
    out.u32(entry.flags).u32(entry.codec).u32(entry.shuffle_width).u32(reserved);
    out.u32(checksum.kind).bytes(&checksum.bytes);
    Ok(())
}

fn checksum_of(entry: &KvEntry<'_>) -> Result<ChecksumField> {
    let checksum = match entry.checksum_kind {
        NO_CHECKSUM => None,
        CRC32 => {
            let mut crc = crc32();
            crc.update(entry.data);
            Some(Checksum::Crc32(crc.finalize() as u32))
        }
        SHA256 => Some(Checksum::Sha256(Sha256::digest(entry.data).into())),
        other => {
            let message = format!("`checksum_type` cannot be {other}");
            return Err(Error::argument(message, "use 0 (none), 1 (CRC-32) or 2 (SHA-256)"));
        }
    };
    let field = ChecksumField::of(checksum);
    if let Some(expected) = entry.expected_checksum {
        // The zeros that pad it to the field's size may be left out.
        let padding = field.bytes.strip_prefix(expected);
        if !padding.is_some_and(|padding| padding.iter().all(|byte| *byte == 0)) {
            let message = format!("entry '{}' does not match its `checksum`", entry.name);
            return Err(Error::argument(message, "leave `checksum` out"));
        }
    }
    Ok(field)
}

/// The parser's objection to a header that is all there, as an error in the arguments that it was made from.
fn blame_caller(stop: Stop, label: &str) -> Error {
    let Stop::Refused(refusal) = stop else { unreachable!("the parser has the whole header") };
    let error = refusal.about(label);
    if error.kind() == ErrorKind::InvalidFormat {
        Error::argument(error.to_string(), "correct the entries or the metadata")
    } else {
        error
    }
}

//! The magic numbers, codes and metadata keys that the parsers and the writers share.

use crate::format::cursor::Kind::{self, *};

pub(super) const WEIGHTS_MAGIC: &[u8; 4] = b"MEGA";
pub(super) const KV_MAGIC: &[u8; 4] = b"MGKV";
/// Starts both parts of a footer.
pub(super) const FOOTER_MAGIC: &[u8; 4] = b"MGTF";
pub(super) const VERSION: u32 = 1;

/// The size of a footer's trailer: the magic, four `u64` and a SHA-256.
pub(super) const TRAILER_SIZE: u64 = 68;

/// The types of metadata values. A type's code is its position here.
pub(super) const KINDS: [Kind; 13] = [U8, I8, U16, I16, U32, I32, U64, I64, F32, F64, Bool, Text, Array];

// The bits of the mask that says which optional fields a tensor's record has, in the order of the fields.
pub(super) const HAS_STORAGE: u32 = 0x01;
pub(super) const HAS_STORED_SIZE: u32 = 0x02;
pub(super) const HAS_FLAGS: u32 = 0x04;
pub(super) const HAS_CODEC: u32 = 0x08;
pub(super) const HAS_SHUFFLE_WIDTH: u32 = 0x10;
pub(super) const HAS_CHECKSUM: u32 = 0x20;
pub(super) const ALL_FIELDS: u32 = 0x3f;

// The flags of a tensor or a chunk.
pub(super) const COMPRESSED: u32 = 1;
pub(super) const SHUFFLED: u32 = 2;

pub(super) const NO_CODEC: u32 = 0;
pub(super) const ZSTD: u32 = 1;

pub(super) const NO_CHECKSUM: u32 = 0;
pub(super) const CRC32: u32 = 1;
pub(super) const SHA256: u32 = 2;

// The storage formats: a tensor is one range of the payload, or several that the chunk table lists.
pub(super) const WHOLE: &str = "raw_dense";
pub(super) const CHUNKED: &str = "chunked_raw_dense";

/// The key of the number that the payload's offset is a multiple of.
pub(super) const ALIGNMENT: &str = "general.alignment";
/// The key that names the layout of the tensors' records, and the only value that is known.
pub(crate) const DIRECTORY_FORMAT: (&str, &str) = ("mega.tensor_info.format", "self_describing");
/// The key of the payload's SHA-256, in hexadecimal.
pub(crate) const PAYLOAD_SHA256: &str = "mega.hash.payload.sha256";
pub(super) const PAYLOAD_CRC32: &str = "mega.hash.payload.crc32";

/// The name of the chunk table. A file that has a table has the keys `NAME.count` and `NAME.format`.
pub(super) const CHUNK_TABLE: &str = "mega.chunk_directory";
pub(super) const TABLE_FORMAT: &str = "v1";
/// The tables after the chunk table, each with the size of a row. They are only hints, so the parser skips them.
pub(super) const HINT_TABLES: [(&str, u64); 2] = [("mega.segment_directory", 72), ("mega.moe.expert_table", 32)];

/// Whether `key` says how the header is laid out. Only the header's own writer may set such a key.
pub(super) fn is_structural(key: &str) -> bool {
    let mut tables = HINT_TABLES.iter().map(|(table, _)| *table).chain([CHUNK_TABLE]);
    let describes_table = tables.any(|table| matches!(key.strip_prefix(table), Some(".count" | ".format")));
    describes_table || key == ALIGNMENT || key == DIRECTORY_FORMAT.0
}

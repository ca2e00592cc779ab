//! How much a file may describe, in every format.
//!
//! What takes a few bytes in a header takes a hundred or more in memory, so a limit on the header's size is not enough.
//! Parsers count what they read, and stop at a limit before they have allocated for the rest. Writers check the same
//! limits, so that mega never writes a file that it would refuse.

use serde_json::{Map, Value};

use super::{Parsed, Stop};
use crate::Error;

/// The most bytes in a header, a footer, an index or a pickle. It is the safetensors library's limit too.
pub(super) const MAX_HEADER: u64 = 100_000_000;
/// The most dimensions that one tensor may have.
pub(super) const MAX_RANK: usize = 32;

/// The most of one kind of thing that a file may have.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    /// What messages call the things.
    what: &'static str,
    most: u64,
}

/// Tensors in a weight file or an index. Quantised mixtures of experts have about 200,000.
pub(super) const TENSORS: Limit = Limit { what: "tensors", most: 500_000 };
/// The ranks of all tensors, added up.
pub(super) const DIMENSIONS: Limit = Limit { what: "dimensions", most: 4 * TENSORS.most };
/// Chunks of tensors in a MEGA file.
pub(super) const CHUNKS: Limit = Limit { what: "chunks", most: 1_000_000 };
/// Shards in an index. It equals the most files that a push takes.
pub(super) const SHARDS: Limit = Limit { what: "shards", most: 20_000 };
/// Keys and values in metadata. A vocabulary of 262,144 tokens, each with a score, a type and two merges, has 1.3
/// million.
pub(super) const VALUES: Limit = Limit { what: "metadata values", most: 2_000_000 };
pub(super) const ZIP_ENTRIES: Limit = Limit { what: "ZIP entries", most: TENSORS.most };
/// Objects in the pickles of a PyTorch file. `torch.save` writes about 25 for each tensor.
pub(super) const PICKLED: Limit = Limit { what: "pickled objects", most: 8_000_000 };

/// How many [`VALUES`] an array or an object counts as, apart from what it holds, since it reserves space for that
/// many. Each key of an object counts as one more.
pub(super) const CONTAINER: u64 = 4;

impl Limit {
    /// Returns `count`, or refuses the file if that is past the limit.
    pub fn check(self, count: u64) -> Parsed<u64> {
        if count > self.most { Err(Stop::too_large(self.what, self.most)) } else { Ok(count) }
    }

    /// For serde visitors: fails if `count` is past the limit.
    pub fn check_in_json<E: serde::de::Error>(self, count: u64) -> Result<(), E> {
        if count > self.most {
            return Err(E::custom(format_args!("it has {} past the limit of {}", self.what, self.most)));
        }
        Ok(())
    }

    /// For writers: fails if `count` is past the limit.
    pub fn check_to_write(self, count: u64) -> Result<(), Error> {
        if count > self.most {
            let message = format!("the file would have {} past the limit of {}", self.what, self.most);
            return Err(Error::argument(message, "put less into each file"));
        }
        Ok(())
    }
}

/// Refuses the file if it gives `tensor` more than [`MAX_RANK`] dimensions.
pub(super) fn check_rank(tensor: &str, rank: usize) -> Parsed<()> {
    if rank > MAX_RANK {
        return Err(Stop::too_large(&format!("a tensor `{tensor}` of rank"), MAX_RANK));
    }
    Ok(())
}

/// For writers: fails if a header of `len` bytes is past [`MAX_HEADER`].
pub(super) fn check_header_len(len: usize) -> Result<(), Error> {
    if len as u64 > MAX_HEADER {
        let message = format!("the header would be past the limit of {MAX_HEADER} bytes");
        return Err(Error::argument(message, "write more, smaller files"));
    }
    Ok(())
}

/// The most memory that the tensors in a file of `file_size` bytes may take. Without this limit, a small file could ask
/// for any amount, by compression or by many views of one storage.
pub(crate) fn max_decoded_size(file_size: u64) -> u64 {
    file_size.saturating_mul(256).saturating_add(2 << 30)
}

/// How many [`VALUES`] a parser counts in `metadata`.
pub(super) fn count_values(metadata: &Map<String, Value>) -> u64 {
    fn count(value: &Value) -> u64 {
        match value {
            Value::Array(items) => CONTAINER + items.iter().map(count).sum::<u64>(),
            Value::Object(entries) => CONTAINER + count_values(entries),
            _ => 1,
        }
    }
    metadata.values().map(|value| 1 + count(value)).sum()
}

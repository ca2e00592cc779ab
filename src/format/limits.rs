//! How much a file may describe, in every format.
//!
//! What takes a few bytes in a header takes a hundred or more in memory, so a limit on the header's size is not enough.
//! Parsers count what they read, and stop at a limit before they have allocated for the rest.

use serde_json::{Map, Value};

use super::{Parsed, Stop};
use crate::Error;

/// The most of one kind of thing in a file.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    what: &'static str,
    most: u64,
}

/// In a weight file or an index. Quantised mixtures of experts have about 200,000.
pub(super) const TENSORS: Limit = Limit { what: "tensors", most: 500_000 };
/// The ranks of all tensors, added up.
pub(super) const DIMENSIONS: Limit = Limit { what: "dimensions", most: 4 * TENSORS.most };
pub(super) const CHUNKS: Limit = Limit { what: "chunks", most: 1_000_000 };
/// In an index. It is as many files as a push takes.
pub(super) const SHARDS: Limit = Limit { what: "shards", most: 20_000 };
/// A vocabulary of 262,144 tokens, each with a score, a type and two merges, has 1.3 million.
pub(super) const VALUES: Limit = Limit { what: "metadata values", most: 2_000_000 };
pub(super) const ZIP_ENTRIES: Limit = Limit { what: "ZIP entries", most: TENSORS.most };
/// `torch.save` takes about 25 for each tensor.
pub(super) const PICKLED: Limit = Limit { what: "pickled objects", most: 8_000_000 };

/// How many [`VALUES`] an array or an object counts as, beside what it holds: it reserves room for that many. Each key
/// of an object counts as one more.
pub(super) const CONTAINER: u64 = 4;

impl Limit {
    /// Returns `count`, unless it is too high.
    pub fn check(self, count: u64) -> Parsed<u64> {
        if count > self.most { Err(Stop::too_large(self.what, self.most)) } else { Ok(count) }
    }

    /// Like [`Limit::check`], with the error of a JSON parser.
    pub fn check_in_json<E: serde::de::Error>(self, count: u64) -> Result<(), E> {
        if count > self.most {
            return Err(E::custom(format_args!("it has {} past the limit of {}", self.what, self.most)));
        }
        Ok(())
    }

    /// Refuses to write what could not be read.
    pub fn check_to_write(self, count: u64) -> Result<(), Error> {
        if count > self.most {
            let message = format!("the file would have {} past the limit of {}", self.what, self.most);
            return Err(Error::argument(message, "put less into each file"));
        }
        Ok(())
    }
}

/// How many [`VALUES`] a reader counts in `metadata`.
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

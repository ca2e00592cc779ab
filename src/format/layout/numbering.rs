//! The names of numbered shards, such as `model-00001-of-00003.safetensors`.

use std::ops::Range;

use super::names::{is_gguf, is_number, without_suffix};

/// The most parts that are listed for a split GGUF file, whatever count its name has.
const MAX_GGUF_PARTS: usize = 10_000;

/// The parts of a name of the form `{before}-{number}-of-{count}{after}`. The digits are kept as they are written.
#[derive(Clone, Copy)]
pub(super) struct Numbering<'a> {
    before: &'a str,
    number: &'a str,
    pub count: &'a str,
    /// It is empty, or starts with a dot.
    after: &'a str,
}

impl<'a> Numbering<'a> {
    /// `None` if `name` is not numbered.
    pub fn of(name: &'a str) -> Option<Self> {
        let (start, end) = name.rsplit_once("-of-")?;
        let (before, number) = start.rsplit_once('-')?;
        let (count, after) = end.split_at(end.find('.').unwrap_or(end.len()));
        let is_numbered = is_number(number) && is_number(count) && !is_share_of_a_rank(before);
        is_numbered.then_some(Self { before, number, count, after })
    }

    pub fn number(self) -> u32 {
        self.number.parse().unwrap_or_default()
    }

    /// The name without its numbers, which is the same for all shards of a set.
    pub fn unnumbered(self) -> String {
        [self.before, self.after].concat()
    }

    /// The numbers that a complete set must have, if this is the lowest shard that is known.
    ///
    /// A set counts from one unless this is shard zero. One that counts from zero ends either at its count or just
    /// below it, so the shard with the count's own number is not required.
    pub fn expected_numbers(self) -> Range<u32> {
        let first = self.number().min(1);
        first..first + self.count.parse::<u32>().unwrap_or_default()
    }

    /// The name of the shard with another `number` in the same set.
    pub fn name_of(self, number: u32) -> String {
        format!("{}-{number:0width$}-of-{}{}", self.before, self.count, self.after, width = self.number.len())
    }
}

/// Whether a name that starts so is from PyTorch's sharded safetensors, such as `shard-00002-model-00001-of-00003`. A
/// rank writes only the parts that it has tensors of, so its files need not be a complete set.
fn is_share_of_a_rank(before_numbers: &str) -> bool {
    before_numbers.strip_prefix("shard-").and_then(|rest| rest.strip_suffix("-model")).is_some_and(is_number)
}

/// The names of all parts of the split GGUF file that `name` is a part of, or else `name` alone.
pub(crate) fn gguf_parts(name: &str) -> Vec<String> {
    if is_gguf(name)
        && let Some(numbering) = Numbering::of(name)
    {
        let numbers = numbering.expected_numbers().take(MAX_GGUF_PARTS);
        let parts: Vec<_> = numbers.map(|number| numbering.name_of(number)).collect();
        if parts.iter().any(|part| part == name) {
            return parts;
        }
    }
    vec![name.into()]
}

/// Guesses which of `names` the index called `index` lists, without reading it: the numbered shards with its stem and
/// format. The result is empty unless they are one complete set.
pub(crate) fn likely_shards(index: &str, names: &[&str]) -> Vec<String> {
    let (stem, extension) =
        without_suffix(index, ".index.json").and_then(|name| name.rsplit_once('.')).unwrap_or_default();
    let shards: Vec<_> = names
        .iter()
        .filter_map(|name| Some((Numbering::of(name)?, *name)))
        .filter(|(numbering, _)| numbering.before == stem && numbering.after.strip_prefix('.') == Some(extension))
        .collect();
    let is_complete = shards.iter().all(|(numbering, _)| numbering.count.parse() == Ok(shards.len()));
    if !is_complete {
        return Vec::new();
    }
    shards.into_iter().map(|(_, name)| name.into()).collect()
}

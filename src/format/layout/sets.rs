//! Groups the names in a folder into sets of weights, each of which could be loaded as a model.

use std::collections::{BTreeMap, BTreeSet};

use super::kinds::holds_weights;
use super::names::{is_gguf, without_extension, without_suffix};
use super::numbering::Numbering;
use super::variants::{PRECISIONS, has_quantisation};
use crate::format::registry::{FORMAT_NAMES, FormatNames};

/// The most absent shards that are named for one set. That is enough for a message, whatever count the names claim.
const MAX_ABSENT_SHARDS: usize = 8;

/// One set of weights: an index, a single file, the shards of one numbering, or a subfolder of GGUF files.
pub(super) struct WeightSet<'a> {
    /// Its name without the extension and the numbers. A variant comes last, wherever the name has it.
    pub stem: String,
    pub is_index: bool,
    /// Whether its files have names like `-00001-of-00003`.
    pub is_numbered: bool,
    /// Those of its names that the folder has. There is at least one, and only a numbered set has more.
    found: Vec<&'a str>,
}

impl<'a> WeightSet<'a> {
    /// The name that stands for the set: that of its index, its subfolder, or its first file.
    pub fn name(&self) -> &'a str {
        self.found[0]
    }

    pub fn extension(&self) -> Option<&'a str> {
        self.name().rsplit_once('.').map(|(_, extension)| extension)
    }

    /// The names that were found, then those of the first few shards that are absent.
    pub fn all_names(&self) -> Vec<String> {
        self.found.iter().map(|name| name.to_string()).chain(self.absent_shards()).collect()
    }

    /// The names of the first few shards that the numbering implies and the folder lacks.
    fn absent_shards(&self) -> Vec<String> {
        let numberings: Vec<_> = self.found.iter().filter_map(|name| Numbering::of(name)).collect();
        let present: BTreeSet<_> = numberings.iter().map(|numbering| numbering.number()).collect();
        match numberings.iter().min_by_key(|numbering| numbering.number()) {
            Some(lowest) if self.is_numbered => {
                let absent = lowest.expected_numbers().filter(|number| !present.contains(number));
                absent.take(MAX_ABSENT_SHARDS).map(|number| lowest.name_of(number)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Whether no numbered shard is absent.
    pub fn is_complete(&self) -> bool {
        self.absent_shards().is_empty()
    }

    pub fn is_single_file(&self) -> bool {
        !self.is_index && !self.is_numbered && !self.is_subfolder()
    }

    pub fn is_subfolder(&self) -> bool {
        self.name().ends_with('/')
    }

    pub fn is_gguf(&self) -> bool {
        is_gguf(self.name())
    }

    /// If the stem ends in a precision, the rest of it and that precision: `("model", "fp16")` for `model.fp16`.
    pub fn split_precision(&self) -> Option<(&str, &str)> {
        self.stem.rsplit_once('.').filter(|(_, end)| PRECISIONS.contains(end))
    }
}

/// What the names of one set have in common. The order of the fields is the order in which sets are sorted.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SetKey<'a> {
    stem: String,
    is_index: bool,
    /// For a numbered set, its count as it is written.
    count: Option<&'a str>,
    /// For any other set, its whole name. So two files that differ only in their extensions are two sets.
    name: Option<&'a str>,
}

impl<'a> SetKey<'a> {
    /// The key of the set that `name` belongs to, if it is named like weights in `format`.
    fn of(format: &FormatNames, name: &'a str) -> Option<Self> {
        if let Some(stem) = index_stem(format, name) {
            return Some(Self { stem, is_index: true, count: None, name: Some(name) });
        }
        let stem = without_extension(name, format.extensions).or_else(|| quantisation_subfolder(format, name))?;
        Some(match Numbering::of(stem) {
            Some(numbering) => Self::numbered(numbering),
            None => Self { stem: stem.into(), is_index: false, count: None, name: Some(name) },
        })
    }

    fn numbered(numbering: Numbering<'a>) -> Self {
        Self { stem: numbering.unnumbered(), is_index: false, count: Some(numbering.count), name: None }
    }
}

/// The stem of `name`, if it is an index in `format`. A variant may come before the format's word, after it, or after
/// `index`: `model.fp16` is the stem of `model.safetensors.index.fp16.json` and of the other two spellings.
fn index_stem(format: &FormatNames, name: &str) -> Option<String> {
    let (before_index, after_index) = without_suffix(name, ".json")?.rsplit_once(".index")?;
    let (base, after_format) = before_index.rsplit_once(&format!(".{}", format.index?))?;
    let is_empty_or_a_word = |text: &str| text.is_empty() || text.starts_with('.');
    (is_empty_or_a_word(after_format) && is_empty_or_a_word(after_index))
        .then(|| [base, after_format, after_index].concat())
}

/// `name` without its slash, if `format` is GGUF and `name` is a subfolder that is named after a quantisation.
fn quantisation_subfolder<'a>(format: &FormatNames, name: &'a str) -> Option<&'a str> {
    name.strip_suffix('/').filter(|folder| format.extensions == ["gguf"] && has_quantisation(folder))
}

/// The sets of those `names` that `key_of` has a key for, sorted by that key.
fn group<'a>(names: &[&'a str], key_of: impl Fn(&'a str) -> Option<SetKey<'a>>) -> Vec<WeightSet<'a>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &name in names {
        if let Some(key) = key_of(name) {
            groups.entry(key).or_default().push(name);
        }
    }
    let mut sets = Vec::new();
    for (key, found) in groups {
        sets.push(WeightSet { stem: key.stem, is_index: key.is_index, is_numbered: key.count.is_some(), found });
    }
    sets
}

/// The sets in `format` among `names`, sorted by stem.
pub(super) fn sets_in<'a>(format: &FormatNames, names: &[&'a str]) -> Vec<WeightSet<'a>> {
    group(names, |name| SetKey::of(format, name))
}

/// The numbered sets among `names`, in any format, even one that mega cannot load. Their stems keep the extension.
fn numbered_sets<'a>(names: &[&'a str]) -> Vec<WeightSet<'a>> {
    group(names, |name| if holds_weights(name) { Numbering::of(name).map(SetKey::numbered) } else { None })
}

/// How strongly the format of the weight file or index `name` is preferred. The lowest number wins.
pub(crate) fn format_preference(name: &str) -> Option<usize> {
    FORMAT_NAMES.iter().position(|format| SetKey::of(format, name).is_some())
}

/// The first file of a complete numbered set among `names`, if there is such a set.
pub(crate) fn first_of_whole_set<'a>(names: &[&'a str]) -> Option<&'a str> {
    numbered_sets(names).iter().find(|set| set.is_complete()).map(WeightSet::name)
}

/// The first few shards that are absent, if all weights among `names`, in whatever format, are of one numbered set.
pub(crate) fn missing_parts(names: &[&str]) -> Vec<String> {
    let weight_files = names.iter().filter(|name| holds_weights(name)).count();
    match &numbered_sets(names)[..] {
        [set] if set.found.len() == weight_files => set.absent_shards(),
        _ => Vec::new(),
    }
}

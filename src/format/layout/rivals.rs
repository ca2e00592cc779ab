//! A single file beside a sharded set of the same name, variant and format.
//!
//! A model that is saved or synced over its earlier self leaves both, and nothing shows which is the newer: transformers
//! takes the single file, and vLLM the index. So a complete set makes it an error. An incomplete set is a leftover.

use std::collections::HashSet;

use super::{FAMILIES, Family, Set, without_extension};
use crate::{Error, Result};

/// The error for the file `single` beside a complete set, whose index or first shard is `sharded`.
pub(crate) fn two_sets(folder: &str, single: &str, sharded: &str) -> Error {
    let message = format!("`{folder}` holds two sets of weights: `{single}`, and the shards of `{sharded}`");
    Error::argument(message, "name the file or the index that you want in place of the folder, or remove the other set")
}

/// The single file among `names` that has the name, variant and format of the index called `index`.
pub(crate) fn single_beside<'a>(index: &str, names: &[&'a str]) -> Option<&'a str> {
    FAMILIES.iter().find_map(|family| {
        let stem = family.sets(&[index]).pop().filter(|set| set.is_index)?.stem;
        let twins = files_named(&stem, family.index?, names);
        twins.iter().find(|set| set.is_single()).map(|set| set.found[0])
    })
}

/// Fails if `names` have both a single file and a complete numbered set of the name and format of one of `chosen`.
pub(super) fn check(folder: &str, chosen: &[Set<'_>], family: &Family, names: &[&str]) -> Result<()> {
    chosen.iter().filter(|set| !set.is_single()).try_for_each(|set| check_one(folder, set, family, names))
}

fn check_one(folder: &str, chosen: &Set<'_>, family: &Family, names: &[&str]) -> Result<()> {
    let extension = if chosen.is_index { family.index } else { chosen.extension() };
    let twins = files_named(&chosen.stem, extension.unwrap_or_default(), names);
    let single = twins.iter().find(|set| set.is_single());
    let numbered = twins.iter().find(|set| set.is_numbered() && set.is_complete());
    let (Some(single), Some(numbered)) = (single, numbered) else { return Ok(()) };
    let sharded = if chosen.is_index { chosen } else { numbered };
    Err(two_sets(folder, single.found[0], sharded.found[0]))
}

/// Takes the incomplete numbered sets that lie beside a single file of their name out of `sets`, and returns them.
pub(super) fn take_leftovers<'a>(sets: &mut Vec<Set<'a>>) -> Vec<Set<'a>> {
    let singles: HashSet<_> =
        sets.iter().filter(|set| set.is_single()).map(|set| (set.stem.clone(), set.extension())).collect();
    let is_leftover = |set: &mut Set<'a>| {
        set.is_numbered() && !set.is_complete() && singles.contains(&(set.stem.clone(), set.extension()))
    };
    sets.extract_if(.., is_leftover).collect()
}

/// The single files and the numbered sets among `names` that have this stem and extension.
fn files_named<'a>(stem: &str, extension: &str, names: &[&'a str]) -> Vec<Set<'a>> {
    let mut files = names.to_vec();
    files.retain(|name| without_extension(name, &[extension]).is_some());
    FAMILIES.iter().flat_map(|family| family.sets(&files)).filter(|set| set.stem == stem).collect()
}

impl<'a> Set<'a> {
    fn is_single(&self) -> bool {
        !self.is_index && !self.is_numbered() && !self.is_subfolder()
    }

    fn is_numbered(&self) -> bool {
        self.count.is_some()
    }

    fn is_complete(&self) -> bool {
        self.all_names().len() == self.found.len()
    }

    fn extension(&self) -> Option<&'a str> {
        self.found[0].rsplit_once('.').map(|(_, extension)| extension)
    }
}

//! Folders that have both a single file and a sharded set of the same name, variant and format.
//!
//! Saving or syncing a model over an earlier version can leave both, and nothing shows which is the newer: transformers
//! takes the single file, and vLLM the index. So if the sharded set is complete, the folder is refused. If it is not,
//! its shards are leftovers, and the single file is chosen.

use std::collections::HashSet;

use super::names::has_extension;
use super::sets::{WeightSet, sets_in};
use crate::format::registry::{FORMAT_NAMES, FormatNames};
use crate::{Error, Result};

/// The error for the file `single` beside a complete set, whose index or first shard is `sharded`.
pub(crate) fn two_sets_error(folder: &str, single: &str, sharded: &str) -> Error {
    let message = format!("`{folder}` holds two sets of weights: `{single}`, and the shards of `{sharded}`");
    Error::argument(message, "name the file or the index that you want in place of the folder, or remove the other set")
}

/// The single file among `names` that has the name, variant and format of the index called `index`.
pub(crate) fn single_beside<'a>(index: &str, names: &[&'a str]) -> Option<&'a str> {
    FORMAT_NAMES.iter().find_map(|format| {
        let index = sets_in(format, &[index]).pop().filter(|set| set.is_index)?;
        let namesakes = sets_named(&index.stem, format.index?, names);
        namesakes.iter().find(|set| set.is_single_file()).map(WeightSet::name)
    })
}

/// Fails if one of the `chosen` sets is sharded, and `names` have both a single file and a complete numbered set with
/// its name and format.
pub(super) fn check_no_single_file_beside(
    folder: &str,
    chosen: &[WeightSet<'_>],
    format: &FormatNames,
    names: &[&str],
) -> Result<()> {
    for set in chosen.iter().filter(|set| !set.is_single_file()) {
        let extension = if set.is_index { format.index } else { set.extension() };
        let namesakes = sets_named(&set.stem, extension.unwrap_or_default(), names);
        let single = namesakes.iter().find(|other| other.is_single_file());
        let numbered = namesakes.iter().find(|other| other.is_numbered && other.is_complete());
        if let (Some(single), Some(numbered)) = (single, numbered) {
            let sharded = if set.is_index { set.name() } else { numbered.name() };
            return Err(two_sets_error(folder, single.name(), sharded));
        }
    }
    Ok(())
}

/// Takes the incomplete numbered sets that lie beside a single file of their name out of `sets`, and returns them.
pub(super) fn take_leftovers<'a>(sets: &mut Vec<WeightSet<'a>>) -> Vec<WeightSet<'a>> {
    let single_files: HashSet<_> =
        sets.iter().filter(|set| set.is_single_file()).map(|set| (set.stem.clone(), set.extension())).collect();
    let is_leftover = |set: &mut WeightSet<'a>| {
        set.is_numbered && !set.is_complete() && single_files.contains(&(set.stem.clone(), set.extension()))
    };
    sets.extract_if(.., is_leftover).collect()
}

/// The single files and the numbered sets among `names` that have this stem and extension.
fn sets_named<'a>(stem: &str, extension: &str, names: &[&'a str]) -> Vec<WeightSet<'a>> {
    let files: Vec<_> = names.iter().copied().filter(|name| has_extension(name, &[extension])).collect();
    FORMAT_NAMES.iter().flat_map(|format| sets_in(format, &files)).filter(|set| set.stem == stem).collect()
}

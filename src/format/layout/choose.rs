//! Chooses the one set of weights that a load of a folder reads.
//!
//! Formats are tried in their order of preference, and the first that has a set decides. Where it has several and no
//! rule prefers one, the result is an error that lists them, never a guess. `docs/sources.md` gives the rules for
//! users.

use std::collections::BTreeSet;

use super::ambiguity::{check_no_single_file_beside, take_leftovers};
use super::kinds::{is_auxiliary, is_consolidated};
use super::names::has_word;
use super::sets::{WeightSet, sets_in};
use crate::base::error::{Detail, some_of};
use crate::format::registry::{FORMAT_NAMES, FormatNames, PYTORCH_NAMES};
use crate::{Error, ErrorKind, Result};

/// The weights that [`choose`] has picked in a folder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ChosenWeights {
    /// The shards that this index lists.
    Index(String),
    /// Weight files that have no index.
    Files {
        /// Their names, sorted. For a numbered set, they include the first few shards that the folder lacks.
        names: Vec<String>,
        /// Other sets of the same format that were not chosen, though they are not known to be copies of these weights.
        passed_over: Vec<String>,
    },
    /// The weights in this subfolder, which is named after a quantisation.
    Subfolder(String),
}

impl ChosenWeights {
    /// The names of the files, or that of the index or the subfolder.
    pub fn into_names(self) -> Vec<String> {
        match self {
            Self::Index(name) | Self::Subfolder(name) => vec![name],
            Self::Files { names, .. } => names,
        }
    }
}

/// Picks one set of weights among `names`. `folder` is what messages call their folder, and `variant` is in lower case.
pub(crate) fn choose(folder: &str, names: &[&str], variant: Option<&str>) -> Result<ChosenWeights> {
    let names: Vec<_> = names.iter().copied().filter(|name| is_visible(name)).collect();
    let mut all_candidates = Vec::new();
    for format in &FORMAT_NAMES {
        let sets = candidates(format, &names);
        if variant.is_none() && lose_to_pytorch(&sets, &names) {
            continue;
        }
        all_candidates.extend(sets.iter().map(WeightSet::name));
        let mut sets = match variant {
            Some(variant) => keep_variant(sets, variant),
            None => keep_plain(folder, sets, format)?,
        };
        if sets.iter().any(|set| set.is_index) {
            sets.retain(|set| set.is_index);
        }
        let leftovers = take_leftovers(&mut sets);
        let (chosen, mut passed_over) = prefer_usual_names(sets, variant);
        passed_over.extend(leftovers);
        check_no_single_file_beside(folder, &chosen, format, &names)?;
        if !chosen.is_empty() {
            return as_one_model(folder, &chosen, &passed_over, format);
        }
    }
    Err(no_weights_error(folder, &names, variant, &all_candidates))
}

/// Whether `name` may be chosen at all. A dot file may not, which rules out the `._` files that macOS leaves beside
/// every other. Nor may a name that would lead out of the folder.
fn is_visible(name: &str) -> bool {
    !name.starts_with('.') && mega_cache::is_safe_name(name.strip_suffix('/').unwrap_or(name))
}

/// The sets in `format` among `names`, without those that are named like something other than a model.
fn candidates<'a>(format: &FormatNames, names: &[&'a str]) -> Vec<WeightSet<'a>> {
    let mut sets = sets_in(format, names);
    if format.combines_files {
        // Any other file may hold a part of the model.
        sets.retain(|set| set.stem != "optimizer");
    } else {
        sets.retain(|set| !is_auxiliary(&set.stem));
    }
    sets
}

/// Whether `sets` give way to a PyTorch model among `names`, although their own format is preferred. Subfolders give
/// way to any such model, and adapters and heads to one that is called `pytorch_model`.
fn lose_to_pytorch(sets: &[WeightSet<'_>], names: &[&str]) -> bool {
    let pytorch_sets = || candidates(&PYTORCH_NAMES, names);
    if sets.iter().all(WeightSet::is_subfolder) && !pytorch_sets().is_empty() {
        return true;
    }
    sets.iter().all(|set| is_add_on(&set.stem)) && pytorch_sets().iter().any(|set| set.stem == "pytorch_model")
}

/// Whether weights with this stem add to a model, and are not one themselves.
fn is_add_on(stem: &str) -> bool {
    stem.to_lowercase().split(['.', '-', '_']).any(|word| ["adapter", "lora", "head", "mtp"].contains(&word))
}

/// The sets that have `variant` as a word in their names.
fn keep_variant<'a>(mut sets: Vec<WeightSet<'a>>, variant: &str) -> Vec<WeightSet<'a>> {
    sets.retain(|set| {
        // `ema` is a word in `non_ema`, which is another precision.
        let is_other_precision =
            set.split_precision().is_some_and(|(_, precision)| precision != variant && precision.ends_with(variant));
        has_word(&set.stem, variant) && !is_other_precision
    });
    sets
}

/// Leaves out each set such as `model.fp16` for which there is a plain `model`. Fails if that leaves two precisions of
/// one name.
fn keep_plain<'a>(folder: &str, mut sets: Vec<WeightSet<'a>>, format: &FormatNames) -> Result<Vec<WeightSet<'a>>> {
    let stems: BTreeSet<_> = sets.iter().map(|set| set.stem.clone()).collect();
    sets.retain(|set| {
        // In a PyTorch checkpoint such as `ckpt.2000.pt`, a suffix that is no precision is more often the step.
        let split = if format.combines_files { set.stem.rsplit_once('.') } else { set.split_precision() };
        let has_plain_set = split.is_some_and(|(base, _)| stems.contains(base));
        // Every GGUF file is some quantisation, so none is the plain one.
        set.is_gguf() || !has_plain_set
    });

    let with_precisions: BTreeSet<_> = sets.iter().filter_map(WeightSet::split_precision).collect();
    let bases: BTreeSet<_> = with_precisions.iter().map(|(base, _)| base).collect();
    if bases.len() < with_precisions.len() {
        sets.dedup_by(|a, b| a.stem == b.stem);
        return Err(several_sets_error(folder, &sets));
    }
    Ok(sets)
}

/// Splits `sets` into those to load, and those that lose to one with a model's usual name.
///
/// `consolidated` weights are dropped if there are others, since they are known to be a second copy.
fn prefer_usual_names<'a>(
    mut sets: Vec<WeightSet<'a>>,
    variant: Option<&str>,
) -> (Vec<WeightSet<'a>>, Vec<WeightSet<'a>>) {
    if !sets.iter().all(|set| is_consolidated(&set.stem)) {
        sets.retain(|set| !is_consolidated(&set.stem));
    }
    let has_usual_name = |set: &WeightSet<'_>| {
        let base = match set.split_precision() {
            Some((base, _)) if variant.is_some() => base,
            _ => &set.stem,
        };
        (base == "model" && !set.is_gguf()) || (base == "pytorch_model" && set.name().contains(".bin"))
    };
    if sets.iter().any(has_usual_name) { sets.into_iter().partition(has_usual_name) } else { (sets, Vec::new()) }
}

/// `chosen` as the result, if it is one set, or several single files that `format` reads as one model.
fn as_one_model(
    folder: &str,
    chosen: &[WeightSet<'_>],
    passed_over: &[WeightSet<'_>],
    format: &FormatNames,
) -> Result<ChosenWeights> {
    let can_combine = format.combines_files && chosen.iter().all(WeightSet::is_single_file);
    match chosen {
        [set] if set.is_index => Ok(ChosenWeights::Index(set.name().into())),
        [set] if set.is_subfolder() => Ok(ChosenWeights::Subfolder(set.name().into())),
        [_, _, ..] if !can_combine => Err(several_sets_error(folder, chosen)),
        _ => {
            let mut names: Vec<_> = chosen.iter().flat_map(WeightSet::all_names).collect();
            names.sort();
            let passed_over = passed_over.iter().map(|set| set.name().into()).collect();
            Ok(ChosenWeights::Files { names, passed_over })
        }
    }
}

fn several_sets_error(folder: &str, sets: &[WeightSet<'_>]) -> Error {
    let choices: Vec<_> = sets.iter().map(|set| format!("`{}`", set.name())).take(100).collect();
    let message = format!("`{folder}` holds several sets of weights: {}", choices.join(", "));
    Error::argument(message, "choose one with --variant, or name the index or the file that you want")
}

/// The error for a folder where nothing was chosen. `candidates` has a name for each set that it holds, of any variant.
fn no_weights_error(folder: &str, names: &[&str], variant: Option<&str>, candidates: &[&str]) -> Error {
    if let Some(variant) = variant
        && !candidates.is_empty()
    {
        let message = format!("`{folder}` has no variant `{variant}`, only {}", some_of(candidates));
        let hint = "give --variant a part of one of those names, or leave it out";
        return Error::new(ErrorKind::NotFound, message, hint);
    }
    if names.is_empty() {
        let message = format!("there is nothing at `{folder}`");
        return Error::new(ErrorKind::NotFound, message, "check its spelling").with_detail(Detail::EmptyFolder);
    }
    let hint = "check the path; it must be the very folder that holds the weight files";
    Error::new(ErrorKind::NotFound, format!("`{folder}` holds no weights, only {}", some_of(names)), hint)
}

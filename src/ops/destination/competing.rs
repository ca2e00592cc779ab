//! Weights in a destination that a load would take in place of the new ones, or could not choose between.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::format::layout::{self, ChosenWeights};
use crate::resolve::local_names;

/// The paths in `folder` that would keep a load from `weights`, not counting those that `is_ignored`. A subfolder's
/// path ends in a slash. Other weights that a load passes over are not among them.
pub(super) fn find(
    folder: &Path,
    weights: &[String],
    variant: Option<&str>,
    is_ignored: impl Fn(&str) -> bool,
) -> Vec<String> {
    let mut parents: BTreeSet<_> = weights.iter().map(|name| layout::parent(name)).collect();
    // With weights of its own, the folder's choice covers those in its subfolders.
    if parents.contains("") {
        parents = BTreeSet::from([""]);
    }
    let mut competitors = Vec::new();
    for parent in parents {
        let ours: Vec<_> = weights.iter().filter_map(|name| name.strip_prefix(parent)).collect();
        let mut others = local_names(&folder.join(parent));
        others.retain(|name| !ours.contains(&name.as_str()) && !is_ignored(&format!("{parent}{name}")));
        let others: Vec<_> = others.iter().map(String::as_str).collect();
        competitors.extend(among(&ours, &others, variant).into_iter().map(|name| format!("{parent}{name}")));
    }
    competitors
}

/// Whether a load of `folder` would miss `weights`, once the files `leaving` have gone.
pub(crate) fn is_hidden_by_others(folder: &Path, weights: &[String], leaving: &[String]) -> bool {
    !find(folder, weights, None, |name| leaving.iter().any(|gone| gone == name)).is_empty()
}

/// Those of `others`, the rest of a folder's names, that must go for a load to choose `ours`.
fn among<'a>(ours: &[&str], others: &[&'a str], variant: Option<&str>) -> Vec<&'a str> {
    // If a load cannot choose them even in a folder of their own, nothing is to blame.
    if is_chosen(ours, others, variant) || !is_chosen(ours, &[], variant) {
        return Vec::new();
    }
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for name in others {
        sets.entry(set_of(name)).or_default().push(*name);
    }
    let mut harmless = Vec::new();
    let mut competitors = Vec::new();
    for set in sets.into_values() {
        if is_chosen(ours, &[&harmless[..], &set].concat(), variant) {
            harmless.extend(set);
        } else {
            competitors.extend(set);
        }
    }
    competitors
}

/// What an index and the shards that are numbered after it have in common: `model.safetensors` for both
/// `model.safetensors.index.json` and `model-00001-of-00002.safetensors`. Any other file is a set of its own.
fn set_of(name: &str) -> (String, bool) {
    let is_digit = |c: char| c.is_ascii_digit();
    if let Some(stem) = name.strip_suffix(".index.json") {
        return (stem.into(), true);
    }
    let unnumbered = name.rsplit_once("-of-").and_then(|(before, after)| {
        let stem = before.trim_end_matches(is_digit).strip_suffix('-')?;
        Some([stem, after.trim_start_matches(is_digit)].concat())
    });
    unnumbered.map_or((name.into(), false), |stem| (stem, true))
}

fn is_chosen(ours: &[&str], others: &[&str], variant: Option<&str>) -> bool {
    let names = [ours, others].concat();
    match layout::choose("", &names, variant).or_else(|_| layout::choose("", &names, None)) {
        Ok(ChosenWeights::Index(index)) => {
            let has_twin = layout::single_beside(&index, &names).is_some_and(|single| !ours.contains(&single));
            ours.contains(&index.as_str()) && !has_twin
        }
        Ok(ChosenWeights::Files { names, .. }) => names == ours,
        _ => false,
    }
}

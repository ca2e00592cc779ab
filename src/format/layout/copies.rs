//! Tells by their names that two files are the same weights, in another format, precision or quantisation.
//!
//! Two such files have the same [`base_name`].

use std::collections::BTreeMap;

use super::kinds::{holds_weights, is_auxiliary, is_consolidated};
use super::names::{has_word, is_number};
use super::numbering::Numbering;
use super::sets::sets_in;
use super::variants::is_variant;
use crate::format::registry::FORMAT_NAMES;

/// What each framework calls a model's main weights. They all have the base name [`MODEL`].
#[rustfmt::skip]
const MODEL_NAMES: [&str; 8] = [
    "model", "pytorch_model", "tf_model", "flax_model", "rust_model", "openvino_model", "ggml-model", "consolidated",
];
pub(super) const MODEL: &str = "model";

/// What diffusers calls a model's main weights. They have a base name of their own, [`DIFFUSION_MODEL`], since they may
/// lie beside a different model that has one of [`MODEL_NAMES`].
const DIFFUSION_NAMES: [&str; 2] = ["diffusion_pytorch_model", "diffusion_flax_model"];
pub(super) const DIFFUSION_MODEL: &str = "diffusion_model";

/// The name of a weight file or an index without its format, numbering, precision and quantisation, in lower case.
/// It is `model` for all the usual names of a model's main weights.
pub(crate) fn base_name(name: &str) -> String {
    base_name_without(name, None)
}

/// The [`base_name`] of `name`, also without the word `variant`, which the user has given as one.
pub(super) fn base_name_without(name: &str, variant: Option<&str>) -> String {
    let name = Numbering::of(name).map_or(name.into(), Numbering::unnumbered).to_lowercase();
    let mut words = Vec::new();
    for (position, part) in name.split('.').enumerate() {
        if position == 0 || !names_a_format(part) {
            words.extend(part.split('-').filter(|word| Some(*word) != variant).filter_map(without_variant));
        }
    }
    let base = words.join("-");
    if MODEL_NAMES.contains(&&*base) || base.strip_prefix("consolidated-").is_some_and(is_number) {
        MODEL.into()
    } else if DIFFUSION_NAMES.contains(&&*base) {
        DIFFUSION_MODEL.into()
    } else {
        base
    }
}

/// Whether `part`, which follows a dot in a name, only says what format the file has.
fn names_a_format(part: &str) -> bool {
    ["index", "json", "xml", "data"].contains(&part) || holds_weights(&format!(".{part}"))
}

/// `word` up to the underscore where a variant starts: `model` for `model_qint8_avx512`. `None` if all of it is a
/// variant, as `q4_k_m` is.
fn without_variant(word: &str) -> Option<&str> {
    if is_variant(word) {
        return None;
    }
    let end = word.match_indices('_').map(|(at, _)| at).find(|at| is_variant(&word[at + 1..]));
    Some(&word[..end.unwrap_or(word.len())])
}

/// The weight files and indexes among `names`, in whatever format, that are of `variant`. The result is empty if they
/// are all auxiliary files, such as a draft head.
pub(crate) fn of_variant<'a>(names: &[&'a str], variant: &str) -> Vec<&'a str> {
    let is_of_variant = |name: &&str| (holds_weights(name) || name.contains(".index.")) && has_word(name, variant);
    let found: Vec<_> = names.iter().copied().filter(is_of_variant).collect();
    if found.iter().all(|name| is_auxiliary(name)) { Vec::new() } else { found }
}

/// Whether two sets of one format among `names` are the same weights, so that a user would want only one of them.
pub(crate) fn has_variants(names: &[&str]) -> bool {
    FORMAT_NAMES.iter().any(|format| {
        // An index is counted apart from the shards that it lists.
        let mut counts = BTreeMap::<(String, bool), u32>::new();
        for set in sets_in(format, names) {
            // `consolidated.00.pth` and `consolidated.01.pth` are not variants, but the shares of two ranks.
            if is_auxiliary(&set.stem) || is_consolidated(&set.stem) {
                continue;
            }
            let base = if set.is_subfolder() { String::new() } else { base_name(set.name()) };
            *counts.entry((base, set.is_index)).or_default() += 1;
        }
        // A set that is named after nothing but its quantisation, as a subfolder is, is a variant of any other.
        let has_nameless_set = counts.contains_key(&(String::new(), false));
        counts.values().any(|count| *count > 1) || (has_nameless_set && counts.len() > 1)
    })
}

//! Telling by their names that two files are the same weights, in another format, precision or quantisation.

use std::collections::BTreeMap;

use super::{
    FAMILIES, Numbering, PRECISIONS, has_word, holds_weights, is_bystander, is_consolidated, is_number, is_quantisation,
};

/// What each framework calls a model's main weights.
#[rustfmt::skip]
const USUAL_NAMES: [&str; 8] = [
    "model", "pytorch_model", "tf_model", "flax_model", "rust_model", "openvino_model", "ggml-model", "consolidated",
];
/// The same in diffusers. Such weights may lie beside another model that has a usual name.
const DIFFUSION_NAMES: [&str; 2] = ["diffusion_pytorch_model", "diffusion_flax_model"];
pub(super) const DIFFUSION: &str = "diffusion_model";
/// Beside the precisions and GGUF's quantisations. `ud` and `i1` are ways to make those, and `o1` to `o4` ONNX's levels.
#[rustfmt::skip]
const OTHER_VARIANTS: [&str; 19] = [
    "int4", "int8", "uint8", "qint8", "quint8", "bnb4", "q4f16", "4bit", "8bit", "awq", "gptq", "quantized", "optimized",
    "ud", "i1", "o1", "o2", "o3", "o4",
];

/// The name of a weight file or an index without its format, numbering, precision and quantisation, in lower case.
/// It is `model` for all the usual names.
pub(crate) fn base_name(name: &str) -> String {
    base_name_without(name, None)
}

/// The same, where the user has called the word `variant` a variant.
pub(super) fn base_name_without(name: &str, variant: Option<&str>) -> String {
    let name = Numbering::of(name).map_or(name.into(), |numbering| [numbering.before, numbering.after].concat());
    let name = name.to_lowercase();
    let is_format = |word: &str| ["index", "json", "xml", "data"].contains(&word) || holds_weights(&format!(".{word}"));
    let mut parts = name.split('.');
    let first = parts.next().into_iter();
    let words = first.chain(parts.filter(|part| !is_format(part))).flat_map(|part| part.split('-'));
    let words: Vec<_> = words.filter(|word| Some(*word) != variant).filter_map(without_variant).collect();
    let base = words.join("-");
    let is_usual = USUAL_NAMES.contains(&&*base) || base.strip_prefix("consolidated-").is_some_and(is_number);
    if is_usual {
        "model".into()
    } else if DIFFUSION_NAMES.contains(&&*base) {
        DIFFUSION.into()
    } else {
        base
    }
}

/// `model` for `model_qint8_avx512`, and nothing for `q4_k_m`.
fn without_variant(word: &str) -> Option<&str> {
    let end = word.match_indices('_').map(|(at, _)| at).find(|at| is_variant(&word[at + 1..]));
    (!is_variant(word)).then(|| &word[..end.unwrap_or(word.len())])
}

/// Whether `word`, which is in lower case, names a precision or a quantisation.
pub(super) fn is_variant(word: &str) -> bool {
    let kind = word.split('_').next().unwrap_or_default();
    PRECISIONS.contains(&word) || PRECISIONS.contains(&kind) || OTHER_VARIANTS.contains(&kind) || is_quantisation(word)
}

/// The weights among `names`, in whatever format, that are of `variant`. None if only helpers such as a draft head are.
pub(crate) fn of_variant<'a>(names: &[&'a str], variant: &str) -> Vec<&'a str> {
    let is_of_it = |name: &&str| (holds_weights(name) || name.contains(".index.")) && has_word(name, variant);
    let found: Vec<_> = names.iter().copied().filter(is_of_it).collect();
    if found.iter().all(|name| is_bystander(name)) { Vec::new() } else { found }
}

/// Whether two sets of one format among `names` are the same weights, so that a user would want only one of them.
pub(crate) fn has_variants(names: &[&str]) -> bool {
    FAMILIES.iter().any(|family| {
        let mut counts = BTreeMap::<_, u32>::new();
        // `consolidated.00.pth` and `consolidated.01.pth` are the shares of two ranks.
        for set in family.sets(names).iter().filter(|set| !is_bystander(&set.stem) && !is_consolidated(&set.stem)) {
            let base = if set.is_subfolder() { String::new() } else { base_name(set.found[0]) };
            *counts.entry((base, set.is_index)).or_default() += 1;
        }
        let has_subfolder = counts.contains_key(&(String::new(), false));
        counts.values().any(|count| *count > 1) || has_subfolder && counts.len() > 1
    })
}

//! Variants: the words in a name that give the precision or the quantisation of weights, such as `fp16` or `Q4_K_M`.

use super::names::is_number;
use crate::format::registry::PIPELINE_INDEX;

/// The variants that transformers and diffusers put before the extension, as in `model.fp16.safetensors`.
pub(super) const PRECISIONS: [&str; 7] = ["fp8", "fp16", "bf16", "fp32", "ema", "non_ema", "no_ema"];

/// The variants that are neither precisions nor GGUF's quantisations. `ud` and `i1` are ways to make such a
/// quantisation, and `o1` to `o4` are ONNX's levels of optimisation.
#[rustfmt::skip]
const OTHER_VARIANTS: [&str; 19] = [
    "int4", "int8", "uint8", "qint8", "quint8", "bnb4", "q4f16", "4bit", "8bit", "awq", "gptq", "quantized", "optimized",
    "ud", "i1", "o1", "o2", "o3", "o4",
];

/// Whether `word`, which is in lower case, names a precision or a quantisation.
pub(super) fn is_variant(word: &str) -> bool {
    let kind = before_underscore(word);
    PRECISIONS.contains(&word) || PRECISIONS.contains(&kind) || OTHER_VARIANTS.contains(&kind) || has_quantisation(word)
}

/// Whether one of the words in `name` is a type of GGUF's, such as `Q4_K_M`, `IQ2_XS` or `F16`.
pub(super) fn has_quantisation(name: &str) -> bool {
    name.to_lowercase().split(['.', '-']).any(|word| {
        let kind = before_underscore(word);
        let bits = ["iq", "tq", "q", "mxfp", "nvfp"].iter().find_map(|start| kind.strip_prefix(start));
        bits.is_some_and(is_number) || ["bf16", "f16", "f32", "f64"].contains(&kind)
    })
}

fn before_underscore(word: &str) -> &str {
    word.split('_').next().unwrap_or_default()
}

/// The usual file name `name` as transformers and diffusers spell it for `variant`, which goes before the extension.
pub(crate) fn with_variant(name: &str, variant: &str) -> String {
    match name.rsplit_once('.') {
        Some((stem, extension)) if name != PIPELINE_INDEX => format!("{stem}.{variant}.{extension}"),
        _ => name.into(),
    }
}

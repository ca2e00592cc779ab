//! Subfolders that are a part of the model above them, such as the components of a diffusers pipeline.

use super::variants::has_quantisation;

/// The components that always have weights. A pipeline without an index is recognised by these subfolders.
const MODEL_COMPONENTS: [&str; 9] =
    ["transformer", "unet", "vae", "vqvae", "prior", "movq", "controlnet", "text_encoder", "image_encoder"];
/// The components that have no weights, or whose weights people leave out.
const OTHER_COMPONENTS: [&str; 4] = ["safety_checker", "tokenizer", "scheduler", "feature_extractor"];

/// The name of `folder` without its slash and number: `text_encoder` for `text_encoder_2/`.
fn component_kind(folder: &str) -> &str {
    folder.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_' || c == '/')
}

/// Whether `folder` is named like a component of a pipeline.
pub(crate) fn is_usual_component(folder: &str) -> bool {
    must_have_weights(folder) || OTHER_COMPONENTS.contains(&component_kind(folder))
}

/// Whether a pipeline is incomplete if its `component` has no weights.
pub(crate) fn must_have_weights(component: &str) -> bool {
    MODEL_COMPONENTS.contains(&component_kind(component))
}

/// Whether `folder` is named like a subfolder with some of a model's weights: a component, a quantisation or
/// `original`.
pub(crate) fn is_part_of_model(folder: &str) -> bool {
    must_have_weights(folder) || has_quantisation(folder) || folder == "original"
}

/// Whether `name` is that of a file or folder with one rank's share of a distributed model, such as `mp_rank_00`.
pub(crate) fn is_of_a_rank(name: &str) -> bool {
    let starts_with_number = |text: &str| text.trim_start_matches(['-', '_']).starts_with(|c: char| c.is_ascii_digit());
    name.to_lowercase().split("rank").skip(1).any(starts_with_number)
}

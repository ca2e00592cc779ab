//! Which of a folder's files make up its model, as far as their names tell.
//!
//! The functions here are pure: they see only names, and in a few cases sizes. A subfolder's name ends in a slash.
//!
//! - `kinds` and `components` say what one file or subfolder is.
//! - `sets` groups files into sets of weights, with the help of `numbering`.
//! - `choose` picks the one set to load, and `ambiguity` refuses a folder where that would be a guess.
//! - `variants` and `copies` tell when two sets are the same weights in another form.
//! - `companions` says which other files go with the chosen weights.

mod ambiguity;
mod choose;
mod companions;
mod components;
mod copies;
mod kinds;
mod names;
mod numbering;
mod sets;
mod variants;

pub(crate) use self::ambiguity::single_beside;
pub(crate) use self::ambiguity::two_sets_error;
pub(crate) use self::choose::ChosenWeights;
pub(crate) use self::choose::choose;
pub(crate) use self::companions::CompanionFilter;
pub(crate) use self::companions::{
    USUAL_COMPANIONS, describes_model, is_main_weights, is_model_file_below, lacks_weights,
};
pub(crate) use self::components::{is_of_a_rank, is_part_of_model, is_usual_component, must_have_weights};
pub(crate) use self::copies::{base_name, has_variants, of_variant};
pub(crate) use self::kinds::{
    foreign_format, holds_weights, is_any_index, is_bookkeeping, is_config, is_document, is_for_config_calls,
    is_hidden, is_index, is_payload, is_training_leftover, is_weight_file, names_a_file,
};
pub(crate) use self::kinds::{is_weights_or_index, must_be_loadable};
pub(crate) use self::names::parent;
pub(crate) use self::numbering::gguf_parts;
pub(crate) use self::numbering::likely_shards;
pub(crate) use self::sets::format_preference;
pub(crate) use self::sets::{first_of_whole_set, missing_parts};
pub(crate) use self::variants::with_variant;
pub(crate) use super::registry::{PIPELINE_INDEX, USUAL_WEIGHTS};

#[cfg(test)]
mod tests;

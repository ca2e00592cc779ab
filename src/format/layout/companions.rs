//! Which files go with the chosen weights, when mega provides a whole folder as `prefetch` and `push` do.
//!
//! All do, except hidden files, training leftovers, and what is recognisably another copy of those weights. A file too
//! many costs time, and one too few may give wrong results: so when in doubt, a file is taken.

use std::collections::{HashMap, HashSet};

use super::components::{is_of_a_rank, is_usual_component};
use super::copies::{DIFFUSION_MODEL, MODEL, base_name_without};
use super::kinds::{
    foreign_format, holds_weights, is_auxiliary, is_config, is_document, is_hidden, is_training_leftover,
    is_weight_file,
};
use super::names::{file_name, has_extension, is_gguf, is_number, parent};
use super::numbering::Numbering;
use super::variants::is_variant;
use crate::format::registry::PIPELINE_INDEX;

/// The configs and tokenizer files that models usually have. They are tried by name where a folder cannot be listed.
#[rustfmt::skip]
pub(crate) const USUAL_COMPANIONS: [&str; 18] = [
    "config.json", "generation_config.json", "adapter_config.json", "params.json", "preprocessor_config.json",
    "processor_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja",
    "chat_template.json", "scheduler_config.json",
];
/// The subfolders where publishers put the same model for other frameworks.
#[rustfmt::skip]
const COPY_FOLDERS: [&str; 12] = [
    "original", "onnx", "openvino", "coreml", "tflite", "tensorrt", "gguf", "ggml", "mlx", "metal", "ctranslate2", "ct2",
];
/// Words in the names of weights that add to a pipeline.
const ADD_ON_WORDS: [&str; 5] = ["lora", "adapter", "embed", "control", "motion"];
/// Words in the name of a smaller model that serves the main one.
const SUPPORTING_WORDS: [&str; 8] = ["tokenizer", "vocoder", "codec", "encoder", "decoder", "vae", "lora", "adapter"];
/// Files that show a folder to be one model's, as the usual companions and any config do.
const MODEL_DESCRIPTIONS: [&str; 7] = [
    PIPELINE_INDEX,
    "modules.json",
    "metadata.json",
    ".metadata",
    "MLmodel",
    "latest",
    "latest_checkpointed_iteration.txt",
];

/// Decides which files and subfolders of one source go with its chosen weights.
///
/// Paths count from the source's folder, and that of a subfolder ends in a slash.
#[derive(Default)]
pub(crate) struct CompanionFilter<'a> {
    variant: Option<&'a str>,
    /// The paths of the chosen shards and indexes.
    chosen: HashSet<&'a str>,
    /// The base names of the chosen files, by the folder that they are in.
    base_names: HashMap<&'a str, HashSet<String>>,
    /// The base names of the chosen files that are GGUF.
    gguf_base_names: HashSet<String>,
    /// Whether the chosen files are surely the model itself. If not, they may only support one that mega cannot read.
    is_main_model: bool,
    /// In a pipeline, the size of its largest weight file.
    pub largest_component: Option<u64>,
    /// The index or weight file that the source names, if it names one rather than a folder.
    pub named: Option<&'a str>,
    /// The size of the named weight file.
    pub named_size: u64,
    /// Whether the named file lies among files that may have nothing to do with it, as in a folder of downloads. Then
    /// only the configs directly beside it are taken.
    pub is_in_mixed_folder: bool,
}

impl<'a> CompanionFilter<'a> {
    /// The filter for the `chosen` shards and indexes. `variant` is the one that the user has asked for.
    pub fn new(chosen: impl Iterator<Item = &'a str>, variant: Option<&'a str>) -> Self {
        let mut filter = Self { variant, ..Self::default() };
        for path in chosen {
            filter.chosen.insert(path);
            let name = file_name(path);
            // ONNX and OpenVINO keep their numbers in such a file, beside a graph of the same name that is no copy.
            if has_extension(name, &["bin"]) && !name.contains("pytorch_model") && !name.starts_with("adapter_") {
                continue;
            }
            let base = base_name_without(name, variant);
            if base == MODEL || base == DIFFUSION_MODEL || name.contains(".index.") || is_gguf(name) {
                filter.is_main_model = true;
            }
            if is_gguf(name) {
                filter.gguf_base_names.insert(base.clone());
            }
            filter.base_names.entry(parent(path)).or_default().insert(base);
        }
        filter
    }

    /// Whether the file or subfolder `path` is taken. `size` is that of a file, where it is known.
    pub fn takes(&self, path: &str, size: Option<u64>) -> bool {
        if self.chosen.contains(path) {
            return true;
        }
        if self.is_in_mixed_folder && (path.contains('/') || !is_config(path)) {
            return false;
        }
        let is_copy = if path.ends_with('/') { self.is_copy_folder(path) } else { self.is_copy_file(path, size) };
        !(is_copy || is_hidden(path) || is_training_leftover(path))
    }

    /// Whether the subfolder `path` holds the chosen model for another framework, or in another variant.
    fn is_copy_folder(&self, path: &str) -> bool {
        let above = parent(path.trim_end_matches('/'));
        let name = file_name(path.trim_end_matches('/')).to_lowercase();
        let is_beside_chosen = above.is_empty() || self.base_names.contains_key(above);
        let is_named_like_copy = COPY_FOLDERS.contains(&&*name) || is_variant(&name) || name.starts_with("global_step");
        let holds_chosen = self.base_names.contains_key(path);
        self.is_main_model && is_beside_chosen && is_named_like_copy && !holds_chosen
    }

    /// Whether the file `path` is another form of the chosen weights, or an alternative to them.
    fn is_copy_file(&self, path: &str, size: Option<u64>) -> bool {
        let folder = parent(path);
        let name = file_name(path);
        let is_index = name.contains(".index.") && has_extension(name, &["json"]);
        let is_openvino_graph = name.starts_with("openvino_model") && has_extension(name, &["xml"]);
        if !(holds_weights(name) || is_index || is_openvino_graph) {
            return false;
        }
        let base = base_name_without(name, self.variant);
        if let Some(chosen_here) = self.base_names.get(folder) {
            // An export of a diffusion model is called `model`, unlike the weights that it was made from.
            let is_export = base == MODEL && (foreign_format(name).is_some() || name.starts_with("openvino_"));
            if chosen_here.contains(&base) || (is_export && chosen_here.contains(DIFFUSION_MODEL)) {
                return true;
            }
        }
        folder.is_empty()
            && (self.is_other_quantisation(name, &base)
                || self.is_source_of_gguf(name, &base)
                || self.is_whole_pipeline(name, size)
                || self.is_passed_over(name, &base, size))
    }

    /// Whether `name` is a GGUF file of the chosen model. People name those after the model, whatever its other files
    /// are called, so the base name counts only if the chosen weights are GGUF too.
    fn is_other_quantisation(&self, name: &str, base: &str) -> bool {
        let is_model = is_gguf(name) && !is_auxiliary(name) && !contains_any(name, &SUPPORTING_WORDS);
        self.is_main_model && is_model && (self.gguf_base_names.is_empty() || self.gguf_base_names.contains(base))
    }

    /// Whether `name` has the weights that the chosen GGUF file was converted from.
    fn is_source_of_gguf(&self, name: &str, base: &str) -> bool {
        !self.gguf_base_names.is_empty() && base == MODEL && foreign_format(name).is_none()
    }

    /// Whether `name`, beside a pipeline's index, is the whole pipeline in one file, as other programs want it.
    fn is_whole_pipeline(&self, name: &str, size: Option<u64>) -> bool {
        let is_large = self.largest_component.zip(size).is_some_and(|(largest, size)| size >= largest / 2);
        is_large && !contains_any(name, &ADD_ON_WORDS) && has_extension(name, &["safetensors", "ckpt"])
    }

    /// Whether the user has chosen against `name` by naming other weights, as among the epochs of a run.
    fn is_passed_over(&self, name: &str, base: &str, size: Option<u64>) -> bool {
        let Some(named) = self.named else { return false };
        let extension = |name: &str| name.rsplit('.').next().map(str::to_lowercase);
        let is_as_large = size.is_none_or(|size| size >= self.named_size / 2);
        let is_alike =
            is_as_large && is_weight_file(named) && extension(name) == extension(named) && !is_auxiliary(name);
        is_alike || base == MODEL || name.contains(".index.") || Numbering::of(name).is_some()
    }
}

/// Whether `name`, in lower case, has one of `words` anywhere in it.
fn contains_any(name: &str, words: &[&str]) -> bool {
    let name = name.to_lowercase();
    words.iter().any(|word| name.contains(word))
}

/// Whether the file `name` shows that its folder is one model's.
pub(crate) fn describes_model(name: &str) -> bool {
    let is_a_config = contains_any(name, &["config"]) && !name.ends_with('/') && !is_hidden(name);
    is_a_config || USUAL_COMPANIONS.contains(&name) || MODEL_DESCRIPTIONS.contains(&name)
}

/// Whether the file `path` shows that the first subfolder on that path holds a model of its own, rather than a part of
/// the model above it.
pub(crate) fn is_model_file_below(path: &str) -> bool {
    let Some((subfolder, _)) = path.split_once('/') else { return false };
    // sentence-transformers keeps its modules in folders such as `1_Pooling`.
    let is_module = subfolder.split_once('_').is_some_and(|(number, _)| is_number(number));
    let is_part = is_module
        || ["weights", "variables"].contains(&subfolder)
        || is_usual_component(subfolder)
        || is_of_a_rank(subfolder)
        || COPY_FOLDERS.contains(&subfolder);
    !is_part && (holds_weights(path) || path.ends_with("/config.json"))
}

/// Whether `paths` are only documents and a model's configs, as when an upload has yet to bring the weights.
pub(crate) fn lacks_weights(paths: &[&str]) -> bool {
    let has_usual_companion = paths.iter().any(|path| USUAL_COMPANIONS.contains(path) || *path == PIPELINE_INDEX);
    paths.iter().all(|path| !holds_weights(path) && (is_document(path) || (has_usual_companion && is_config(path))))
}

/// Whether `path` is named like the weights of its folder's own model, and not like a head, a voice or a component.
pub(crate) fn is_main_weights(path: &str) -> bool {
    let is_named_model = [MODEL, DIFFUSION_MODEL].contains(&&*base_name_without(path, None));
    !path.contains('/') && holds_weights(path) && (is_named_model || is_gguf(path))
}

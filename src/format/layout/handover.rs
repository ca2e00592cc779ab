//! Which files go with the chosen weights when a folder is handed over.
//!
//! All do, but for hidden files, training leftovers, and what is recognisably another copy of those weights. A file
//! too many costs time, and one too few may give wrong results: so when in doubt, it is taken.

use std::collections::{HashMap, HashSet};

use super::copies::{DIFFUSION, base_name_without, is_variant};
use super::kinds::{is_config, is_document};
use super::{
    Numbering, PIPELINE_INDEX, USUAL_COMPANIONS, foreign_format, holds_weights, is_bystander, is_hidden, is_number,
    is_of_a_rank, is_training_leftover, is_usual_component, is_weight_file, parent, without, without_extension,
};

/// Where publishers put the same model for other frameworks.
#[rustfmt::skip]
const COPY_FOLDERS: [&str; 12] = [
    "original", "onnx", "openvino", "coreml", "tflite", "tensorrt", "gguf", "ggml", "mlx", "metal", "ctranslate2", "ct2",
];
/// What marks weights that add to a model.
const ADD_ONS: [&str; 5] = ["lora", "adapter", "embed", "control", "motion"];
/// What marks a smaller model that serves the main one.
const HELPERS: [&str; 8] = ["tokenizer", "vocoder", "codec", "encoder", "decoder", "vae", "lora", "adapter"];
/// Beside the usual companions and any config, these show that a folder is one model's.
const DESCRIPTORS: [&str; 7] = [
    PIPELINE_INDEX,
    "modules.json",
    "metadata.json",
    ".metadata",
    "MLmodel",
    "latest",
    "latest_checkpointed_iteration.txt",
];

/// The rule for one source. Paths count from its folder, and those of subfolders end in a slash.
#[derive(Default)]
pub(crate) struct Handover<'a> {
    variant: Option<&'a str>,
    /// The chosen shards and indexes.
    chosen: HashSet<&'a str>,
    /// For each folder that has some of them, their base names.
    bases: HashMap<&'a str, HashSet<String>>,
    /// Whether they are surely the model itself, rather than a helper of one that mega cannot read.
    is_main: bool,
    /// The base names of those that are GGUF.
    gguf_bases: HashSet<String>,
    /// In a pipeline, the size of its largest weight file.
    pub largest_component: Option<u64>,
    /// The index or weight file that the source names, if it names one.
    pub named: Option<&'a str>,
    /// The size of that weight file.
    pub named_size: u64,
    /// Whether the named file lies among things that may have nothing to do with it, as in a folder of downloads.
    pub is_among_strangers: bool,
}

impl<'a> Handover<'a> {
    pub fn new(chosen: impl Iterator<Item = &'a str>, variant: Option<&'a str>) -> Self {
        let mut rule = Self { variant, ..Self::default() };
        for path in chosen {
            rule.chosen.insert(path);
            let (folder, name) = path.split_at(parent(path).len());
            // ONNX and OpenVINO keep their numbers in such a file, beside a graph of the same name.
            if without(name, ".bin").is_some() && !name.contains("pytorch_model") && !name.starts_with("adapter_") {
                continue;
            }
            let base = base_name_without(name, variant);
            rule.is_main |= base == "model" || base == DIFFUSION || name.contains(".index.") || is_gguf(name);
            rule.gguf_bases.extend(is_gguf(name).then(|| base.clone()));
            rule.bases.entry(folder).or_default().insert(base);
        }
        rule
    }

    /// `size` is that of a file, where it is known.
    pub fn takes(&self, path: &str, size: Option<u64>) -> bool {
        if self.chosen.contains(path) {
            return true;
        }
        if self.is_among_strangers && (path.contains('/') || !is_config(path)) {
            return false;
        }
        let is_copy = if path.ends_with('/') { self.is_copy_folder(path) } else { self.is_copy(path, size) };
        !(is_copy || is_hidden(path) || is_training_leftover(path))
    }

    fn is_copy_folder(&self, path: &str) -> bool {
        let (above, name) = path.trim_end_matches('/').split_at(parent(path.trim_end_matches('/')).len());
        let (name, is_beside_chosen) = (name.to_lowercase(), above.is_empty() || self.bases.contains_key(above));
        let is_named_so = COPY_FOLDERS.contains(&&*name) || is_variant(&name) || name.starts_with("global_step");
        self.is_main && is_beside_chosen && is_named_so && !self.bases.contains_key(path)
    }

    fn is_copy(&self, path: &str, size: Option<u64>) -> bool {
        let (folder, name) = path.split_at(parent(path).len());
        let is_index = name.contains(".index.") && without(name, ".json").is_some();
        let is_graph = name.starts_with("openvino_model") && without(name, ".xml").is_some();
        if !(holds_weights(name) || is_index || is_graph) {
            return false;
        }
        let base = base_name_without(name, self.variant);
        let is_export = base == "model" && (foreign_format(name).is_some() || name.starts_with("openvino_"));
        if self.bases.get(folder).is_some_and(|bases| bases.contains(&base) || is_export && bases.contains(DIFFUSION)) {
            return true;
        }
        if !folder.is_empty() {
            return false;
        }
        // People name a GGUF file after the model, whatever its other files are called.
        let is_helper = HELPERS.iter().any(|word| name.to_lowercase().contains(word));
        let is_model = is_gguf(name) && !is_bystander(name) && !is_helper;
        let is_quantisation =
            self.is_main && is_model && (self.gguf_bases.is_empty() || self.gguf_bases.contains(&base));
        let is_source_of_gguf = !self.gguf_bases.is_empty() && base == "model" && foreign_format(name).is_none();
        is_quantisation
            || is_source_of_gguf
            || self.is_whole_pipeline(name, size)
            || self.is_passed_over(name, &base, size)
    }

    /// Whether `name`, beside a pipeline's index, is all of it in one file, as other programs want it.
    fn is_whole_pipeline(&self, name: &str, size: Option<u64>) -> bool {
        let is_large = self.largest_component.zip(size).is_some_and(|(largest, size)| size >= largest / 2);
        let is_add_on = ADD_ONS.iter().any(|word| name.to_lowercase().contains(word));
        is_large && !is_add_on && without_extension(name, &["safetensors", "ckpt"]).is_some()
    }

    /// Whether the user has chosen against `name` by naming other weights, as among the epochs of a run.
    fn is_passed_over(&self, name: &str, base: &str, size: Option<u64>) -> bool {
        let Some(named) = self.named else { return false };
        let extension = |name: &str| name.rsplit('.').next().map(str::to_lowercase);
        let is_as_large = size.is_none_or(|size| size >= self.named_size / 2);
        let is_alike =
            is_as_large && is_weight_file(named) && extension(name) == extension(named) && !is_bystander(name);
        is_alike || base == "model" || name.contains(".index.") || Numbering::of(name).is_some()
    }
}

fn is_gguf(name: &str) -> bool {
    without(name, ".gguf").is_some()
}

/// Whether the file `name` shows that the folder that it is in is one model's.
pub(crate) fn describes_model(name: &str) -> bool {
    let is_a_config = name.to_lowercase().contains("config") && !name.ends_with('/') && !is_hidden(name);
    is_a_config || USUAL_COMPANIONS.contains(&name) || DESCRIPTORS.contains(&name)
}

/// Whether the file `path` shows that a subfolder holds a model of its own, rather than a part of one.
pub(crate) fn is_model_file_below(path: &str) -> bool {
    let Some((top, _)) = path.split_once('/') else { return false };
    let is_module = top.split_once('_').is_some_and(|(number, _)| is_number(number));
    let is_part = is_module
        || ["weights", "variables"].contains(&top)
        || is_usual_component(top)
        || is_of_a_rank(top)
        || COPY_FOLDERS.contains(&top);
    !is_part && (holds_weights(path) || path.ends_with("/config.json"))
}

/// Whether `paths` are only what goes with weights, as when an upload has yet to bring those.
pub(crate) fn lacks_weights(paths: &[&str]) -> bool {
    let has_usual = paths.iter().any(|path| USUAL_COMPANIONS.contains(path) || *path == PIPELINE_INDEX);
    paths.iter().all(|path| !holds_weights(path) && (is_document(path) || has_usual && is_config(path)))
}

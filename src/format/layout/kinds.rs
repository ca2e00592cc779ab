//! What a file or a folder is, as far as its name tells.

use super::{is_number, is_weight_file, parent, without_extension};
use crate::format::manifest::{JOURNAL, MANIFEST};

/// Formats of weights that mega hands over but cannot load, by their extensions.
#[rustfmt::skip]
const FOREIGN_FORMATS: [(&str, &[&str]); 11] = [
    ("ONNX", &["onnx", "onnx_data", "onnx.data", "ort"]),
    ("torch.distributed.checkpoint", &["distcp"]),
    ("Keras", &["h5", "keras"]),
    ("TensorFlow", &["pb", "tflite"]),
    ("Flax", &["msgpack"]),
    ("TensorRT", &["engine", "plan"]),
    ("Core ML", &["mlmodel"]),
    ("NeMo", &["nemo"]),
    ("Paddle", &["pdparams", "pdiparams"]),
    ("rust-bert", &["ot"]),
    ("llamafile", &["llamafile"]),
];

/// Of configs, vocabularies, templates and code.
const CONFIG_EXTENSIONS: [&str; 12] =
    ["json", "txt", "model", "jinja", "py", "tiktoken", "vocab", "bpe", "spm", "codes", "yaml", "yml"];
/// Of containers that may hold anything, and mostly hold weights.
const DATA_EXTENSIONS: [&str; 6] = ["npz", "pkl", "data", "dat", "tensors", "weights"];
const TOKENIZER_WORDS: [&str; 6] = ["tokenizer", "vocab", "merges", "spiece", "sentencepiece", "tekken"];
/// A larger file is not a config, whatever its name.
const LARGEST_CONFIG: u64 = 64 << 20;

const LEFTOVER_FOLDERS: [&str; 6] = ["runs", "logs", "wandb", "lightning_logs", "tensorboard", "tb_logs"];
/// What trainers save to carry on from. A rank's number may follow.
const TRAINING_STATES: [&str; 7] =
    ["optimizer", "scheduler", "scaler", "rng_state", "random_states", "sampler", "training_args"];

/// The name of the format that the file `name` has, if it is one of weights that mega cannot load.
pub(crate) fn foreign_format(name: &str) -> Option<&'static str> {
    let found = FOREIGN_FORMATS.iter().find(|(_, extensions)| without_extension(name, extensions).is_some());
    found.map(|(format, _)| *format)
}

/// Whether the file `name` is named like weights, in any format.
pub(crate) fn holds_weights(name: &str) -> bool {
    is_weight_file(name) || foreign_format(name).is_some()
}

/// Whether a file that is called `path` must be in a format that mega reads. Many runtimes have a `model.bin` of their own.
pub(crate) fn names_its_format(path: &str) -> bool {
    without_extension(path, &["safetensors", "gguf", "mega", "megakv"]).is_some()
        || is_weight_file(path) && path[parent(path).len()..].contains("pytorch_model")
}

pub(crate) fn is_config(path: &str) -> bool {
    without_extension(path, &CONFIG_EXTENSIONS).is_some() && !path.contains(".index.")
}

/// Whether it is for people to read or look at.
pub(crate) fn is_document(path: &str) -> bool {
    let name = path[parent(path).len()..].to_lowercase();
    ["readme", "license", "licence", "notice", "copying"].iter().any(|start| name.starts_with(start))
        || without_extension(&name, &["md", "rst", "pdf", "html", "png", "jpg", "jpeg", "gif", "svg"]).is_some()
}

/// Whether `path` may hold a part of the weights, in a folder whose format mega does not know.
pub(crate) fn is_payload(path: &str) -> bool {
    holds_weights(path) || !(is_config(path) || is_document(path) || is_hidden(path) || path.contains(".index."))
}

/// Whether a call that wants a config, a tokenizer or a processor, and no weights, fetches this file.
pub(crate) fn is_for_config_calls(path: &str, size: u64) -> bool {
    let name = path[parent(path).len()..].to_lowercase();
    // A speech processor keeps its n-grams in this folder.
    let is_ngrams = path.starts_with("language_model/") && !names_its_format(&name);
    let is_tokenizer = is_ngrams || TOKENIZER_WORDS.iter().any(|word| name.starts_with(word));
    let may_be_weights = holds_weights(&name) || without_extension(&name, &DATA_EXTENSIONS).is_some();
    is_tokenizer || size <= LARGEST_CONFIG && !may_be_weights && !name.contains(".index.") && !name.contains(".data-")
}

/// Whether `path`, or a folder that it lies in, starts with a dot. The directories of a
/// torch.distributed.checkpoint and of a Zarr array do not count, since their data cannot be read without them.
pub(crate) fn is_hidden(path: &str) -> bool {
    let is_directory = |part| [".metadata", ".zarray", ".zattrs", ".zgroup", ".zmetadata"].contains(&part);
    let (folders, file) = path.rsplit_once('/').unwrap_or(("", path));
    folders.split('/').any(|part| part.starts_with('.')) || file.starts_with('.') && !is_directory(file)
}

/// Whether `path` is mega's own record of a folder, which is no part of the model and is never copied.
pub(crate) fn is_bookkeeping(path: &str) -> bool {
    let is_ours = |part| [".mega-files.json", ".mega-staging", ".mega-push"].contains(&part);
    [MANIFEST, JOURNAL].contains(&path) || path.split('/').any(is_ours)
}

/// Whether `path`, or a folder that it lies in, is what a trainer leaves behind. A folder's path ends in a slash.
pub(crate) fn is_training_leftover(path: &str) -> bool {
    let (folders, file) = path.rsplit_once('/').unwrap_or(("", path));
    folders.split('/').any(is_leftover_folder) || is_leftover_file(file)
}

fn is_leftover_folder(name: &str) -> bool {
    LEFTOVER_FOLDERS.contains(&name) || name.starts_with("checkpoint-") || name.starts_with("tmp-checkpoint-")
}

fn is_leftover_file(name: &str) -> bool {
    let is_state = |stem: &str| {
        let unranked = stem.rsplit_once(['_', '-']).filter(|(_, rank)| is_number(rank)).map_or(stem, |(rest, _)| rest);
        TRAINING_STATES.contains(&unranked) || stem.ends_with("optim_states")
    };
    name == "trainer_state.json"
        || name.starts_with("events.out.tfevents.")
        || without_extension(name, &["log"]).is_some()
        || without_extension(name, &["pt", "pth", "bin", "safetensors"]).is_some_and(is_state)
        || name.starts_with("random_states_") && name.ends_with(".pkl")
}

//! What one file is, as far as its name tells: weights, an index, a config, a document or a leftover.

use super::names::{file_name, has_extension, has_word, is_number, without_extension};
use crate::format::manifest::{JOURNAL, MANIFEST};
use crate::format::registry::{EXCLUSIVE_EXTENSIONS, FORMAT_NAMES, PIPELINE_INDEX, UNCHOSEN_EXTENSIONS};

/// The formats of weights that mega can fetch and copy but not load, each with its extensions.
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

/// How the names start of files that have a weight file's extension and are not the model: a trainer's state, a
/// tokenizer, a projector, a draft head and the like.
#[rustfmt::skip]
const AUXILIARY_PREFIXES: [&str; 16] = [
    "training_args", "optimizer", "scheduler", "scaler", "rng_state", "random_states", "trainer_state", "tokenizer",
    "openvino", "mmproj", "imatrix", "mtp-", "mtp_", "draft-", "eagle3-", "dflash-",
];

/// The extensions of configs, vocabularies, templates and code.
const CONFIG_EXTENSIONS: [&str; 12] =
    ["json", "txt", "model", "jinja", "py", "tiktoken", "vocab", "bpe", "spm", "codes", "yaml", "yml"];
/// The extensions of containers that may hold anything, and mostly hold weights.
const DATA_EXTENSIONS: [&str; 6] = ["npz", "pkl", "data", "dat", "tensors", "weights"];
const DOCUMENT_PREFIXES: [&str; 5] = ["readme", "license", "licence", "notice", "copying"];
const DOCUMENT_EXTENSIONS: [&str; 9] = ["md", "rst", "pdf", "html", "png", "jpg", "jpeg", "gif", "svg"];
const TOKENIZER_PREFIXES: [&str; 6] = ["tokenizer", "vocab", "merges", "spiece", "sentencepiece", "tekken"];
/// A larger file is not a config, whatever its name.
const LARGEST_CONFIG: u64 = 64 << 20;

/// The dot files of a torch.distributed.checkpoint and of a Zarr array, without which their data cannot be read.
const NEEDED_DOT_FILES: [&str; 5] = [".metadata", ".zarray", ".zattrs", ".zgroup", ".zmetadata"];
/// The files and folders, apart from the manifest and the journal, that mega keeps in a folder that it writes.
const BOOKKEEPING_NAMES: [&str; 4] = [".mega-encodings", ".mega-files.json", ".mega-staging", ".mega-push"];

const LEFTOVER_FOLDERS: [&str; 6] = ["runs", "logs", "wandb", "lightning_logs", "tensorboard", "tb_logs"];
/// The stems of the files that trainers save in order to resume. A rank's number may follow.
const TRAINING_STATES: [&str; 7] =
    ["optimizer", "scheduler", "scaler", "rng_state", "random_states", "sampler", "training_args"];

/// Whether `name` has the extension of a format that mega can load.
pub(crate) fn is_weight_file(name: &str) -> bool {
    has_extension(name, &UNCHOSEN_EXTENSIONS)
        || FORMAT_NAMES.iter().any(|format| has_extension(name, format.extensions))
}

/// The name of the format of the file `name`, if it is a format of weights that mega cannot load.
pub(crate) fn foreign_format(name: &str) -> Option<&'static str> {
    let found = FOREIGN_FORMATS.iter().find(|(_, extensions)| has_extension(name, extensions));
    found.map(|(format, _)| *format)
}

/// Whether the file `name` is named like weights in any format, whether or not mega can load it.
pub(crate) fn holds_weights(name: &str) -> bool {
    is_weight_file(name) || foreign_format(name).is_some()
}

/// Whether a file that is called `path` must be in a format that mega can load, so that it is broken if it is not.
/// A `model.bin` need not be, since many runtimes have one of their own.
pub(crate) fn must_be_loadable(path: &str) -> bool {
    has_extension(path, &EXCLUSIVE_EXTENSIONS) || (is_weight_file(path) && file_name(path).contains("pytorch_model"))
}

/// Whether a source that names the file `name` is read as an index. Any JSON file is.
pub(crate) fn is_index(name: &str) -> bool {
    has_extension(name, &["json"])
}

/// Whether `name`, among the files of a folder, is the index of some shards or of a pipeline.
pub(crate) fn is_any_index(name: &str) -> bool {
    name.contains(".index.") || name == PIPELINE_INDEX
}

/// Whether `name` is a loadable weight file or an index, so that a load of its folder could take it for the model's.
pub(crate) fn is_weights_or_index(name: &str) -> bool {
    is_weight_file(name) || is_any_index(name)
}

/// Whether a source that ends in `name` is more likely a file than a folder.
pub(crate) fn names_a_file(name: &str) -> bool {
    is_index(name) || holds_weights(name)
}

/// Whether `name`, or its stem, is that of a file that looks like weights by its extension, and is not the model.
pub(super) fn is_auxiliary(name: &str) -> bool {
    AUXILIARY_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
        || has_word(name, "mmproj")
        || has_word(name, "imatrix")
}

/// Whether `stem` is that of the weights for Meta's or Mistral's own code, which often lie beside those for
/// transformers.
pub(super) fn is_consolidated(stem: &str) -> bool {
    stem.starts_with("consolidated")
}

/// Whether `path` has the extension of a config, a vocabulary, a template or code, and is not the index of some shards.
pub(crate) fn is_config(path: &str) -> bool {
    has_extension(path, &CONFIG_EXTENSIONS) && !path.contains(".index.")
}

/// Whether `path` is for people to read or look at.
pub(crate) fn is_document(path: &str) -> bool {
    let name = file_name(path).to_lowercase();
    DOCUMENT_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) || has_extension(&name, &DOCUMENT_EXTENSIONS)
}

/// Whether `path` may hold a part of the weights, in a folder whose format mega does not know. Any file may, unless it
/// is known to be something else.
pub(crate) fn is_payload(path: &str) -> bool {
    holds_weights(path) || !(is_config(path) || is_document(path) || is_hidden(path) || path.contains(".index."))
}

/// Whether a call that wants a config, a tokenizer or a processor, and no weights, fetches this file.
pub(crate) fn is_for_config_calls(path: &str, size: u64) -> bool {
    let name = file_name(path).to_lowercase();
    // A speech processor keeps its n-grams in this folder.
    let is_ngrams = path.starts_with("language_model/") && !must_be_loadable(&name);
    if is_ngrams || TOKENIZER_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
        return true;
    }
    let may_be_weights = holds_weights(&name) || has_extension(&name, &DATA_EXTENSIONS) || name.contains(".data-");
    size <= LARGEST_CONFIG && !may_be_weights && !name.contains(".index.")
}

/// Whether `path`, or a folder that it lies in, starts with a dot. The few dot files that describe weights do not
/// count.
pub(crate) fn is_hidden(path: &str) -> bool {
    let name = file_name(path);
    let is_in_hidden_folder = parent_folders(path).any(|folder| folder.starts_with('.'));
    is_in_hidden_folder || (name.starts_with('.') && !NEEDED_DOT_FILES.contains(&name))
}

/// Whether `path` is mega's own record of a folder, which is no part of the model and is never copied.
pub(crate) fn is_bookkeeping(path: &str) -> bool {
    [MANIFEST, JOURNAL].contains(&path) || path.split('/').any(|part| BOOKKEEPING_NAMES.contains(&part))
}

/// Whether `path`, or a folder that it lies in, is what a trainer leaves behind. A folder's path ends in a slash.
pub(crate) fn is_training_leftover(path: &str) -> bool {
    parent_folders(path).any(is_leftover_folder) || is_leftover_file(file_name(path))
}

/// The names of the folders that `path` lies in.
fn parent_folders(path: &str) -> impl Iterator<Item = &str> {
    path.rsplit('/').skip(1)
}

fn is_leftover_folder(name: &str) -> bool {
    LEFTOVER_FOLDERS.contains(&name) || name.starts_with("checkpoint-") || name.starts_with("tmp-checkpoint-")
}

fn is_leftover_file(name: &str) -> bool {
    name == "trainer_state.json"
        || name.starts_with("events.out.tfevents.")
        || has_extension(name, &["log"])
        || without_extension(name, &["pt", "pth", "bin", "safetensors"]).is_some_and(is_training_state)
        || (name.starts_with("random_states_") && name.ends_with(".pkl"))
}

fn is_training_state(stem: &str) -> bool {
    let without_rank = match stem.rsplit_once(['_', '-']) {
        Some((rest, rank)) if is_number(rank) => rest,
        _ => stem,
    };
    TRAINING_STATES.contains(&without_rank) || stem.ends_with("optim_states")
}

//! Works out, from file names alone, which of a destination's weights a push replaces, and which compete with its own.
//!
//! A *set* is a single weight file, or shards with their index, in one format. Two sets are *copies* of one model if
//! they are in the same folder and differ only in their format, or in which of the usual names they have. A variant, an
//! adapter or a component has another name or folder. So it is not a copy, and pushing one never replaces another.
//!
//! Files *compete* with new weights if a load would take them instead, take both, or fail to choose.

use std::collections::{BTreeMap, BTreeSet};

use crate::format::layout;

const PIPELINE_INDEX: &str = "model_index.json";
const USUAL_NAMES: [&str; 3] = ["model", "pytorch_model", "consolidated"];
/// The prefixes of the words that name a precision or a quantisation, such as `fp16` and `q4_0`. A number follows.
const NUMBER_TYPES: [&str; 10] = ["fp", "bf", "f", "int", "q", "iq", "tq", "mxfp", "nvfp", "nf"];

/// What the files of one set have in common, and what tells it from other sets.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SetId<'a> {
    folder: &'a str,
    /// The file name without shard numbers and format, but with the variant, as in `model.fp16`.
    stem: String,
    /// The extension of its weight files.
    format: String,
}

/// Each set with the paths of its files.
type Sets<'a> = BTreeMap<SetId<'a>, Vec<&'a str>>;

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_digit())
}

fn is_format(word: &str) -> bool {
    layout::holds_weights(&format!("model.{word}"))
}

fn file_name(path: &str) -> &str {
    &path[layout::parent(path).len()..]
}

/// Whether `name` has one of PyTorch's extensions, which many other kinds of file have too.
pub(super) fn has_generic_extension(name: &str) -> bool {
    let extension = name.rsplit('.').next().unwrap_or_default();
    ["bin", "pt", "pth", "ckpt"].contains(&&*extension.to_ascii_lowercase())
}

/// Whether `path` is the index of some shards.
pub(crate) fn is_index(path: &str) -> bool {
    path.ends_with(".json") && set_of(path).is_some()
}

/// Whether `path` is a weight file or an index.
pub(crate) fn is_weights(path: &str) -> bool {
    set_of(path).is_some()
}

/// `name` without `-00001-of-00003`, `-rank-0` and `-part-0`.
fn without_numbering(name: &str) -> String {
    let mut parts = Vec::new();
    for part in name.split('.') {
        let mut words: Vec<_> = part.split('-').collect();
        let is_count = |words: &[&str]| is_number(words[0]) && words[1] == "of" && is_number(words[2]);
        if let Some(at) = words.windows(3).position(is_count) {
            words.drain(at..at + 3);
        }
        // Only after `model` do these number shards. In `style-lora-rank-16`, the number is part of the name.
        while words[0] == "model"
            && let Some(at) = words.windows(2).position(|it| ["rank", "part"].contains(&it[0]) && is_number(it[1]))
        {
            words.drain(at..at + 2);
        }
        parts.push(words.join("-"));
    }
    parts.join(".")
}

/// The set that `path` belongs to, or `None` if it is neither a weight file nor an index.
fn set_of(path: &str) -> Option<SetId<'_>> {
    let (folder, name) = (layout::parent(path), without_numbering(file_name(path)));
    let mut words: Vec<_> = name.split('.').collect();
    if layout::is_hidden(path) {
        return None;
    }
    let mut format = words.pop()?;
    // In the name of an index, the variant may come after `index`, before it, or before the format.
    if format == "json" {
        words.remove(words.iter().rposition(|word| *word == "index")?);
        format = words.remove(words.iter().rposition(|word| is_format(word))?);
    }
    if !is_format(format) || words.is_empty() {
        return None;
    }
    // Drop a repeated format, as in `model.safetensors-00001-of-00002.safetensors`, and the rank in Meta's
    // `consolidated.00.pth`.
    let is_ranked = words[0] == "consolidated";
    words.retain(|word| *word != format && !(is_ranked && is_number(word)));
    // Each rank of a torch.distributed.checkpoint has a different name, so all such files in a folder are one set.
    let stem = if format == "distcp" { String::new() } else { words.join(".") };
    Some(SetId { folder, stem, format: format.to_ascii_lowercase() })
}

impl SetId<'_> {
    fn is_copy_of(&self, other: &Self) -> bool {
        let model = |stem: &str| {
            let (name, variant) = stem.split_once('.').unwrap_or((stem, ""));
            let name = if USUAL_NAMES.contains(&name) { "model" } else { name };
            (name.to_owned(), variant.to_owned())
        };
        // Only these formats replace each other. An export such as ONNX or GGUF is an addition, and replaces nothing.
        let is_interchangeable = |id: &Self| ["safetensors", "mega", "bin"].contains(&&*id.format);
        let are_alike = self.format == other.format || is_interchangeable(self) && is_interchangeable(other);
        are_alike && self.folder == other.folder && model(&self.stem) == model(&other.stem)
    }

    /// The words of its name that say that it is an adapter, or which precision or quantisation it has.
    fn variant(&self) -> Vec<String> {
        let is_type = |word: &str| {
            let mut rests = NUMBER_TYPES.iter().filter_map(|start| word.strip_prefix(start));
            rests.any(|rest| is_number(rest.split('_').next().unwrap_or_default()))
        };
        let mut variant = Vec::new();
        if self.format == "gguf" {
            variant.push(self.format.clone());
        }
        for part in self.stem.to_lowercase().split(['.', '-']) {
            if is_type(part) {
                variant.push(part.into());
                continue;
            }
            let marks_variant = |word: &&str| is_type(word) || ["adapter", "lora", "ema"].contains(word);
            variant.extend(part.split('_').filter(marks_variant).map(String::from));
        }
        variant
    }

    /// Whether the same load could mean either set. `model.NAME` does not compete with `model`, since that is how
    /// Transformers spells any variant.
    fn competes_with(&self, other: &Self) -> bool {
        let extends = |a: &Self, b: &Self| a.stem.rsplit_once('.').is_some_and(|(base, _)| base == b.stem);
        self.folder == other.folder
            && self.variant() == other.variant()
            && !extends(self, other)
            && !extends(other, self)
    }
}

/// Groups `paths` into sets. Paths that are not weights are ignored.
fn sets<'a>(paths: impl IntoIterator<Item = &'a str>) -> Sets<'a> {
    let mut sets = Sets::new();
    for path in paths {
        if let Some(id) = set_of(path) {
            sets.entry(id).or_default().push(path);
        }
    }
    sets
}

/// The files of the sets for which `wanted` is true.
fn files_of<'a>(sets: &Sets<'a>, wanted: impl Fn(&SetId<'a>) -> bool) -> Vec<&'a str> {
    sets.iter().filter(|(id, _)| wanted(id)).flat_map(|(_, paths)| paths).copied().collect()
}

/// The index or the files that a load would choose among `paths`, which are in one folder. `None` if it would fail.
fn files_a_load_takes(paths: &[&str]) -> Option<Vec<String>> {
    let names: BTreeSet<_> = paths.iter().map(|path| file_name(path)).collect();
    layout::choose("", &Vec::from_iter(names), None).ok().map(layout::ChosenWeights::into_names)
}

/// Whether a load takes the `new` files when they are alone, but takes something else or fails with `others` beside
/// them.
fn is_shadowed_by(new: &[&str], others: &[&str]) -> bool {
    files_a_load_takes(new).is_some_and(|alone| Some(alone) != files_a_load_takes(&[new, others].concat()))
}

/// The weights that a push brings.
pub(super) struct NewWeights<'a> {
    sets: Sets<'a>,
    /// The sets with a file that the destination has not published yet.
    changed: BTreeSet<SetId<'a>>,
}

/// The paths of the shards that each of a destination's indexes names.
pub(crate) type Indexes = BTreeMap<String, Vec<String>>;

impl<'a> NewWeights<'a> {
    /// `changed` are those of `paths` that the push changes. Paths that are not weights are ignored.
    pub fn new(paths: &[&'a str], changed: &[&'a str]) -> Self {
        Self { sets: sets(paths.iter().copied()), changed: sets(changed.iter().copied()).into_keys().collect() }
    }

    /// The files among `before` that the push supersedes. The result may include names that the push writes again.
    ///
    /// For each set that the push changes, these are its old files, the copy that a load takes at present, and any copy
    /// that a load would prefer to the new one. Other copies do no harm, and are kept.
    pub fn replaced(&self, before: &[&'a str], indexes: &'a Indexes) -> BTreeSet<&'a str> {
        let old_sets = sets(before.iter().copied());
        let mut replaced = BTreeSet::new();
        for id in &self.changed {
            replaced.extend(old_sets.get(id).into_iter().flatten());
            let new = files_of(&self.sets, |other| other.is_copy_of(id));
            if files_a_load_takes(&new).is_none() {
                continue;
            }
            let was_loaded = files_a_load_takes(&files_of(&old_sets, |other| other.is_copy_of(id))).unwrap_or_default();
            let old_copies =
                old_sets.iter().filter(|(other, _)| other.is_copy_of(id) && !self.sets.contains_key(other));
            for (_, copy) in old_copies {
                let was_the_model = copy.iter().any(|path| was_loaded.iter().any(|name| name == file_name(path)));
                if was_the_model || is_shadowed_by(&new, copy) {
                    replaced.extend(copy);
                }
            }
        }
        // The shards of a replaced index go with it, whatever their names are.
        let named =
            indexes.iter().filter(|(index, _)| replaced.contains(index.as_str())).flat_map(|(_, shards)| shards);
        let named: Vec<_> = named.map(String::as_str).filter(|shard| layout::holds_weights(shard)).collect();
        replaced.extend(named);
        replaced
    }

    /// Whether the push changes any weights in the folder of `path`.
    pub fn changes_folder_of(&self, path: &str) -> bool {
        self.changed.iter().any(|id| id.folder == layout::parent(path))
    }

    /// Whether `path` is a shard of a set that the push changes.
    pub fn changes_set_of(&self, path: &str) -> bool {
        !is_index(path) && set_of(path).is_some_and(|id| self.changed.contains(&id))
    }

    /// Whether `path` belongs to an older copy of weights that the push changes, in a set that the push does not bring.
    pub fn outdates(&self, path: &str) -> bool {
        let is_outdated =
            |id: SetId<'_>| !self.sets.contains_key(&id) && self.changed.iter().any(|it| it.is_copy_of(&id));
        set_of(path).is_some_and(is_outdated)
    }

    /// The files among `kept` that a load would take instead of the new weights, or together with them, or could not
    /// choose between.
    pub fn competing_files(&self, kept: &[&'a str], indexes: &Indexes) -> BTreeSet<&'a str> {
        let new: BTreeSet<_> = self.sets.values().flatten().copied().collect();
        let names_only_new_files =
            |path: &str| indexes.get(path).is_some_and(|it| it.iter().all(|it| new.contains(&**it)));
        let mut competing = BTreeSet::new();
        for (id, others) in sets(kept.iter().copied().filter(|path| !names_only_new_files(path))) {
            // A new index beside an old single file of the same name is ambiguous. If the shards are not numbered, the
            // names alone do not show that, so it is checked separately.
            let has_new_index = self.sets.get(&id).is_some_and(|paths| paths.iter().any(|path| is_index(path)));
            let has_single = others.iter().any(|path| file_name(path) == format!("{}.{}", id.stem, id.format));
            let similar = files_of(&self.sets, |new| new.competes_with(&id));
            if (has_new_index && has_single) || is_shadowed_by(&similar, &others) {
                competing.extend(others);
            }
        }
        // A load prefers a pipeline to any weights beside the pipeline's index.
        let is_plain_model = |id: &SetId<'_>| id.folder.is_empty() && id.variant().is_empty();
        let brings_model = files_a_load_takes(&files_of(&self.sets, is_plain_model)).is_some();
        if brings_model && kept.contains(&PIPELINE_INDEX) {
            competing.insert(PIPELINE_INDEX);
        }
        competing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARDS: &str =
        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors model.safetensors.index.json";

    /// What a push of `new` deletes from `old`, and which of the remaining files compete with it.
    fn outcome(old: &str, new: &str) -> (String, String) {
        let (old, new): (Vec<_>, Vec<_>) = (old.split(' ').collect(), new.split(' ').collect());
        let (weights, indexes) = (NewWeights::new(&new, &new), Indexes::new());
        let replaced = weights.replaced(&old, &indexes);
        let others = old.iter().copied().filter(|path| !new.contains(path));
        let (deleted, kept): (Vec<_>, Vec<_>) = others.partition(|path| replaced.contains(path));
        (deleted.join(" "), Vec::from_iter(weights.competing_files(&kept, &indexes)).join(" "))
    }

    #[test]
    fn another_sharding_or_format_replaces_a_set() {
        for (old, new) in [
            (SHARDS, "model.safetensors"),
            ("model.safetensors", SHARDS),
            ("pytorch_model.bin", SHARDS),
            (SHARDS, "pytorch_model.bin"),
            (SHARDS, "consolidated.safetensors"),
            ("model.fp16-00001-of-00001.safetensors model.safetensors.index.fp16.json", "model.fp16.safetensors"),
            ("adapter_model.bin", "adapter_model.safetensors"),
            ("m-Q4_0-00001-of-00002.gguf m-Q4_0-00002-of-00002.gguf", "m-Q4_0.gguf"),
            ("model-rank-1-part-0.safetensors", "model-rank-0-part-0.safetensors"),
            ("__1_0.distcp", "__0_0.distcp"),
        ] {
            assert_eq!(outcome(old, new), (old.into(), String::new()), "{new}");
        }
    }

    #[test]
    fn other_things_neither_replace_a_set_nor_compete_with_it() {
        for (old, new) in [
            (SHARDS, "adapter_model.safetensors"),
            (SHARDS, "pytorch_lora_weights.safetensors"),
            (SHARDS, "model.fp16.safetensors"),
            (SHARDS, "model.onnx"),
            (SHARDS, "model.gguf"),
            (SHARDS, "model-Q4_0.gguf"),
            ("adapter_model.safetensors model.fp16.safetensors mtp.safetensors", SHARDS),
            ("m-Q4_K_M.gguf mmproj-F16.gguf", "m-Q4_K_S.gguf"),
            ("unet/diffusion_pytorch_model.bin model_index.json", "vae/diffusion_pytorch_model.safetensors"),
            ("model.safetensors pytorch_model.bin consolidated.safetensors", "model.safetensors"),
        ] {
            assert_eq!(outcome(old, new), (String::new(), String::new()), "{new}");
        }
    }

    #[test]
    fn weights_of_another_name_compete_and_are_not_deleted() {
        for (old, new) in [
            ("model.safetensors", "weights.safetensors"),
            ("a.safetensors", "b.safetensors"),
            ("model.safetensors", "model.pt"),
            ("style-lora-rank-64.safetensors", "style-lora-rank-16.safetensors"),
            ("step-100.pt", "step-200.pt"),
            ("model_index.json", "model.safetensors"),
        ] {
            assert_eq!(outcome(old, new), (String::new(), old.into()), "{new}");
        }
    }
}

//! Which of a folder's files make up its model. Pure: it sees only names, and those of subfolders end in a slash.

mod copies;
mod handover;
mod kinds;
mod rivals;

use std::collections::{BTreeMap, BTreeSet};

pub(crate) use self::copies::base_name;
pub(crate) use self::copies::{has_variants, of_variant};
pub(crate) use self::handover::{Handover, describes_model, is_model_file_below, lacks_weights};
pub(crate) use self::kinds::{
    foreign_format, holds_weights, is_bookkeeping, is_config, is_document, is_for_config_calls, is_hidden, is_payload,
    is_training_leftover, names_its_format,
};
pub(crate) use self::rivals::{single_beside, two_sets};
use crate::base::error::some_of;
use crate::{Error, ErrorKind, Result};

pub(crate) const PIPELINE_INDEX: &str = "model_index.json";

const NOTHING_THERE: &str = "there is nothing at";

/// Where a folder cannot be listed, these are asked for, one row at a time.
pub(crate) const USUAL_WEIGHTS: [&[&str]; 2] = [
    &["model.safetensors", "model.safetensors.index.json", "model.mega", "model.mega.index.json"],
    &[
        "diffusion_pytorch_model.safetensors.index.json",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.mega.index.json",
        "diffusion_pytorch_model.bin",
        "consolidated.safetensors",
        "adapter_model.safetensors",
        "model.gguf",
        "pytorch_model.bin.index.json",
        "pytorch_model.bin",
        "model.pt",
        "model.pth",
        PIPELINE_INDEX,
    ],
];

#[rustfmt::skip]
pub(crate) const USUAL_COMPANIONS: [&str; 18] = [
    "config.json", "generation_config.json", "adapter_config.json", "params.json", "preprocessor_config.json",
    "processor_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja",
    "chat_template.json", "scheduler_config.json",
];

/// A pipeline without an index is told by these subfolders, which may have a number, as `text_encoder_2` does.
const USUAL_MODELS: [&str; 9] =
    ["transformer", "unet", "vae", "vqvae", "prior", "movq", "controlnet", "text_encoder", "image_encoder"];
/// Those that have no weights, or that people leave out.
const USUAL_HELPERS: [&str; 4] = ["safety_checker", "tokenizer", "scheduler", "feature_extractor"];
const PRECISIONS: [&str; 7] = ["fp8", "fp16", "bf16", "fp32", "ema", "non_ema", "no_ema"];
/// How the names start of what lies beside weights with the same extension, and is no model.
#[rustfmt::skip]
const BYSTANDERS: [&str; 16] = [
    "training_args", "optimizer", "scheduler", "scaler", "rng_state", "random_states", "trainer_state", "tokenizer",
    "openvino", "mmproj", "imatrix", "mtp-", "mtp_", "draft-", "eagle3-", "dflash-",
];

/// A format's file names.
struct Family {
    /// What an index has before `.index.json`.
    index: Option<&'static str>,
    extensions: &'static [&'static str],
    /// Whether files without numbers can be one model.
    joins: bool,
}

/// In the order of preference.
const FAMILIES: [Family; 5] = [
    Family { index: Some("mega"), extensions: &[], joins: true },
    Family { index: Some("safetensors"), extensions: &["safetensors"], joins: true },
    Family { index: None, extensions: &["mega"], joins: true },
    Family { index: None, extensions: &["gguf"], joins: false },
    Family { index: Some("bin"), extensions: &["bin", "pt", "pth", "ckpt"], joins: false },
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Choice {
    Index(String),
    Files {
        /// Sorted. A numbered set is complete here, whether or not the folder has it all.
        names: Vec<String>,
        /// Files of the same format that are no known kind of second copy.
        passed_over: Vec<String>,
    },
    /// One that is named after a quantisation.
    Subfolder(String),
}

impl Choice {
    pub fn into_names(self) -> Vec<String> {
        match self {
            Self::Index(name) | Self::Subfolder(name) => vec![name],
            Self::Files { names, .. } => names,
        }
    }
}

/// `name` without `suffix`, in any case.
fn without<'a>(name: &'a str, suffix: &str) -> Option<&'a str> {
    let (rest, end) = name.split_at_checked(name.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(rest)
}

fn without_extension<'a>(name: &'a str, extensions: &[&str]) -> Option<&'a str> {
    extensions.iter().find_map(|extension| without(name, extension)?.strip_suffix('.'))
}

pub(crate) fn is_index(name: &str) -> bool {
    without(name, ".json").is_some()
}

pub(crate) fn is_weight_file(name: &str) -> bool {
    without(name, ".megakv").is_some()
        || FAMILIES.iter().any(|family| without_extension(name, family.extensions).is_some())
}

/// Whether a source that ends in `name` is likelier a file than a folder.
pub(crate) fn names_a_file(name: &str) -> bool {
    is_index(name) || holds_weights(name)
}

/// Whether a load of its folder could take this file for the model's.
pub(crate) fn is_rival(name: &str) -> bool {
    is_weight_file(name) || is_any_index(name)
}

/// The place of a weight file's or an index's format in the order of preference. The lowest is preferred.
pub(crate) fn rank(name: &str) -> Option<usize> {
    FAMILIES.iter().position(|family| !family.sets(&[name]).is_empty())
}

/// Whether it is the index of some shards, or of a pipeline.
pub(crate) fn is_any_index(name: &str) -> bool {
    name.contains(".index.") || name == PIPELINE_INDEX
}

/// The folders of a path, with the last slash.
pub(crate) fn parent(name: &str) -> &str {
    &name[..name.rfind('/').map_or(0, |slash| slash + 1)]
}

fn component_kind(folder: &str) -> &str {
    folder.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_' || c == '/')
}

pub(crate) fn is_usual_component(folder: &str) -> bool {
    must_have_weights(folder) || USUAL_HELPERS.contains(&component_kind(folder))
}

pub(crate) fn is_part_of_model(folder: &str) -> bool {
    must_have_weights(folder) || is_quantisation(folder) || folder == "original"
}

pub(crate) fn must_have_weights(component: &str) -> bool {
    USUAL_MODELS.contains(&component_kind(component))
}

/// Dot files include the `._` twins that macOS leaves beside every file.
fn is_visible(name: &str) -> bool {
    !name.starts_with('.') && mega_cache::is_safe_name(name.strip_suffix('/').unwrap_or(name))
}

/// A usual name as transformers and diffusers spell it for `variant`.
pub(crate) fn with_variant(name: &str, variant: &str) -> String {
    match name.rsplit_once('.').filter(|_| name != PIPELINE_INDEX) {
        Some((stem, extension)) => format!("{stem}.{variant}.{extension}"),
        None => name.into(),
    }
}

/// The names of all parts of the split GGUF file that `name` is a part of, or else `name` alone.
pub(crate) fn parts(name: &str) -> Vec<String> {
    let numbered = without(name, ".gguf").and_then(|_| Numbering::of(name));
    let all = numbered.map(|numbered| numbered.expected(numbered.at()).take(10_000).map(move |at| numbered.name(at)));
    all.map(Iterator::collect)
        .filter(|all: &Vec<String>| all.iter().any(|part| part == name))
        .unwrap_or_else(|| vec![name.into()])
}

/// The shards that `index` most likely lists: those numbered after it, if they are one whole set.
pub(crate) fn likely_shards(index: &str, names: &[&str]) -> Vec<String> {
    let (stem, after) = without(index, ".index.json").and_then(|name| name.rsplit_once('.')).unwrap_or_default();
    let numbered = names.iter().filter_map(|name| Some((Numbering::of(name)?, *name)));
    let set: Vec<_> = numbered.filter(|(n, _)| n.before == stem && n.after.strip_prefix('.') == Some(after)).collect();
    let is_whole = set.iter().all(|(numbering, _)| numbering.count.parse() == Ok(set.len()));
    set.into_iter().filter(|_| is_whole).map(|(_, name)| name.into()).collect()
}

/// The first of `names` that is in a complete numbered set.
pub(crate) fn first_of_whole_set<'a>(names: &[&'a str]) -> Option<&'a str> {
    numbered_sets(names).into_iter().find(|set| set.all_names().len() == set.found.len()).map(|set| set.found[0])
}

/// The parts that are missing, if all weights among `names`, in whatever format, are of one numbered set.
pub(crate) fn missing_parts(names: &[&str]) -> Vec<String> {
    let weights = names.iter().filter(|name| holds_weights(name)).count();
    match &numbered_sets(names)[..] {
        [set] if set.found.len() == weights => set.all_names().split_off(weights),
        _ => Vec::new(),
    }
}

fn numbered_sets<'a>(names: &[&'a str]) -> Vec<Set<'a>> {
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for &name in names.iter().filter(|name| holds_weights(name)) {
        if let Some(Numbering { before, count, after, .. }) = Numbering::of(name) {
            sets.entry(([before, after].concat(), count)).or_default().push(name);
        }
    }
    sets.into_iter().map(|((stem, count), found)| Set { stem, is_index: false, count: Some(count), found }).collect()
}

/// Whether `name` is that of one rank's share of a model, or of the folder that holds it.
pub(crate) fn is_of_a_rank(name: &str) -> bool {
    let name = name.to_lowercase();
    let is_numbered = |after: &str| after.trim_start_matches(['-', '_']).starts_with(|c: char| c.is_ascii_digit());
    name.split("rank").skip(1).any(is_numbered)
}

/// Picks one set of weights among the `names` in `folder`. The `variant` is in lower case.
pub(crate) fn choose(folder: &str, names: &[&str], variant: Option<&str>) -> Result<Choice> {
    let names: Vec<_> = names.iter().copied().filter(|name| is_visible(name)).collect();
    let unclear = |sets: &[Set<'_>]| {
        let choices: Vec<_> = sets.iter().map(|set| format!("`{}`", set.found[0])).take(100).collect();
        let message = format!("`{folder}` holds several sets of weights: {}", choices.join(", "));
        Error::argument(message, "choose one with --variant, or name the index or the file that you want")
    };
    let mut others = Vec::new();
    for family in &FAMILIES {
        let mut sets = family.sets(&names);
        sets.retain(|set| if family.joins { set.stem != "optimizer" } else { !is_bystander(&set.stem) });
        if variant.is_none()
            && sets.iter().all(Set::is_subfolder)
            && FAMILIES[4].sets(&names).iter().any(|set| !is_bystander(&set.stem))
        {
            continue;
        }
        if variant.is_none() && sets.iter().all(|set| is_add_on(&set.stem)) && has_usual_model(&names) {
            continue;
        }
        others.extend(sets.iter().map(|set| set.found[0]));
        match variant {
            Some(variant) => sets.retain(|set| {
                has_word(&set.stem, variant)
                    && set.precision().is_none_or(|(_, own)| own == variant || !own.ends_with(variant))
            }),
            None => sets = without_variants(sets, family),
        }
        let has_index = sets.iter().any(|set| set.is_index);
        let precisions: BTreeSet<_> = sets.iter().filter_map(Set::precision).collect();
        let bases: BTreeSet<_> = precisions.iter().map(|(base, _)| base).collect();
        if variant.is_none() && bases.len() < precisions.len() {
            sets.dedup_by(|a, b| a.stem == b.stem);
            return Err(unclear(&sets));
        }
        sets.retain(|set| set.is_index == has_index);
        let leftovers = rivals::take_leftovers(&mut sets);
        let (chosen, mut passed_over) = prefer(sets, variant.is_some());
        passed_over.extend(leftovers);
        rivals::check(folder, &chosen, family, &names)?;
        match &chosen[..] {
            [] => continue,
            [set] if set.is_index => return Ok(Choice::Index(set.found[0].into())),
            [set] if set.is_subfolder() => return Ok(Choice::Subfolder(set.found[0].into())),
            [_] => {}
            _ if family.joins && chosen.iter().all(|set| !set.is_index && set.count.is_none()) => {}
            _ => return Err(unclear(&chosen)),
        }
        let mut names: Vec<_> = chosen.iter().flat_map(Set::all_names).collect();
        names.sort();
        return Ok(Choice::Files { names, passed_over: passed_over.iter().map(|set| set.found[0].into()).collect() });
    }
    Err(match variant.filter(|_| !others.is_empty()) {
        Some(variant) => {
            let message = format!("`{folder}` has no variant `{variant}`, only {}", some_of(others));
            Error::new(ErrorKind::NotFound, message, "give --variant a part of one of those names, or leave it out")
        }
        None if names.is_empty() => {
            Error::new(ErrorKind::NotFound, format!("{NOTHING_THERE} `{folder}`"), "check its spelling")
        }
        None => {
            let hint = "check the path; it must be the very folder that holds the weight files";
            Error::new(ErrorKind::NotFound, format!("`{folder}` holds no weights, only {}", some_of(names)), hint)
        }
    })
}

/// Whether `error` is that of [`choose`] for a folder with no files.
pub(crate) fn is_nothing_there(error: &Error) -> bool {
    error.to_string().starts_with(NOTHING_THERE)
}

/// Whether `word` stands on its own in `stem`. An underscore may come before it but not after: `q4_k` is not `q4_k_m`.
fn has_word(stem: &str, word: &str) -> bool {
    let stem = stem.to_lowercase();
    stem.match_indices(word).any(|(at, _)| {
        let (before, after) = (&stem[..at], &stem[at + word.len()..]);
        (before.is_empty() || before.ends_with(['.', '-', '_'])) && (after.is_empty() || after.starts_with(['.', '-']))
    })
}

fn is_quantisation(name: &str) -> bool {
    let is_one = |word: &str| {
        let kind = word.split('_').next().unwrap_or_default();
        let bits = ["iq", "tq", "q", "mxfp", "nvfp"].iter().find_map(|start| kind.strip_prefix(start));
        bits.is_some_and(is_number) || ["bf16", "f16", "f32", "f64"].contains(&kind)
    };
    name.to_lowercase().split(['.', '-']).any(is_one)
}

fn is_bystander(stem: &str) -> bool {
    BYSTANDERS.iter().any(|start| stem.starts_with(start)) || has_word(stem, "mmproj") || has_word(stem, "imatrix")
}

/// Whether weights of this name add to a model, and are not one.
fn is_add_on(stem: &str) -> bool {
    stem.to_lowercase().split(['.', '-', '_']).any(|word| ["adapter", "lora", "head", "mtp"].contains(&word))
}

fn has_usual_model(names: &[&str]) -> bool {
    FAMILIES[4].sets(names).iter().any(|set| set.stem == "pytorch_model")
}

fn is_consolidated(stem: &str) -> bool {
    stem.starts_with("consolidated")
}

fn is_number(text: &str) -> bool {
    (1..=6).contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_digit())
}

/// The parts of a name such as `stem-00001-of-00003.gguf`.
#[derive(Clone, Copy)]
struct Numbering<'a> {
    before: &'a str,
    at: &'a str,
    count: &'a str,
    after: &'a str,
}

impl<'a> Numbering<'a> {
    fn of(name: &'a str) -> Option<Self> {
        let (start, end) = name.rsplit_once("-of-")?;
        let ((before, at), (count, after)) =
            (start.rsplit_once('-')?, end.split_at(end.find('.').unwrap_or(end.len())));
        (is_number(at) && is_number(count)).then_some(Self { before, at, count, after })
    }

    fn at(self) -> u32 {
        self.at.parse().unwrap_or_default()
    }

    /// Sets that count from zero end either at their count or just below it.
    fn expected(self, lowest: u32) -> std::ops::Range<u32> {
        lowest.min(1)..self.count.parse::<u32>().unwrap_or_default() + lowest.min(1)
    }

    fn name(self, at: u32) -> String {
        format!("{}-{at:0width$}-of-{}{}", self.before, self.count, self.after, width = self.at.len())
    }
}

/// An index, one file, the files of one numbering, or a subfolder.
struct Set<'a> {
    /// Without extension and numbers. A variant comes last, wherever the name has it.
    stem: String,
    is_index: bool,
    /// The count as it is written.
    count: Option<&'a str>,
    found: Vec<&'a str>,
}

impl Set<'_> {
    fn all_names(&self) -> Vec<String> {
        let mut names: Vec<_> = self.found.iter().map(|name| name.to_string()).collect();
        let numberings: Vec<_> = self.found.iter().filter_map(|name| Numbering::of(name)).collect();
        let found: BTreeSet<_> = numberings.iter().map(|numbering| numbering.at()).collect();
        if let Some(first) = numberings.iter().min_by_key(|numbering| numbering.at()).filter(|_| self.count.is_some()) {
            names.extend(first.expected(first.at()).filter(|at| !found.contains(at)).take(8).map(|at| first.name(at)));
        }
        names
    }

    /// Among quantisations, none is the plain one.
    fn is_gguf(&self) -> bool {
        without(self.found[0], ".gguf").is_some()
    }

    /// The stem without its precision, and that, if it ends in one.
    fn precision(&self) -> Option<(&str, &str)> {
        self.stem.rsplit_once('.').filter(|(_, end)| PRECISIONS.contains(end))
    }

    fn is_subfolder(&self) -> bool {
        self.found[0].ends_with('/')
    }
}

impl Family {
    /// Sorted by stem.
    fn sets<'a>(&self, names: &[&'a str]) -> Vec<Set<'a>> {
        // The variant comes after `index`, before it, or before the format.
        let index_stem = |name: &str| {
            let (before, after) = without(name, ".json")?.rsplit_once(".index")?;
            let (base, variant) = before.rsplit_once(&format!(".{}", self.index?))?;
            let is_word = |word: &str| word.is_empty() || word.starts_with('.');
            (is_word(variant) && is_word(after)).then(|| [base, variant, after].concat())
        };
        let mut sets = BTreeMap::<_, Vec<_>>::new();
        for &name in names {
            let subfolder = name.strip_suffix('/').filter(|name| self.extensions == ["gguf"] && is_quantisation(name));
            // Two files that differ only in their extensions are two sets.
            let id = if let Some(stem) = index_stem(name) {
                (stem, true, None, name)
            } else if let Some(stem) = without_extension(name, self.extensions).or(subfolder) {
                match Numbering::of(stem) {
                    Some(numbering) => ([numbering.before, numbering.after].concat(), false, Some(numbering.count), ""),
                    None => (stem.into(), false, None, name),
                }
            } else {
                continue;
            };
            sets.entry(id).or_default().push(name);
        }
        sets.into_iter().map(|((stem, is_index, count, _), found)| Set { stem, is_index, count, found }).collect()
    }
}

/// Leaves out those such as `model.fp16` of which there is a plain one. A checkpoint's suffix is more often its step.
fn without_variants<'a>(mut sets: Vec<Set<'a>>, family: &Family) -> Vec<Set<'a>> {
    let stems: BTreeSet<_> = sets.iter().map(|set| set.stem.clone()).collect();
    sets.retain(|set| {
        let split = if family.joins { set.stem.rsplit_once('.') } else { set.precision() };
        set.is_gguf() || !split.is_some_and(|(base, _)| stems.contains(base))
    });
    sets
}

/// The sets to load, and those that lose to one with the usual name though they are not second copies of it.
fn prefer(mut sets: Vec<Set<'_>>, are_variants: bool) -> (Vec<Set<'_>>, Vec<Set<'_>>) {
    if !sets.iter().all(|set| is_consolidated(&set.stem)) {
        sets.retain(|set| !is_consolidated(&set.stem));
    }
    let is_usual = |set: &Set<'_>| {
        let base = set.precision().filter(|_| are_variants).map_or(&*set.stem, |(base, _)| base);
        base == "model" && !set.is_gguf() || base == "pytorch_model" && set.found[0].contains(".bin")
    };
    let has_usual = sets.iter().any(is_usual);
    sets.into_iter().partition(|set| !has_usual || is_usual(set))
}

#[cfg(test)]
mod tests;

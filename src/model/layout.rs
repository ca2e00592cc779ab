//! Which of a folder's files make up its model. Pure: it sees only names.

use std::collections::BTreeMap;

use crate::error::some_of;
use crate::{Error, ErrorKind, Result};

/// Where a folder cannot be listed, these are asked for, one row at a time.
pub(super) const USUAL_WEIGHTS: [&[&str]; 2] = [
    &["model.safetensors", "model.safetensors.index.json", "model.mega", "model.mega.index.json"],
    &[
        "diffusion_pytorch_model.safetensors.index.json",
        "diffusion_pytorch_model.safetensors",
        "consolidated.safetensors",
        "adapter_model.safetensors",
        "pytorch_model.bin.index.json",
        "pytorch_model.bin",
    ],
];

#[rustfmt::skip]
pub(super) const USUAL_COMPANIONS: [&str; 17] = [
    "config.json", "generation_config.json", "adapter_config.json", "params.json", "preprocessor_config.json",
    "processor_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "spiece.model",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja",
    "chat_template.json",
];

const COMPANION_EXTENSIONS: [&str; 12] =
    ["json", "txt", "model", "jinja", "py", "tiktoken", "vocab", "bpe", "spm", "codes", "yaml", "yml"];
const UNREAD_EXTENSIONS: [&str; 4] = ["gguf", "bin", "pt", "pth"];

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Index(String),
    Files {
        /// Sorted. A numbered set is complete here, whether or not the folder has it all.
        names: Vec<String>,
        /// Files of the same format that are no known kind of second copy.
        passed_over: Vec<String>,
    },
}

fn has_extension(name: &str, extensions: &[&str]) -> bool {
    name.rsplit_once('.').is_some_and(|(_, found)| extensions.iter().any(|known| found.eq_ignore_ascii_case(known)))
}

pub(super) fn is_index(name: &str) -> bool {
    has_extension(name, &["json"])
}

pub(super) fn is_weight_file(name: &str) -> bool {
    has_extension(name, &["safetensors", "mega"]) || has_extension(name, &UNREAD_EXTENSIONS)
}

pub(super) fn is_companion(name: &str) -> bool {
    has_extension(name, &COMPANION_EXTENSIONS) && is_visible(name) && !name.contains(".index.")
}

/// Dot files include the `._` twins that macOS leaves beside every file.
fn is_visible(name: &str) -> bool {
    !name.starts_with('.') && mega_cache::is_safe_name(name)
}

/// Picks one set of weights among the `names` in `folder`.
pub(super) fn choose(folder: &str, names: &[&str]) -> Result<Choice> {
    let names: Vec<_> = names.iter().copied().filter(|name| is_visible(name)).collect();
    let unclear = |choices: Vec<&str>| {
        let message = format!("`{folder}` holds several sets of weights: {}", some_of(choices));
        Error::argument(message, "name the index or the file that you want")
    };
    for suffix in [".mega.index.json", ".safetensors.index.json"] {
        let (chosen, _) = prefer(sets(&names, suffix));
        match &chosen[..] {
            [] => {}
            [index] => return Ok(Choice::Index(index.found[0].into())),
            _ => return Err(unclear(chosen.iter().map(|set| set.found[0]).collect())),
        }
    }
    for suffix in [".safetensors", ".mega"] {
        let (chosen, others) = prefer(sets(&names, suffix));
        if chosen.len() > 1 && chosen.iter().any(|set| set.count.is_some()) {
            return Err(unclear(chosen.iter().map(|set| set.found[0]).collect()));
        }
        if !chosen.is_empty() {
            let mut names: Vec<_> = chosen.iter().flat_map(|set| set.all_names(suffix)).collect();
            names.sort();
            let passed_over = others.iter().map(|set| set.found[0].into()).collect();
            return Ok(Choice::Files { names, passed_over });
        }
    }
    Err(no_weights(folder, &names))
}

fn no_weights(folder: &str, names: &[&str]) -> Error {
    let unread: Vec<_> = names.iter().filter(|name| has_extension(name, &UNREAD_EXTENSIONS)).collect();
    if !unread.is_empty() {
        let message = format!("`{folder}` holds weights only as GGUF or PyTorch files ({})", some_of(unread));
        let hint = "this build reads safetensors and MEGA; convert the model to one of them";
        return Error::new(ErrorKind::Unsupported, message, hint);
    }
    let holds =
        if names.is_empty() { "no files of its own".into() } else { format!("no weights, only {}", some_of(names)) };
    let hint = "check the path; it must be the very folder that holds the .safetensors or .mega files";
    Error::new(ErrorKind::NotFound, format!("`{folder}` holds {holds}"), hint)
}

/// One file, or the files `stem-00001-of-00003` and so on.
struct Set<'a> {
    stem: &'a str,
    /// The count as it is written.
    count: Option<&'a str>,
    found: Vec<&'a str>,
}

impl Set<'_> {
    fn all_names(&self, suffix: &str) -> Vec<String> {
        let Some(count) = self.count else { return self.found.iter().map(|name| name.to_string()).collect() };
        let numbers =
            |name: &&str| numbering(&name[..name.len() - suffix.len()]).map(|(_, at, _)| (number(at), at.len()));
        let found: Vec<_> = self.found.iter().filter_map(numbers).collect();
        let (lowest, width) = found.iter().min().copied().unwrap_or((1, count.len()));
        // Sets that count from zero end either at their count or just below it.
        let expected = lowest.min(1)..number(count) + lowest.min(1);
        let absent = expected.filter(|at| found.iter().all(|(found, _)| found != at)).take(8);
        let absent = absent.map(|at| format!("{}-{at:0width$}-of-{count}{suffix}", self.stem));
        self.found.iter().map(|name| name.to_string()).chain(absent).collect()
    }
}

fn number(digits: &str) -> u32 {
    digits.parse().unwrap_or_default()
}

/// Splits `stem-00001-of-00003`.
fn numbering(name: &str) -> Option<(&str, &str, &str)> {
    let (rest, count) = name.rsplit_once("-of-")?;
    let (stem, at) = rest.rsplit_once('-')?;
    let is_number = |text: &str| (1..=6).contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_digit());
    (is_number(at) && is_number(count)).then_some((stem, at, count))
}

fn sets<'a>(names: &[&'a str], suffix: &str) -> Vec<Set<'a>> {
    let mut sets: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for name in names {
        let parts = name.len().checked_sub(suffix.len()).and_then(|at| name.split_at_checked(at));
        if let Some((rest, _)) = parts.filter(|(_, end)| end.eq_ignore_ascii_case(suffix)) {
            let id = numbering(rest).map_or((rest, None), |(stem, _, count)| (stem, Some(count)));
            sets.entry(id).or_default().push(*name);
        }
    }
    sets.into_iter().map(|((stem, count), found)| Set { stem, count, found }).collect()
}

/// The sets to load, and those that lose to `model` though they are not second copies of it.
fn prefer(mut sets: Vec<Set<'_>>) -> (Vec<Set<'_>>, Vec<Set<'_>>) {
    let stems: Vec<_> = sets.iter().map(|set| set.stem).collect();
    let is_consolidated = |stem: &str| stem.starts_with("consolidated");
    let has_others = !stems.iter().all(|stem| is_consolidated(stem));
    let is_variant = |stem: &str| stem.rsplit_once('.').is_some_and(|(base, _)| stems.binary_search(&base).is_ok());
    sets.retain(|set| !(is_variant(set.stem) || has_others && is_consolidated(set.stem)));
    let has_model = stems.contains(&"model");
    sets.into_iter().partition(|set| !has_model || set.stem == "model")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(names: &str) -> String {
        match choose("f", &names.split_whitespace().collect::<Vec<_>>()) {
            Ok(Choice::Index(name)) => name,
            Ok(Choice::Files { names, .. }) => names.join(" "),
            Err(error) => error.kind().to_string(),
        }
    }

    #[test]
    fn one_set_is_chosen_in_the_documented_order() {
        for (names, expected) in [
            ("m.mega.index.json model.safetensors.index.json", "m.mega.index.json"),
            ("model.safetensors model.safetensors.index.json", "model.safetensors.index.json"),
            ("consolidated.safetensors.index.json m.safetensors.index.json", "m.safetensors.index.json"),
            ("model.mega model.safetensors model.gguf", "model.safetensors"),
            ("consolidated.safetensors", "consolidated.safetensors"),
            ("consolidated.safetensors m-1-of-1.safetensors", "m-1-of-1.safetensors"),
            ("unet.fp16.safetensors unet.safetensors", "unet.safetensors"),
            ("adapter_model.safetensors model.safetensors", "model.safetensors"),
            ("b.safetensors a.SAFETENSORS ._a.safetensors", "a.SAFETENSORS b.safetensors"),
            ("model.mega", "model.mega"),
        ] {
            assert_eq!(chosen(names), expected, "{names}");
        }
    }

    #[test]
    fn the_absent_parts_of_a_numbered_set_are_named() {
        assert_eq!(chosen("m-02-of-03.mega"), "m-01-of-03.mega m-02-of-03.mega m-03-of-03.mega");
        assert_eq!(chosen("m-0-of-2.mega"), "m-0-of-2.mega m-1-of-2.mega");
        assert_eq!(chosen("m-0-of-1.mega m-1-of-1.mega"), "m-0-of-1.mega m-1-of-1.mega");
    }

    #[test]
    fn an_unclear_or_absent_model_is_refused() {
        for (names, kind) in [
            ("a.safetensors.index.json b.safetensors.index.json", "invalid_argument"),
            ("model.safetensors model-1-of-1.safetensors", "invalid_argument"),
            ("model-1-of-1.safetensors model-1-of-2.safetensors", "invalid_argument"),
            ("pytorch_model.bin", "unsupported"),
            ("config.json", "not_found"),
            ("", "not_found"),
        ] {
            assert_eq!(chosen(names), kind, "{names}");
        }
    }
}

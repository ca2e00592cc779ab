//! The models that `mega prefetch` is asked for: those on the command line, and those in the file of `--list`.
//!
//! That file has one source a line, which `--variant NAME` and `--revision VERSION` may follow. A word that starts with
//! `#` begins a comment. An error gives the number of a line and never its text, which may hold a secret.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use mega_remote::without_secrets;

use super::args::{Common, Prefetch};
use crate::base::os;
use crate::base::text::read_text;
use crate::{Error, Result, Source};

/// A source as the user gave it, with its variant and revision.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct ListedModel {
    source: PathBuf,
    pub variant: Option<String>,
    revision: Option<String>,
}

impl ListedModel {
    pub fn source(&self) -> Source {
        Source::from(&self.source).narrowed(self.variant.as_deref(), self.revision.as_deref())
    }

    /// Whether `other` is this model too, at any revision.
    pub fn is_same_model(&self, other: &Self) -> bool {
        self.source == other.source && self.variant == other.variant
    }

    /// The scheme, and the bucket or host. All local paths have the same.
    pub fn store(&self) -> String {
        let shown = self.shown();
        if shown.contains("://") { shown.split('/').take(3).collect::<Vec<_>>().join("/") } else { String::new() }
    }

    /// The source as it was typed, but without a password or a query, so that it is safe to print.
    pub fn shown(&self) -> String {
        let text = self.source.to_string_lossy();
        match url::Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme())) {
            Some(url) => without_secrets(&format!("{}{}", url.origin().ascii_serialization(), url.path())),
            None if self.source.exists() => text.into(),
            // An S3 URL has no query, and its key may contain a question mark.
            None if text.starts_with("s3://") => without_secrets(&text),
            // This may be a mistyped URL with a query.
            None => without_secrets(&text).split('?').next().unwrap_or_default().into(),
        }
    }
}

/// The models on the command line, followed by those of the list that have not been named yet.
pub(super) fn listed_models(arguments: &Prefetch, common: &Common) -> Result<Vec<ListedModel>> {
    let named = |source: &PathBuf| ListedModel {
        source: source.clone(),
        variant: common.variant.clone(),
        revision: common.revision.clone(),
    };
    let mut models: Vec<_> = arguments.sources.iter().map(named).collect();
    if let Some(path) = &arguments.list {
        let mut seen: HashSet<_> = models.iter().cloned().collect();
        for mut model in read_list(path)? {
            model.variant = model.variant.or(common.variant.clone());
            model.revision = model.revision.or(common.revision.clone());
            if seen.insert(model.clone()) {
                models.push(model);
            }
        }
    }
    Ok(models)
}

fn read_list(path: &Path) -> Result<Vec<ListedModel>> {
    let hint = "give one source a line, with `--variant NAME` or `--revision VERSION` after it if need be";
    let broken = |cause: &str| Error::argument(format!("the list `{}` is broken: {cause}", path.display()), hint);
    let text = read_text(&os::absolute(path)?).map_err(|error| Error::io("read", path.display(), &error))?;
    let text = text.map_err(broken)?;
    let mut models = Vec::new();
    for (line, number) in text.lines().flat_map(|line| line.split('\r')).zip(1..) {
        if let Some(model) = parse_line(line).map_err(|cause| broken(&format!("line {number} {cause}")))? {
            models.push(model);
        }
    }
    Ok(models)
}

/// Parses one line of a list. Returns `None` for a blank line or a comment. An error's text follows "line N".
fn parse_line(line: &str) -> Result<Option<ListedModel>, &'static str> {
    let line = line[..find_word(line, "#")].trim();
    if line.is_empty() {
        return Ok(None);
    }
    let (source, mut options) = line.split_at(find_word(line, "--"));
    if source.is_empty() {
        return Err("names no source");
    }
    let mut model = ListedModel { source: unquoted(source.trim()).into(), variant: None, revision: None };
    while let Some(rest) = options.strip_prefix("--") {
        let option;
        (option, options) = rest.split_at(find_word(rest, "--"));
        let words: Vec<_> =
            option.split(|c: char| c.is_whitespace() || c == '=').filter(|word| !word.is_empty()).collect();
        match words[..] {
            ["variant", name] if model.variant.is_none() => model.variant = Some(unquoted(name).into()),
            ["revision", id] if model.revision.is_none() => model.revision = Some(unquoted(id).into()),
            ["variant", ..] => return Err("needs one name after --variant"),
            ["revision", ..] => return Err("needs one version after --revision"),
            _ => return Err("has an option other than --variant and --revision"),
        }
    }
    Ok(Some(model))
}

/// The offset of the first word in `line` that starts with `prefix`, or the line's length if there is none.
fn find_word(line: &str, prefix: &str) -> usize {
    let starts_word = |at: &usize| line[..*at].chars().next_back().is_none_or(char::is_whitespace);
    line.match_indices(prefix).map(|(at, _)| at).find(starts_word).unwrap_or(line.len())
}

fn unquoted(text: &str) -> &str {
    ['"', '\''].iter().find_map(|quote| text.strip_prefix(*quote)?.strip_suffix(*quote)).unwrap_or(text)
}

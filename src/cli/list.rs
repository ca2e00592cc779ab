//! The models of `mega prefetch`: those on the command line, and those in its list file.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use mega_remote::without_secrets;

use super::args::{Common, Prefetch};
use crate::base::options::file::read_text;
use crate::{Error, Result, Source};

const VARIANT: &str = "--variant";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Wanted {
    source: PathBuf,
    pub variant: Option<String>,
}

impl Wanted {
    pub fn source(&self) -> Source {
        Source::from(&self.source).variant(self.variant.as_deref().unwrap_or_default())
    }

    /// The source as it was typed, less a password or a query.
    pub fn shown(&self) -> String {
        let text = self.source.to_string_lossy();
        match url::Url::parse(&text).ok().filter(|url| ["http", "https"].contains(&url.scheme())) {
            Some(url) => without_secrets(&format!("{}{}", url.origin().ascii_serialization(), url.path())),
            None if self.source.exists() => text.into(),
            // A key may have a question mark in it.
            None if text.starts_with("s3://") => without_secrets(&text),
            // It may be a URL that is mistyped.
            None => without_secrets(&text).split('?').next().unwrap_or_default().into(),
        }
    }
}

/// In the order given.
pub(super) fn wanted(arguments: &Prefetch, common: &Common) -> Result<Vec<Wanted>> {
    let variant = &common.variant;
    let named = arguments.sources.iter().map(|source| Wanted { source: source.clone(), variant: variant.clone() });
    let listed = arguments.list.as_deref().map(read).transpose()?.unwrap_or_default();
    let listed = listed.into_iter().map(|line| Wanted { variant: line.variant.or(variant.clone()), ..line });
    let mut seen: HashSet<_> = named.clone().collect();
    Ok(named.chain(listed.filter(|line| seen.insert(line.clone()))).collect())
}

fn read(path: &Path) -> Result<Vec<Wanted>> {
    let hint = "give one source a line, with `--variant NAME` after it if need be";
    let broken = |cause: &str| Error::argument(format!("the list `{}` is broken: {cause}", path.display()), hint);
    let text =
        read_text(&crate::base::os::absolute(path)?).map_err(|error| Error::io("read", path.display(), &error))?;
    let text = text.map_err(broken)?;
    // A line is not quoted, since it may hold a secret.
    let parse = |(line, number)| parse_line(line).map_err(|cause| broken(&format!("line {number} {cause}")));
    text.lines().flat_map(|line| line.split('\r')).zip(1..).map(parse).filter_map(Result::transpose).collect()
}

fn parse_line(line: &str) -> Result<Option<Wanted>, &'static str> {
    let word_at = |line: &str, start: &str| {
        let starts_word = |at: &usize| line[..*at].chars().next_back().is_none_or(char::is_whitespace);
        line.match_indices(start).map(|(at, _)| at).find(starts_word).unwrap_or(line.len())
    };
    let line = line[..word_at(line, "#")].trim();
    let (source, option) = line.split_at(word_at(line, "--"));
    let variant = match option.strip_prefix(VARIANT).map(|rest| rest.split([' ', '\t', '='])) {
        _ if line.is_empty() => return Ok(None),
        _ if source.is_empty() => return Err("names no source"),
        None if option.is_empty() => None,
        Some(words) => match words.enumerate().filter(|(_, word)| !word.is_empty()).collect::<Vec<_>>()[..] {
            [(1.., name)] => Some(unquoted(name).into()),
            _ => return Err("needs one name after --variant"),
        },
        None => return Err("has an option other than --variant"),
    };
    Ok(Some(Wanted { source: unquoted(source.trim()).into(), variant }))
}

fn unquoted(text: &str) -> &str {
    ['"', '\''].iter().find_map(|quote| text.strip_prefix(*quote)?.strip_suffix(*quote)).unwrap_or(text)
}

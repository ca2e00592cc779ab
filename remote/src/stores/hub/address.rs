//! The grammar of the hub's URLs: `hf://[kind/]org/name[@revision][/path]`, as its own client reads them.

use percent_encoding::percent_decode_str;

use crate::error::{Error, ErrorKind, Result};
use crate::net::address::encode;

/// The kinds of repository other than models. Their addresses start with the kind, which a model's may leave out.
pub(crate) const OTHER_KINDS: [&str; 3] = ["datasets", "spaces", "kernels"];

/// What an `hf://` URL names.
#[derive(Debug, PartialEq)]
pub(super) struct Address {
    /// `org/name` for a model, and `kind/org/name` for any other repository.
    pub repository: String,
    pub revision: String,
    pub path: String,
}

/// The error for one of the hub's storage buckets, which have no commits and another API.
pub(crate) fn bucket_error() -> Error {
    let message = "the hub's buckets cannot be listed; only its repositories can";
    let hint = "give a public file's download link, like https://huggingface.co/buckets/org/name/resolve/FILE";
    Error::new(ErrorKind::Unsupported, message, hint)
}

/// Whether a web address with this `path` is shaped like the hub's links to files: `org/name/resolve/...`.
pub(crate) fn is_download_link(path: &str) -> bool {
    path.contains("/resolve/")
}

/// Whether `revision` can stand as a segment of a URL. URL libraries resolve `.` and `..`.
pub(super) fn is_revision(revision: &str) -> bool {
    !revision.trim_matches('.').is_empty()
}

impl Address {
    /// Parses `text`, which is a URL without its `hf://`.
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |hint: &str| Error::argument("the hf:// URL is not valid", hint);
        let (first, rest) = text.split_once('/').unwrap_or((text, ""));
        let parsed = match first {
            "buckets" => return Err(bucket_error()),
            "model" | "dataset" | "space" | "kernel" | "bucket" => {
                return Err(invalid(&format!("start it with hf://{first}s/")));
            }
            "papers" | "collections" | "docs" => None,
            "models" => Self::parse_repository("", rest),
            kind if OTHER_KINDS.contains(&kind) => Self::parse_repository(&format!("{kind}/"), rest),
            _ => Self::parse_repository("", text),
        };
        parsed.ok_or_else(|| invalid("write it like hf://org/name[@revision][/path]"))
    }

    /// Parses `org/name[@revision][/path]`, and puts `prefix` before the repository's name.
    fn parse_repository(prefix: &str, text: &str) -> Option<Self> {
        let (org, rest) = text.split_once('/')?;
        let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        let (revision, path) = match rest.strip_prefix('@') {
            Some(rest) => {
                // A revision like `refs/pr/3` has two slashes of its own.
                let slashes = if rest.starts_with("refs/") { 2 } else { 0 };
                rest.split_at(rest.match_indices('/').nth(slashes).map_or(rest.len(), |(at, _)| at))
            }
            None => ("main", rest),
        };
        let is_word = |part: &str| !part.trim_matches('.').is_empty() && encode(part) == part;
        let revision = percent_decode_str(revision).decode_utf8().ok()?;
        (is_word(org) && is_word(name) && is_revision(&revision)).then(|| Self {
            repository: format!("{prefix}{org}/{name}"),
            revision: revision.into(),
            path: path.trim_start_matches('/').into(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_revisions_and_paths_are_told_apart() {
        for (text, repository, revision, path) in [
            ("o/n", "o/n", "main", ""),
            ("o/n/", "o/n", "main", ""),
            ("o/n/a/b@c", "o/n", "main", "a/b@c"),
            ("o/n@v1/a/", "o/n", "v1", "a/"),
            ("o/n@refs/pr/3/a", "o/n", "refs/pr/3", "a"),
            ("o/n@feature%2Fx", "o/n", "feature/x", ""),
            ("models/o/n@v1/a", "o/n", "v1", "a"),
            ("datasets/o/n@refs/convert/parquet/a", "datasets/o/n", "refs/convert/parquet", "a"),
            ("spaces/o/n", "spaces/o/n", "main", ""),
            ("o/datasets", "o/datasets", "main", ""),
        ] {
            let expected = Address { repository: repository.into(), revision: revision.into(), path: path.into() };
            assert_eq!(Address::parse(text).unwrap(), expected, "{text}");
        }
        for bad in ["gpt2", "o/", "/n", "o/n@", "../n", "o/n@..", "o/n?x", "models/n", "model/o/n", "papers/1"] {
            assert_eq!(Address::parse(bad).unwrap_err().kind, ErrorKind::InvalidArgument, "{bad}");
        }
    }
}

//! Choosing tensors and files by name.

use globset::{GlobBuilder, GlobMatcher};

use crate::{Error, Result};

/// A glob over whole names of tensors or paths of files: `*`, `?`, `[0-3]` and `{q,k}`. A `*` matches dots and slashes
/// too.
#[derive(Clone, Debug)]
pub struct Pattern(GlobMatcher);

impl Pattern {
    /// Whether the pattern matches all of `name`.
    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name)
    }

    /// The pattern as it was written.
    pub(crate) fn as_str(&self) -> &str {
        self.0.glob().glob()
    }

    /// Whether `name` is chosen by `patterns`. No patterns choose everything.
    pub(crate) fn choose(patterns: &[Self], name: &str) -> bool {
        patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(name))
    }

    /// The error for `patterns` that match no tensor, which is most likely a typo.
    pub(crate) fn unmatched(patterns: &[Self]) -> Error {
        let patterns = crate::base::error::some_of(patterns.iter().map(Self::as_str));
        let hint = "a pattern must match the whole name, as `*.mlp.*` does; `mega inspect` lists the names";
        Error::new(crate::ErrorKind::NotFound, format!("no tensor matches {patterns}"), hint)
    }
}

impl std::str::FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match GlobBuilder::new(text).backslash_escape(true).build() {
            Ok(glob) => Ok(Self(glob.compile_matcher())),
            Err(error) => Err(Error::argument(error.to_string(), "write it like 'model.layers.[0-3].*'")),
        }
    }
}

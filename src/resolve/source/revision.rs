//! The version of a source that a user asks for with `--revision`.

use crate::{Error, ErrorKind, Result};

/// The fewest digits that may stand for an id.
const SHORTEST_PREFIX: usize = 4;
/// The same in a store with commits, where anything shorter is more likely a tag, such as `2024`.
const SHORTEST_COMMIT: usize = 7;

/// The start of a version's id, or on the hub also a branch, a tag or a commit.
#[derive(Clone, Debug)]
pub(crate) struct Revision(String);

impl Revision {
    pub(super) fn new(text: &str) -> Self {
        Self(text.trim().into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn is_hex(&self) -> bool {
        self.0.bytes().all(|digit| digit.is_ascii_hexdigit())
    }

    /// Whether the hub would take it for a commit, and not for a branch or a tag.
    pub fn is_commit(&self) -> bool {
        self.is_hex() && self.0.len() >= SHORTEST_COMMIT
    }

    /// Whether it is `id`, or the start of it.
    pub fn matches(&self, id: &str) -> bool {
        id.starts_with(&self.0.to_ascii_lowercase())
    }

    /// Fails if no version could have this revision. An empty one is refused, since it is most likely an
    /// unset variable in a rollback, which must not load the latest version.
    pub(super) fn check(&self, has_commits: bool) -> Result<()> {
        if self.0.is_empty() {
            return Err(Error::argument("the revision is empty", "give a version, or leave the revision out"));
        }
        if has_commits {
            return Ok(());
        }
        if !self.is_hex() {
            let hint = "give a version as `mega cache ls` shows it; it has only hexadecimal digits. \
                        A registry's tag or digest goes into its URL";
            let message =
                format!("the revision `{self}` is no version's id, and only `hf://` takes a branch or a tag for one");
            return Err(Error::argument(message, hint));
        }
        if self.0.len() < SHORTEST_PREFIX {
            let hint = format!("give at least {SHORTEST_PREFIX} digits of the version");
            return Err(Error::argument(format!("the revision `{self}` is too short"), hint));
        }
        Ok(())
    }

    /// The error for a `source` that is at the version `current`, when no complete copy of this one is at hand.
    pub fn not_found(&self, source: impl std::fmt::Display, current: &str) -> Error {
        let message = format!("`{source}` is at version {current}, and version {self} is not wholly cached");
        let hint = if source.to_string().starts_with("oci://") {
            "`mega cache ls` lists the cached versions; or name that image in the URL, by a tag or by `@sha256:`"
        } else {
            "`mega cache ls` lists the cached versions; or push that version again"
        };
        Error::new(ErrorKind::NotFound, message, hint)
    }

    /// The error for a `source` that is at the version `current`, when this one is cached but was deleted from it.
    pub fn withdrawn(&self, source: impl std::fmt::Display, current: &str) -> Error {
        let message = format!(
            "`{source}` is at version {current}, and the cached version {self} is not used, since the model was \
             deleted from its store after that was cached"
        );
        Error::new(ErrorKind::NotFound, message, "push that version again; `mega push` replaces a model without a gap")
    }

    /// `outage`, with the reason why the cache could not stand in for the store.
    pub fn needs_store(&self, outage: Error) -> Error {
        let hint = format!("`mega cache ls` lists the versions that need no store; or {}", outage.hint());
        outage.with_suffix(&format!("; the cache cannot supply version {self}")).with_hint(&hint)
    }
}

impl std::fmt::Display for Revision {
    /// A misplaced argument may be a URL, so it is shown without secrets.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&mega_remote::without_secrets(&self.0))
    }
}

//! Which of a folder's files the user asks for, in place of the default.

use super::pattern::Pattern;

/// Overrides which of a folder's files are taken. The patterns match whole paths below the folder.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct FileChoice {
    /// Take every file: other copies of the weights, training leftovers and hidden files too.
    pub all: bool,
    /// If there are any, take just the files that match one, whatever they are.
    pub files: Vec<Pattern>,
    /// Leave out the files that match one, whatever else would take them.
    pub exclude_files: Vec<Pattern>,
}

impl FileChoice {
    /// Whether the file at `path` is taken, given whether it is by default.
    pub(crate) fn takes(&self, path: &str, by_default: bool) -> bool {
        let is_wanted = if self.files.is_empty() { self.all || by_default } else { Pattern::choose(&self.files, path) };
        is_wanted && !self.excludes(path)
    }

    /// Whether files are looked for in the folder at `path`, which ends in a slash.
    pub(crate) fn enters(&self, path: &str, by_default: bool) -> bool {
        (by_default || self.may_add()) && !self.excludes(path)
    }

    /// Whether `path` is excluded. A pattern that is just a folder's path, with or without its slash, excludes all in
    /// it.
    fn excludes(&self, path: &str) -> bool {
        let is_above =
            |folder: &str| path.strip_prefix(folder.trim_end_matches('/')).is_some_and(|it| it.starts_with('/'));
        self.exclude_files.iter().any(|pattern| pattern.matches(path) || is_above(pattern.as_str()))
    }

    /// The entries of `files` that have no wildcards. They can be requested by name from a store that has no listings.
    pub(crate) fn plain_names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(Pattern::as_str).filter(|text| !text.contains(['*', '?', '[', '{', '\\']))
    }

    /// Whether it may take a file that is left out by default.
    pub(crate) fn may_add(&self) -> bool {
        self.all || !self.files.is_empty()
    }

    /// Whether it may leave out a file that is taken by default.
    pub(crate) fn may_remove(&self) -> bool {
        !self.files.is_empty() || !self.exclude_files.is_empty()
    }

    /// Text that identifies this choice in the cache's records, or `None` for the default choice.
    pub(crate) fn name(&self) -> Option<String> {
        let texts = |patterns: &[Pattern]| patterns.iter().map(|it| it.as_str().to_owned()).collect::<Vec<_>>();
        match (self.all, self.may_remove()) {
            (false, false) => None,
            (true, false) => Some(Self::ALL.into()),
            (all, true) => Some(serde_json::json!([all, texts(&self.files), texts(&self.exclude_files)]).to_string()),
        }
    }

    /// The [name](Self::name) of the choice that takes every file.
    pub(crate) const ALL: &str = "all";
}

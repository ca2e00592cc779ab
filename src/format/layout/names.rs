//! Taking names and paths apart. Suffixes and extensions match in upper or lower case.

/// `name` without `suffix`, if it ends in that.
pub(super) fn without_suffix<'a>(name: &'a str, suffix: &str) -> Option<&'a str> {
    let (rest, end) = name.split_at_checked(name.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(rest)
}

/// `name` without its dot and extension, if that is one of `extensions`.
pub(super) fn without_extension<'a>(name: &'a str, extensions: &[&str]) -> Option<&'a str> {
    extensions.iter().find_map(|extension| without_suffix(name, extension)?.strip_suffix('.'))
}

pub(super) fn has_extension(name: &str, extensions: &[&str]) -> bool {
    without_extension(name, extensions).is_some()
}

pub(super) fn is_gguf(name: &str) -> bool {
    has_extension(name, &["gguf"])
}

/// The folders of `path`, with the last slash. It is empty if there are none.
pub(crate) fn parent(path: &str) -> &str {
    &path[..path.rfind('/').map_or(0, |slash| slash + 1)]
}

/// What follows the last slash of `path`.
pub(super) fn file_name(path: &str) -> &str {
    &path[parent(path).len()..]
}

/// Whether `text` is one to six digits.
pub(super) fn is_number(text: &str) -> bool {
    (1..=6).contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_digit())
}

/// Whether `word`, which is in lower case, stands on its own in `name`.
///
/// Dots and hyphens separate words. An underscore may come before the word but not after it, since `q4_k` must not
/// match `q4_k_m`.
pub(super) fn has_word(name: &str, word: &str) -> bool {
    let name = name.to_lowercase();
    name.match_indices(word).any(|(at, _)| {
        let before = &name[..at];
        let after = &name[at + word.len()..];
        (before.is_empty() || before.ends_with(['.', '-', '_'])) && (after.is_empty() || after.starts_with(['.', '-']))
    })
}

//! The crate's error: what went wrong, where, and what to do next.
//!
//! The message and the hint are for people, and are safe to print: control characters are escaped, and URLs have no
//! secrets. Code decides by the [`ErrorKind`] and by the `is_*` methods, never by that text.

use std::error::Error as StdError;
use std::fmt::Display;
use std::io;
use std::sync::Arc;

pub(crate) use mega_remote::printable;
use serde::Serialize;

/// The class of a failure. It serialises, and displays, in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// No such source, file or tensor.
    NotFound,
    /// Credentials or file permissions are missing or were refused.
    AccessDenied,
    /// The store gave no usable answer in time.
    Unreachable,
    /// The store kept asking to slow down.
    Throttled,
    /// The model was replaced while it was being read.
    Changed,
    /// A file is cut short or fails its checksum.
    Corrupt,
    /// A file is not what its name says, or breaks its format's rules.
    InvalidFormat,
    /// Valid, but beyond this build.
    Unsupported,
    /// The disk or the memory is full.
    NoSpace,
    /// Offline, and the cache lacks something.
    Offline,
    /// Another process is writing to the same place.
    Conflict,
    /// A GPU or its driver failed.
    Device,
    /// Any other failure of the local system.
    Io,
    /// An argument or setting is wrong.
    InvalidArgument,
}

impl std::fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

/// A particular failure that this crate treats differently from the others of its [`ErrorKind`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Detail {
    /// Something in the cache was deleted or replaced while it was in use.
    RemovedFromCache,
    /// A file is a Git LFS pointer instead of a model file.
    LfsPointer,
    /// A file is an HTML page instead of a model file.
    HtmlPage,
    /// A folder has no files at all.
    EmptyFolder,
}

/// A failure. It holds no secrets.
///
/// It displays as a whole message, which includes the cause. Where that cause is an error of the operating system or of
/// a library, [`source`](StdError::source) returns it too.
#[derive(Clone, Debug, Serialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    hint: String,
    #[serde(skip)]
    detail: Option<Detail>,
    /// Whether starting over is known to be of no use.
    #[serde(skip)]
    is_final: bool,
    /// Whether the cause is that the process has too many open files.
    #[serde(skip)]
    is_out_of_descriptors: bool,
    /// The paths of the files that a model lacks, though it has others.
    #[serde(skip)]
    missing: Box<[String]>,
    #[serde(skip)]
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

/// The result of an operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

const OPEN_FILES_HINT: &str = "raise the limit on open files, as with `ulimit -n 65536`";

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl AsRef<str>, hint: impl Into<String>) -> Self {
        let error = Self {
            kind,
            message: printable(message.as_ref()),
            hint: String::new(),
            detail: None,
            is_final: false,
            is_out_of_descriptors: false,
            missing: Box::default(),
            source: None,
        };
        error.with_hint(&hint.into())
    }

    /// An argument or a setting is wrong.
    pub(crate) fn argument(message: impl AsRef<str>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message, hint)
    }

    /// The file or model `subject` was replaced while it was being read.
    pub(crate) fn changed(subject: &str) -> Self {
        let message = format!("`{subject}` changed while it was being read");
        Self::new(ErrorKind::Changed, message, "wait until its upload has finished, then run again")
    }

    /// Something in the cache was deleted or replaced while it was in use, as by `mega cache rm --force` or a repair.
    pub(crate) fn removed(message: impl AsRef<str>) -> Self {
        let hint = "run again; if it stays, check MEGA_CACHE_DIR, its disk, and what else uses it";
        Self::new(ErrorKind::Io, message, hint).with_detail(Detail::RemovedFromCache)
    }

    /// `action`, such as "read", failed on the local `path`.
    pub(crate) fn io(action: &str, path: impl Display, error: &io::Error) -> Self {
        let (kind, hint) = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => (ErrorKind::NotFound, "check the path"),
            io::ErrorKind::PermissionDenied => (ErrorKind::AccessDenied, "check the permissions"),
            _ if is_no_space(error) => (ErrorKind::NoSpace, "free some space"),
            _ => (ErrorKind::Io, "check the path, the disk and the process's limits"),
        };
        // A URL may have been given in a path's place.
        let path = mega_remote::without_secrets(&path.to_string());
        Self::new(kind, format!("cannot {action} `{path}`: {error}"), hint).with_source(copy_of(error))
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What to do next.
    pub fn hint(&self) -> &str {
        &self.hint
    }

    /// Whether something in the cache was deleted or replaced while it was in use, so that starting over may succeed.
    pub(crate) fn is_removed_from_cache(&self) -> bool {
        self.detail == Some(Detail::RemovedFromCache)
    }

    /// Whether a file is a Git LFS pointer instead of a model file.
    pub(crate) fn is_lfs_pointer(&self) -> bool {
        self.detail == Some(Detail::LfsPointer)
    }

    /// Whether a Git LFS pointer or an HTML page lies where a model file should be.
    pub(crate) fn is_placeholder(&self) -> bool {
        matches!(self.detail, Some(Detail::LfsPointer | Detail::HtmlPage))
    }

    /// Whether no weights were found in a folder because it has no files at all.
    pub(crate) fn is_empty_folder(&self) -> bool {
        self.detail == Some(Detail::EmptyFolder)
    }

    /// Whether starting over is known to be of no use.
    pub(crate) fn is_final(&self) -> bool {
        self.is_final
    }

    /// The paths of the files that the model lacks, if it has others.
    pub(crate) fn missing_files(&self) -> &[String] {
        &self.missing
    }

    /// Replaces the hint, unless the cause is that the process has too many open files. Any call can be the one that
    /// finds no descriptor left, and the usual advice for that call would then mislead.
    pub(crate) fn with_hint(self, hint: &str) -> Self {
        let hint = if self.is_out_of_descriptors { OPEN_FILES_HINT } else { hint };
        Self { hint: printable(hint), ..self }
    }

    /// Keeps `source` as the cause. The message should already say what it says.
    pub(crate) fn with_source(mut self, source: impl StdError + Send + Sync + 'static) -> Self {
        if is_caused_by_too_many_open_files(&source) {
            self.is_out_of_descriptors = true;
            self.hint = OPEN_FILES_HINT.into();
        }
        Self { source: Some(Arc::new(source)), ..self }
    }

    pub(crate) fn with_detail(self, detail: Detail) -> Self {
        Self { detail: Some(detail), ..self }
    }

    /// Records the paths of the files that the model lacks.
    pub(crate) fn with_missing_files(self, missing: Vec<String>) -> Self {
        Self { missing: missing.into(), ..self }
    }

    /// Marks it as a failure that starting over cannot cure.
    pub(crate) fn into_final(self) -> Self {
        Self { is_final: true, ..self }
    }

    /// Appends `more` to the message.
    pub(crate) fn with_suffix(self, more: &str) -> Self {
        Self { message: self.message + &printable(more), ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        // The error inside the `Arc`, so that a caller can downcast it.
        Some(self.source.as_deref()?)
    }
}

impl From<mega_remote::Error> for Error {
    fn from(error: mega_remote::Error) -> Self {
        use mega_remote::ErrorKind as Remote;
        let kind = match error.kind {
            Remote::NotFound => ErrorKind::NotFound,
            Remote::AccessDenied => ErrorKind::AccessDenied,
            Remote::Unreachable => ErrorKind::Unreachable,
            Remote::Throttled => ErrorKind::Throttled,
            Remote::Changed => ErrorKind::Changed,
            Remote::InvalidFormat => ErrorKind::InvalidFormat,
            Remote::Corrupt => ErrorKind::Corrupt,
            Remote::Unsupported => ErrorKind::Unsupported,
            Remote::InvalidArgument => ErrorKind::InvalidArgument,
            Remote::Offline => ErrorKind::Offline,
        };
        Self::new(kind, &error.message, &error.hint).with_source(error)
    }
}

impl From<mega_cache::Error> for Error {
    fn from(error: mega_cache::Error) -> Self {
        if error.is_gone() {
            return Self::removed(error.to_string()).with_source(error);
        }
        let (kind, hint) = if is_no_space(&error.source) {
            (ErrorKind::NoSpace, "free some space, or set MEGA_CACHE_DIR to a larger disk; what was fetched is kept")
        } else {
            (ErrorKind::Io, "set MEGA_CACHE_DIR to a folder that this user can read and write")
        };
        Self::new(kind, error.to_string(), hint).with_source(error)
    }
}

impl From<mega_drivers::Error> for Error {
    fn from(error: mega_drivers::Error) -> Self {
        Self::new(ErrorKind::Device, &error.message, error.hint).with_source(error)
    }
}

/// Whether a write failed for lack of space. Unlike [`mega_cache::Error::is_full`], which is for what an eviction can
/// cure, it includes a file that is too large for its filesystem.
fn is_no_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge)
}

fn is_caused_by_too_many_open_files(error: &(dyn StdError + 'static)) -> bool {
    let io_error = error.downcast_ref::<io::Error>();
    if io_error.and_then(io::Error::raw_os_error) == Some(libc::EMFILE) {
        return true;
    }
    // The `source()` of an `io::Error` would skip the error that it wraps.
    match io_error.and_then(io::Error::get_ref) {
        Some(wrapped) => is_caused_by_too_many_open_files(wrapped),
        None => error.source().is_some_and(is_caused_by_too_many_open_files),
    }
}

/// An error with the same code or kind, and the same text. `io::Error` is not `Clone`.
fn copy_of(error: &io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(code) => io::Error::from_raw_os_error(code),
        None => io::Error::new(error.kind(), error.to_string()),
    }
}

/// A number of bytes as messages show it, such as `1.5 GB`.
pub(crate) fn size(bytes: u64) -> impl Display {
    bytesize::ByteSize(bytes).display().si()
}

/// The first eight of `names` in backquotes, and how many more there are, for a message.
pub(crate) fn some_of<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(8).map(|name| format!("`{}`", name.as_ref())).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failed_read(code: i32) -> Error {
        Error::io("read", "/models/a", &io::Error::from_raw_os_error(code))
    }

    #[test]
    fn an_io_error_is_classified_by_its_code_and_kept_as_the_source() {
        for (code, kind) in [
            (libc::ENOENT, ErrorKind::NotFound),
            (libc::EACCES, ErrorKind::AccessDenied),
            (libc::EDQUOT, ErrorKind::NoSpace),
            (libc::EIO, ErrorKind::Io),
        ] {
            let error = failed_read(code).with_suffix(" (twice)").with_hint("try again");
            assert_eq!(error.kind(), kind);
            let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
            assert_eq!(source.and_then(io::Error::raw_os_error), Some(code));
        }
    }

    #[test]
    fn running_out_of_descriptors_overrides_any_other_hint() {
        assert_eq!(failed_read(libc::EIO).with_hint("check the disk").hint(), "check the disk");
        assert_eq!(failed_read(libc::EMFILE).with_hint("check the disk").hint(), OPEN_FILES_HINT);
        let wrapped =
            Error::argument("cannot start", "check the path").with_source(io::Error::other(failed_read(libc::EMFILE)));
        assert_eq!(wrapped.hint(), OPEN_FILES_HINT);
    }

    #[test]
    fn a_detail_does_not_depend_on_the_text() {
        let removed = Error::removed("`a` is gone");
        assert!(removed.clone().with_suffix(", twice").with_hint("run again").is_removed_from_cache());
        assert!(!Error::new(removed.kind(), removed.to_string(), removed.hint()).is_removed_from_cache());
    }

    #[test]
    fn json_has_the_kind_the_message_and_the_hint_and_no_secret() {
        let error = Error::io("read", "https://host/a?token=secret", &io::ErrorKind::NotFound.into()).into_final();
        let json = serde_json::to_value(&error).unwrap();
        assert_eq!(Vec::from_iter(json.as_object().unwrap().keys()), ["kind", "message", "hint"]);
        assert_eq!(json["kind"], "not_found");
        assert!(!format!("{json} {error:?}").contains("secret"));
    }
}

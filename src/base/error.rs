//! Failures: what went wrong, where, and what to do next.

use std::io;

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

/// A failure. It holds no secrets.
#[derive(Clone, Debug, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    hint: String,
    #[serde(skip)]
    is_removal: bool,
    /// Whether starting over is known to be of no use.
    #[serde(skip)]
    is_final: bool,
    /// The paths of the files that a model lacks, though it has others.
    #[serde(skip)]
    missing: Box<[String]>,
}

/// The result of an operation of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl AsRef<str>, hint: impl Into<String>) -> Self {
        let message = printable(message.as_ref());
        Self { kind, message, hint: String::new(), is_removal: false, is_final: false, missing: Box::default() }
            .with_hint(&hint.into())
    }

    /// The class of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What to do next.
    pub fn hint(&self) -> &str {
        &self.hint
    }

    /// Something in the cache was deleted or replaced under the work, as by `mega cache rm --force` or a repair.
    pub(crate) fn removed(message: impl AsRef<str>) -> Self {
        let hint = "run again; if it stays, check MEGA_CACHE_DIR, its disk, and what else uses it";
        Self { is_removal: true, ..Self::new(ErrorKind::Io, message, hint) }
    }

    pub(crate) fn is_removal(&self) -> bool {
        self.is_removal
    }

    pub(crate) fn into_final(self) -> Self {
        Self { is_final: true, ..self }
    }

    pub(crate) fn lacking(self, missing: Vec<String>) -> Self {
        Self { missing: missing.into(), ..self }
    }

    pub(crate) fn missing(&self) -> &[String] {
        &self.missing
    }

    pub(crate) fn is_final(&self) -> bool {
        self.is_final
    }

    pub(crate) fn is_lfs_pointer(&self) -> bool {
        self.message.ends_with(crate::format::LFS_POINTER)
    }

    pub(crate) fn with_hint(self, hint: &str) -> Self {
        // Any call can be the one that finds no descriptor left, and the usual advice for its failure is then wrong.
        let lacks_descriptors = self.message.contains(&io::Error::from_raw_os_error(libc::EMFILE).to_string());
        let hint = if lacks_descriptors { "raise the limit on open files, as with `ulimit -n 65536`" } else { hint };
        Self { hint: printable(hint), ..self }
    }

    /// Adds `more` to the message.
    pub(crate) fn and(self, more: &str) -> Self {
        Self { message: self.message + &printable(more), ..self }
    }

    pub(crate) fn argument(message: impl AsRef<str>, hint: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message, hint)
    }

    pub(crate) fn changed(subject: &str) -> Self {
        let message = format!("`{subject}` changed while it was being read");
        Self::new(ErrorKind::Changed, message, "wait until its upload has finished, then run again")
    }

    /// `action` (such as "read") failed on the local `path`.
    pub(crate) fn io(action: &str, path: impl std::fmt::Display, error: &io::Error) -> Self {
        let (kind, hint) = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => (ErrorKind::NotFound, "check the path"),
            io::ErrorKind::PermissionDenied => (ErrorKind::AccessDenied, "check the permissions"),
            _ if is_no_space(error) => (ErrorKind::NoSpace, "free some space"),
            _ => (ErrorKind::Io, "check the path, the disk and the process's limits"),
        };
        // A URL may have been given in a path's place.
        let path = mega_remote::without_secrets(&path.to_string());
        Self::new(kind, format!("cannot {action} `{path}`: {error}"), hint)
    }
}

/// Wider than [`mega_cache::Error::is_full`], which is for what an eviction can cure.
fn is_no_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge)
}

pub(crate) fn size(bytes: u64) -> impl std::fmt::Display {
    bytesize::ByteSize(bytes).display().si()
}

/// The first few of `names`, quoted, for a message.
pub(crate) fn some_of<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    let mut names = names.into_iter();
    let shown: Vec<_> = names.by_ref().take(8).map(|name| format!("`{}`", name.as_ref())).collect();
    match names.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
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
            Remote::Unsupported => ErrorKind::Unsupported,
            Remote::InvalidArgument => ErrorKind::InvalidArgument,
        };
        Self::new(kind, error.message, error.hint)
    }
}

impl From<mega_cache::Error> for Error {
    fn from(error: mega_cache::Error) -> Self {
        if error.is_gone() {
            return Self::removed(error.to_string());
        }
        let (kind, hint) = if is_no_space(&error.source) {
            (ErrorKind::NoSpace, "free some space, or set MEGA_CACHE_DIR to a larger disk; what was fetched is kept")
        } else {
            (ErrorKind::Io, "set MEGA_CACHE_DIR to a folder that this user can read and write")
        };
        Self::new(kind, error.to_string(), hint)
    }
}

impl From<mega_drivers::Error> for Error {
    fn from(error: mega_drivers::Error) -> Self {
        Self::new(ErrorKind::Device, error.message, error.hint)
    }
}

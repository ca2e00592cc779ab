//! Why a parser stops without a result: it needs more of the file, or it refuses the file.
//!
//! A parser keeps no state between calls. After a request for bytes, its caller reads them and parses from the start.

use std::fmt::Display;
use std::ops::Range;

use crate::base::error::Detail;
use crate::{Error, ErrorKind};

/// The result of a parser.
pub(crate) type Parsed<T> = Result<T, Stop>;

/// Why a parser has no result.
#[derive(Debug)]
pub(crate) enum Stop {
    /// Call again with this many bytes from the start of the file.
    NeedHead(u64),
    /// Call again with this many bytes from the end of the file.
    NeedTail(u64),
    /// Call again with these ranges of the file.
    NeedPieces(Vec<Range<u64>>),
    /// The file cannot be read.
    Refused(Refusal),
}

/// What is wrong with a file. Parsers do not know its name, so [`Refusal::about`] makes the [`Error`].
#[derive(Debug)]
pub(crate) struct Refusal {
    pub(super) kind: ErrorKind,
    /// The rest of a sentence that starts with the file's name, such as "is empty".
    pub(super) what: String,
    pub(super) hint: &'static str,
    pub(super) detail: Option<Detail>,
}

impl Refusal {
    /// The error for the file that messages call `file`.
    pub fn about(self, file: &str) -> Error {
        let error = Error::new(self.kind, format!("`{file}` {}", self.what), self.hint);
        match self.detail {
            Some(detail) => error.with_detail(detail),
            None => error,
        }
    }
}

impl Stop {
    /// Refuses the file. `what` continues a sentence that starts with its name.
    pub(super) fn refused(kind: ErrorKind, what: impl Into<String>, hint: &'static str) -> Self {
        Self::Refused(Refusal { kind, what: what.into(), hint, detail: None })
    }

    /// The file breaks a rule of its format. `why` is a clause of its own.
    pub(super) fn invalid(why: impl Display) -> Self {
        Self::refused(ErrorKind::InvalidFormat, format!("is not valid: {why}"), "export or upload the file again")
    }

    /// The file has more of `what` than `limit` allows.
    pub(super) fn too_large(what: &str, limit: impl Display) -> Self {
        let what = format!("has {what} past the limit of {limit}");
        Self::refused(ErrorKind::InvalidFormat, what, "check that the file is whole")
    }

    /// The file is damaged. `what` continues a sentence that starts with its name.
    pub(super) fn corrupt(what: impl Into<String>) -> Self {
        Self::refused(ErrorKind::Corrupt, what, "upload or copy the file again")
    }

    /// The file has `actual` bytes, and its header implies more.
    pub(super) fn truncated(expected: impl Display, actual: u64) -> Self {
        Self::corrupt(format!("is truncated: it should have {expected} bytes, and has {actual}"))
    }

    /// The file may be valid, but this build cannot read it. `what` continues a sentence that starts with its name.
    pub(super) fn unsupported(what: impl Into<String>, hint: &'static str) -> Self {
        Self::refused(ErrorKind::Unsupported, what, hint)
    }

    /// The file gives `tensor` a dtype that this build does not know.
    pub(super) fn unknown_dtype(tensor: &str, dtype: impl Display) -> Self {
        let what = format!("gives tensor `{tensor}` the unknown dtype `{dtype}`");
        Self::unsupported(what, "a later version of mega may know it")
    }
}

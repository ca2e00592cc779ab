//! Recognises what often turns up in a model file's place: an empty file, a Git LFS pointer, or an HTML page.
//!
//! Each gets an error that names it, since a parser would only say that the file is not valid.

use super::{HeaderBytes, Parsed, Refusal, Stop};
use crate::base::error::Detail;
use crate::{ErrorKind, Result};

/// How many of a file's first bytes are enough to tell its format. A tar archive's signature is the last, at 257.
const START_LEN: u64 = 264;

/// The first bytes of `file`, unless they show it to be a placeholder.
pub(super) fn checked_start(file: &HeaderBytes) -> Parsed<&[u8]> {
    let start = file.first(file.size.min(START_LEN))?;
    if start.is_empty() {
        return Err(Stop::corrupt("is empty"));
    }
    if is_lfs_pointer(start) {
        return Err(Stop::Refused(lfs_pointer()));
    }
    if mega_remote::is_html(start) {
        return Err(Stop::Refused(html_page()));
    }
    Ok(start)
}

/// Fails if `start`, the first bytes of the file `label`, are those of a Git LFS pointer.
pub(crate) fn refuse_lfs_pointer(start: &[u8], label: &str) -> Result<()> {
    if is_lfs_pointer(start) { Err(lfs_pointer().about(label)) } else { Ok(()) }
}

fn is_lfs_pointer(start: &[u8]) -> bool {
    start.starts_with(b"version https://git-lfs")
}

fn lfs_pointer() -> Refusal {
    Refusal {
        kind: ErrorKind::InvalidFormat,
        what: "is a Git LFS pointer, not the file it points to".into(),
        hint: "run `git lfs pull` in the clone and upload again, or load from hf://",
        detail: Some(Detail::LfsPointer),
    }
}

fn html_page() -> Refusal {
    Refusal {
        kind: ErrorKind::InvalidFormat,
        what: "is an HTML page, not a model file".into(),
        hint: "a login or error page was saved or served in its place; check where it came from",
        detail: Some(Detail::HtmlPage),
    }
}

//! Errors as C sees them, and the guard that keeps a panic from reaching it.

use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use mega_loader::ErrorKind;

/// The class of a failure. The manual of the command says what each means.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MegaErrorKind {
    /// A fault in mega itself.
    Internal = 1,
    NotFound = 2,
    AccessDenied = 3,
    Unreachable = 4,
    Throttled = 5,
    Changed = 6,
    Corrupt = 7,
    InvalidFormat = 8,
    Unsupported = 9,
    NoSpace = 10,
    Offline = 11,
    Conflict = 12,
    Device = 13,
    Io = 14,
    InvalidArgument = 15,
}

/// A failure. It holds no secrets.
pub struct MegaError {
    kind: MegaErrorKind,
    message: CString,
    hint: CString,
}

pub(crate) type Result<T> = std::result::Result<T, MegaError>;

/// `text` for C, which could not see past a zero in it.
pub(crate) fn c_text(text: impl Into<String>) -> CString {
    CString::new(text.into().replace('\0', "\\0")).expect("it has no zero")
}

impl MegaError {
    pub(crate) fn new(kind: MegaErrorKind, message: impl Into<String>, hint: &str) -> Self {
        Self { kind, message: c_text(message), hint: c_text(hint) }
    }

    pub(crate) fn argument(message: impl Into<String>) -> Self {
        Self::new(MegaErrorKind::InvalidArgument, message, "see the function's comment in mega.h")
    }
}

impl From<mega_loader::Error> for MegaError {
    fn from(error: mega_loader::Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::NotFound => MegaErrorKind::NotFound,
            ErrorKind::AccessDenied => MegaErrorKind::AccessDenied,
            ErrorKind::Unreachable => MegaErrorKind::Unreachable,
            ErrorKind::Throttled => MegaErrorKind::Throttled,
            ErrorKind::Changed => MegaErrorKind::Changed,
            ErrorKind::Corrupt => MegaErrorKind::Corrupt,
            ErrorKind::InvalidFormat => MegaErrorKind::InvalidFormat,
            ErrorKind::Unsupported => MegaErrorKind::Unsupported,
            ErrorKind::NoSpace => MegaErrorKind::NoSpace,
            ErrorKind::Offline => MegaErrorKind::Offline,
            ErrorKind::Conflict => MegaErrorKind::Conflict,
            ErrorKind::Device => MegaErrorKind::Device,
            ErrorKind::Io => MegaErrorKind::Io,
            ErrorKind::InvalidArgument => MegaErrorKind::InvalidArgument,
            _ => MegaErrorKind::Internal,
        };
        Self::new(kind, error.to_string(), error.hint())
    }
}

/// Runs `work`. Returns NULL, or its failure or its panic as an error.
pub(crate) fn catching(work: impl FnOnce() -> Result<()>) -> *mut MegaError {
    let error = match catch_unwind(AssertUnwindSafe(work)) {
        Ok(Ok(())) => return std::ptr::null_mut(),
        Ok(Err(error)) => error,
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            let message = format!("mega has failed inside: {}", text.unwrap_or("no message"));
            MegaError::new(MegaErrorKind::Internal, message, "report this as a bug")
        }
    };
    Box::into_raw(Box::new(error))
}

/// Drops a handle, unless it is NULL.
///
/// # Safety
/// It must come from `Box::into_raw`, and must not be used again.
pub(crate) unsafe fn free<T>(handle: *mut T) {
    if !handle.is_null() {
        // SAFETY: the caller promises that this is the box's last use.
        let handle = unsafe { Box::from_raw(handle) };
        // There is nobody to tell of a panic, which has been printed.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(handle)));
    }
}

/// The class of the failure, to branch on.
#[unsafe(no_mangle)]
pub extern "C" fn mega_error_kind(error: &MegaError) -> MegaErrorKind {
    error.kind
}

/// What went wrong, for people.
#[unsafe(no_mangle)]
pub extern "C" fn mega_error_message(error: &MegaError) -> *const c_char {
    error.message.as_ptr()
}

/// What to do next, for people.
#[unsafe(no_mangle)]
pub extern "C" fn mega_error_hint(error: &MegaError) -> *const c_char {
    error.hint.as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_error_free(error: *mut MegaError) {
    // SAFETY: the caller gives up a handle of ours.
    unsafe { free(error) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error() {
        // SAFETY: `catching` returns a box, since the work does not succeed.
        let error = unsafe { Box::from_raw(catching(|| panic!("index {} is past\0the end", 3))) };
        assert_eq!(error.kind, MegaErrorKind::Internal);
        assert_eq!(error.message.to_str(), Ok("mega has failed inside: index 3 is past\\0the end"));
    }
}

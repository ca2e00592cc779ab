//! Turns C's arguments into Rust's, and refuses those that are NULL.

use std::ffi::{CStr, c_char};

use mega_loader::Source;

use crate::error::{MegaError, Result};

/// A model or a file: a path or a URL, as the command takes it.
#[repr(C)]
pub struct MegaSource {
    pub address: *const c_char,
    /// As `--variant`. It may be NULL.
    pub variant: *const c_char,
    /// As `--revision`. It may be NULL, for the latest version.
    pub revision: *const c_char,
}

/// The argument called `name`, unless it is NULL.
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| MegaError::argument(format!("`{name}` is NULL")))
}

/// # Safety
/// `pointer` must be NULL, or text that ends in a zero and lasts for `'a`.
unsafe fn optional_text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    if pointer.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller promises it.
    let text = unsafe { CStr::from_ptr(pointer) }.to_str();
    text.map(Some).map_err(|_| MegaError::argument(format!("`{name}` is not UTF-8")))
}

/// # Safety
/// As for [`optional_text`].
pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller promises the same.
    required(unsafe { optional_text(pointer, name) }?, name)
}

/// # Safety
/// `pointer` must be NULL, or `count` items that last for `'a`.
pub(crate) unsafe fn items<'a, T>(pointer: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    required((!pointer.is_null()).then_some(()), name)?;
    // SAFETY: the caller promises it.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// # Safety
/// Each field of `source` must be NULL, or text that ends in a zero.
pub(crate) unsafe fn source_of(source: Option<&MegaSource>) -> Result<Source> {
    let source = required(source, "source")?;
    // SAFETY: the caller promises it.
    let (address, variant, revision) = unsafe {
        (
            text(source.address, "address")?,
            optional_text(source.variant, "variant")?,
            optional_text(source.revision, "revision")?,
        )
    };
    Ok(Source::from(address).narrowed(variant, revision))
}

/// A handle that owns `value`, until it is [freed](crate::error::free).
pub(crate) fn into_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

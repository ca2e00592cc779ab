//! Prefetching a model into a folder that any code can read.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use mega_loader::{HeldFolder, PrefetchOptions, block_on};

use crate::arguments::{MegaSource, into_handle, required, source_of};
use crate::error::{MegaError, c_text, catching, free};
use crate::loader::MegaLoader;

/// A folder with one whole version of a model. It is not evicted until this is freed.
pub struct MegaFolder {
    _held: HeldFolder,
    path: CString,
    version: CString,
}

/// Brings a model, with its config and its tokenizer, onto local disk, as `mega prefetch` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_prefetch(
    loader: Option<&MegaLoader>,
    source: Option<&MegaSource>,
    folder: Option<&mut MaybeUninit<*mut MegaFolder>>,
) -> *mut MegaError {
    catching(|| {
        let (loader, folder) = (required(loader, "loader")?, required(folder, "folder")?);
        // SAFETY: the caller gives text.
        let source = unsafe { source_of(source) }?;
        let held = block_on(loader.0.hold(source, PrefetchOptions::default()))?;
        let path = CString::new(held.path().as_os_str().as_bytes()).expect("a path that exists has no zero");
        folder.write(into_handle(MegaFolder { path, version: c_text(held.version()), _held: held }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mega_folder_path(folder: &MegaFolder) -> *const c_char {
    folder.path.as_ptr()
}

/// The id of its version, which `MegaSource.revision` takes.
#[unsafe(no_mangle)]
pub extern "C" fn mega_folder_version(folder: &MegaFolder) -> *const c_char {
    folder.version.as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_folder_free(folder: *mut MegaFolder) {
    // SAFETY: the caller gives up a handle of ours.
    unsafe { free(folder) }
}

//! Ranges of any file.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use mega_loader::{Dtype, File, TensorInfo, block_on};

use crate::arguments::{MegaSource, into_handle, required, source_of};
use crate::error::{MegaError, catching, free};
use crate::loader::MegaLoader;
use crate::memory::{Loan, device_of};

/// One version of a file, which is read through the cache.
pub struct MegaFile(File);

/// Opens any one file, such as a config.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_file_open(
    loader: Option<&MegaLoader>,
    source: Option<&MegaSource>,
    file: Option<&mut MaybeUninit<*mut MegaFile>>,
) -> *mut MegaError {
    catching(|| {
        let (loader, file) = (required(loader, "loader")?, required(file, "file")?);
        // SAFETY: the caller gives text.
        let source = unsafe { source_of(source) }?;
        file.write(into_handle(MegaFile(block_on(loader.0.open_file(source))?)));
        Ok(())
    })
}

/// In bytes.
#[unsafe(no_mangle)]
pub extern "C" fn mega_file_size(file: &MegaFile) -> u64 {
    file.0.size()
}

/// Reads exactly `size` bytes from `offset` on, to `destination` on `device`. A range past the file's end is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_file_read(
    file: Option<&MegaFile>,
    offset: u64,
    destination: *mut c_void,
    size: u64,
    device: i32,
) -> *mut MegaError {
    catching(|| {
        let (file, device) = (required(file, "file")?, device_of(device)?);
        let loan = Loan::new();
        // SAFETY: the caller gives that many bytes for the time of this call.
        let buffer = unsafe { loan.tensor(TensorInfo::new("", Dtype::U8, vec![size])?, device, destination) }?;
        drop(block_on(file.0.pread(buffer, offset))?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_file_free(file: *mut MegaFile) {
    // SAFETY: the caller gives up a handle of ours.
    unsafe { free(file) }
}

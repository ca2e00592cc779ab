//! A file that is registered with cuFile.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;

use super::ffi::{Descriptor, DescriptorHandle, Functions, Handle};
use crate::error::Result;

/// cuFile's `CU_FILE_HANDLE_TYPE_OPAQUE_FD`.
const OPAQUE_FD: i32 = 1;

/// An open file, which is registered with cuFile until this is dropped.
pub struct GdsFile {
    functions: &'static Functions,
    pub(super) handle: Handle,
    _file: File,
}

// SAFETY: cuFile's file handles may be used from any thread.
unsafe impl Send for GdsFile {}
// SAFETY: cuFile's file handles may be used from many threads at once.
unsafe impl Sync for GdsFile {}

impl GdsFile {
    /// Registers `file`. If it is for a GPU, the caller has entered that GPU's context.
    pub(super) fn register(functions: &'static Functions, file: File) -> Result<Self> {
        let mut descriptor =
            Descriptor { kind: OPAQUE_FD, handle: DescriptorHandle(file.as_raw_fd()), operations: std::ptr::null() };
        let mut handle = std::ptr::null_mut();
        // SAFETY: both pointers outlive the call, and the file stays open for as long as the handle lives.
        unsafe { (functions.register_file)(&mut handle, &mut descriptor) }.doing("register the file")?;
        Ok(Self { functions, handle, _file: file })
    }
}

impl Drop for GdsFile {
    fn drop(&mut self) {
        // SAFETY: the handle is registered, and no call is using it.
        unsafe { (self.functions.deregister_file)(self.handle) };
    }
}

//! Finding and loading C libraries.
//!
//! None is ever unloaded, because their destructors are not safe to run.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

pub(crate) struct Library {
    library: ManuallyDrop<libloading::Library>,
    pub path: PathBuf,
}

impl Library {
    /// Loads the library `name` from where the system looks for it, or else from the first of `folders` that works.
    pub fn find(name: &str, folders: Vec<PathBuf>, hint: &'static str) -> Result<Self> {
        let present = folders.into_iter().map(|folder| folder.join(name)).filter(|path| path.exists());
        let mut cause = String::new();
        for path in [PathBuf::from(name)].into_iter().chain(present) {
            // SAFETY: this runs the initialisers of a vendor's library, which is what using it means.
            match unsafe { libloading::Library::new(&path) } {
                Ok(library) => return Ok(Self { library: ManuallyDrop::new(library), path }),
                Err(error) => cause = std::error::Error::source(&error).unwrap_or(&error).to_string(),
            }
        }
        Err(Error::new(format!("cannot load {name} ({cause})"), hint))
    }

    /// Looks up the function `name`.
    ///
    /// # Safety
    /// `F` must be the type of the function `name`.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller promises the type. The pointer stays valid, since the library stays loaded.
        unsafe { self.library.get::<F>(name) }.map(|symbol| *symbol).map_err(|_| {
            Error::new(format!("`{}` has no function {name}", self.path.display()), "install a later version of it")
        })
    }
}

/// The folders that Python wheels may be installed in: the one that holds this code's own package, and those of the
/// active environments.
pub(crate) fn site_packages() -> Vec<PathBuf> {
    let prefixes = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(std::env::var_os);
    let pythons = prefixes.filter_map(|prefix| Path::new(&prefix).join("lib").read_dir().ok()).flatten().flatten();
    let pythons = pythons.filter(|item| item.file_name().as_bytes().starts_with(b"python"));
    let beside = own_file().and_then(|file| Some(file.parent()?.parent()?.to_owned()));
    beside.into_iter().chain(pythons.map(|item| item.path().join("site-packages"))).collect()
}

/// The path of the shared library or program that this code is in.
fn own_file() -> Option<PathBuf> {
    // SAFETY: `Dl_info` is pointers, for which zero is valid. `dladdr` fills it with a name that the loader owns.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(own_file as *const _, &mut info) != 0 && !info.dli_fname.is_null();
        let path = found.then(|| Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes())));
        path.filter(|path| path.is_absolute()).map(Into::into)
    }
}

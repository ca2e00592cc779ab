//! The loader, its settings and its warnings.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use mega_loader::{Loader, Options};

use crate::arguments::{into_handle, items, required, text};
use crate::error::{MegaError, c_text, catching, free};

/// Opens models and files. They share its connections and credentials.
pub struct MegaLoader(pub(crate) Loader);

/// A value for one of the `MEGA_*` variables, such as `MEGA_CACHE_DIR`, in place of the environment's.
#[repr(C)]
pub struct MegaSetting {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// The version of the library, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn mega_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Makes a loader from the environment and `count` `settings`, which may be NULL if there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_loader_new(
    settings: *const MegaSetting,
    count: usize,
    loader: Option<&mut MaybeUninit<*mut MegaLoader>>,
) -> *mut MegaError {
    catching(|| {
        let loader = required(loader, "loader")?;
        let mut overrides = Vec::new();
        // SAFETY: the caller gives that many settings.
        for setting in unsafe { items(settings, count, "settings") }? {
            // SAFETY: the caller gives text.
            overrides.push(unsafe { (text(setting.name, "name")?, text(setting.value, "value")?) });
        }
        loader.write(into_handle(MegaLoader(Loader::new(Options::from_env_with(&overrides)?)?)));
        Ok(())
    })
}

/// Calls `receive` with each warning since the last call, such as that a cached version was used in an outage, and with
/// `context`. The text lasts until `receive` returns.
#[unsafe(no_mangle)]
pub extern "C" fn mega_loader_take_warnings(
    loader: Option<&MegaLoader>,
    receive: Option<extern "C" fn(warning: *const c_char, context: *mut c_void)>,
    context: *mut c_void,
) -> *mut MegaError {
    catching(|| {
        let (loader, receive) = (required(loader, "loader")?, required(receive, "receive")?);
        for warning in loader.0.take_warnings().into_iter().map(c_text) {
            receive(warning.as_ptr(), context);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mega_loader_free(loader: *mut MegaLoader) {
    // SAFETY: the caller gives up a handle of ours.
    unsafe { free(loader) }
}

//! `mega_loader._native`, the binding under the Python package. The API that users see is written in Python.
//!
//! Each method converts its arguments, releases the GIL, and calls the library. Values cross as classes with named
//! fields, or as dictionaries with the fields of the command's JSON. `_native.pyi` declares all of it, and changes
//! with it.

mod artifact;
mod cache;
mod error;
mod file;
mod folder;
mod fork;
mod loader;
mod memory;
mod model;
mod peer;
mod tensor;
mod values;
mod waiting;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `mega` command, and returns its exit status.
#[pyfunction]
#[allow(unsafe_code)]
fn main(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    // SAFETY: only `__main__.py` calls this, as the first thing that its process does.
    py.detach(|| unsafe { mega_loader::cli::main(arguments) })
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        artifact::{FileWrite, MegaLayout, encode_kv_cache},
        cache::Cache,
        file::File,
        folder::Folder,
        loader::{ListEntry, Loader, Progress, ReadSummary},
        main,
        model::{Model, Stream},
        peer::{PeerModel, Piece},
        tensor::{Tensor, TensorInfo},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

//! NVTX, through which NVIDIA's profilers learn what a program is doing.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char};
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::error::Result;
use crate::library::{Library, site_packages};

/// A profiler sets this for the program that it starts.
const PROFILER_VARIABLE: &str = "NVTX_INJECTION64_PATH";
const HINT: &str = "install the package nvidia-nvtx, or put the CUDA toolkit's libraries on LD_LIBRARY_PATH";

/// NVIDIA's library.
#[derive(Debug)]
pub struct Nvtx {
    range_start: unsafe extern "C" fn(*const c_char) -> u64,
    range_end: unsafe extern "C" fn(u64),
}

impl Nvtx {
    /// The library, or why it cannot be loaded. `None` unless a profiler is listening.
    pub fn if_profiled() -> Option<&'static Result<Self>> {
        static LOADED: OnceLock<Option<Result<Nvtx>>> = OnceLock::new();
        LOADED.get_or_init(|| std::env::var_os(PROFILER_VARIABLE).map(|_| Self::load())).as_ref()
    }

    fn load() -> Result<Self> {
        let wheels =
            site_packages().into_iter().flat_map(|site| ["nvidia/cu13/lib", "nvidia/nvtx/lib"].map(|it| site.join(it)));
        let toolkit = std::env::var_os("CUDA_HOME").map_or("/usr/local/cuda".into(), PathBuf::from).join("lib64");
        let folders: Vec<_> = wheels.chain([toolkit]).collect();
        // The second is its name before CUDA 12.9.
        let library = Library::find("libnvtx3interop.so.1", folders.clone(), HINT)
            .or_else(|error| Library::find("libnvToolsExt.so.1", folders, HINT).map_err(|_| error))?;
        // SAFETY: these are the functions' types in nvToolsExt.h.
        unsafe {
            Ok(Self { range_start: library.function("nvtxRangeStartA")?, range_end: library.function("nvtxRangeEnd")? })
        }
    }

    /// Starts a range with this `name` on the profiler's timeline, and returns its id.
    pub fn start_range(&self, name: &str) -> u64 {
        let name = CString::new(name.replace('\0', "")).expect("it has no zero");
        // SAFETY: the text ends in a zero, and the profiler copies it.
        unsafe { (self.range_start)(name.as_ptr()) }
    }

    /// Ends the range `id`. Any thread may.
    pub fn end_range(&self, id: u64) {
        // SAFETY: it takes any number.
        unsafe { (self.range_end)(id) }
    }
}

//! What every other layer uses: errors, options, threads, calls to the operating system, and reporting.
//!
//! Nothing here knows of models, file formats, files in stores, or tensors in memory.

pub(crate) mod dtype;
pub(crate) mod error;
pub(crate) mod options;
pub(crate) mod os;
pub(crate) mod profiler;
pub(crate) mod ranges;
pub(crate) mod reporter;
pub(crate) mod runtime;
pub(crate) mod sha256;
pub(crate) mod stats;
pub(crate) mod text;
mod trace;

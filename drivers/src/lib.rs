//! Vendors' libraries behind safe types. This crate knows nothing of models, caches or networks.
//!
//! Each library is loaded when it is first needed, so one build serves every machine.
//!
//! [`cuda`] gives GPU memory, its CRCs, and page-locked host memory, and `nvtx` talks to NVIDIA's profilers. Each of
//! the other modules has a [`Driver`], which reads spans of a file into staging memory of its own. The caller copies
//! what it wants from there.

pub mod cuda;
#[cfg(target_os = "linux")]
pub mod cufile;
mod driver;
#[cfg(windows)]
pub mod dstorage;
mod error;
#[cfg(target_os = "linux")]
mod library;
pub mod mapping;
#[cfg(target_os = "linux")]
pub mod nvtx;
#[cfg(target_os = "linux")]
pub mod usrbio;
mod util;

pub use driver::{Driver, SpanSink, Staged, StagingLayout, Writable};
pub use error::{Error, Result};

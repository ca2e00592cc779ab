//! Loads model weights from object storage into memory, through a checked cache on local disk.
//!
//! A load returns exactly the bytes of one version of a model, or fails in time with an [`Error`] that names the cause.
//!
//! ```no_run
//! use mega_loader::{Loader, Options, ReadOptions, block_on};
//!
//! let loader = Loader::new(Options::from_env()?)?;
//! let loaded = block_on(loader.load("s3://models/llama/", ReadOptions::default()))?;
//! for tensor in &loaded.tensors {
//!     println!("{} {:?}", tensor.info().name, tensor.info().shape);
//! }
//! # Ok::<(), mega_loader::Error>(())
//! ```
//!
//! The work runs on this crate's own threads, so the futures can be awaited on any executor, or by [`block_on`].
//! Dropping one cancels its work and keeps what was fetched.

mod backend;
mod base;
#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod context;
mod file;
mod format;
mod loader;
mod memory;
mod model;
mod ops;
mod read;
mod resolve;
mod transfer;

pub use crate::base::dtype::Dtype;
pub use crate::base::error::{Error, ErrorKind, Result};
pub use crate::base::options::{Backend, DirectIo, Options};
pub use crate::base::reporter::{Phase, Progress};
pub use crate::base::runtime::{block_on, block_on_with};
pub use crate::base::stats::{Activity, Stage, Stats};
pub use crate::file::CheckedBy;
pub use crate::format::manifest::Provenance;
pub use crate::format::{Cut, TensorInfo};
pub use crate::loader::Loader;
pub use crate::memory::device::Device;
pub use crate::memory::tensor::Tensor;
#[doc(hidden)]
pub use crate::memory::tensor::TensorMemory;
pub use crate::model::{Distrust, Signature};
#[doc(hidden)]
pub use crate::ops::artifact;
pub use crate::ops::audit::{Audit, Damage};
pub use crate::ops::convert::{Compression, ConvertOptions, Converted, Format, ShardMetadata};
pub use crate::ops::peers::Exchange;
pub use crate::ops::prefetch::{HeldFolder, PrefetchOptions};
pub use crate::ops::push::{PushAction, PushChange, PushOptions, Pushed, PushedFile};
pub use crate::ops::upkeep::{
    Cache, CacheAudit, CacheDamage, CacheListing, CacheMetrics, CachedModel, PruneOptions, Removal,
};
pub use crate::read::{Chooser, DeviceView, File, Loaded, Location, Mapping, Model, ReadOptions, Route, TensorStream};
pub use crate::resolve::{FileChoice, Pattern, Source};
pub use mega_drivers::cufile::{Compat as GdsCompat, Engine as GdsEngine, Mode as GdsMode, Settings as GdsOptions};
pub use mega_drivers::mapping::Registrations;
pub use mega_remote::S3WriteOptions;

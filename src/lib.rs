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

mod backends;
#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod bench;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod context;
mod dtype;
mod error;
mod formats;
mod loader;
mod manifest;
mod model;
mod options;
mod os;
mod push;
mod ranges;
mod read_log;
mod runtime;
mod save;
mod stage;
mod stats;
mod tensor;
mod transfer;
mod upkeep;

pub use context::{Phase, Progress};
pub use dtype::Dtype;
pub use error::{Error, ErrorKind, Result};
pub use formats::Cut;
pub use loader::Loader;
pub use mega_drivers::cufile::{Compat as GdsCompat, Engine as GdsEngine, Mode as GdsMode, Settings as GdsOptions};
pub use mega_drivers::mapping::Registrations;
pub use model::{
    Audit, Chooser, Compression, ConvertOptions, Converted, Damage, DeviceView, Distrust, Exchange, File, FileChoice,
    Format, HeldFolder, Loaded, Location, Mapping, Model, Pattern, PrefetchOptions, ReadOptions, Route, ShardMetadata,
    Signature, Source, TensorStream,
};
pub use options::{Backend, DirectIo, Options};
pub use push::{PushAction, PushChange, PushOptions, Pushed, PushedFile};
pub use runtime::{block_on, block_on_with};
pub use stats::{Activity, Stage, Stats};
pub use tensor::{Device, Tensor, TensorInfo};
pub use transfer::CheckedBy;
pub use upkeep::{Cache, CacheAudit, CacheDamage, CacheListing, CacheMetrics, CachedModel, PruneOptions, Removal};

//! From an [`OpenModel`](crate::model::OpenModel) to tensors in memory, and the public [`Model`] that offers that.
//!
//! A read goes through these modules in order:
//!
//! 1. [`load()`] opens the model, while [`speculation`] may already read its cached version.
//! 2. [`request`] turns names into requests, and [`plan`] decides how each is served. Neither does any I/O.
//! 3. [`fill`] allocates the tensors, and fills them through [`transfer`](crate::transfer) or a driver.
//! 4. [`checksums`] checks the checksums that a weight file has of itself, and the [`reader`] revalidates the version.
//!
//! A read tries once. Starting over is left to the [`Loader`](crate::Loader).

mod allocator;
mod checksums;
mod file;
mod fill;
mod load;
mod loaded;
mod log;
mod mapping;
mod model;
mod options;
mod plan;
mod reader;
mod request;
mod speculation;
mod stream;
#[cfg(test)]
mod tests;

pub(crate) use self::checksums::{ChecksumScan, FailedChecksum, Thoroughness, has_checksums};
pub use self::file::File;
pub use self::load::Chooser;
pub(crate) use self::load::load;
pub use self::loaded::{Loaded, Route};
pub(crate) use self::log::ReadLog;
pub use self::mapping::{DeviceView, Location, Mapping};
pub use self::model::Model;
pub use self::options::ReadOptions;
pub(crate) use self::reader::{Delivery, ModelReader};
pub(crate) use self::request::TensorRequest;
pub use self::stream::TensorStream;

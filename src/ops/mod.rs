//! Whole jobs, each built from the layers below: prefetch, export, convert, push, audit, save, and upkeep of the cache.
//!
//! A job tries once. Starting over is left to the [`Loader`](crate::Loader).

pub mod artifact;
pub(crate) mod audit;
pub(crate) mod convert;
pub(crate) mod describe;
pub(crate) mod destination;
pub(crate) mod peers;
pub(crate) mod prefetch;
pub(crate) mod push;
pub(crate) mod save;
pub(crate) mod stage;
pub(crate) mod upkeep;
mod weight_files;

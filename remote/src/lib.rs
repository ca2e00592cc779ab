//! Reads the bytes of one version of one object from a store. This crate knows nothing of caches or tensors.
//!
//! A [`Client`] turns a URL into a [`StorePath`], which can be listed or asked about a file. Either yields an
//! [`ObjectInfo`] that names a version. An [`Object`] then delivers ranges of exactly that version, or fails. An
//! [`Uploader`] writes to a folder in a bucket, and a [`RegistryWriter`] to a tag in a registry.
//!
//! Each module imports only those above it:
//!
//! | module | job |
//! |---|---|
//! | `error`, `settings`, `checksum`, `version`, `meter` and other small ones | plain values |
//! | `net` | HTTP for all stores: connections, redirects, proxies, retries, and how many requests go at once |
//! | `stores` | what differs between stores: addresses, credentials, listings and error codes |
//! | `resolver` | asking the hub once where a file's bytes are |
//! | `object` | fetching ranges, and checking that each reply is of the right version |
//! | `layers` | finding the files in the layers of a registry's image |
//! | `store_path` | listing a folder, and finding a file's current version |
//! | `upload`, `client` | writing to a bucket or a registry; the entry point |

mod checksum;
mod client;
mod decompress;
mod error;
mod layers;
mod meter;
mod net;
mod object;
mod printable;
mod replay;
mod resolver;
mod secrets;
mod settings;
mod store_path;
mod stores;
mod unpack_cache;
mod upload;
mod util;
mod version;

pub use checksum::{Algorithm, Assumption, Checksum, Published, Wrapping};
pub use client::Client;
pub use error::{Error, ErrorKind, Result};
pub use meter::{Meter, Observer, Operation, Reading, Span};
pub use net::link::{Link, Slot, busy_time};
pub use net::outage::OutageAlarm;
pub use net::reply::is_html;
pub use net::window::Traffic;
pub use object::{Fetched, Object};
pub use printable::printable;
pub use secrets::without_secrets;
pub use settings::{S3WriteOptions, Settings};
pub use store_path::{Document, StorePath};
pub use stores::SCHEMES;
pub use stores::browser_urls::advice_on_url;
pub use unpack_cache::{UnpackCache, UnpackedFile};
pub use upload::registry::{LayerRole, NewLayer, RegistryWriter};
pub use upload::types::{Condition, Part, Put, Upload};
pub use upload::uploader::Uploader;
pub use version::{Digest, LayerFile, Listing, ObjectInfo, Version};

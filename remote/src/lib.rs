//! Reads the bytes of one version of one object from a store. This crate knows nothing of caches or tensors.
//!
//! A [`Client`] turns a URL into a [`StorePath`], which can be listed or asked about a file. Either yields an
//! [`ObjectInfo`] that names a version. An [`Object`] then delivers ranges of exactly that version, or fails. An
//! [`Uploader`] writes to a folder in a bucket.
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
//! | `store_path` | listing a folder, and finding a file's current version |
//! | `upload`, `client` | writing to a bucket; the entry point |

mod checksum;
mod client;
mod error;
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
mod upload;
mod util;
mod version;

pub use checksum::{Algorithm, Assumption, Checksum, Published};
pub use client::Client;
pub use error::{Error, ErrorKind, Result};
pub use meter::{Meter, Operation, Reading, Span};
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
pub use upload::types::{Condition, Part, Put, Upload};
pub use upload::uploader::Uploader;
pub use version::{Digest, Listing, ObjectInfo, Version};

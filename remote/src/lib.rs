//! Bytes of one version of one object. Knows nothing of caches or tensors.
//!
//! A [`Client`] turns a URL into a [`Place`], which can be listed or asked about a file. Either yields an
//! [`ObjectInfo`] that pins a version, and an [`Object`] delivers ranges of that version or fails. Stores only say how
//! to address and sign a request and what a refusal means; retries, redirects and the checks on a reply are shared.
//! An [`Uploader`] writes to a folder in a bucket.

mod checksum;
mod client;
mod error;
mod link;
mod meter;
mod object;
mod outage;
mod payload;
mod place;
mod printable;
mod reply;
mod retry;
mod secrets;
mod stores;
mod transport;
mod upload;
mod window;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use checksum::{Algorithm, Assumption, Checksum, Published};
pub use client::{Client, Settings};
pub use error::{Error, ErrorKind, Result};
pub use link::{Link, Slot, Traffic};
pub use meter::{Meter, Operation, Reading, Span};
pub use object::{Digest, Fetched, Object, ObjectInfo, Version};
pub use outage::OutageAlarm;
pub use place::{Document, Listing, Place};
pub use printable::printable;
pub use reply::is_html;
pub use secrets::without_secrets;
pub use stores::links::advice_on_url;
pub use upload::{Condition, Part, Put, Upload, Uploader};

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Text that no other call gives. The process id keeps forked children, who inherit the generator's state, apart.
fn nonce() -> String {
    format!("{}-{:032x}", std::process::id(), fastrand::u128(..))
}

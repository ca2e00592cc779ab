//! OCI registries.
//!
//! A tag leads to a [`manifest`], which lists layers by their SHA-256. [`image`] says which files those are. A layer
//! never changes, and is read by ranges like any object. The crate's `layers` module looks into those that are
//! archives, and `upload::registry` writes.

pub(crate) mod address;
mod credentials;
pub(crate) mod image;
mod login;
pub(crate) mod manifest;
pub(crate) mod repository;

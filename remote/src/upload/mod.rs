//! Writing to a folder in a bucket: conditional puts, and uploads in parts, some of which the store may copy.
//!
//! Every request is retried, so one whose reply was lost may find its own effect in the store.
//!
//! [`uploader`] is the public face. It leaves uploads in parts to [`multipart`] for S3 and Google, and to [`blocks`]
//! for Azure. All three send their requests through [`folder`].
//!
//! A registry has a protocol of its own, in [`registry`].

mod blocks;
mod folder;
mod multipart;
mod pacer;
mod progress;
pub(crate) mod registry;
pub(crate) mod types;
pub(crate) mod uploader;

//! Entries. An entry holds one version of one object: its bytes at their own offsets, and a table of its blocks.
//!
//! An entry starts out *partial*, and gains blocks from any number of processes ([`writer`]). Once it is complete, it
//! is *sealed* ([`seal`]). Sealed data is never written again, so it can be mapped, or linked into a model's folder
//! ([`folders`]).
//!
//! A damaged block of a partial entry is marked as missing and fetched again. Anything worse, such as damage to a
//! sealed file or a writer that is stopped while it holds a lock, has one cure:
//! [`Entry::replace`](crate::Entry::replace).

pub(crate) mod folders;
pub(crate) mod handle;
pub(crate) mod notes;
pub(crate) mod open;
pub(crate) mod reservation;
pub(crate) mod seal;
pub(crate) mod writer;

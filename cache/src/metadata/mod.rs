//! What the cache knows about models, as opposed to their bytes. Each kind is a small file, or a lock.

pub(crate) mod catalog;
pub(crate) mod hold;
pub(crate) mod links;
pub(crate) mod pins;
pub(crate) mod records;

//! An inventory of everything that a cache holds: how much space each item takes, and which models need it.
//!
//! Taking one reads the whole cache, so nothing on the path of a warm start may do it. It writes nothing and waits for
//! no lock, so other processes may change the cache meanwhile: whoever acts on an inventory has to check again.

pub(crate) mod item;
pub(crate) mod model;
pub(crate) mod scan;
pub(crate) mod summary;

//! The cache's folder on disk. These modules know where files go and how to write them safely, not what they mean.

pub(crate) mod access;
pub(crate) mod descriptors;
pub(crate) mod dir;
pub(crate) mod fork;
pub(crate) mod layout;
pub(crate) mod mapped;
pub(crate) mod os;
pub(crate) mod presence;
pub(crate) mod scratch;
pub(crate) mod walk;

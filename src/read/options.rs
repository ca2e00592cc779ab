//! The options of one read.

use crate::Device;

/// How to read tensors. Start from the default, and set fields.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ReadOptions {
    /// Where the tensors go.
    pub device: Device,
    /// Give copy-on-write views of the files instead of copies, where that can be done. Their bytes are not checked
    /// again. A local source must not be written to or truncated while they live; the cache never is.
    pub borrow: bool,
    /// First read each file that holds some of the tensors, and check all of it. This covers what would otherwise be
    /// unverified: borrowed tensors, local files under a backend other than nogds, and parts of a hashed whole.
    pub verify: bool,
}

//! The path of a block that is on local disk, in a local file or in the cache.
//!
//! Its job waits in the [`DiskQueue`]. The [`ReaderPool`] decides how many threads take jobs from there. Each thread is
//! a `DiskReader`, and has `block.rs` read and check one block at a time. `small.rs` takes only a few
//! bytes of one.

mod block;
mod pool;
mod queue;
mod reader;
mod small;

pub(super) use self::pool::ReaderPool;
pub(super) use self::queue::DiskQueue;
pub(super) use self::reader::ReaderReport;
pub(crate) use self::small::read_small;

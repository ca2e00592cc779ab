//! The path of a block that is not on local disk: it waits in the [`FetchQueue`], and then comes in a range request.

mod queue;
mod request;

pub(super) use self::queue::{FetchQueue, StalledBlocks};

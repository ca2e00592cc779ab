//! The path of a block that is not on local disk: it waits in the [`FetchQueue`], and then comes in a range request.

mod decode;
mod queue;
mod request;
mod route;
mod send;

pub(super) use self::queue::{FetchQueue, StalledBlocks};
pub(super) use self::route::Route;
pub(super) use self::send::send;

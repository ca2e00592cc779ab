//! From snapshots to an [`OpenModel`]: the shards with their parsed headers, and the index of tensors' names.
//!
//! Anything that is wrong with a file's size, header or signature fails here, before weights move. Reading tensors is
//! left to [`read`](crate::read).

mod consistency;
mod headers;
mod names;
mod open;
mod shard;
mod signature;

pub(crate) use self::open::OpenModel;
pub(crate) use self::shard::{Shard, TensorId};
pub(crate) use self::signature::TrustedRoots;
pub use self::signature::{Distrust, Signature};

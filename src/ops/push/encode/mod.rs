//! Makes the patches and packs of a push. Where they are written, and which are needed, is up to the destination.
//!
//! | module | job |
//! |---|---|
//! | `base` | reads the earlier version that patches are made against |
//! | `matching` | pairs each range of a new file with a range of that version |
//! | `weights` | knows the size of the elements at each offset of a file |
//! | `sample`, `proposal` | tell from a few small samples whether a patch or a pack pays |
//! | `object` | encodes a file, and gives out the bytes of its patch or pack |
//! | `list` | decides what the new manifest lists |
//! | `keep` | caches what was pushed, as the next base |

mod base;
mod keep;
pub(super) mod list;
mod matching;
mod object;
mod proposal;
mod sample;
mod weights;

pub(super) use self::base::Base;
pub(super) use self::keep::keep_in_cache;
pub(super) use self::object::EncodedBytes;
pub(super) use self::proposal::{Coverage, EncodedSizes, Proposal};
pub(super) use self::weights::Weights;

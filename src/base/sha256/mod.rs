//! SHA-256 of two messages at once.
//!
//! Each step of SHA-256 waits for the one before, so one message leaves the processor's SHA unit half idle. Two that
//! are interleaved take no longer than one. A manifest has a hash for each block, so there is always a second message.

mod paired;
mod rounds;

pub(crate) use self::paired::{PairedHasher, hash_two};

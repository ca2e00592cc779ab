//! Gets a file's [verifier](crate::file::SourceFile::verifier) what it needs to compare the file with the checksum that
//! its store or the hub publishes. The verifier keeps the state and does the arithmetic; the I/O is here.

mod compare;
mod in_order;

pub(super) use self::compare::{
    ask_for_checksums, ask_if_wanted_whole, compare_all, completed_files, plan_remaining_blocks,
};
pub(crate) use self::compare::{compare_at_source, published_checksum, with_true_parts};
pub(super) use self::in_order::{HashingPool, hash_in_order};

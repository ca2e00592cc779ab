//! Moves the bytes of files into memory and into the cache: from local disk where it has them, else from the store.
//!
//! # The path of one byte range
//!
//! The unit of all work is the cache's block of 4 MiB.
//!
//! 1. `plan.rs`: the caller puts the range and its destination buffer, a `Target`, into a [`Plan`]. That cuts both at
//!    block boundaries.
//! 2. `run.rs`: [`run()`] asks for the store's checksum (`checksum/`), and reserves room in the cache (`space.rs`).
//! 3. `scheduler.rs`: `Transfer::add` makes a `Job` for each block, which owns its part of the destination. The plan
//!    and the cache's state decide which of two paths the job takes.
//! 4. **A block on local disk** waits in `disk/queue.rs`. A thread of `disk/reader.rs` takes it, and `disk/block.rs`
//!    reads it into the destination and checks it on the way.
//! 5. **A missing block** waits in `network/queue.rs`, which claims it in the cache and joins it with its neighbours in
//!    one request. `network/request.rs` checks each piece of the reply, and copies it to the cache and the destination.
//!    `network/route.rs` says whether the bytes come from the file's own object, or are decoded from patches or a pack.
//! 6. `job.rs`: `Job::finish` counts the progress, and lets go of the destination.
//! 7. `run.rs`: when no job is left, each file that has become complete is compared with its checksum (`checksum/`).
//!    Only then does the caller get its buffer back. The file's entry is sealed in the background (`seal.rs`).
//!
//! A job changes paths only if its block turns out to be unusable on disk, or another process has fetched it meanwhile.
//!
//! # Invariants
//!
//! - A job is in one place at a time, and no other job has its targets, so they are written without locks.
//! - A destination may hold wrong bytes while a transfer runs, and after it has failed.
//! - Dropping a transfer cancels its work, and keeps what has reached the cache.
//!
//! # The other modules
//!
//! | module | job |
//! |---|---|
//! | `delta` | builds a missing block from other files in the cache, as a first step on the disk path |
//! | `page_cache` | gives back the page cache behind a prefetch |
//! | `header`, `document` | read and parse a weight file's header, or an index |
//! | `small_shards` | fetches many tiny shards before their headers |
//! | `peer` | gives blocks to other nodes, and caches theirs |
//! | `scan` | reads a file at its source from front to back, bypassing the cache |
//! | `whole` | reads a file that is whole in the cache from front to back |
//! | `signed` | hashes a whole file against its signature, which gives signed hashes of its blocks |
//! | `keep` | caches a file that has just been pushed, as the base of the next patch |
//! | `copies` | checks a copy of a file that lies outside the cache |

mod checksum;
mod copies;
mod delta;
mod disk;
mod document;
mod goal;
mod header;
mod job;
mod keep;
mod network;
mod page_cache;
pub(crate) mod peer;
mod plan;
mod run;
mod scan;
mod scheduler;
mod seal;
mod signed;
mod small_shards;
mod space;
#[cfg(test)]
mod tests;
mod whole;

pub(crate) use self::checksum::{compare_at_source, published_checksum, with_true_parts};
pub(crate) use self::copies::is_intact_copy;
pub(crate) use self::disk::read_small;
pub(crate) use self::document::{read_document, reread_document};
pub(crate) use self::goal::{Goal, Recheck, is_cache_failure};
pub(crate) use self::header::{HEADERS_AT_ONCE, may_be_foreign, read_header, reread_header};
pub(crate) use self::keep::{Keeper, drop_kept};
pub(crate) use self::page_cache::PageCacheReleaser;
pub(crate) use self::plan::{Plan, SMALL_READ};
pub(crate) use self::run::cache_and_seal;
pub(crate) use self::run::{read_range, read_without_caching, run};
pub(crate) use self::scan::{
    Blocks, READ_AHEAD_BLOCKS, blocks_at_source, blocks_read_twice, files_at_once, read_ahead, scan,
};
pub(crate) use self::signed::{Caching, hash_against_signature, matches_signature};
pub(crate) use self::small_shards::{fetch_small_shards, small_shards};
pub(crate) use self::whole::{blocks_in_cache, is_in_cache};

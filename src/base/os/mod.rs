//! This crate's calls to the operating system.
//!
//! They go through the standard library or rustix where those have the call. The rest need `unsafe`, which is confined
//! to `pages` and `signals`.

mod files;
mod limits;
mod mounts;
pub(crate) mod numa;
mod pages;
mod signals;

pub(crate) use self::files::{absolute, create_parent, read_at, reopen_direct, stamp, user_cache_dir, write_at};
pub(crate) use self::limits::{allow_open_files, cores, grow_descriptor_table, memory_limit};
pub(crate) use self::mounts::{filesystem_type, is_on_own_disk, mount_of, mounts_of_type};
pub(crate) use self::pages::{
    is_resident, make_pages, page_size, prefer_huge_pages, release_pages, start_writeback, trim_heap,
};
pub(crate) use self::signals::block_sigpipe_on_this_thread;
#[cfg(feature = "cli")]
pub(crate) use self::signals::let_signals_end_init;

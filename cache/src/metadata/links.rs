//! Links: small files that lead from one key to another.
//!
//! A link is only a hint. The entry that it leads to may be gone, or may no longer be the right one.

use std::fs;

use crate::disk::dir::CacheDir;
use crate::disk::layout::LINKS;
use crate::error::Result;
use crate::key::Key;

/// The key that `from` leads to.
pub(crate) fn get(dir: &CacheDir, from: &Key) -> Option<Key> {
    Key::parse(&fs::read_to_string(dir.key_path(LINKS, from)).ok()?)
}

/// Makes `from` lead to `to`.
pub(crate) fn set(dir: &CacheDir, from: &Key, to: &Key) -> Result<()> {
    dir.put_file(&dir.key_path(LINKS, from), to.as_str().as_bytes())
}

//! Reads a file that is whole in the cache from front to back, for callers that would otherwise scan it at its source.

use std::sync::Arc;

use mega_cache::block_range;

use super::run::read_range;
use super::scan::{Blocks, read_ahead};
use crate::base::runtime::blocking;
use crate::file::{HashedBlock, SourceFile};

/// Whether `file` is remote, and the cache has all of it, checked.
pub(crate) fn is_in_cache(file: &SourceFile) -> bool {
    file.uses_cache() && file.can_be_lent()
}

/// The blocks of a `file` that [is in the cache](is_in_cache), from there.
pub(crate) fn blocks_in_cache(file: &Arc<SourceFile>) -> Blocks {
    read_ahead(file, |file, block| async move {
        let range = block_range(file.size, block);
        let (bytes, _) = read_range(&file, range.clone()).await?;
        Ok(blocking(move || HashedBlock::new(range.start, bytes.to_vec())).await)
    })
}

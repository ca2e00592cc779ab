//! Hands one shard's part of a read to the transfer layer.

use std::sync::Arc;

use mega_cache::BLOCK_SIZE;

use crate::base::ranges::length;
use crate::memory::target::Target;
use crate::memory::upload::GpuUploader;
use crate::read::reader::ModelReader;
use crate::transfer::Plan;

/// The transfer plan that fills `targets`, which do not overlap. `uploader` is the way to the GPU, if they are on one.
///
/// A header or a footer may have blocks to itself. They are fetched along with the tensor next to them, so that reading
/// all tensors leaves the file whole in the cache.
pub(super) fn plan_shard(
    reader: &ModelReader,
    shard: usize,
    mut targets: Vec<Target>,
    uploader: Option<Arc<GpuUploader>>,
) -> Plan {
    let (checker, shard) = (&reader.checkers[shard], &reader.model.shards[shard]);
    targets.retain(|target| target.window.len() > 0);
    targets.sort_by_key(|target| target.offset);
    let data = &shard.header.data;
    let mut margins = Vec::new();
    if targets.first().is_some_and(|first| first.offset == data.start) {
        margins.push(0..data.start);
    }
    if targets.last().is_some_and(|last| last.end() == data.end) {
        margins.push(data.end..shard.file.size);
    }
    let mut plan = Plan::into_memory(&shard.file, targets, uploader);
    // Only blocks that were checked whole count towards the mark.
    plan.reads_whole_blocks = checker.has_unmarked_checksums();
    for margin in margins {
        // Anything much longer than the header is some other data.
        if length(&margin) <= shard.header.len + BLOCK_SIZE {
            plan.add_uncounted(margin);
        }
    }
    plan
}
